"""One attempt on one instance: send the request, and pass the answer on as it comes."""

import functools
import math

import trio

from llmflow.config.settings import Limits
from llmflow.dialects.rebuilding import body_opening
from llmflow.errors import Refusal
from llmflow.gateway.exchange import Exchange
from llmflow.gateway.reading import EngineFailure, Reading, stalled
from llmflow.gateway.reply import Answer, Reply
from llmflow.gateway.upstreams import Upstream
from llmflow.wire.calls import ClientGone
from llmflow.wire.client import Connection, Stale


async def relay(exchange: Exchange, upstream: Upstream, reply: Reply, limits: Limits) -> Answer:
    """Returns the end of the answer unsent.

    Raises `EngineFailure`, `Refusal`, the exchange's interruption, or `Stale` when it should just be called again.
    """
    if exchange.interruption:
        exchange.forget_earlier_attempt()
    now = exchange.started_at
    connection = upstream.connections.reuse(now) or await _connect(exchange, upstream, limits)
    exchange.connection = connection
    try:
        rest, priority = exchange.request.rest, exchange.priority
        opening = body_opening(upstream.served_name, priority, exchange.caller.salt)
        head = _request_head(upstream.prefix, exchange.dialect.path, upstream.headers, priority)
        connection.send(head + b"%d\r\n\r\n" % (len(opening) + len(rest)) + opening, rest)
        if connection.backlog:
            await connection.flush(limits.write_timeout)

        # While the engine works, time costs the client nothing.
        exchange.sent = True
        upstream.last_dialect = exchange.dialect
        reply.headers = exchange.describe()
        if exchange.route.affinity:
            exchange.route.affinity.remember(exchange.marks, upstream)
        reading = Reading(connection, exchange, upstream, reply, limits)

        data = b""
        while not connection.status:
            try:
                data = await connection.read(reading.deadline())
            except TimeoutError:
                await reading.check_time()
        content_type = connection.header(b"content-type")
        if exchange.stream and content_type.startswith(b"text/event-stream"):
            return await reading.events(data)
        return reading.whole(content_type, [data] if connection.complete else await reading.rest(data))
    except ClientGone:
        raise
    except Stale:
        exchange.sent = False
        upstream.connections.prune(math.inf)  # the others have been idle for longer
        raise
    except TimeoutError:
        raise exchange.interruption or stalled("it did not answer in time") from None
    except OSError as error:
        refusal = Refusal(502, "engine_disconnected", "The model's server broke off its answer. Try again.")
        raise exchange.interruption or EngineFailure(str(error), refusal) from None
    finally:
        exchange.connection = None
        upstream.connections.give_back(connection, trio.current_time())


@functools.lru_cache(maxsize=4096)
def _request_head(prefix: str, path: str, headers: str, priority: int) -> bytes:
    """Up to the body's length. Nothing in it comes from the client."""
    return f"POST {prefix}{path} HTTP/1.1\r\n{headers}x-vllm-priority: {priority}\r\ncontent-length: ".encode()


async def _connect(exchange: Exchange, upstream: Upstream, limits: Limits) -> Connection:
    try:
        connection = await upstream.connections.connect(limits.connect_timeout)
    except OSError as error:
        message = f"No instance of {upstream.model} can be reached. Try again shortly."
        refusal = Refusal(503, "model_unavailable", message, retry_after=10)
        raise exchange.interruption or EngineFailure(str(error.__cause__ or error), refusal, True) from None
    if exchange.interruption:
        connection.close()
        raise exchange.interruption
    return connection
