"""From settings to what fair share works on: the account tree, and which models share which slots."""

import logging
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from llmflow.config.mirror import Mirror
from llmflow.config.settings import Org, Settings, Team
from llmflow.config.slurm import Mirroring
from llmflow.fairshare.accounts import Account, AccountTree, Share, child_id
from llmflow.fairshare.scheduler import Policy

log = logging.getLogger(__name__)


class Arena(NamedTuple):
    """The slots that one set of reservations divides: a pool's own, or those of one of its models."""

    pool: str
    model: str | None


class Made(NamedTuple):
    """An account that the admin API made."""

    id: str
    name: str
    parent: str | None  # a reference

    def add_to(self, tree: AccountTree) -> None:
        parent = tree.resolve(self.parent) if self.parent else None
        # The id differs if its parent is gone, or Slurm has moved that to another depth.
        if self.id not in tree.by_id and child_id(self.name, parent) == self.id:
            tree.add(self.name, parent)


def account_tree(settings: Settings, mirror: Mirror | None = None, made: Collection[Made] = ()) -> AccountTree:
    """The configured accounts, and Slurm's too if they are mirrored. Both may name one account, at one place."""

    def add(children: dict[str, Team], parent: Account) -> Account:
        for name, child in children.items():
            account = Account(name, parent, child.share)
            account.lab = child.lab or account.lab
            add(child.project, account)
        return parent

    orgs = [add(org.team, Account(name, None, org.share)) for name, org in settings.org.items()]
    if mirror and settings.slurm and settings.slurm.mirror:
        graft = _Graft(settings, settings.slurm.mirror, mirror, orgs, made)
        tree = AccountTree(graft.orgs, mirror.default_accounts)
        tree.left_out = graft.left_out
    else:
        tree = AccountTree(orgs)
    for account in sorted(made, key=lambda one: (["org", "team", "project"].index(one.id.partition(":")[0]), one.id)):
        account.add_to(tree)
    return tree


class _Graft:
    def __init__(
        self, settings: Settings, options: Mirroring, mirror: Mirror, orgs: list[Account], made: Collection[Made]
    ) -> None:
        self.orgs = orgs
        self.left_out: list[str] = []
        self._made = {one.id: one.parent for one in made}
        self._accounts = mirror.accounts
        self._configured = {account.id: account for org in orgs for account in org.walk()}
        self._children: defaultdict[str, list[str]] = defaultdict(list)
        parents = {account.parent for account in mirror.accounts.values()}
        serving = {name for model in settings.model.values() if model.slurm for name in model.slurm.accounts}
        left_out = {*options.exclude, *(serving - parents)}
        for name, account in sorted(mirror.accounts.items()):
            if name not in left_out:
                self._children[account.parent].append(name)

        fixed = {name: org.share for name, org in settings.org.items() if "share" in org.model_fields_set}
        weights = {name: self._weight(name) for name in self._children[options.root] if name not in fixed}
        each = max(0, 1 - sum(fixed.values())) / (sum(weights.values()) or 1)
        for name in self._children[options.root]:
            self._add(name, None, settings.org.get(name), fixed[name] if name in fixed else weights[name] * each)

    def _weight(self, name: str) -> float:
        """An organisation stays one even with fairshare=parent. It then weighs what is in it."""
        account = self._accounts[name]
        if account.share is not None:
            return account.share
        return sum(map(self._weight, self._children[name])) + sum(share or 0 for share in account.members.values())

    def _add(self, name: str, parent: Account | None, block: Org | Team | None, share: Share) -> None:
        account, maker = self._configured.get(child_id(name, parent)), self._made.get(child_id(name, parent))
        if (account and account.parent is not parent) or (
            parent and not account and maker and maker not in parent.references
        ):
            log.warning("Slurm's account %s is left out, since another organisation has a team of that name.", name)
            self.left_out.append(name)
            return
        if account is None:
            account = Account(name, parent)
            if parent is None:
                self.orgs.append(account)
        if not (block and "share" in block.model_fields_set):
            account.share = share
        mirrored = self._accounts[name]
        account.mirrored, account.closed, account.coordinators = True, mirrored.closed, mirrored.coordinators
        account.member_shares, account.suspended = mirrored.members, mirrored.suspended
        blocks = block.team if isinstance(block, Org) else block.project if block else {}
        for child in self._children[name]:
            self._add(child, account, blocks.get(child), self._accounts[child].share)


def arenas(settings: Settings) -> dict[Arena, list[str]]:
    """The models in each. A model whose instances declare or learn their capacity has one to itself."""
    found: dict[Arena, list[str]] = {}
    for name, model in settings.model.items():
        declared = all(upstream.capacity for upstream in model.upstream.values())
        own = declared or settings.pool[model.pool].capacity == "auto"
        found.setdefault(Arena(model.pool, name if own else None), []).append(name)
    return found


def policy(settings: Settings, arena: Arena, accounts: AccountTree) -> Policy:
    pool = settings.pool[arena.pool]
    shares = {org.name: org.share or 0 for org in accounts.orgs} if pool.shares is None else pool.shares
    return Policy(
        shares=shares,
        capacity=None if arena.model else int(pool.capacity),
        half_life=settings.fairshare.half_life,
        borrow=pool.borrow,
        max_waiting=settings.fairshare.max_waiting,
        max_waiting_bytes=settings.fairshare.max_waiting_bytes,
    )
