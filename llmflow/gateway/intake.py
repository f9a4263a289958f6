"""Reads a request's body within its limit and rebuilds it, in a child process if it is large."""

from collections.abc import Mapping
from weakref import WeakValueDictionary

import anyio.to_process
import trio
from starlette.types import Receive, Scope

from llmflow.dialects.dialect import Dialect
from llmflow.dialects.rebuilding import ModelRules, Request, rebuild
from llmflow.errors import Refusal
from llmflow.gateway.site import Caller
from llmflow.wire.server import ClientGone

# The worst body of this size holds the event loop for a few tens of milliseconds; an ordinary one, for one.
INLINE_BYTES = 512 * 1024
WORKERS = 2
LARGE_BODIES_PER_MEMBER = 8


class Intake:
    def __init__(self) -> None:
        self._workers = anyio.CapacityLimiter(WORKERS)
        self._large_bodies: WeakValueDictionary[str, trio.Semaphore] = WeakValueDictionary()

    async def read(
        self,
        dialect: Dialect,
        scope: Scope,
        receive: Receive,
        caller: Caller,
        models: Mapping[str, ModelRules],
        limit: int,
    ) -> Request:
        if int(scope["named_headers"].get(b"content-length", 0)) > limit:
            raise _too_large(limit)
        pieces: list[bytes] = []
        if await _read_up_to(min(INLINE_BYTES, limit), pieces, receive):
            return rebuild(dialect, b"".join(pieces), models, caller.salt)
        # Bounds the memory that one person can fill, and their place in the line for the workers.
        async with self._large_bodies.setdefault(caller.member, trio.Semaphore(LARGE_BODIES_PER_MEMBER)):
            if not await _read_up_to(limit, pieces, receive):
                raise _too_large(limit)
            return await anyio.to_process.run_sync(
                rebuild, dialect, b"".join(pieces), models, caller.salt, limiter=self._workers
            )


async def _read_up_to(limit: int, pieces: list[bytes], receive: Receive) -> bool:
    """Returns whether the whole body fitted. An empty last piece marks its end."""
    size = sum(map(len, pieces))
    while size <= limit:
        if pieces and not pieces[-1]:
            return True
        message = await receive()
        if message["type"] != "http.request":
            raise ClientGone
        if body := message.get("body"):
            pieces.append(body)
            size += len(body)
        if not message.get("more_body"):
            pieces.append(b"")
    return False


def _too_large(limit: int) -> Refusal:
    message = f"The body is larger than the limit of {limit} bytes. Send less in one request."
    return Refusal(413, "body_too_large", message)
