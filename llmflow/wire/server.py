"""The listener: one task for each connection, which calls the ASGI app for each request in turn.

It departs from other ASGI servers in one way. When a client hangs up, the app is cancelled instead of
being sent `http.disconnect`, so that it needs no second task to listen for that.
"""

import errno
import functools
import logging
import socket
import ssl
import time
from contextlib import suppress
from dataclasses import dataclass
from email.utils import formatdate
from http import HTTPStatus
from typing import Any
from urllib.parse import unquote

import httptools
import trio
from starlette.types import ASGIApp, Message

from llmflow.wire.channel import Channel, Watch
from llmflow.wire.requests import BadRequest, Incoming, RequestReader

log = logging.getLogger(__name__)

LINGER = 5.0
_ASGI = {"version": "3.0", "spec_version": "2.4"}
_PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}
_OUT_OF_RESOURCES = {errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM}


@dataclass(frozen=True)
class ServerOptions:
    tls: ssl.SSLContext | None = None
    max_head_bytes: int = 64 * 1024
    head_timeout: float = 10
    body_timeout: float = 300
    idle_timeout: float = 120
    write_timeout: float = 30


class ClientGone(OSError):
    """Raised to the app by `send` and `receive`: the client left, or stopped reading."""


def open_listener(host: str, port: int) -> socket.socket:
    family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    everywhere = host == "::"
    return socket.create_server(address, family=family, backlog=4096, dualstack_ipv6=everywhere)


class Server:
    def __init__(self, app: ASGIApp, watch: Watch, options: ServerOptions) -> None:
        self.app = app
        self.watch = watch
        self.options = options  # may be replaced at any time
        self.draining = False
        self._accepting = trio.CancelScope()
        self._connections: set[_Connection] = set()

    async def serve(self, listener: socket.socket) -> None:
        """Serve until `drain` was called and the last request is answered. Closes the listener."""
        listener.setblocking(False)
        async with trio.open_nursery() as nursery:
            with listener, self._accepting:
                while True:
                    await trio.lowlevel.wait_readable(listener)
                    try:
                        for _ in range(64):
                            nursery.start_soon(self._handle, *listener.accept())
                    except OSError as error:  # usually just the end of the backlog
                        if error.errno in _OUT_OF_RESOURCES:
                            log.error("Cannot accept connections: %s. Raise the open-file limit.", error)
                            await trio.sleep(1)

    def drain(self) -> None:
        """Accept nothing new, and close each connection once it has no request."""
        self.draining = True
        self._accepting.cancel()
        for connection in self._connections:
            if connection.idle:
                connection.cancel_scope.cancel()

    async def _handle(self, accepted: socket.socket, peer: tuple[str, int]) -> None:
        # The kernel's buffers can hide a client that stopped reading for the length of a whole answer.
        patience_ms = round(self.options.write_timeout * 1000)
        accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, patience_ms)
        channel = Channel(accepted, self.watch)
        connection = _Connection(self, channel, peer[:2], accepted.getsockname()[:2])
        self._connections.add(connection)
        try:
            with connection.cancel_scope, suppress(OSError):
                self.watch.report_hang_up(channel, connection.cancel_scope.cancel)
                await connection.run()
        finally:
            self._connections.remove(connection)
            channel.close()


@functools.lru_cache(maxsize=64)
def _status_and_date(status: int, second: int) -> bytes:
    date = formatdate(second, usegmt=True).encode()
    return b"HTTP/1.1 %d %b\r\ndate: %b" % (status, _PHRASES.get(status, b""), date)


class _Connection:
    _request: Incoming

    def __init__(self, server: Server, channel: Channel, peer: tuple[str, int], local: tuple[str, int]) -> None:
        self.cancel_scope = trio.CancelScope()
        self.idle = False
        self._server = server
        self._channel = channel
        self._reader = RequestReader(server.options.max_head_bytes)
        self._tls = server.options.tls
        self._scope: dict[str, Any] = {
            "type": "http",
            "asgi": _ASGI,
            "scheme": "https" if self._tls else "http",
            "root_path": "",
            "client": peer,
            "server": local,
        }
        self._head = b""  # waits for the first body bytes, so that both leave in one write
        self._body_deadline = 0.0
        self._body_delivered = self._started = self._finished = self._chunked = self._bodiless = False

    async def run(self) -> None:
        server = self._server
        if self._tls:
            await self._channel.start_tls(self._tls, trio.current_time() + server.options.head_timeout)
        patience = server.options.head_timeout
        try:
            while await self._next_request(patience) and await self._answer():
                if server.draining:
                    return
                patience = server.options.idle_timeout
        except BadRequest as bad:
            await self._refuse(bad.status, f"Bad HTTP request: {bad}.")
        await self._channel.linger(trio.current_time() + LINGER)

    async def _next_request(self, patience: float) -> bool:
        reader = self._reader
        self._started = False
        if reader.ready:
            await trio.lowlevel.checkpoint()  # a pipelining client must not keep the loop to itself
        elif not reader.failure:
            self.idle = True
            data = await self._channel.receive(trio.current_time() + patience)
            self.idle = False
            if not data:
                return False
            reader.feed(data)
        deadline = 0.0
        while not reader.ready:
            deadline = deadline or trio.current_time() + self._server.options.head_timeout
            await self._read_more(deadline)
        self._request = reader.ready.popleft()
        return True

    async def _read_more(self, deadline: float) -> None:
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

    async def _answer(self) -> bool:
        """Run the app on the current request. Returns whether the connection can take another."""
        request = self._request
        path, _, query = request.target.partition(b"?")
        if not path.startswith(b"/") and path != b"*":
            try:
                path = httptools.parse_url(path).path or b"/"
            except httptools.HttpParserInvalidURLError:
                raise BadRequest(400, "Its target is not a URL") from None
        scope = self._scope.copy()
        scope["http_version"] = request.version
        scope["method"] = request.method.decode()
        scope["path"] = unquote(path.decode("latin-1"))
        scope["raw_path"] = path
        scope["query_string"] = query
        scope["headers"] = request.headers
        self._body_delivered = self._finished = False
        self._body_deadline = 0.0
        try:
            await self._server.app(scope, self._receive, self._send)
        except (BadRequest, ClientGone):
            raise
        except Exception:
            log.exception("Unexpected error on %s %r", scope["method"], scope["path"])
        if not self._finished:
            await self._refuse(500, "Internal error. The service's log has the details.")
        return self._finished and request.keep_alive

    async def _receive(self) -> Message:
        request = self._request
        if self._body_delivered or self._finished:
            if not self._finished:
                await trio.sleep_forever()
            return {"type": "http.disconnect"}
        while not (request.body or request.complete):
            if request.expects_continue and not self._started:
                request.expects_continue = False
                await self._channel.send(b"HTTP/1.1 100 Continue\r\n\r\n", self._server.options.write_timeout)
            if not self._body_deadline:
                self._body_deadline = trio.current_time() + self._server.options.body_timeout
            await self._read_more(self._body_deadline)
        body = b"".join(request.body)
        request.body.clear()
        self._body_delivered = request.complete
        return {"type": "http.request", "body": body, "more_body": not request.complete}

    async def _send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._head = self._build_head(message["status"], message.get("headers", ()))
            return
        data = b"" if self._bodiless else message.get("body", b"")
        last = not message.get("more_body")
        if self._chunked:
            if data:
                data = b"%x\r\n%b\r\n" % (len(data), data)
            if last:
                data += b"0\r\n\r\n"
        if not self._started:
            self._started = True
            data = self._head + data
        if data:
            try:
                await self._channel.send(data, self._server.options.write_timeout)
            except OSError as error:
                raise ClientGone from error
        self._finished = last

    def _build_head(self, status: int, headers: list[tuple[bytes, bytes]]) -> bytes:
        request = self._request
        lines = [_status_and_date(status, int(time.time())), *map(b": ".join, headers)]
        head = b"\r\n".join(lines)
        if not head.count(b"\n") == head.count(b"\r") == len(lines):
            raise ValueError("a response header holds a line break")
        self._bodiless = request.method == b"HEAD" or status in (204, 304)
        sized = self._bodiless or b"\ncontent-length:" in head.lower()
        self._chunked = not sized and request.version == "1.1"
        if self._chunked:
            head += b"\r\ntransfer-encoding: chunked"
        if self._server.draining or not (request.complete and request.keep_alive):
            request.keep_alive = False
            head += b"\r\nconnection: close"
        return head + b"\r\n\r\n"

    async def _refuse(self, status: int, text: str) -> None:
        """Answer in the app's place. An answer already begun is left visibly unfinished."""
        if not self._started:
            body = text.encode() + b"\n"
            answer = b"%b\r\ncontent-type: text/plain\r\ncontent-length: %d\r\nconnection: close\r\n\r\n%b"
            opening = _status_and_date(status, int(time.time()))
            await self._channel.send(answer % (opening, len(body), body), self._server.options.write_timeout)
