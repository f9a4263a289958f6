"""A non-blocking socket, plain or TLS, that writes at once and waits only when it must."""

import math
import socket
import ssl
from collections import deque
from collections.abc import Awaitable, Callable

import trio
from trio.lowlevel import ParkingLot, notify_closing, wait_readable, wait_writable

from llmflow.wire.watch import Watch


class Channel:
    """One connection, used by one task. Any task may close it.

    Its methods raise `TimeoutError` at their deadline, after which a read may be tried again, and
    another `OSError` once the connection is broken or closed.
    """

    __slots__ = (
        "_pump_failure",
        "_pump_stopped",
        "_secure",
        "_socket",
        "_watch",
        "backlog",
        "closed",
        "deadline",
        "fd",
    )

    def __init__(self, connected: socket.socket, watch: Watch) -> None:
        connected.setblocking(False)
        if connected.family != socket.AF_UNIX:
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = connected
        self._secure = False
        self._watch = watch
        self.fd = connected.fileno()
        self.deadline = math.inf  # of the latest wait
        self.closed = False
        self.backlog: deque[bytes | memoryview] = deque()
        self._pump_stopped = ParkingLot()
        self._pump_failure: Exception | None = None
        watch.add(self)

    async def start_tls(self, context: ssl.SSLContext, deadline: float, hostname: str | None = None) -> None:
        """Shake hands as the client of `hostname`, or as the server when there is none."""
        self._socket = tls = context.wrap_socket(
            self._socket, server_side=hostname is None, server_hostname=hostname, do_handshake_on_connect=False
        )
        self._secure = True
        while True:
            try:
                return tls.do_handshake()
            except ssl.SSLWantReadError:
                await self._wait(wait_readable, deadline)
            except ssl.SSLWantWriteError:
                await self._wait(wait_writable, deadline)

    async def receive(self, deadline: float) -> memoryview:
        """What has arrived, or nothing at the end of the stream. Valid only until the next checkpoint."""
        buffer = self._watch.buffer  # it holds a whole TLS record, so OpenSSL keeps nothing back
        while not self.closed:  # the descriptor's number may be another connection's by now
            self.deadline = deadline
            try:
                await wait_readable(self.fd)
                return buffer[: self._socket.recv_into(buffer)]
            except (BlockingIOError, ssl.SSLWantReadError):
                pass
            except ssl.SSLWantWriteError:
                await self._wait(wait_writable, deadline)
            except trio.ClosedResourceError:
                break
        raise self._interruption()

    async def pump(self, consume: Callable[[memoryview, float], bool], deadline: float) -> None:
        """Give `consume` what `receive` would return, and the time, for as long as it returns True.

        It is called from the watch's task, and what it raises is raised here.
        """
        if self.closed:
            raise self._interruption()
        buffer, read, secure = self._watch.buffer, self._socket.recv_into, self._secure

        def on_readable(now: float) -> None:
            try:
                while consume(buffer[: read(buffer)], now):
                    if not secure:  # TLS yields one record a read
                        return
                self._stop_pump(None)
            except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
                pass
            except Exception as error:
                self._stop_pump(error)

        self.deadline = deadline
        self._watch.start_pumping(self, on_readable)
        try:
            await self._pump_stopped.park()
        finally:
            if not self.closed:
                self._watch.stop_pumping(self)
        failure, self._pump_failure = self._pump_failure, None
        if failure:
            raise failure

    def write(self, data: bytes | memoryview) -> None:
        """Never waits or fails. What cannot be sent now joins `backlog`, which is then for `flush`."""
        if not self.backlog:
            try:
                sent = self._socket.send(data)
            except OSError:
                pass
            else:
                if sent == len(data):
                    return
                data = memoryview(data)[sent:]
        self.backlog.append(data)

    async def flush(self, patience: float) -> None:
        """The peer has `patience` seconds at a time to take some more."""
        ready = wait_writable
        while self.backlog:
            await self._wait(ready, trio.current_time() + patience)
            ready = wait_writable
            try:
                while self.backlog and (sent := self._socket.send(self.backlog[0])) == len(self.backlog[0]):
                    self.backlog.popleft()
                if self.backlog:
                    self.backlog[0] = memoryview(self.backlog[0])[sent:]
            except (BlockingIOError, ssl.SSLWantWriteError):
                pass
            except ssl.SSLWantReadError:
                ready = wait_readable

    async def linger(self, deadline: float) -> None:
        """Stop writing and discard what still comes: closing on unread data would destroy our answer."""
        self._socket.shutdown(socket.SHUT_WR)
        while trio.current_time() < deadline and await self.receive(deadline):
            pass

    def interrupt(self) -> None:
        """End the current wait, if there is one, with an error."""
        notify_closing(self.fd)  # leaves the socket open
        if self._pump_stopped:
            self._stop_pump(self._interruption())

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self.interrupt()
            self._watch.remove(self)
            self._socket.close()

    async def _wait(self, ready: Callable[[int], Awaitable[None]], deadline: float) -> None:
        if not self.closed:
            self.deadline = deadline
            try:
                return await ready(self.fd)
            except trio.ClosedResourceError:
                pass
        raise self._interruption()

    def _interruption(self) -> OSError:
        return ConnectionAbortedError("the connection was closed") if self.closed else TimeoutError("timed out")

    def _stop_pump(self, failure: Exception | None) -> None:
        self._watch.stop_pumping(self)
        self._pump_failure = failure
        self._pump_stopped.unpark()
