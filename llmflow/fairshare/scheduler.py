"""Admission to one set of slots: who starts, who waits, and whose slots are taken back.

Ground rules:
- A waiter starts as soon as there is room for it and nobody is ahead of it. Slots stay idle only as
  headroom, or while they are gathered for a wide request.
- Only a ticket that is not committed is reclaimed, and only if that makes room for the claimant.
- An organisation's in-share request never waits here for a borrower: if nothing can be reclaimed, it goes
  to the engine anyway.

A ticket weighs on its reservations by its sequences, or by its part of the KV cache if that is larger, so
that one rule covers both ways of being full. `nodes` has the cost of a decision.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from llmflow.errors import Refusal
from llmflow.fairshare.accounts import Account
from llmflow.fairshare.instances import FIRST_GUESS, Instance
from llmflow.fairshare.placement import choose_instance, least_loaded, measure_lane
from llmflow.fairshare.tickets import Lane, Ticket
from llmflow.fairshare.tree import LAST_RANK, Tree

BORROWING = 10
NO_SHARE = BORROWING * (LAST_RANK + 2)
SPARED_AFTER = 2  # reclaims


@dataclass(frozen=True)
class Policy:
    shares: Mapping[str, float]
    capacity: int | None = None
    """The slots that the lanes have between them, or None if each instance has its own."""
    half_life: float = 7 * 86400
    borrow: Literal["all", "shareholders", "spare"] = "all"
    max_waiting: int = 10_000
    max_waiting_bytes: int = 1 << 28


class Scheduler:
    def __init__(self, policy: Policy, lanes: list[Lane], now: float) -> None:
        self.policy = policy
        self.lanes = lanes
        self.tree = Tree(policy.shares, policy.half_life, now)
        self.capacity = 0
        self.running: dict[Ticket, None] = {}
        self.waiting: dict[Ticket, None] = {}
        self._busy = self._streaming = 0  # slots
        self._backlogs: dict[Account, tuple[int, int]] = {}  # requests and bytes
        self._numbers = itertools.count(1)
        self._round = 0
        for lane in lanes:
            lane.scheduler = self
        self.refresh(now)

    def submit(self, ticket: Ticket, now: float) -> None:
        """Start the ticket or queue it. Unless this raises `Refusal`, `finish` must follow."""
        ticket.leaf = leaf = self.tree.leaf(ticket.account, ticket.member)
        if leaf.shareless and self.policy.borrow == "shareholders":
            message = f"This model serves only accounts with a share of it, and {ticket.account} has none."
            raise Refusal(403, "no_share", f"{message} Use another account or another model.")
        ticket.number = next(self._numbers)
        ticket.slots = 1 if ticket.width == 1 else min(ticket.width, ticket.lane.widest)
        if not self.waiting and (instance := self._room(ticket, ticket.stream and self._headroom_to_leave(ticket))):
            self._start(ticket, instance, now)
            return
        queue = leaf.lanes[ticket.lane].queue
        count, size = self._backlogs.get(ticket.account, (0, 0))
        over = count >= self.policy.max_waiting or size + ticket.size > self.policy.max_waiting_bytes
        if over and queue.entries:  # a colleague's backlog never keeps out someone's first request
            message = f"{ticket.account} has {count} requests waiting already. Send fewer at once."
            raise Refusal(429, "queue_full", message, retry_after=30)
        ticket.waiting_since = now
        self._enqueue(ticket)
        if queue.first() is not ticket:
            return
        self._round += 1
        if not self._is_full(ticket.lane):
            self._dispatch(now)
        # The next in line may be stuck, or be borrowing, where this one has a claim of its own.
        if ticket.instance is None and self._has_claim(ticket) and self._try_to_start(ticket, now):
            self._dispatch(now)

    def commit(self, ticket: Ticket) -> None:
        """From now on the ticket cannot be reclaimed."""
        self._withdraw(ticket)
        ticket.committed = True
        self.tree.changed.add(ticket.leaf)

    def retry(self, ticket: Ticket, now: float) -> None:
        """Give up its slots and wait for others, in its old place."""
        self._vacate(ticket)
        ticket.committed = False
        ticket.waiting_since = now
        self._enqueue(ticket)
        self._dispatch(now)

    def finish(self, ticket: Ticket, now: float) -> None:
        """Take the ticket away, whether it runs or waits. Only the time of its last start is charged."""
        if ticket.instance is None:
            ticket.waited += now - ticket.waiting_since
            self._dequeue(ticket)
            freed_by = None
        else:
            freed_by = ticket
            self.tree.charge(ticket.leaf, ticket.weight * (now - ticket.started_at), now)
            self._vacate(ticket)
        if self.waiting:
            self._dispatch(now, freed_by)

    def adopt(self, ticket: Ticket, lane: Lane, account: Account) -> None:
        """Take a ticket over from the scheduler that this one replaces, oldest first. Then `refresh`."""
        instance, previous = ticket.instance, ticket.lane.scheduler
        previous._vacate(ticket) if instance else previous._dequeue(ticket)
        ticket.lane, ticket.account, ticket.number = lane, account, next(self._numbers)
        ticket.leaf = self.tree.leaf(account, ticket.member)
        ticket.reclaimed_in = 0
        self._occupy(ticket, instance) if instance else self._enqueue(ticket)

    def refresh(self, now: float) -> None:
        """Follow a change in the instances: which there are, which are available, what they sustain."""
        shared = self.policy.capacity
        for lane in self.lanes:
            # When all are down, trying one is quicker and says more than waiting.
            lane.usable = [instance for instance in lane.instances if instance.available] or lane.instances
            for instance in lane.usable:
                ceiling = math.ceil(shared / len(lane.usable)) if shared else instance.declared
                limit = instance.learned or ceiling or FIRST_GUESS
                instance.limit = min(limit, ceiling or limit)
        capacity = sum(instance.limit for lane in self.lanes for instance in lane.usable)
        capacity = min(capacity, shared or capacity)
        if capacity != self.capacity:
            self.capacity = capacity
            self.tree.resize(capacity)
        for lane in self.lanes:
            measure_lane(lane, capacity)
        for ticket in self.running:
            if change := _weight(ticket) - ticket.weight:
                ticket.weight += change
                self.tree.add_load(ticket.leaf, change)
        self._dispatch(now)

    def _dispatch(self, now: float, freed_by: Ticket | None = None) -> None:
        """Slots that were merely handed on give nobody a new claim, so then it stops as soon as they are taken."""
        self._round += 1
        lanes = list(self.lanes)
        while waiters := [self.tree.next_waiter(lane) for lane in lanes if lane.waiting]:
            ticket = min(waiters, key=self.tree.precedence) if len(waiters) > 1 else waiters[0]
            if not self._try_to_start(ticket, now):
                lane = ticket.lane
                if len(waiters) == 1 or sum(instance.running for instance in lane.usable) < lane.slots:
                    return  # what frees next is gathered for this ticket
                lanes.remove(lane)
            elif freed_by and len(waiters) == 1 and self._is_full(ticket.lane):
                orgs = (freed_by.leaf.path[0], ticket.leaf.path[0])
                if ticket.slots == freed_by.slots == 1 and all(org.load + 1 > org.group for org in orgs):
                    return

    def _try_to_start(self, ticket: Ticket, now: float) -> bool:
        ticket.slots = min(ticket.width, ticket.lane.widest)
        headroom = self._headroom_to_leave(ticket)
        instance, ticket.overflowed = self._room(ticket, headroom), False
        if instance is None and not self._lives_on_spare(ticket):
            instance = self._reclaim_for(ticket, headroom, now)
            if instance is None and _is_in_share(ticket) and not (headroom and self._room(ticket, 0)):
                instance, ticket.overflowed = least_loaded(ticket, ticket.lane.usable), True
        if instance is None:
            return False
        self._dequeue(ticket)
        ticket.waited += now - ticket.waiting_since
        self._start(ticket, instance, now)
        return True

    def _has_claim(self, ticket: Ticket) -> bool:
        leaf = ticket.leaf
        return (
            not leaf.load
            or next(self._yielding_to(ticket), None) is not None
            or any(node.load + ticket.slots <= own for node, _, own in self.tree.reservations_along(leaf))
        )

    def _lives_on_spare(self, ticket: Ticket) -> bool:
        return ticket.leaf.shareless and self.policy.borrow == "spare"

    def _headroom_to_leave(self, ticket: Ticket) -> int:
        """A stream cannot be reclaimed once it delivers, so it leaves slots for whoever comes next."""
        if not ticket.stream:
            return 0
        newcomer = not ticket.leaf.load and not self._lives_on_spare(ticket)
        if _is_in_share(ticket):
            return 0 if newcomer or self.tree.borrowers else ticket.lane.headroom
        # A crowd of newcomers from one organisation must not use up the headroom of the others.
        return ticket.lane.headroom // 2 if newcomer else ticket.lane.headroom

    def _is_full(self, lane: Lane) -> bool:
        return self._free_slots(lane) <= 0

    def _free_slots(self, lane: Lane) -> int:
        free = 0
        for instance in lane.usable:
            if instance.running < instance.limit:
                free += instance.limit - instance.running
        unshared = self.capacity - self._busy
        return unshared if unshared < free and self.policy.capacity else free

    def _room(self, ticket: Ticket, headroom: int) -> Instance | None:
        free = self._free_slots(ticket.lane)
        if free < ticket.slots + headroom and free < ticket.lane.slots:
            return None
        return choose_instance(ticket, headroom > 0)

    def _reclaim_for(self, ticket: Ticket, headroom: int, now: float) -> Instance | None:
        """Take back the fewest tickets that make room, or none at all if that cannot be done."""
        if ticket.reclaimed_in == self._round or not (victim := self._choose_victim(ticket)):
            return None
        if self._streaming + ticket.slots + headroom <= ticket.lane.slots:
            # Changing places leaves the headroom as it was.
            headroom = min(headroom, max(0, self._free_slots(ticket.lane)))
        taken: list[tuple[Ticket, Instance]] = []
        instance = None
        while victim and victim.instance:
            taken.append((victim, victim.instance))
            self._vacate(victim)
            self._enqueue(victim)
            if instance := self._room(ticket, headroom):
                break
            victim = self._choose_victim(ticket)
        for victim, where in reversed(taken):
            # One on another instance helps only when the slots are counted across instances.
            needed = instance and (where is instance or self._lacks_slots_without(victim, ticket, headroom))
            if needed:
                victim.reclaims += 1
                victim.reclaimed_in = self._round
                victim.waiting_since = now
                victim.on_reclaim(where, now)
            else:
                self._dequeue(victim)
                self._occupy(victim, where)
        return instance

    def _lacks_slots_without(self, victim: Ticket, ticket: Ticket, headroom: int) -> bool:
        shared_free = self.capacity - self._busy if self.policy.capacity else math.inf
        return shared_free - victim.slots < ticket.slots + headroom

    def _choose_victim(self, ticket: Ticket) -> Ticket | None:
        spared = None
        for victim in itertools.chain(self.tree.owed_to(ticket), self._yielding_to(ticket)):
            if victim.batch:
                return victim
            if ticket.batch and victim.account is ticket.account:
                continue  # it would take the slot straight back
            if victim.reclaims < SPARED_AFTER:
                return victim
            spared = spared or victim
        return spared

    def _yielding_to(self, ticket: Ticket) -> Iterator[Ticket]:
        """The work that gives way to this ticket whatever the reservations say."""
        if not ticket.leaf.shareless:
            yield from reversed(ticket.lane.spare)
        if not ticket.batch:
            yield from reversed(ticket.lane.batch.get(ticket.account, {}))

    def _start(self, ticket: Ticket, instance: Instance, now: float) -> None:
        ticket.borrowed = not _is_in_share(ticket)
        if not ticket.borrowed:
            ticket.priority = int(ticket.batch)
        elif ticket.leaf.shareless:
            ticket.priority = NO_SHARE + ticket.batch
        else:
            ticket.priority = BORROWING * (1 + self.tree.rank(ticket.leaf.path[0], now)) + ticket.batch
        ticket.started_at = now
        instance.last_ticket = ticket.number
        self._occupy(ticket, instance)
        ticket.on_start()

    def _occupy(self, ticket: Ticket, instance: Instance) -> None:
        ticket.instance = instance
        ticket.weight = _weight(ticket)
        self.running[ticket] = None
        self._count(ticket, instance, 1)
        if not ticket.committed:
            lane = ticket.lane
            ticket.leaf.lanes[lane].reclaimable[ticket] = None
            if ticket.batch:
                lane.batch.setdefault(ticket.account, {})[ticket] = None
            if self._lives_on_spare(ticket):
                lane.spare[ticket] = None

    def _vacate(self, ticket: Ticket) -> None:
        assert ticket.instance is not None
        self._withdraw(ticket)
        self._count(ticket, ticket.instance, -1)
        del self.running[ticket]
        ticket.instance = None

    def _withdraw(self, ticket: Ticket) -> None:
        if not ticket.committed:
            lane = ticket.lane
            del ticket.leaf.lanes[lane].reclaimable[ticket]
            lane.spare.pop(ticket, None)
            if ticket.batch:
                del lane.batch[ticket.account][ticket]

    def _count(self, ticket: Ticket, instance: Instance, sign: int) -> None:
        slots = sign * ticket.slots
        instance.running += slots
        instance.tokens += sign * ticket.tokens
        self._busy += slots
        if ticket.stream:
            self._streaming += slots
        self.tree.add_load(ticket.leaf, sign * ticket.weight)

    def _enqueue(self, ticket: Ticket) -> None:
        self.waiting[ticket] = None
        ticket.leaf.lanes[ticket.lane].queue.put((ticket.batch, ticket.number, ticket))
        self._count_waiting(ticket, 1)

    def _dequeue(self, ticket: Ticket) -> None:
        del self.waiting[ticket]
        ticket.leaf.lanes[ticket.lane].queue.discard(ticket)
        self._count_waiting(ticket, -1)

    def _count_waiting(self, ticket: Ticket, sign: int) -> None:
        count, size = self._backlogs.get(ticket.account, (0, 0))
        self._backlogs[ticket.account] = (count + sign, size + sign * ticket.size)
        ticket.lane.waiting += sign
        self.tree.changed.add(ticket.leaf)


def _is_in_share(ticket: Ticket) -> bool:
    org = ticket.leaf.path[0]
    return org.load + ticket.slots <= org.group


def _weight(ticket: Ticket) -> float:
    lane = ticket.lane
    by_slots, by_tokens = ticket.slots * lane.slot_weight, ticket.tokens * lane.token_weight
    return (by_slots if by_slots > by_tokens else by_tokens) * 64.0 // 1.0 / 64.0  # sums of these are exact
