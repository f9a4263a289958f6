"""One request from the moment it asks for a slot: its ticket, its attempts, and the record they add up to."""

import time
from collections.abc import Sequence

import trio

from llmflow.dialects.dialect import Dialect, Meter, Usage
from llmflow.dialects.rebuilding import Request
from llmflow.fairshare.instances import Instance
from llmflow.fairshare.tickets import Ticket
from llmflow.gateway.site import Caller, Route
from llmflow.gateway.upstreams import Upstream
from llmflow.ledger.records import Record, Series
from llmflow.wire.client import Connection

CLIENT_LEFT = 499  # nginx's name for it
# For the KV cache, an answer is expected to be this long at most. Most stop far short of their max_tokens.
EXPECTED_OUTPUT = 1024


class Reclaimed(Exception):
    """The attempt's slots went to a request with a better claim."""


class Exchange(Ticket):
    instance: Upstream | None

    # The current attempt.
    connection: Connection | None = None
    interruption: Exception | None = None
    meter: Meter | None = None
    usage: Usage | None = None  # of a whole answer
    sent = False

    marks: Sequence[int] = ()  # of the prompt's prefixes
    wakeup: trio.Event | None = None
    discarded = 0.0  # slot-seconds
    discarded_gpu: float | None = None

    def __init__(self, dialect: Dialect, request: Request, route: Route, caller: Caller, batch: bool) -> None:
        demand = request.demand
        output = EXPECTED_OUTPUT if demand.max_tokens is None else min(demand.max_tokens, EXPECTED_OUTPUT)
        tokens = request.prompt_estimate + request.width * output
        size = len(request.payload)
        super().__init__(route.lane, caller.account, caller.member, request.width, tokens, size, batch, demand.stream)
        self.dialect = dialect
        self.request = request
        self.route = route
        self.caller = caller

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

    def discard_attempt(self, upstream: Upstream, now: float) -> None:
        """Its time is the pool's overhead, and never billed."""
        slot_seconds = self.slots * (now - self.started_at)
        self.discarded += slot_seconds
        if (gpu_seconds := upstream.gpu_seconds(slot_seconds)) is not None:
            self.discarded_gpu = (self.discarded_gpu or 0) + gpu_seconds
        self.meter = self.usage = None
        self.sent = False

    def record(self, request_id: str, status: int, arrived_at: float, now: float) -> Record:
        """Call it while the ticket still has its slots."""
        upstream = self.instance if self.sent else None
        usage, slot_seconds, gpu_seconds = Usage(), 0.0, None
        if upstream:
            slot_seconds = self.slots * (now - self.started_at)
            gpu_seconds = upstream.gpu_seconds(slot_seconds)
            usage = self.usage or self._usage_so_far(upstream, slot_seconds)
        account, key, route = self.account, self.caller.key, self.route
        request_class = "batch" if self.batch else "interactive"
        return Record(
            id=request_id,
            ended_us=time.time_ns() // 1000,
            series=Series(
                account.org,
                account.team,
                account.project,
                key.person,
                key.id,
                route.name,
                route.pool,
                request_class,
                route.unit,
            ),
            route=self.dialect.path,
            instance=upstream.name if upstream else None,
            status=status,
            prompt_tokens=usage.prompt_tokens,
            cached_tokens=usage.cached_tokens,
            completion_tokens=usage.completion_tokens,
            estimated=usage.estimated,
            cost_nano=route.prices.cost(usage) if route.prices else None,
            width=self.width,
            slot_us=round(slot_seconds * 1e6),
            gpu_us=None if gpu_seconds is None else round(gpu_seconds * 1e6),
            discarded_slot_us=round(self.discarded * 1e6),
            discarded_gpu_us=None if self.discarded_gpu is None else round(self.discarded_gpu * 1e6),
            wait_us=round((self.waited if self.instance else self.waited + now - self.waiting_since) * 1e6),
            latency_us=round((now - arrived_at) * 1e6),
            reclaims=self.reclaims,
            priority=self.priority,
            borrowed=self.borrowed,
            stream=self.stream,
        )

    def _usage_so_far(self, upstream: Upstream, slot_seconds: float) -> Usage:
        if self.stream:
            return self.meter.usage(self.request.prompt_estimate) if self.meter else Usage()
        # vLLM reports nothing of an answer that was cut off, though it did the work.
        tokens = int(slot_seconds * upstream.tokens_per_second)
        return self.estimate(tokens)

    def estimate(self, completion_tokens: int) -> Usage:
        if (most := self.request.demand.max_tokens) is not None:
            completion_tokens = min(completion_tokens, most * self.width)
        return Usage(self.request.prompt_estimate, 0, completion_tokens, estimated=True)
