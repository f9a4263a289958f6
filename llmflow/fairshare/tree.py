"""The live tree of one scheduler: a node for each account and member, their reservations and past usage."""

import heapq
import itertools
import math
import operator
from collections.abc import Iterator, Mapping

from llmflow.fairshare.accounts import Account
from llmflow.fairshare.apportion import reservations
from llmflow.fairshare.nodes import Node
from llmflow.fairshare.tickets import Lane, Ticket

LAST_RANK = 9
RANKS_LAST_FOR = 1.0
_DEPTH = operator.attrgetter("depth")


class Tree:
    def __init__(self, shares: Mapping[str, float], half_life: float, now: float) -> None:
        self.shares = shares
        self.root = Node(None, 1, 0)
        self.accounts: dict[Account, Node] = {}
        self.leaves: dict[tuple[Account, str], Node] = {}
        self.reserved: dict[str, int] = {}
        self.borrowers: set[Node] = set()  # the organisations that are over their reservations
        self.changed: set[Node] = set()  # since the last decision
        self._orgs: dict[str, Node] = {}
        self._orders = itertools.count(1)
        self._half_life = half_life
        self._epoch = now
        self._ranks: dict[Node, int] = {}
        self._ranked_at = -math.inf

    def node(self, account: Account) -> Node:
        if node := self.accounts.get(account):
            return node
        if account.parent is None:
            node = self._orgs.get(account.name) or self._add_org(account.name)
        elif account.share is None:  # its children compete with its siblings
            node = self.node(account.parent)
        else:
            node = Node(self.node(account.parent), account.share, next(self._orders))
        self.accounts[account] = node
        return node

    def _add_org(self, name: str) -> Node:
        node = self._orgs[name] = Node(self.root, self.shares.get(name, 0), next(self._orders))
        node.group = self.reserved.get(name, 0)
        self._ranked_at = -math.inf if len(self._orgs) <= LAST_RANK else self._ranked_at
        return node

    def leaf(self, account: Account, member: str) -> Node:
        leaf = self.leaves.get((account, member))
        if leaf is None:
            share = account.member_shares.get(member, 1)
            leaf = self.leaves[account, member] = Node(self.node(account), share, next(self._orders), True)
        return leaf

    def resize(self, capacity: int) -> None:
        self.reserved = reservations(capacity, self.shares)
        for name, org in self._orgs.items():
            org.group = self.reserved.get(name, 0)
            self.add_load(org, 0)

    def add_load(self, leaf: Node, weight: float) -> None:
        for node in leaf.path:
            node.load += weight
        self.changed.add(leaf)
        org = leaf.path[0]
        if org.load > org.group:
            self.borrowers.add(org)
        else:
            self.borrowers.discard(org)

    def charge(self, leaf: Node, slot_seconds: float, now: float) -> None:
        """New usage is inflated rather than the old decayed, which leaves the order of the idle as it is."""
        half_lives = (now - self._epoch) / self._half_life
        if half_lives > 64:
            for node in {*self.accounts.values(), *self.leaves.values()}:
                node.usage = self.usage(node, now)
                self.changed.add(node)
            self._epoch, half_lives = now, 0
        inflated = slot_seconds * 2**half_lives
        for node in leaf.path:
            node.usage += inflated
        self.changed.add(leaf)

    def usage(self, node: Node, now: float) -> float:
        """Decayed slot-seconds."""
        return node.usage * math.pow(2, (self._epoch - now) / self._half_life)

    def rank(self, org: Node, now: float) -> int:
        """0 for the organisations with the best level fairshare, 1 for the next, up to `LAST_RANK`."""
        if now - self._ranked_at >= RANKS_LAST_FOR:
            best = heapq.nsmallest(LAST_RANK, {node.level for node in self._orgs.values()})
            ranks = {level: rank for rank, level in enumerate(best)}
            self._ranks = {node: ranks[node.level] for node in self._orgs.values() if node.level in ranks}
            self._ranked_at = now
        return self._ranks.get(org, LAST_RANK)

    def settle(self) -> None:
        if self.changed:
            if len(self.changed) == 1:
                for node in reversed(self.changed.pop().path):
                    node.parent.index(node)
                return
            # The deepest first, since a node's place depends on its children's.
            nodes = {node for changed in self.changed for node in changed.path}
            for node in sorted(nodes, key=_DEPTH, reverse=True):
                node.parent.index(node)
            self.changed.clear()

    def next_waiter(self, lane: Lane) -> Ticket:
        self.settle()
        node, reserved = self.root, 0
        while not node.is_leaf:
            child = node.next_child(lane, reserved)
            node, reserved = child, node.reservation(child, reserved)
        return node.lanes[lane].queue.first()

    def reservations_along(self, leaf: Node) -> Iterator[tuple[Node, int, int]]:
        """Each ancestor from the organisation down, with its parent's reservation and its own."""
        self.settle()
        reserved = 0
        for node in leaf.path:
            own = node.parent.reservation(node, reserved)
            yield node, reserved, own
            reserved = own

    def precedence(self, ticket: Ticket) -> list[tuple[float, ...]]:
        """Orders the first waiters of several lanes as one descent of the tree would."""
        levels: list[tuple[float, ...]] = [
            (node.load + 1 > own, node.level, not node.is_leaf, node.order)
            for node, _, own in self.reservations_along(ticket.leaf)
        ]
        return [*levels, (ticket.batch, ticket.number)]

    def owed_to(self, ticket: Ticket) -> Iterator[Ticket]:
        """The one rule: at each level where the ticket is in share, the work of the siblings that are over."""
        for node, reserved, own in self.reservations_along(ticket.leaf):
            if node.load + ticket.slots > own:
                continue
            for sibling, its_slots in node.parent.holders(ticket.lane, reserved):
                if sibling.load <= its_slots:
                    break
                for victim in sibling.victims(ticket.lane, its_slots):
                    # One that would be in share if it came now stays, or the two would take turns for ever.
                    if sibling.load - victim.weight + victim.slots > its_slots:
                        yield victim
