"""What the client sees of one request."""

import math
from typing import NamedTuple

from starlette.types import Send

from llmflow.dialects.dialect import Dialect
from llmflow.errors import Refusal
from llmflow.gateway.authentication import Headers, refusal_headers

KEEP_ALIVE = 10.0
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx in front of us would hold the tokens back
]
_JOIN_UP_TO = 4


class Answer(NamedTuple):
    """All that remains to be sent once the request is recorded."""

    status: int
    headers: Headers | None  # None when `pieces` are the last events of a stream
    pieces: list[bytes]

    @classmethod
    def refusing(cls, refusal: Refusal, dialect: Dialect) -> "Answer":
        return cls(refusal.status, refusal_headers(refusal), [dialect.error_body(refusal)])


class Reply:
    """A stream's status waits for the engine's until `keep_alive_at`. After that, errors become events."""

    __slots__ = ("_dialect", "_send", "headers", "keep_alive_at", "slot_headers", "streaming")

    def __init__(self, dialect: Dialect, send: Send, headers: Headers) -> None:
        self.headers = headers
        self.slot_headers: Headers = []  # of the latest attempt
        self.streaming = False
        self.keep_alive_at = math.inf
        self._dialect = dialect
        self._send = send

    async def stream(self, events: bytes, now: float) -> None:
        if not self.streaming:
            self.streaming = True
            await self._start(200, _STREAM_HEADERS)
        self.keep_alive_at = now + KEEP_ALIVE
        await self._send({"type": "http.response.body", "body": events, "more_body": True})

    async def keep_alive(self, now: float) -> None:
        await self.stream(self._dialect.keep_alive_event, now)

    async def finish(self, answer: Answer) -> None:
        status, headers, pieces = answer
        if len(pieces) <= _JOIN_UP_TO or self.streaming:
            pieces = [b"".join(pieces)]
        if headers is None:
            if not self.streaming:
                await self._start(200, _STREAM_HEADERS)
        elif self.streaming:
            pieces = [self._dialect.error_event(pieces[0])]
        else:
            await self._start(status, [*headers, (b"content-length", b"%d" % sum(map(len, pieces)))])
        for piece in pieces[:-1]:
            await self._send({"type": "http.response.body", "body": piece, "more_body": True})
        await self._send({"type": "http.response.body", "body": pieces[-1]})

    async def _start(self, status: int, headers: Headers) -> None:
        headers = [*headers, *self.headers, *self.slot_headers]
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
