"""The server's side of one connection: its requests in turn, and the framing of their answers."""

import functools
import logging
import math
import ssl
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from email.utils import formatdate
from http import HTTPStatus

import trio

from llmflow.wire.channel import Channel
from llmflow.wire.requests import BadRequest, Incoming, RequestReader
from llmflow.wire.watch import READ_SIZE

log = logging.getLogger(__name__)

LINGER = 5.0
_PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}

Handler = Callable[["Call"], Awaitable[None]]


@dataclass(frozen=True)
class ServerOptions:
    tls: ssl.SSLContext | None = None
    max_head_bytes: int = 64 * 1024
    head_timeout: float = 10
    body_timeout: float = 300
    idle_timeout: float = 120
    write_timeout: float = 30


class ClientGone(OSError):
    """The client left, or stopped reading."""


@functools.lru_cache(maxsize=64)
def _status_and_date(status: int, second: float) -> bytes:
    date = formatdate(second, usegmt=True).encode()
    return b"HTTP/1.1 %d %b\r\ndate: %b\r\n" % (status, _PHRASES.get(status, b""), date)


class Call:
    """What a handler is given: `request`, and the means to answer it. One object serves a whole connection.

    Answer with `respond`, or with `start` and then `write`. None of them waits, so a handler that writes in a loop
    must `flush` whenever there is a `backlog`. `headers` are whole lines, and are trusted.
    """

    request: Incoming

    def __init__(self, channel: Channel, peer: tuple[str, int], local: tuple[str, int], options: ServerOptions) -> None:
        self.peer = peer
        self.local = local
        self.peer_uid: int | None = None  # on a Unix socket, which is never under TLS
        self.options = options
        self.backlog = channel.backlog
        self.memo: dict[object, bytes] = {}  # for the handler, from one request to the next
        self.idle = self.closing = self.started = self.finished = False
        self._channel = channel
        self._reader = RequestReader(options.max_head_bytes)
        self._head = b""  # waits for the first body bytes, so that both leave in one write
        self._chunked = self._bodiless = False
        self._body_deadline = math.inf

    async def serve(self, handler: Handler) -> None:
        """Until the connection ends, or is `closing` and has no request. Raises `OSError` if it breaks."""
        channel, reader = self._channel, self._reader
        patience = self.options.head_timeout
        if self.options.tls and self.peer_uid is None:
            await channel.start_tls(self.options.tls, trio.current_time() + patience)
        try:
            while True:
                self.started = self.finished = False
                self._body_deadline = math.inf
                if reader.ready:
                    await trio.lowlevel.checkpoint()  # a pipelining client must not keep the loop to itself
                elif not reader.failure:
                    self.idle = True
                    data = await channel.receive(trio.current_time() + patience)
                    self.idle = False
                    if not data:
                        return
                    reader.feed(data)
                if not reader.ready:
                    await self._read_head()
                self.request = request = reader.ready.popleft()
                try:
                    await handler(self)
                except (BadRequest, ClientGone):
                    raise
                except Exception:
                    log.exception("Unexpected error on %s %r", request.method.decode(), request.path[:200].decode())
                if not self.finished:
                    self._refuse(500, "Internal error. The service's log has the details.")
                    break
                if self.backlog:
                    await self.flush()
                if not request.keep_alive:
                    break
                if self.closing:
                    return
                request.body.clear()
                patience = self.options.idle_timeout
        except BadRequest as bad:
            self._refuse(bad.status, f"Bad HTTP request: {bad}.")
        await self.flush()
        await channel.linger(trio.current_time() + LINGER)

    async def read_body(self) -> None:
        """Wait until `request.body` has grown, or the request is complete."""
        request = self.request
        if self._body_deadline == math.inf:
            self._body_deadline = trio.current_time() + self.options.body_timeout
            expects = request.headers.get(b"expect", b"").lower() == b"100-continue"
            if expects and request.version == "1.1" and not (self.started or request.complete):
                self._channel.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                await self.flush()
        pieces = len(request.body)
        while len(request.body) == pieces and not request.complete:
            await self._read(self._body_deadline)

    def respond(self, status: int, headers: bytes, pieces: Sequence[bytes]) -> None:
        size = len(pieces[0]) if len(pieces) == 1 else sum(map(len, pieces))
        head = self._build_head(status, headers + b"content-length: %d\r\n" % size)
        if self.request.method == b"HEAD":
            self._channel.write(head)
        elif size <= READ_SIZE:
            self._channel.write(head + b"".join(pieces))
        else:  # not worth a copy
            self.backlog.extend([head, *pieces])
        self.started = self.finished = True

    def start(self, status: int, headers: bytes, sized: bool = False) -> None:
        """`sized` says that `headers` has a Content-Length."""
        self._bodiless = self.request.method == b"HEAD" or status in (204, 304)
        self._chunked = not (sized or self._bodiless) and self.request.version == "1.1"
        self._head = self._build_head(status, headers + b"transfer-encoding: chunked\r\n" * self._chunked)

    def write(self, data: bytes, last: bool = False) -> None:
        if self._chunked:
            if data:
                data = b"%x\r\n%b\r\n" % (len(data), data)
            if last:
                data += b"0\r\n\r\n"
        elif self._bodiless:
            data = b""
        if not self.started:
            self.started = True
            data = self._head + data
        if data:
            self._channel.write(data)
        self.finished = last

    async def flush(self) -> None:
        try:
            await self._channel.flush(self.options.write_timeout)
        except OSError as error:
            raise ClientGone from error

    def _build_head(self, status: int, headers: bytes) -> bytes:
        request = self.request
        if self.closing or not (request.complete and request.keep_alive):
            request.keep_alive = False
            headers += b"connection: close\r\n"
        return _status_and_date(status, time.time() // 1.0) + headers + b"\r\n"

    async def _read_head(self) -> None:
        deadline = trio.current_time() + self.options.head_timeout
        while not self._reader.ready:
            await self._read(deadline)

    async def _read(self, deadline: float) -> None:
        if self._reader.failure:
            raise self._reader.failure
        try:
            if trio.current_time() > deadline:  # a steady trickle never lets a wait expire
                raise TimeoutError
            data = await self._channel.receive(deadline)
        except TimeoutError:
            raise BadRequest(408, "It took too long to arrive") from None
        except OSError as error:
            raise ClientGone from error
        if not data:
            raise ClientGone
        self._reader.feed(data)

    def _refuse(self, status: int, text: str) -> None:
        """Answer in the handler's place. An answer already begun is left visibly unfinished."""
        if not self.started:
            self.request = Incoming(b"", b"", b"", "1.1", [], {}, keep_alive=False)
            self.respond(status, b"content-type: text/plain\r\n", [text.encode(), b"\n"])
