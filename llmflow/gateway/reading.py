"""Reads one attempt's answer within its deadlines: whole, or as events that go on to the client as they come."""

import trio

from llmflow.config.settings import Limits
from llmflow.dialects.dialect import Meter, Usage
from llmflow.dialects.events import EventSplitter
from llmflow.errors import Refusal
from llmflow.gateway.exchange import Exchange
from llmflow.gateway.reply import Answer, Reply
from llmflow.gateway.upstreams import Upstream
from llmflow.wire.client import Connection


class EngineFailure(Exception):
    """The instance did not do its job. `answer` is what the client gets if no other does."""

    def __init__(self, reason: str, answer: Answer | Refusal, certain: bool = False) -> None:
        super().__init__(reason)
        self.answer = answer
        self.certain = certain  # that the fault is the instance's and not the request's


def stalled(reason: str) -> EngineFailure:
    return EngineFailure(reason, Refusal(504, "engine_timeout", "The model stopped responding. Try again."))


class Reading:
    _meter: Meter
    _splitter: EventSplitter

    def __init__(
        self, connection: Connection, exchange: Exchange, upstream: Upstream, reply: Reply, limits: Limits
    ) -> None:
        self._connection = connection
        self._exchange = exchange
        self._upstream = upstream
        self._reply = reply
        self._limits = limits
        self._ends_at = exchange.started_at + limits.max_request_duration
        self._heard_at = 0.0
        self._ending: Answer | None = None

    def deadline(self) -> float:
        """When a wait must end, for `check_time` to be called."""
        return min(self._ends_at, self._silent_by(), self._reply.keep_alive_at)

    async def check_time(self) -> None:
        """Raise if the engine is late, and otherwise keep a waiting stream alive."""
        now = trio.current_time()
        if now >= self._ends_at:
            limit = self._limits.max_request_duration
            raise Refusal(504, "request_too_long", f"The answer took over {limit:g} s. Ask for fewer tokens.")
        if now >= self._silent_by():
            raise TimeoutError
        if now >= self._reply.keep_alive_at:
            await self._reply.keep_alive(now)

    def _silent_by(self) -> float:
        if self._heard_at:
            return self._heard_at + self._limits.token_timeout
        return self._exchange.started_at + self._limits.first_token_timeout if self._exchange.stream else self._ends_at

    async def events(self, data: bytes) -> Answer:
        exchange, call = self._exchange, self._reply.call
        self._meter = exchange.meter = exchange.dialect.meter(exchange.request.demand)
        self._splitter = EventSplitter()
        self._pass_on(data, trio.current_time())
        while not self._ending:
            if call.backlog:
                await call.flush()
                self._heard_at = trio.current_time()  # the silence was ours
            try:
                # A token that comes meanwhile can bring the deadline forward, but no further than this.
                soonest = trio.current_time() + self._limits.token_timeout
                await self._connection.pump(self._pass_on, min(self.deadline(), soonest))
            except OSError as error:
                if self._meter.ended:
                    return self._end(b"")
                if not isinstance(error, TimeoutError):
                    raise
                await self.check_time()
        return self._ending

    def _pass_on(self, data: bytes, now: float) -> bool:
        """Returns whether more can be taken straight away."""
        meter, reply = self._meter, self._reply
        events = meter.feed(self._splitter.feed(data))
        if meter.error_status >= 500:
            raise EngineFailure("it reported an error in a stream", self._end(events))
        if data:  # not for a head alone, which vLLM's front end sends even when its engine hangs
            self._upstream.heard_at = self._heard_at = now
        if events and not self._exchange.committed:
            self._exchange.lane.scheduler.commit(self._exchange)
        if self._connection.complete and meter.ended:
            self._ending = self._end(events)
            return False
        if events or not reply.streaming:
            reply.stream(events, now)
        elif len(self._splitter.unfinished) > self._limits.max_response_bytes:
            raise self._too_large()
        if self._connection.complete:
            raise ConnectionError("its stream ended without a closing event")
        return not reply.call.backlog

    def _end(self, events: bytes) -> Answer:
        return Answer(self._meter.error_status or 200, None, [events, self._exchange.dialect.closing_event])

    async def rest(self, data: bytes) -> list[bytes]:
        """All the pieces of an answer that is not streamed."""
        pieces, size = [data], len(data)
        if self._connection.status == 200:
            self._exchange.lane.scheduler.commit(self._exchange)  # the work is done
        while not self._connection.complete:
            self._heard_at = trio.current_time()
            await self.check_time()
            pieces.append(await self._connection.read(min(self._ends_at, self._silent_by())))
            size += len(pieces[-1])
            if size > self._limits.max_response_bytes:
                raise self._too_large()
        return pieces

    def whole(self, content_type: bytes, pieces: list[bytes]) -> Answer:
        exchange, status = self._exchange, self._connection.status
        answer = Answer(status, b"content-type: " + (content_type or b"text/plain") + b"\r\n", pieces)
        if status == 200:
            exchange.usage = exchange.dialect.read_usage(pieces) or exchange.estimate(sum(map(len, pieces)) // 4)
            return answer
        exchange.usage = Usage()
        if status in (401, 403) or status < 400:  # passed on, it would blame the client's own key
            message = f"The server of {self._upstream.model} answered llmflow with {status}. Tell the operator."
            reason = f"it answered {status}, so check its base_url and key_file"
            raise EngineFailure(reason, Refusal(502, "engine_misconfigured", message), certain=True)
        if status >= 500 or status == 429:
            raise EngineFailure(f"it answered {status}", answer)
        return answer

    def _too_large(self) -> Refusal:
        message = f"The answer exceeds {self._limits.max_response_bytes} bytes. Ask for less at a time."
        return Refusal(502, "answer_too_large", message)
