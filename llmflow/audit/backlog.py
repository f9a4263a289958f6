"""Events that have no transaction of their own to join, on their way to the chain."""

import logging
from datetime import UTC, datetime
from functools import partial

import trio

from llmflow.audit import chain
from llmflow.audit.chain import Link
from llmflow.audit.events import Event, encode_event
from llmflow.store.database import Connection, Database

log = logging.getLogger(__name__)

MAX_BYTES = 16 << 20
TIMEOUT = 10


class Backlog:
    """Bounded in bytes. When it is full new events are dropped, and later an entry says how many."""

    def __init__(self, database: Database) -> None:
        self.dropped = 0
        self._database = database
        self._waiting: list[bytes] = []
        self._bytes = 0
        self._unreported = 0
        self._arrival = trio.Event()
        self._writing = trio.Lock()
        self._batch: list[bytes] = []  # the first of those waiting, unchanged until they are known to be stored
        self._attempts: list[Link] = []

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, event: Event) -> None:
        encoded = encode_event(event, datetime.now(UTC))
        if self._bytes + len(encoded) <= MAX_BYTES:
            self._keep(encoded)
            return
        if not self._unreported:
            log.error("Audit events are being dropped: %d are waiting for PostgreSQL.", len(self))
        self.dropped += 1
        self._unreported += 1

    async def wait(self) -> None:
        while not self._waiting:
            self._arrival = trio.Event()
            await self._arrival.wait()

    async def write(self) -> None:
        """Store what is waiting now."""
        async with self._writing:
            remaining = len(self._waiting)
            while remaining > 0:
                self._batch = self._batch or self._waiting[: chain.BATCH_ENTRIES]
                await self._database.run(partial(_store_once, self._batch, self._attempts), TIMEOUT)
                del self._waiting[: len(self._batch)]
                self._bytes -= sum(map(len, self._batch))
                remaining -= len(self._batch)
                self._batch, self._attempts = [], []
                if self._unreported:
                    report = Event("system", "audit.dropped", after={"events": self._unreported})
                    self._keep(encode_event(report, datetime.now(UTC)))
                    self._unreported, remaining = 0, len(self._waiting)

    def _keep(self, encoded: bytes) -> None:
        self._waiting.append(encoded)
        self._bytes += len(encoded)
        self._arrival.set()


def _store_once(batch: list[bytes], attempts: list[Link], connection: Connection) -> None:
    """The answer to a commit can be lost. If the chain has what the last attempt ended with, that one worked."""
    if attempts:
        chain.take_turn(connection)
        if chain.holds(attempts[0], connection):
            return
    attempts[:] = [chain.append_encoded(batch, connection)]
