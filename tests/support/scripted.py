"""An engine that answers with whatever bytes a test gives it, and keeps the requests it got."""

import json
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import trio

from tests.support.captures import capture

STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
HANG, CLOSE = "hang", "close"


class Seen(NamedTuple):
    path: str
    headers: dict[str, str]
    raw: bytes

    @property
    def body(self) -> Any:
        return json.loads(self.raw)


def whole(body, status=200, content_type="application/json"):
    head = f"HTTP/1.1 {status} X\r\nContent-Type: {content_type}\r\nContent-Length: {len(body.encode())}\r\n\r\n"
    return (head + body).encode()


def chunk(text):
    return b"%x\r\n%b\r\n" % (len(text.encode()), text.encode())


def replay(name):
    answer = capture(name)
    if answer.content_type.startswith("text/event-stream"):
        return [STREAM_HEAD, *(chunk(f"{event}\n\n") for event in answer.body.split("\n\n")[:-1]), chunk("")]
    return [whole(answer.body, answer.status)]


class ScriptedEngine:
    """A script's steps are bytes to send, a `trio.Event` to wait for, `HANG` and `CLOSE`.

    Each POST takes the next of `scripts`, and the last one stays.
    """

    def __init__(self, scripts):
        self.scripts = list(scripts)
        self.seen = []
        self.health = 200
        self.answering = self.abandoned = 0
        self.url = ""

    async def serve(self, stream):
        received = b""
        with suppress(trio.BrokenResourceError):
            while data := await stream.receive_some(1 << 20):
                received += data
                head, end, body = received.partition(b"\r\n\r\n")
                line, *lines = head.decode("latin-1").split("\r\n")
                headers = dict(one.lower().split(": ", 1) for one in lines) if end else {}
                if end and len(body) >= int(headers.get("content-length", 0)):
                    received = b""
                    if line.startswith("GET"):
                        await stream.send_all(whole("", self.health))
                    else:
                        self.seen.append(Seen(line.split()[1], dict(one.split(": ", 1) for one in lines), body))
                        if not await self._answer(stream):
                            return

    async def _answer(self, stream):
        self.answering += 1
        try:
            for step in self.scripts.pop(0) if len(self.scripts) > 1 else self.scripts[0]:
                if step == HANG:
                    with suppress(trio.BrokenResourceError):
                        await stream.receive_some()
                    self.abandoned += 1
                if step in (HANG, CLOSE):
                    return False
                await (step.wait() if isinstance(step, trio.Event) else stream.send_all(step))
            return True
        finally:
            self.answering -= 1


@asynccontextmanager
async def open_scripted_engine(*scripts, tls=None):
    engine = ScriptedEngine(scripts or [replay("chat")])

    async def serve(stream):
        async with stream:
            await engine.serve(trio.SSLStream(stream, tls, server_side=True) if tls else stream)

    async with trio.open_nursery() as nursery:
        [listener] = await nursery.start(partial(trio.serve_tcp, serve, 0, host="127.0.0.1"))
        engine.url = f"http{'s' * bool(tls)}://127.0.0.1:{listener.socket.getsockname()[1]}"
        yield engine
        nursery.cancel_scope.cancel()
