"""Kept-alive connections to one server, for requests whose answers are read piece by piece."""

import errno
import functools
import math
import os
import socket
import ssl
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from urllib.parse import urlsplit

import httptools
import trio

from llmflow.wire.channel import Channel
from llmflow.wire.watch import READ_SIZE, Watch

# vLLM closes an idle connection after 5 s.
MAX_IDLE = 4.0


class Stale(ConnectionError):
    """A reused connection ended before any of the answer. The server may be fine: try a new one."""


class Connection:
    """One exchange at a time: `send`, `flush` any `backlog`, then `read` until `complete`.

    Every failure is an `OSError`.
    """

    def __init__(self, channel: Channel) -> None:
        self.status = 0  # until the whole head has arrived
        self.complete = False
        self.reusable = False
        self.idle_since = 0.0
        self.backlog = channel.backlog
        self._channel = channel
        self._headers: dict[bytes, bytes] = {}
        self._body: list[bytes] = []
        self._maybe_stale = False
        # The parser calls these without entering the interpreter.
        self.on_header, self.on_body = self._headers.__setitem__, self._body.append
        self._parser = httptools.HttpResponseParser(self)

    def send(self, head: bytes, body: bytes) -> None:
        if len(body) <= READ_SIZE:
            self._channel.write(head + body)
        else:
            self.backlog.extend([head, body])
        self._maybe_stale = self.reusable
        self.status = 0
        self._headers.clear()
        self.complete = self.reusable = False

    async def flush(self, patience: float) -> None:
        try:
            await self._channel.flush(patience)
        except OSError as error:
            raise self._diagnose(error) from None

    async def read(self, deadline: float) -> bytes:
        """The body bytes that one read brings, which may be none. `TimeoutError` does no harm."""
        try:
            return self._parse(await self._channel.receive(deadline))
        except OSError as error:
            raise self._diagnose(error) from None

    async def pump(self, consume: Callable[[bytes, float], bool], deadline: float) -> None:
        """Like calling `read` for as long as `consume` returns True, and far cheaper. It is also given the time."""
        await self._channel.pump(lambda data, now: consume(self._parse(data), now), deadline)

    def header(self, name: bytes) -> bytes:
        """Empty if the answer has none of that lower-case name."""
        if name in self._headers:
            return self._headers[name]
        return next((value for spelled, value in self._headers.items() if spelled.lower() == name), b"")

    def close(self) -> None:
        self.reusable = False
        self._channel.close()

    def _parse(self, data: memoryview) -> bytes:
        if not data:
            return self._at_end_of_stream()
        self._maybe_stale = False
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            raise ConnectionError(f"the answer is not valid HTTP ({error})") from None
        body = b"".join(self._body)
        self._body.clear()
        return body

    def _at_end_of_stream(self) -> bytes:
        if not self.status or self.header(b"content-length") or self.header(b"transfer-encoding"):
            raise ConnectionError("the connection was closed before the answer ended")
        self.complete = True
        return b""

    def _diagnose(self, error: OSError) -> OSError:
        ours = isinstance(error, TimeoutError) or self._channel.closed
        return Stale(str(error)) if self._maybe_stale and not ours else error

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        self.status = status if status >= 200 else 0

    def on_message_complete(self) -> None:
        if self.status:
            self.complete = True
            self.reusable = self._parser.should_keep_alive()


@functools.cache
def system_trust() -> ssl.SSLContext:
    """Shared, because loading the certificate authorities takes tens of milliseconds."""
    return ssl.create_default_context()


class ConnectionPool:
    def __init__(self, url: str, watch: Watch, tls: ssl.SSLContext | None = None) -> None:
        parts = urlsplit(url)
        secure = parts.scheme == "https"
        self._host = parts.hostname or ""
        self._port = parts.port or (443 if secure else 80)
        self._tls = (tls or system_trust()) if secure else None
        self._family: int | None = None  # for a name
        with suppress(socket.gaierror):
            self._family = socket.getaddrinfo(self._host, None, flags=socket.AI_NUMERICHOST)[0][0]
        self._watch = watch
        self._idle: deque[Connection] = deque()
        self.closed = False

    def reuse(self, now: float) -> Connection | None:
        """The connection that has been idle the shortest, unless the server may be about to close it."""
        if self._idle and now - self._idle[-1].idle_since < MAX_IDLE:
            return self._idle.pop()
        return None

    async def connect(self, timeout: float) -> Connection:
        deadline = trio.current_time() + timeout
        channel = Channel(await self._open_socket(deadline, timeout), self._watch)
        try:
            if self._tls:
                await channel.start_tls(self._tls, deadline, self._host)
        except BaseException:
            channel.close()
            raise
        return Connection(channel)

    async def _open_socket(self, deadline: float, timeout: float) -> socket.socket:
        with trio.move_on_at(deadline):
            if self._family is None:
                return socket.socket(fileno=(await trio.open_tcp_stream(self._host, self._port)).socket.detach())
            # An owner's request waits for this after each reclaim, and a number needs no look-up and no racing.
            connecting = socket.socket(self._family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            try:
                if (failure := connecting.connect_ex((self._host, self._port))) == errno.EINPROGRESS:
                    await trio.lowlevel.wait_writable(connecting)
                    failure = connecting.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
                if failure:
                    raise OSError(failure, os.strerror(failure))
            except BaseException:
                connecting.close()
                raise
            return connecting
        raise TimeoutError(f"no connection within {timeout:g} s")

    def give_back(self, connection: Connection, now: float) -> None:
        """Closing an unfinished exchange is what tells the server to stop working on it."""
        if connection.reusable and not self.closed:
            connection.idle_since = now
            self._idle.append(connection)
        else:
            connection.close()

    async def keep_ready(self, count: int, timeout: float) -> None:
        """Open connections until that many are idle, for requests that must not wait for one."""
        self.prune(trio.current_time())
        for _ in range(count - len(self._idle)):
            connection = await self.connect(timeout)
            connection.reusable = True
            self.give_back(connection, trio.current_time())

    def prune(self, now: float) -> None:
        while self._idle and now - self._idle[0].idle_since >= MAX_IDLE:
            self._idle.popleft().close()

    def close(self) -> None:
        """Exchanges under way go on, and their connections are closed when they are given back."""
        self.closed = True
        self.prune(math.inf)
