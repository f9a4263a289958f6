"""Reads one source's jobs again and again, for all who need them. It keeps the last good listing."""

import logging
import math
import time
from collections import Counter
from collections.abc import Collection

import trio

from llmflow.cluster.reading import Reader
from llmflow.cluster.sources.source import Listing, SlurmError, Source

log = logging.getLogger(__name__)

SHORTEST_PAUSE = 1.0
ADDRESS_LIFE = 60


def _read(source: Source, users: frozenset[str], earlier: Listing | None) -> Listing:
    return source.listing(users | {source.caller() or ""}, earlier)


class Poller:
    def __init__(self, source: Source, reader: Reader) -> None:
        self.source = source
        self.listing: Listing | None = None
        self.polled_at = -math.inf  # when the poll that gave it began
        self.succeeded_at = 0.0  # seconds since 1970
        self.failure = ""
        self.outcomes = Counter({"ok": 0, "error": 0})
        self._reader = reader
        self._users: frozenset[str] = frozenset()
        self._interval = self._stale_after = math.inf
        self._earlier: Listing | None = None
        self._hurried, self._polled = trio.Event(), trio.Event()
        self._addresses: dict[str, tuple[str, float]] = {}

    def configure(self, users: Collection[str], interval: float, stale_after: float) -> None:
        self._users, self._interval, self._stale_after, self._earlier = frozenset(users), interval, stale_after, None

    def hurry(self) -> None:
        self._hurried.set()

    async def next_poll(self) -> None:
        await self._polled.wait()

    async def fresh_listing(self) -> Listing:
        """One that was begun after this call."""
        asked_at, failures = trio.current_time(), self.outcomes["error"]
        while not self.listing or self.polled_at < asked_at:
            self.hurry()
            await self.next_poll()
            if self.outcomes["error"] > failures:
                raise SlurmError(self.failure)
        return self.listing

    async def address(self, node: str) -> str:
        """Slurm's NodeAddr, since a node's name need not resolve."""
        address, known_until = self._addresses.get(node, ("", -math.inf))
        if trio.current_time() >= known_until:
            address = await self._reader.call(self.source.address, node)
            self._addresses[node] = address, trio.current_time() + ADDRESS_LIFE
        return address

    async def run(self) -> None:
        stale, first_at = False, trio.current_time()
        while True:
            self._hurried, started_at = trio.Event(), trio.current_time()
            try:
                listing = await self._reader.call(_read, self.source, self._users, self._earlier)
            except SlurmError as error:
                self.outcomes["error"] += 1
                if str(error) != self.failure:
                    log.warning("Slurm's jobs cannot be read, so the instances stay as they are. %s", error)
                if not stale and (stale := started_at - max(self.polled_at, first_at) > self._stale_after):
                    log.error("No instance is admitted until Slurm's jobs can be read again. %s", error)
                self.failure = str(error)
            else:
                self.outcomes["ok"] += 1
                if self.failure:
                    log.info("Slurm's jobs can be read again.")
                self.listing = self._earlier = listing
                self.polled_at, self.succeeded_at, self.failure, stale = started_at, time.time(), "", False
            polled, self._polled = self._polled, trio.Event()
            polled.set()
            # However hurried, Slurm gets as long a rest as the poll took.
            rest = max(min(SHORTEST_PAUSE, self._interval), trio.current_time() - started_at)
            await trio.sleep(rest)
            with trio.move_on_after(max(0, self._interval - rest)):
                await self._hurried.wait()
