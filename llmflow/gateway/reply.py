"""What the client sees of one request."""

import math

import msgspec

from llmflow.dialects.dialect import Dialect
from llmflow.errors import Refusal
from llmflow.wire.calls import Call

KEEP_ALIVE = 10.0
_STREAM_HEADERS = (
    b"content-type: text/event-stream; charset=utf-8\r\n"
    b"cache-control: no-cache\r\n"
    b"x-accel-buffering: no\r\n"  # or nginx in front of us would hold the tokens back
)


class Answer(msgspec.Struct, gc=False):
    """All that remains to be sent once the request is recorded."""

    status: int
    headers: bytes | None  # None when `pieces` are the last events of a stream
    pieces: list[bytes]

    @classmethod
    def refusing(cls, refusal: Refusal, dialect: Dialect) -> "Answer":
        headers = "".join(f"{name}: {value}\r\n" for name, value in refusal.headers.items())
        return cls(refusal.status, headers.encode(), [dialect.error_body(refusal)])


class Reply(msgspec.Struct, gc=False):
    """A stream's status waits for the engine's until `keep_alive_at`. After that, errors become events."""

    call: Call
    dialect: Dialect
    headers: bytes = b""  # llmflow's own
    streaming: bool = False
    keep_alive_at: float = math.inf

    def stream(self, events: bytes, now: float) -> None:
        if not self.streaming:
            self.streaming = True
            self.call.start(200, _STREAM_HEADERS + self.headers)
        self.keep_alive_at = now + KEEP_ALIVE
        self.call.write(events)

    async def keep_alive(self, now: float) -> None:
        self.stream(self.dialect.keep_alive_event, now)
        await self.call.flush()

    def finish(self, answer: Answer) -> None:
        """Never waits, so a client that reads slowly holds no slot meanwhile."""
        if answer.headers is None:
            if not self.streaming:
                self.call.start(200, _STREAM_HEADERS + self.headers)
            self.call.write(b"".join(answer.pieces), last=True)
        elif self.streaming:
            self.call.write(self.dialect.error_event(b"".join(answer.pieces)), last=True)
        else:
            self.call.respond(answer.status, answer.headers + self.headers, answer.pieces)
