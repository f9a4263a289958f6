"""The account tree with its live counts, ordered so that a decision reads the ends of sorted lists.

A change is only noted. The lists are brought up to date when a decision needs them, so a pool
with nobody waiting never sorts anything. Then a changed node costs O(log siblings).

Siblings with equal shares form a group and are apportioned together, so reservations cost one step for each
distinct share among the active siblings, and never more steps than there are slots. Within a group, the
slots left over go to those with the least usage.

Order is Slurm's Fair Tree (priority/multifactor/fair_tree.c): level fairshare is S / U, which among siblings
orders like `usage / share`, lowest first, with people ahead of accounts at a tie.
"""

import heapq
import math
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

from llmflow.fairshare.accounts import Share
from llmflow.fairshare.apportion import apportion
from llmflow.fairshare.tickets import Lane, Ticket

Item = TypeVar("Item")
SHARE_UNIT = 1_000_000


class Index(Generic[Item]):
    """Items in the order of their entries. An entry is a tuple that is unique before it ends in its item."""

    __slots__ = ("entries", "of")

    def __init__(self) -> None:
        self.entries: list[tuple[Any, ...]] = []
        self.of: dict[Item, tuple[Any, ...]] = {}

    def put(self, entry: tuple[Any, ...]) -> None:
        item, entries = entry[-1], self.entries
        old = self.of.get(item)
        if old is None:
            insort(entries, entry)
        elif len(entries) == 1:
            entries[0] = entry
        elif old == entry:
            return
        else:
            del entries[bisect_left(entries, old)]
            insort(entries, entry)
        self.of[item] = entry

    def discard(self, item: Item) -> None:
        if old := self.of.pop(item, None):
            del self.entries[bisect_left(self.entries, old)]

    def first(self) -> Item:
        return self.entries[0][-1]  # type: ignore[no-any-return]

    def groups(self, before: float = math.inf) -> list[tuple[int, int]]:
        """The start and end of each run of entries that begin alike, among those that start `before` a position."""
        entries, spans, start = self.entries, [], 0
        while start < before and start < len(entries):
            group = entries[start][0]
            end = len(entries) if entries[-1][0] == group else bisect_left(entries, (group + 1,), start)
            spans.append((start, end))
            start = end
        return spans


class Standings:
    """A node's children, or a leaf's tickets, in one lane."""

    __slots__ = ("by_level", "holders", "neediest", "people", "queue", "reclaimable")

    def __init__(self) -> None:
        self.queue: Index[Ticket] = Index()  # interactive first, then by arrival
        self.reclaimable: dict[Ticket, None] = {}  # youngest last
        self.by_level: Index[Node] = Index()  # those with waiters, in Fair Tree's order
        self.people: Index[Node] = Index()  # the leaves among them, the idle and the interactive first
        self.neediest: Index[Node] = Index()  # the same children by group, the least load first
        self.holders: Index[Node] = Index()  # those with reclaimable work, likewise


class Node:
    """An account, or a leaf: one member's work in an account."""

    __slots__ = (
        *("_active", "_active_shares", "_quotas", "_quotas_of", "depth", "group", "is_leaf", "lanes", "load"),
        *("order", "parent", "path", "share", "shareless", "usage", "_sole", "has_children"),
    )

    def __init__(self, parent: "Node | None", share: Share, order: int, is_leaf: bool = False) -> None:
        self.parent = parent or self
        self.path: tuple[Node, ...] = (*parent.path, self) if parent else ()
        self.depth = len(self.path)
        self.share = share
        self.shareless: bool = share == 0 or (parent is not None and parent.shareless)
        self.order = order
        self.is_leaf = is_leaf
        # An organisation's reservation is fixed, and doubles as its group.
        self.group = SHARE_UNIT if share is None else math.ceil(share * SHARE_UNIT)
        self.load = 0.0  # the weight of what runs below it
        self.usage = 0.0
        self.lanes: defaultdict[Lane, Standings] = defaultdict(Standings)
        self._active: Index[Node] = Index()  # the children that run or wait, by group, least usage first
        self._active_shares = 0
        self._quotas: dict[int, tuple[int, int]] = {}
        self._quotas_of = -1  # the reservation that `_quotas` divides
        # An account with one member and nothing else has nothing to order, and uses that member's standings.
        self._sole: Node | None = None
        self.has_children: bool = False
        if parent and parent._sole:
            first, parent._sole, parent.lanes = parent._sole, None, defaultdict(Standings)
            parent.index(first)
        elif parent and is_leaf and not parent.has_children:
            parent._sole, parent.lanes = self, self.lanes
        if parent:
            parent.has_children = True

    @property
    def level(self) -> float:
        """Lower is served first."""
        return 0 if self.share is None else self.usage / self.share if self.share else math.inf

    def index(self, child: "Node") -> None:
        """Bring a changed child's places up to date. The methods below need that."""
        if self._sole:
            return
        active = child.load > 0
        by_load = (-child.group, child.load, child.usage, child.order, child)
        for lane, below in child.lanes.items():
            here = self.lanes[lane]
            if below.queue.entries or below.by_level.entries:
                active = True
                level, entry = child.level, here.by_level.of.get(child)
                if entry is None or entry[0] != level:
                    here.by_level.put((level, not child.is_leaf, child.order, child))
                here.neediest.put(by_load)
                if child.is_leaf:
                    here.people.put((child.load > 0, below.queue.entries[0][0], level, child.order, child))
            elif child in here.by_level.of:
                here.by_level.discard(child)
                here.neediest.discard(child)
                if child.is_leaf:
                    here.people.discard(child)
            if below.reclaimable or below.holders.entries:
                here.holders.put(by_load)
            elif child in here.holders.of:
                here.holders.discard(child)
        if not self.path:
            return
        entry = self._active.of.get(child)
        if active == (entry is None):
            self._active_shares += child.group if active else -child.group
            self._quotas_of = -1
        if not active:
            self._active.discard(child)
        elif entry is None or entry[1] != child.usage:
            self._active.put((-child.group, child.usage, child.order, child))

    def reservation(self, child: "Node", reserved: int) -> int:
        """The child's part of the `reserved` slots that this node has."""
        if not self.path:
            return child.group
        if self._sole:
            return reserved if child.group else 0
        entry = self._active.of.get(child)
        if entry is None or not child.group:
            return 0
        if child.group == self._active_shares:
            return reserved
        if self._quotas_of != reserved:
            self._divide(reserved)
        each, favoured_end = self._quotas.get(child.group, (0, 0))
        return each + (favoured_end > 0 and entry <= self._active.entries[favoured_end - 1])

    def _divide(self, reserved: int) -> None:
        # A larger share never gets fewer slots, so those past the first `reserved` children get none.
        entries, spans = self._active.entries, self._active.groups(before=reserved)
        self._quotas_of = reserved
        if -entries[0][0] * reserved < self._active_shares:  # nobody is due a whole slot, so the first get one each
            self._quotas = {-entries[start][0]: (0, min(end, reserved)) for start, end in spans}
            return
        groups = [(-entries[start][0], end - start) for start, end in spans]
        parts = apportion(reserved, groups, self._active_shares, reserved)
        self._quotas = {
            share: (each, start + extras if extras else 0)
            for (share, _), (start, _), (each, extras) in zip(groups, spans, parts, strict=True)
        }

    def next_child(self, lane: Lane, reserved: int) -> "Node":
        """Whose waiter goes next: one under its reservation if any is, and otherwise Fair Tree's choice."""
        if self._sole:
            return self._sole
        here = self.lanes[lane]
        best: Node = here.by_level.entries[0][-1]
        if len(here.by_level.entries) == 1:
            return best
        under = self.is_under(best, reserved)
        if not under and (needy := self._under_reservation(here.neediest, reserved)):
            best, under = min(needy, key=lambda child: (child.level, not child.is_leaf, child.order)), True
        if best.is_leaf:
            person = here.people.first()
            if not person.load or not under or self.is_under(person, reserved):
                return person
        return best

    def is_under(self, child: "Node", reserved: int) -> bool:
        return child.load + 1 <= self.reservation(child, reserved)

    def _under_reservation(self, neediest: Index["Node"], reserved: int) -> list["Node"]:
        """If the first of a group is not under its reservation, none of the group is."""
        found = []
        entries, start = neediest.entries, 0
        while start < len(entries):
            child = entries[start][-1]
            if self.is_under(child, reserved):
                found.append(child)
            elif not self._quotas.get(child.group, (0, 0))[1] and not self.reservation(child, reserved):
                break  # this group has no slots, and smaller shares have none either
            start = bisect_left(entries, (1 - child.group,), start)
        return found

    def holders(self, lane: Lane, reserved: int) -> Iterator[tuple["Node", int]]:
        """The children with reclaimable work and their reservations, the furthest over it first."""
        index = self.lanes[lane].holders

        def group(start: int, end: int) -> Iterator[tuple[Node, int]]:
            for position in range(end - 1, start - 1, -1):
                child = index.entries[position][-1]
                yield child, self.reservation(child, reserved)

        groups = [group(*span) for span in index.groups()]
        return groups[0] if len(groups) == 1 else heapq.merge(*groups, key=lambda pair: pair[1] - pair[0].load)

    def victims(self, lane: Lane, reserved: int) -> Iterator[Ticket]:
        """Its reclaimable work: from the child furthest over at each level, and there the youngest first."""
        yield from reversed(self.lanes[lane].reclaimable)
        for child, its_slots in self.holders(lane, reserved):
            yield from child.victims(lane, its_slots)
