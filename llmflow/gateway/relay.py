"""One attempt on one instance: send the request, and pass the answer on as it comes."""

import trio

from llmflow.config.settings import Limits
from llmflow.dialects.dialect import Usage
from llmflow.dialects.events import EventSplitter
from llmflow.errors import Refusal
from llmflow.gateway.exchange import Exchange
from llmflow.gateway.reply import Answer, Reply
from llmflow.gateway.upstreams import Upstream
from llmflow.wire.client import Connection, Stale
from llmflow.wire.server import ClientGone


class EngineFailure(Exception):
    """The instance did not do its job. `answer` is what the client gets if no other does."""

    def __init__(self, reason: str, answer: Answer | Refusal, certain: bool = False) -> None:
        super().__init__(reason)
        self.answer = answer
        self.certain = certain  # that the fault is the instance's and not the request's


def stalled(reason: str) -> EngineFailure:
    return EngineFailure(reason, Refusal(504, "engine_timeout", "The model stopped responding. Try again."))


async def relay(exchange: Exchange, upstream: Upstream, reply: Reply, limits: Limits) -> Answer:
    """Returns the end of the answer unsent. Raises `EngineFailure`, `Refusal` or the exchange's interruption."""
    connection = upstream.connections.reuse(exchange.started_at)
    try:
        if connection:
            try:
                return await _use(connection, exchange, upstream, reply, limits)
            except Stale:
                pass
        try:
            connection = await upstream.connections.connect(limits.connect_timeout)
        except OSError as error:
            message = f"No instance of {upstream.model} can be reached. Try again shortly."
            refusal = Refusal(503, "model_unavailable", message, retry_after=10)
            raise exchange.interruption or EngineFailure(str(error.__cause__ or error), refusal, True) from None
        return await _use(connection, exchange, upstream, reply, limits)
    except ClientGone:
        raise
    except TimeoutError:
        raise exchange.interruption or stalled("it did not answer in time") from None
    except OSError as error:
        refusal = Refusal(502, "engine_disconnected", "The model's server broke off its answer. Try again.")
        raise exchange.interruption or EngineFailure(str(error), refusal) from None


async def _use(connection: Connection, exchange: Exchange, upstream: Upstream, reply: Reply, limits: Limits) -> Answer:
    exchange.connection = connection
    try:
        if exchange.interruption:
            raise exchange.interruption
        body = exchange.request.body(exchange.route.served_name, exchange.priority, exchange.caller.salt)
        head = upstream.request_head(exchange.dialect.path, exchange.priority, len(body[0]) + len(body[1]))
        await connection.send([head, *body], limits.write_timeout)
        exchange.sent = True
        upstream.last_dialect = exchange.dialect

        reading = _Reading(connection, exchange, upstream, reply, limits)
        data = await reading.more()
        while not connection.status:
            data = await reading.more()
        if connection.headers.get(b"content-type", b"").startswith(b"text/event-stream") and exchange.stream:
            return await reading.events(data)
        return await reading.whole(data)
    finally:
        exchange.connection = None
        upstream.connections.give_back(connection, trio.current_time())


class _Reading:
    __slots__ = (
        "_connection",
        "_deadline",
        "_ends_at",
        "_exchange",
        "_limits",
        "_now",
        "_reply",
        "_upstream",
    )

    def __init__(
        self, connection: Connection, exchange: Exchange, upstream: Upstream, reply: Reply, limits: Limits
    ) -> None:
        self._connection = connection
        self._exchange = exchange
        self._upstream = upstream
        self._reply = reply
        self._limits = limits
        self._now = now = exchange.started_at
        self._ends_at = now + limits.max_request_duration
        self._deadline = now + limits.first_token_timeout if exchange.stream else self._ends_at

    async def more(self) -> bytes:
        """The next piece of the body, which may be empty. Keeps a waiting stream alive meanwhile."""
        reply = self._reply
        while self._now < self._ends_at:
            try:
                data = await self._connection.read(min(self._deadline, self._ends_at, reply.keep_alive_at))
            except TimeoutError:
                self._now = now = trio.current_time()
                if now >= reply.keep_alive_at:
                    await reply.keep_alive(now)
                elif now < self._ends_at:
                    raise
            else:
                self._now = trio.current_time()
                if data:  # not for a head alone, which vLLM's front end sends even when its engine hangs
                    self._upstream.heard_at = self._now
                    self._deadline = self._now + self._limits.token_timeout
                return data
        limit = self._limits.max_request_duration
        raise Refusal(504, "request_too_long", f"The answer took over {limit:g} s. Ask for fewer tokens.")

    async def events(self, data: bytes) -> Answer:
        exchange, connection = self._exchange, self._connection
        exchange.meter = meter = exchange.dialect.meter(exchange.request.demand)
        splitter, closing = EventSplitter(), exchange.dialect.closing_event
        while True:
            events = meter.feed(splitter.feed(data))
            if meter.error_status >= 500:
                raise EngineFailure(
                    "it reported an error in a stream", Answer(meter.error_status, None, [events, closing])
                )
            if events and not exchange.committed:
                exchange.lane.scheduler.commit(exchange)
            if meter.ended and connection.complete:
                return Answer(meter.error_status or 200, None, [events, closing])
            if events or not self._reply.streaming:
                await self._reply.stream(events, self._now)
            if connection.complete:
                raise ConnectionError("its stream ended without a closing event")
            self._check_size(len(splitter.unfinished))
            try:
                data = await self.more()
            except OSError as error:
                if not meter.ended or isinstance(error, ClientGone):
                    raise
                return Answer(meter.error_status or 200, None, [closing])

    async def whole(self, data: bytes) -> Answer:
        exchange, connection = self._exchange, self._connection
        pieces, size = [data], len(data)
        if not connection.complete and connection.status == 200:
            exchange.lane.scheduler.commit(exchange)  # the work is done
        while not connection.complete:
            pieces.append(await self.more())
            size += len(pieces[-1])
            self._check_size(size)
        self._check_size(size)
        status = connection.status
        answer = Answer(status, [(b"content-type", connection.headers.get(b"content-type", b"text/plain"))], pieces)
        if status == 200:
            exchange.usage = exchange.dialect.read_usage(pieces) or exchange.estimate(size // 4)
            return answer
        exchange.usage = Usage()
        if status in (401, 403) or status < 400:  # passed on, it would blame the client's own key
            message = f"The server of {self._upstream.model} answered llmflow with {status}. Tell the operator."
            reason = f"it answered {status}, so check its base_url and key_file"
            raise EngineFailure(reason, Refusal(502, "engine_misconfigured", message), certain=True)
        if status >= 500 or status == 429:
            raise EngineFailure(f"it answered {status}", answer)
        return answer

    def _check_size(self, size: int) -> None:
        if size > self._limits.max_response_bytes:
            message = f"The answer exceeds {self._limits.max_response_bytes} bytes. Ask for less at a time."
            raise Refusal(502, "answer_too_large", message)
