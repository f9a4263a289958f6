"""One request from the moment it asks for a slot: its ticket, its attempts, and the record they add up to."""

import os
from collections.abc import Sequence
from math import floor
from time import time_ns
from typing import TYPE_CHECKING

import trio

from llmflow.dialects.dialect import Dialect, Meter, Usage
from llmflow.dialects.rebuilding import Request
from llmflow.errors import Refusal
from llmflow.fairshare.instances import Instance
from llmflow.fairshare.tickets import Ticket
from llmflow.gateway.callers import Caller
from llmflow.gateway.site import Route
from llmflow.gateway.upstreams import Upstream
from llmflow.ledger.records import Record
from llmflow.wire.client import Connection

CLIENT_LEFT = 499  # nginx's name for it


class Reclaimed(Exception):
    """The attempt's slots went to a request with a better claim."""


class Exchange(Ticket, kw_only=True):
    dialect: Dialect
    request: Request
    route: Route
    caller: Caller
    arrived_at: float
    marks: Sequence[int] = ()  # of the prompt's prefixes
    wakeup: trio.Event | None = None
    draft: Record | None = None

    # The current attempt.
    connection: Connection | None = None
    interruption: Exception | None = None
    meter: Meter | None = None
    usage: Usage | None = None  # of a whole answer
    sent: bool = False

    if TYPE_CHECKING:
        instance: Upstream | None = None

    def on_start(self) -> None:
        if self.wakeup is not None:
            self.wakeup.set()

    def on_reclaim(self, instance: Instance, now: float) -> None:
        assert isinstance(instance, Upstream)
        self.discard_attempt(instance, now)
        self.interrupt(self.interruption or Reclaimed())

    def interrupt(self, reason: Exception) -> None:
        """Make the request's own task raise `reason`. Closing the connection is what stops the engine."""
        self.interruption = reason
        if self.connection:
            self.connection.close()
        self.on_start()

    def forget_earlier_attempt(self) -> None:
        """A `Refusal` ends the whole request. Any other interruption was meant for an attempt that is over."""
        if isinstance(self.interruption, Refusal):
            raise self.interruption
        self.interruption = None

    def discard_attempt(self, upstream: Upstream, now: float) -> None:
        """Its time is the pool's overhead, and never billed."""
        record, slot_us = self.draft or self._open_record(), int(self.slots * (now - self.started_at) * 1e6)
        record.discarded_slot_us += slot_us
        if upstream.gpus:
            record.discarded_gpu_us = (record.discarded_gpu_us or 0) + upstream.gpu_us(slot_us)
        self.meter = self.usage = None
        self.sent = False

    def describe(self) -> bytes:
        """Note how it got its slots, and return that as headers for the client."""
        record = self.draft or self._open_record()
        record.borrowed, record.priority, record.reclaims = self.borrowed, self.priority, self.reclaims
        record.wait_us = int(self.waited * 1e6)
        headers = f"x-request-id: {record.id}\r\nx-llmflow-model: {self.route.name}\r\n"
        if self.request.dropped:
            headers += f"x-llmflow-dropped: {self.request.dropped}\r\n"
        if self.instance:
            borrowed = "true" if self.borrowed else "false"
            headers += f"x-llmflow-borrowed: {borrowed}\r\nx-llmflow-wait-ms: {record.wait_us // 1000}\r\n"
        return headers.encode()

    def record(self, status: int, now: float) -> Record:
        """Call it while the ticket still has its slots."""
        if not self.sent:
            self.describe()
        record, upstream = self.draft, self.instance
        assert record
        record.ended_us = time_ns() // 1000
        record.status = status
        record.latency_us = floor((now - self.arrived_at) * 1e6)
        if upstream is None:
            record.wait_us += floor((now - self.waiting_since) * 1e6)
        elif self.sent:
            if self.overflowed:
                record.wait_us = int(self.waited * 1e6)
            record.instance = upstream.name
            record.slot_us = slot_us = floor((now - self.started_at) * 1e6) * self.slots
            if upstream.gpus:
                record.gpu_us = upstream.gpu_us(slot_us)
            usage = self.usage or self._usage_so_far(upstream, slot_us / 1e6)
            record.prompt_tokens = usage.prompt_tokens
            record.cached_tokens = usage.cached_tokens
            record.completion_tokens = usage.completion_tokens
            record.estimated = usage.estimated
            if self.route.prices:
                record.cost_nano = self.route.prices.cost(usage)
        return record

    def estimate(self, completion_tokens: int) -> Usage:
        if (most := self.request.demand.max_tokens) is not None:
            completion_tokens = min(completion_tokens, most * self.width)
        return Usage(self.request.prompt_estimate, 0, completion_tokens, estimated=True)

    def _open_record(self) -> Record:
        """Put off until the engine has the request, when the client waits anyway."""
        series, cost = self.caller.series(self.route, self.batch), 0 if self.route.prices else None
        self.draft = Record(os.urandom(16).hex(), series, self.dialect.path, self.width, self.stream, cost)
        return self.draft

    def _usage_so_far(self, upstream: Upstream, slot_seconds: float) -> Usage:
        if self.stream:
            return self.meter.usage(self.request.prompt_estimate) if self.meter else Usage()
        # vLLM reports nothing of an answer that was cut off, though it did the work.
        return self.estimate(int(slot_seconds * upstream.tokens_per_second))
