"""Bytes in, requests out: httptools, plus the limits and the checks of RFC 9112 that it leaves to us."""

from collections import deque

import httptools


class BadRequest(Exception):
    """The bytes are not one unambiguous request. The connection cannot be used again."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class Incoming:
    """A request whose body may still be arriving."""

    __slots__ = (
        "body",
        "complete",
        "expects_continue",
        "headers",
        "keep_alive",
        "method",
        "target",
        "version",
    )

    method: bytes
    version: str
    keep_alive: bool
    expects_continue: bool

    def __init__(self) -> None:
        self.target = b""
        self.headers: list[tuple[bytes, bytes]] = []
        self.body: list[bytes] = []
        self.complete = False


class RequestReader:
    """Parses one connection. A request joins `ready` as soon as its head is whole."""

    def __init__(self, max_head_bytes: int) -> None:
        self.ready: deque[Incoming] = deque()
        self.failure: BadRequest | None = None
        self._max_head_bytes = max_head_bytes
        self._parser = httptools.HttpRequestParser(self)
        self._current = Incoming()
        self._in_head = True
        self._head_bytes = 0
        self._bytes_without_progress = 0

    def feed(self, data: bytes | memoryview) -> None:
        """Sets `failure` rather than raising, since the requests before a bad one are still answered."""
        self._bytes_without_progress += len(data)
        try:
            while offset := self._parse(data):
                data = self._without_upgrade() + data[offset:]
        except httptools.HttpParserError as error:
            cause = error.__context__
            self.failure = cause if isinstance(cause, BadRequest) else BadRequest(400, str(error))
        # httptools gathers a header or a trailer in memory before it tells us of it.
        if self._bytes_without_progress > self._max_head_bytes:
            self.failure = self._too_large()

    def _parse(self, data: bytes | memoryview) -> int:
        """Returns where the parser stopped for an offer to change protocol, or 0."""
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            return int(upgrade.args[0])
        return 0

    def _without_upgrade(self) -> bytes:
        """Java's client and `curl --http2` offer HTTP/2, and httptools skips the body of such a request.

        We decline the offer, by giving a new parser the same head without it.
        """
        request = self.ready.pop()
        self._parser = httptools.HttpRequestParser(self)
        headers = b"".join(b"%b: %b\r\n" % header for header in request.headers if header[0] != b"upgrade")
        return b"%b %b HTTP/%b\r\n%b\r\n" % (
            request.method,
            request.target,
            request.version.encode(),
            headers,
        )

    def _too_large(self) -> BadRequest:
        return BadRequest(431, f"The request's headers exceed {self._max_head_bytes} bytes")

    def on_url(self, part: bytes) -> None:
        self._current.target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self._head_bytes += len(name) + len(value) + 4
        if self._in_head:  # a trailer must not pass for a header
            self._current.headers.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        request, parser = self._current, self._parser
        request.method = parser.get_method()
        request.version = version = parser.get_http_version()
        request.keep_alive = version == "1.1" and parser.should_keep_alive()
        if self._head_bytes + len(request.target) > self._max_head_bytes:
            raise self._too_large()
        if version not in ("1.1", "1.0"):
            raise BadRequest(505, "Only HTTP/1.1 and HTTP/1.0 are spoken here")
        if request.method == b"CONNECT":
            raise BadRequest(405, "This is not a proxy")
        named = dict(request.headers)
        if len(named) < len(request.headers):
            names = [name for name, _ in request.headers]
            if names.count(b"host") > 1 or names.count(b"transfer-encoding") > 1:
                raise BadRequest(400, "Host or Transfer-Encoding is given twice")
        if version == "1.1" and b"host" not in named:
            raise BadRequest(400, "The Host header is missing")
        coding = named.get(b"transfer-encoding")
        if coding is not None and (coding.lower() != b"chunked" or version == "1.0"):
            raise BadRequest(400, "The only Transfer-Encoding accepted is chunked, in HTTP/1.1")
        request.expects_continue = version == "1.1" and named.get(b"expect", b"").lower() == b"100-continue"
        self._in_head = False
        self._bytes_without_progress = 0
        self.ready.append(request)

    def on_body(self, part: bytes) -> None:
        self._bytes_without_progress = 0
        self._current.body.append(part)

    def on_message_complete(self) -> None:
        self._current.complete = True
        self._current = Incoming()
        self._in_head = True
        self._head_bytes = self._bytes_without_progress = 0
