"""Non-blocking sockets, plain or TLS, whose deadlines and hang-ups one task watches for all of them.

Setting a deadline is one assignment, so it can be done for every token. The price is precision:
a deadline fires up to `TICK` seconds late.
"""

import math
import select
import socket
import ssl
from collections.abc import Awaitable, Callable

import trio
from trio.lowlevel import notify_closing, wait_readable, wait_writable

TICK = 0.1
READ_SIZE = 256 * 1024


class Watch:
    """Expires the deadlines of its channels and reports the peers that hang up."""

    def __init__(self) -> None:
        self.channels: dict[int, Channel] = {}
        self.buffer = memoryview(bytearray(READ_SIZE))
        self._hang_ups = select.epoll()
        self._on_hang_up: dict[int, Callable[[], None]] = {}
        self._occupied = trio.lowlevel.ParkingLot()

    def add(self, channel: "Channel") -> None:
        self.channels[channel.fd] = channel
        self._occupied.unpark()

    def remove(self, channel: "Channel") -> None:
        del self.channels[channel.fd]
        if self._on_hang_up.pop(channel.fd, None):
            self._hang_ups.unregister(channel.fd)

    def report_hang_up(self, channel: "Channel", callback: Callable[[], None]) -> None:
        self._hang_ups.register(channel.fd, select.EPOLLRDHUP | select.EPOLLONESHOT)
        self._on_hang_up[channel.fd] = callback

    async def run(self) -> None:
        try:
            while True:
                if not self.channels:
                    await self._occupied.park()
                with trio.move_on_after(TICK):
                    while True:
                        await wait_readable(self._hang_ups.fileno())
                        for fd, _ in self._hang_ups.poll(0):
                            self._on_hang_up[fd]()
                now = trio.current_time()
                for channel in [channel for channel in self.channels.values() if channel.deadline <= now]:
                    channel.deadline = math.inf
                    notify_closing(channel.fd)  # wakes the waiter, and leaves the socket open
        finally:
            self._on_hang_up.clear()
            self._hang_ups.close()


class Channel:
    """One connection, used by one task. Any task may close it.

    Its methods raise `TimeoutError` at their deadline, after which a read may be tried again, and
    another `OSError` once the connection is broken or closed.
    """

    __slots__ = ("_socket", "_tls", "_watch", "closed", "deadline", "fd")

    def __init__(self, connected: socket.socket, watch: Watch) -> None:
        connected.setblocking(False)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = connected
        self._tls: ssl.SSLSocket | None = None
        self._watch = watch
        self.fd = connected.fileno()
        self.deadline = math.inf
        self.closed = False
        watch.add(self)

    async def start_tls(self, context: ssl.SSLContext, deadline: float, hostname: str | None = None) -> None:
        """Shake hands as the client of `hostname`, or as the server when there is none."""
        self._socket = self._tls = context.wrap_socket(
            self._socket,
            server_side=hostname is None,
            server_hostname=hostname,
            do_handshake_on_connect=False,
        )
        while True:
            try:
                return self._tls.do_handshake()
            except ssl.SSLWantReadError:
                await self._wait(wait_readable, deadline)
            except ssl.SSLWantWriteError:
                await self._wait(wait_writable, deadline)

    async def receive(self, deadline: float) -> memoryview:
        """What has arrived, or nothing at the end of the stream. Valid only until the next checkpoint."""
        buffer = self._watch.buffer
        ready = wait_readable
        while True:
            if self._tls is None or not self._tls.pending():
                await self._wait(ready, deadline)
            try:
                return buffer[: self._socket.recv_into(buffer)]
            except (BlockingIOError, ssl.SSLWantReadError):
                ready = wait_readable
            except ssl.SSLWantWriteError:
                ready = wait_writable

    async def send(self, data: bytes | memoryview, patience: float) -> None:
        """Write it all. Waits only when the peer is behind, and for `patience` seconds at a time."""
        while True:
            ready = wait_writable
            try:
                sent = self._socket.send(data)
            except (BlockingIOError, ssl.SSLWantWriteError):
                pass
            except ssl.SSLWantReadError:
                ready = wait_readable
            else:
                if sent == len(data):
                    return
                data = memoryview(data)[sent:]
            await self._wait(ready, trio.current_time() + patience)

    async def linger(self, deadline: float) -> None:
        """Stop writing and discard what still comes: closing on unread data would destroy our answer."""
        self._socket.shutdown(socket.SHUT_WR)
        self._tls = None  # shutdown() leaves the bare socket
        while await self.receive(deadline):
            pass

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._watch.remove(self)
            notify_closing(self.fd)
            self._socket.close()

    async def _wait(self, ready: Callable[[int], Awaitable[None]], deadline: float) -> None:
        if self.closed:  # the descriptor's number may be another connection's by now
            raise ConnectionAbortedError("the connection was closed")
        self.deadline = deadline
        try:
            await ready(self.fd)
        except trio.ClosedResourceError:
            if self.closed:
                raise ConnectionAbortedError("the connection was closed") from None
            raise TimeoutError("timed out") from None
        finally:
            self.deadline = math.inf
