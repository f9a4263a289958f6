"""Runs the real scheduler against made-up clients on a virtual clock, to show what a set of shares would do."""

import heapq
import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from llmflow.errors import Refusal
from llmflow.fairshare.accounts import Account
from llmflow.fairshare.instances import Instance
from llmflow.fairshare.scheduler import Scheduler
from llmflow.fairshare.tickets import Lane, Ticket

FIRST_TOKEN = 0.3  # seconds, after which a stream can no longer be reclaimed


@dataclass(eq=False)
class Load:
    """Clients that each send one request after another from `start` on, and what became of them."""

    account: Account
    clients: int
    start: float = 0
    slot_seconds: float = 0
    discarded_seconds: float = 0
    answers: int = 0
    reclaims: int = 0
    refused: str = ""
    waits: list[float] = field(default_factory=list)


class _Request(Ticket, kw_only=True):
    rehearsal: "Rehearsal"
    load: Load
    seconds: float

    def on_start(self) -> None:
        self.rehearsal.started(self)

    def on_reclaim(self, instance: Instance, now: float) -> None:
        self.load.reclaims += 1
        self.load.discarded_seconds += now - self.started_at


class Rehearsal:
    """A request lasts between half and one and a half times `request_seconds`. The outcome is repeatable."""

    def __init__(self, lane: Lane, request_seconds: float, stream: bool) -> None:
        self.lane = lane
        self.stream = stream
        self._scheduler: Scheduler = lane.scheduler
        self._request_seconds = request_seconds
        self._random = random.Random(0)
        self._now = 0.0
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._numbers = itertools.count()

    def run(self, loads: list[Load], seconds: float) -> None:
        # The clients of loads that start together arrive mixed, within a second.
        for load in loads:
            for _ in range(load.clients):
                self._at(load.start + self._random.random(), partial(self._send, load))
        while self._events and self._events[0][0] <= seconds:
            self._now, _, action = heapq.heappop(self._events)
            action()
        for ticket in (*self._scheduler.running, *self._scheduler.waiting):
            assert isinstance(ticket, _Request)
            if ticket.instance:
                ticket.load.slot_seconds += seconds - ticket.started_at
            ticket.load.waits.append(ticket.waited + (0 if ticket.instance else seconds - ticket.waiting_since))

    def started(self, request: _Request) -> None:
        if self.stream:
            self._at(self._now + min(FIRST_TOKEN, request.seconds), partial(self._deliver, request, request.reclaims))
        self._at(self._now + request.seconds, partial(self._end, request, request.reclaims))

    def _at(self, time: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._events, (time, next(self._numbers), action))

    def _send(self, load: Load) -> None:
        seconds, member = self._request_seconds * self._random.uniform(0.5, 1.5), f"load {id(load)}"
        request = _Request(
            self.lane, load.account, member, stream=self.stream, rehearsal=self, load=load, seconds=seconds
        )
        try:
            self._scheduler.submit(request, self._now)
        except Refusal as refusal:
            load.refused = refusal.message

    def _deliver(self, request: _Request, reclaims: int) -> None:
        if request.reclaims == reclaims:
            self._scheduler.commit(request)

    def _end(self, request: _Request, reclaims: int) -> None:
        if request.reclaims == reclaims:
            load = request.load
            load.answers += 1
            load.slot_seconds += request.seconds
            load.waits.append(request.waited)
            self._scheduler.finish(request, self._now)
            self._send(load)
