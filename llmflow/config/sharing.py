"""From settings to what fair share works on: the account tree, and which models share which slots."""

from typing import NamedTuple

from llmflow.config.settings import Settings, Team
from llmflow.fairshare.accounts import Account, AccountTree
from llmflow.fairshare.scheduler import Policy


class Arena(NamedTuple):
    """The slots that one set of reservations divides: a pool's own, or those of one of its models."""

    pool: str
    model: str | None


def account_tree(settings: Settings) -> AccountTree:
    def add(children: dict[str, Team], parent: Account) -> Account:
        for name, child in children.items():
            add(child.project, Account(name, parent, child.share))
        return parent

    return AccountTree([add(org.team, Account(name, None, org.share)) for name, org in settings.org.items()])


def arenas(settings: Settings) -> dict[Arena, list[str]]:
    """The models in each. A model whose instances declare or learn their capacity has one to itself."""
    found: dict[Arena, list[str]] = {}
    for name, model in settings.model.items():
        declared = all(upstream.capacity for upstream in model.upstream.values())
        own = declared or settings.pool[model.pool].capacity == "auto"
        found.setdefault(Arena(model.pool, name if own else None), []).append(name)
    return found


def policy(settings: Settings, arena: Arena) -> Policy:
    pool = settings.pool[arena.pool]
    shares = {name: org.share for name, org in settings.org.items()} if pool.shares is None else pool.shares
    return Policy(
        shares=shares,
        capacity=None if arena.model else int(pool.capacity),
        half_life=settings.fairshare.half_life,
        borrow=pool.borrow,
        max_waiting=settings.fairshare.max_waiting,
        max_waiting_bytes=settings.fairshare.max_waiting_bytes,
    )
