"""A scheduler's state in the terms of Slurm's `sshare`, for people and for the metrics."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from llmflow.fairshare.accounts import Account, AccountTree, Share
from llmflow.fairshare.nodes import Node
from llmflow.fairshare.scheduler import Scheduler


@dataclass
class Standing:
    """An account, or with `user` one member's work in it. Counts are in slots."""

    account: str
    user: str | None
    depth: int
    share: Share
    norm_share: float | None
    reserved: int
    running: int
    borrowing: float
    waiting: int
    tokens: int
    usage: float
    level_fairshare: float | None
    fairshare: float | None  # Fair Tree's rank over the number of members


def org_standings(scheduler: Scheduler, accounts: AccountTree, now: float) -> list[Standing]:
    survey = _Survey(scheduler, accounts.orgs, now)
    return [survey.standing(org.name, None, 1, scheduler.tree.node(org)) for org in accounts.orgs]


def standings(
    scheduler: Scheduler,
    accounts: AccountTree,
    now: float,
    is_shown: Callable[[Account, str | None], bool] = lambda *_: True,
) -> list[Standing]:
    """The whole tree depth first, each account followed by its members."""
    tree = scheduler.tree
    everyone = [account for org in accounts.orgs for account in org.walk()]
    for account in everyone:
        for member in account.member_shares:
            tree.leaf(account, member)
    members: defaultdict[Account, dict[str, Node]] = defaultdict(dict)
    for (account, member), leaf in tree.leaves.items():
        members[account][member] = leaf
    survey = _Survey(scheduler, everyone, now, [leaf for one in everyone for leaf in members[one].values()])
    rows = []
    for account in everyone:
        depth = len(account.names)
        if not is_shown(account, None):
            pass
        elif account.share is None:
            rows.append(Standing(account.name, None, depth, None, None, 0, 0, 0, 0, 0, 0, None, None))
        else:
            rows.append(survey.standing(account.name, None, depth, tree.node(account)))
        for member, leaf in sorted(members[account].items()):
            if is_shown(account, member):
                rows.append(survey.standing(account.name, member, depth + 1, leaf))
    return rows


class _Survey:
    def __init__(
        self, scheduler: Scheduler, accounts: list[Account], now: float, leaves: list[Node] | None = None
    ) -> None:
        self._tree = tree = scheduler.tree
        self._now = now
        self._children: defaultdict[Node, list[Node]] = defaultdict(list)
        self._shares: defaultdict[Node, float] = defaultdict(float)
        self._usage: defaultdict[Node, float] = defaultdict(float)
        for node in [
            *(tree.node(account) for account in accounts if account.share is not None),
            *(leaves or ()),
        ]:
            self._children[node.parent].append(node)
            self._shares[node.parent] += node.share or 0
            self._usage[node.parent] += node.usage
        self._running: defaultdict[Node, int] = defaultdict(int)
        self._tokens: defaultdict[Node, int] = defaultdict(int)
        self._waiting: defaultdict[Node, int] = defaultdict(int)
        for ticket in scheduler.running:
            for node in ticket.leaf.path:
                self._running[node] += ticket.slots
                self._tokens[node] += ticket.tokens
        for ticket in scheduler.waiting:
            for node in ticket.leaf.path:
                self._waiting[node] += 1
        self._fairshare: dict[Node, float] = {}
        rank = total = len(leaves or ())
        for place, (leaf, tied) in enumerate(self._in_fair_tree_order(tree.root, tied=False)):
            rank = rank if tied else total - place
            self._fairshare[leaf] = rank / total

    def _in_fair_tree_order(self, parent: Node, tied: bool) -> Iterator[tuple[Node, bool]]:
        """Each leaf, and whether it ties with the one before. A tied account passes that to its first."""
        previous = None
        for node in sorted(self._children[parent], key=lambda node: (node.level, not node.is_leaf, node.order)):
            tied = tied if previous is None else node.level == previous
            previous = node.level
            if node.is_leaf:
                yield node, tied
            else:
                yield from self._in_fair_tree_order(node, tied)

    def standing(self, account: str, user: str | None, depth: int, node: Node) -> Standing:
        *_, (_, _, reserved) = self._tree.reservations_along(node)
        norm_share = level = None
        if node.share is not None:
            norm_share = node.share / (self._shares[node.parent] or 1)
            used = node.usage and node.usage / self._usage[node.parent]
            level = norm_share and (norm_share / used if used else math.inf)
        return Standing(
            account,
            user,
            depth,
            node.share,
            norm_share,
            reserved,
            self._running[node],
            max(0, node.load - reserved),
            self._waiting[node],
            self._tokens[node],
            self._tree.usage(node, self._now),
            level,
            self._fairshare.get(node),
        )
