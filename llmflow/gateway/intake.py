"""Reads a request's body within its limit and rebuilds it, in a child process if it is large."""

from weakref import WeakValueDictionary

import anyio.to_process
import trio

from llmflow.dialects.dialect import Dialect
from llmflow.dialects.rebuilding import Request, rebuild
from llmflow.errors import Refusal
from llmflow.gateway.callers import Caller
from llmflow.wire.calls import Call

# The worst body of this size holds the event loop for a few tens of milliseconds; an ordinary one, for one.
INLINE_BYTES = 512 * 1024
WORKERS = 2
LARGE_BODIES_PER_MEMBER = 8


class Intake:
    def __init__(self) -> None:
        self._workers = anyio.CapacityLimiter(WORKERS)
        self._large_bodies: WeakValueDictionary[str, trio.Semaphore] = WeakValueDictionary()

    async def read(self, dialect: Dialect, call: Call, caller: Caller, limit: int) -> Request:
        incoming, models = call.request, caller.models
        pieces = incoming.body
        if incoming.complete and len(pieces) == 1 and len(pieces[0]) <= limit:  # it came in one read
            return rebuild(dialect, pieces.pop(), models, caller.salt)
        if int(incoming.headers.get(b"content-length", 0)) > limit:
            raise _too_large(limit)
        body = bytearray()
        if await _read_up_to(min(INLINE_BYTES, limit), body, call):
            return rebuild(dialect, body, models, caller.salt)
        # Bounds the memory that one person can fill, and their place in the line for the workers.
        async with self._large_bodies.setdefault(caller.member, trio.Semaphore(LARGE_BODIES_PER_MEMBER)):
            if not await _read_up_to(limit, body, call):
                raise _too_large(limit)
            return await anyio.to_process.run_sync(rebuild, dialect, body, models, caller.salt, limiter=self._workers)


async def _read_up_to(limit: int, body: bytearray, call: Call) -> bool:
    """Returns whether the whole body fitted."""
    incoming = call.request
    while True:
        body += b"".join(incoming.body)
        incoming.body.clear()
        if incoming.complete or len(body) > limit:
            return len(body) <= limit
        await call.read_body()


def _too_large(limit: int) -> Refusal:
    message = f"The body is larger than the limit of {limit} bytes. Send less in one request."
    return Refusal(413, "body_too_large", message)
