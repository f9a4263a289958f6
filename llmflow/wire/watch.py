"""What would cost a task or a cancel scope for each connection, done once for all of them.

Deadlines are swept, so setting one is an assignment, and one fires up to `TICK` seconds late. Streams are
pumped, by callbacks: waking a task, or the process, costs more than relaying a token. A crowd of them is
served once in each `PACE`.
"""

import math
import select
from collections.abc import Callable
from typing import Protocol

import trio
from trio.lowlevel import ParkingLot, wait_readable

TICK = 0.1
PACE = 0.001
CROWD = 16
READ_SIZE = 256 * 1024


class Watched(Protocol):
    fd: int
    deadline: float

    def interrupt(self) -> None: ...


class Watch:
    def __init__(self) -> None:
        self.buffer = memoryview(bytearray(READ_SIZE))
        self._channels: dict[int, Watched] = {}
        self._on_hang_up: dict[int, Callable[[], None]] = {}
        self._on_readable: dict[int, Callable[[float], None]] = {}
        self._hang_ups = select.epoll()
        self._pumped = select.epoll()
        self._occupied = ParkingLot()

    def add(self, channel: Watched) -> None:
        self._channels[channel.fd] = channel
        self._occupied.unpark()

    def remove(self, channel: Watched) -> None:
        """Call it before closing the socket."""
        del self._channels[channel.fd]
        self.stop_pumping(channel)
        if self._on_hang_up.pop(channel.fd, None):
            self._hang_ups.unregister(channel.fd)

    def report_hang_up(self, channel: Watched, callback: Callable[[], None]) -> None:
        self._hang_ups.register(channel.fd, select.EPOLLRDHUP | select.EPOLLONESHOT)
        self._on_hang_up[channel.fd] = callback

    def start_pumping(self, channel: Watched, on_readable: Callable[[float], None]) -> None:
        """`on_readable` is given the time, and must not raise."""
        self._pumped.register(channel.fd, select.EPOLLIN)
        self._on_readable[channel.fd] = on_readable

    def stop_pumping(self, channel: Watched) -> None:
        if self._on_readable.pop(channel.fd, None):
            self._pumped.unregister(channel.fd)

    async def run(self) -> None:
        with self._hang_ups, self._pumped:
            try:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._expire_deadlines)
                    nursery.start_soon(self._report_hang_ups)
                    nursery.start_soon(self._pump)
            finally:
                self._on_hang_up.clear()
                self._on_readable.clear()

    async def _expire_deadlines(self) -> None:
        while True:
            if not self._channels:
                await self._occupied.park()
            await trio.sleep(TICK)
            now = trio.current_time()
            for channel in [channel for channel in self._channels.values() if channel.deadline <= now]:
                channel.deadline = math.inf
                channel.interrupt()

    async def _report_hang_ups(self) -> None:
        while True:
            await wait_readable(self._hang_ups.fileno())
            for fd, _ in self._hang_ups.poll(0):
                self._on_hang_up[fd]()

    async def _pump(self) -> None:
        while True:
            await wait_readable(self._pumped.fileno())
            now = trio.current_time()
            for fd, _ in self._pumped.poll(0):
                if on_readable := self._on_readable.get(fd):  # an earlier callback may have closed it
                    on_readable(now)
            if len(self._on_readable) >= CROWD:
                await trio.sleep(PACE)
