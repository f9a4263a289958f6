"""Kept-alive connections to one server, for requests whose answers are read piece by piece."""

import functools
import math
import socket
import ssl
from collections import deque
from collections.abc import Sequence
from urllib.parse import urlsplit

import httptools
import trio

from llmflow.wire.channel import READ_SIZE, Channel, Watch

# vLLM closes an idle connection after 5 s.
MAX_IDLE = 4.0


class Stale(ConnectionError):
    """A reused connection ended before any of the answer. The server may be fine: try a new one."""


class Connection:
    """One exchange at a time: `send`, then `read` until `complete`. Every failure is an `OSError`."""

    def __init__(self, channel: Channel) -> None:
        self.status = 0  # until the whole head has arrived
        self.headers: dict[bytes, bytes] = {}
        self.complete = False
        self.reusable = False
        self.idle_since = 0.0
        self._channel = channel
        self._parser = httptools.HttpResponseParser(self)
        self._body: list[bytes] = []
        self._maybe_stale = False

    async def send(self, pieces: Sequence[bytes | memoryview], patience: float) -> None:
        self._maybe_stale = self.reusable
        self.status = 0
        self.headers = {}
        self.complete = self.reusable = False
        if sum(map(len, pieces)) <= READ_SIZE:
            pieces = [b"".join(pieces)]
        try:
            for piece in pieces:
                await self._channel.send(piece, patience)
        except OSError as error:
            raise self._diagnose(error) from None

    async def read(self, deadline: float) -> bytes:
        """The body bytes that one read brings, which may be none. `TimeoutError` does no harm."""
        try:
            data = await self._channel.receive(deadline)
            if not data:
                return self._at_end_of_stream()
        except OSError as error:
            raise self._diagnose(error) from None
        self._maybe_stale = False
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            raise ConnectionError(f"the answer is not valid HTTP ({error})") from None
        body = b"".join(self._body)
        self._body.clear()
        return body

    def close(self) -> None:
        self.reusable = False
        self._channel.close()

    def _at_end_of_stream(self) -> bytes:
        if not self.status or b"content-length" in self.headers or b"transfer-encoding" in self.headers:
            raise ConnectionError("the connection was closed before the answer ended")
        self.complete = True
        return b""

    def _diagnose(self, error: OSError) -> OSError:
        ours = isinstance(error, TimeoutError) or self._channel.closed
        return Stale(str(error)) if self._maybe_stale and not ours else error

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        self.status = status if status >= 200 else 0

    def on_body(self, part: bytes) -> None:
        self._body.append(part)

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
        with trio.move_on_at(deadline) as waiting:
            stream = await trio.open_tcp_stream(self._host, self._port)
        if waiting.cancelled_caught:
            raise TimeoutError(f"no connection within {timeout:g} s")
        channel = Channel(socket.socket(fileno=stream.socket.detach()), self._watch)
        try:
            if self._tls:
                await channel.start_tls(self._tls, deadline, self._host)
        except BaseException:
            channel.close()
            raise
        return Connection(channel)

    def give_back(self, connection: Connection, now: float) -> None:
        """Closing an unfinished exchange is what tells the server to stop working on it."""
        if connection.reusable and not self.closed:
            connection.idle_since = now
            self._idle.append(connection)
        else:
            connection.close()

    def prune(self, now: float) -> None:
        while self._idle and now - self._idle[0].idle_since >= MAX_IDLE:
            self._idle.popleft().close()

    def close(self) -> None:
        """Exchanges under way go on, and their connections are closed when they are given back."""
        self.closed = True
        self.prune(math.inf)
