"""Bytes in, requests out: httptools, plus the limits and the checks of RFC 9112 that it leaves to us."""

from collections import deque

import httptools
import msgspec


class BadRequest(Exception):
    """The bytes are not one unambiguous request. The connection cannot be used again."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class Incoming(msgspec.Struct, gc=False):
    """A request whose body may still be arriving. Header names are in lower case."""

    method: bytes
    path: bytes  # as it was sent, still percent-encoded
    query: bytes
    version: str
    fields: list[tuple[bytes, bytes]]
    headers: dict[bytes, bytes]  # the last field of each name
    keep_alive: bool
    body: list[bytes] = []  # the pieces that nobody has taken yet
    complete: bool = False


class RequestReader:
    """Parses one connection. A request joins `ready` as soon as its head is whole."""

    _current: Incoming

    def __init__(self, max_head_bytes: int) -> None:
        self.ready: deque[Incoming] = deque()
        self.failure: BadRequest | None = None
        self._max_head_bytes = max_head_bytes
        self._parser = httptools.HttpRequestParser(self)
        self._target = b""
        self._fields: list[tuple[bytes, bytes]] = []
        self._bytes_without_progress = 0
        self._speaks_1_1 = False

    def feed(self, data: bytes | memoryview) -> None:
        """Sets `failure` rather than raising, since the requests before a bad one are still answered."""
        self._bytes_without_progress += len(data)
        while data and not self.failure:
            try:
                self._parser.feed_data(data)
                break
            except httptools.HttpParserUpgrade as upgrade:
                data = self._decline_upgrade() + data[upgrade.args[0] :]
            except httptools.HttpParserError as error:
                cause = error.__context__
                self.failure = cause if isinstance(cause, BadRequest) else BadRequest(400, str(error))
        # httptools gathers a header or a trailer in memory before it tells us of it.
        if self._bytes_without_progress > self._max_head_bytes:
            self.failure = self._too_large()

    def _decline_upgrade(self) -> bytes:
        """Java's client and `curl --http2` offer HTTP/2, and httptools skips the body of such a request.

        Returns the same head without the offer, for a new parser.
        """
        request = self.ready.pop()
        if request.method == b"CONNECT":
            self.failure = BadRequest(405, "This is not a proxy")
        self._parser = httptools.HttpRequestParser(self)
        headers = b"".join(b"%b: %b\r\n" % field for field in request.fields if field[0] != b"upgrade")
        line = b"%b %b?%b HTTP/%b" % (request.method, request.path, request.query, request.version.encode())
        return b"%b\r\n%b\r\n" % (line, headers)

    def _too_large(self) -> BadRequest:
        return BadRequest(431, f"The request's headers exceed {self._max_head_bytes} bytes")

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self._fields.append((name.lower(), value.rstrip()))

    def on_headers_complete(self) -> None:
        parser, fields = self._parser, self._fields
        path, _, query = self._target.partition(b"?")
        headers, keep_alive = dict(fields), parser.should_keep_alive()
        request = Incoming(parser.get_method(), path, query, "1.1", fields, headers, keep_alive)
        if not (
            self._speaks_1_1  # asking the parser again is slow
            and keep_alive
            and path[:1] == b"/"
            and len(headers) == len(fields)
            and b"host" in headers
            and b"transfer-encoding" not in headers
            and self._bytes_without_progress <= self._max_head_bytes
        ):
            self._check_unusual(request)
        self._current = request
        self._target = b""
        self._fields = []
        self._bytes_without_progress = 0
        self.ready.append(request)

    def _check_unusual(self, request: Incoming) -> None:
        if len(self._target) + sum(len(name) + len(value) + 4 for name, value in request.fields) > self._max_head_bytes:
            raise self._too_large()
        request.version = self._parser.get_http_version()
        self._speaks_1_1 = request.version == "1.1"
        if request.version == "1.0":
            request.keep_alive = False
        elif request.version != "1.1":
            raise BadRequest(505, "Only HTTP/1.1 and HTTP/1.0 are spoken here")
        elif b"host" not in request.headers:
            raise BadRequest(400, "The Host header is missing")
        names = [name for name, _ in request.fields]
        if names.count(b"host") > 1 or names.count(b"transfer-encoding") > 1:
            raise BadRequest(400, "Host or Transfer-Encoding is given twice")
        coding = request.headers.get(b"transfer-encoding")
        if coding is not None and (coding.lower() != b"chunked" or request.version == "1.0"):
            raise BadRequest(400, "The only Transfer-Encoding accepted is chunked, in HTTP/1.1")
        if request.path[:1] not in (b"/", b"*") and request.method != b"CONNECT":
            try:
                request.path = httptools.parse_url(request.path).path or b"/"
            except httptools.HttpParserInvalidURLError:
                raise BadRequest(400, "Its target is not a URL") from None

    def on_body(self, part: bytes) -> None:
        self._bytes_without_progress = 0
        self._current.body.append(part)

    def on_message_complete(self) -> None:
        self._current.complete = True
        if self._fields:  # trailers, which must not pass for the next request's headers
            self._fields = []
            self._bytes_without_progress = 0
