"""Keeps every record: written at once, synced to disk each second, and shipped apart from both.

A PostgreSQL that hangs therefore delays nothing but the shipping.
"""

import logging
from collections import deque
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec
import psycopg
import trio

from llmflow.errors import OperatorError
from llmflow.ledger.last_use import note_last_use
from llmflow.ledger.records import Record
from llmflow.ledger.spool import Spool, decode_lines, encode_line
from llmflow.ledger.storing import decode_record, store_records
from llmflow.store.database import Connection, Database, StoreUnavailable

log = logging.getLogger(__name__)

INTERVAL = 1.0
ORPHAN_INTERVAL = 10.0
SHIP_TIMEOUT = 10.0


class Ledger:
    def __init__(self, spool: Spool, database: Database, max_bytes: int) -> None:
        self.spooled_bytes = 0
        self.stored = self.replayed = self.damaged = 0
        self.store_reachable = True
        self.unwritten: deque[bytes] = deque()  # what the disk refused, kept until it takes them
        self._spool = spool
        self._database = database
        self._max_bytes = max_bytes
        self._shipping = trio.Lock()

    @property
    def full(self) -> bool:
        """New work must be refused. The requests under way are still recorded."""
        return self.spooled_bytes >= self._max_bytes or bool(self.unwritten)

    @property
    def spooled(self) -> int:
        return self._spool.waiting

    def write(self, record: Record) -> None:
        line = encode_line(record)
        self.spooled_bytes += len(line)
        try:
            self._spool.append(line)
        except OSError as error:
            if not self.unwritten:
                log.error("Refusing requests: cannot write to %s (%s).", self._spool.directory, error)
            self.unwritten.append(line)

    async def run(self) -> None:
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._keep_syncing)
                await self._keep_shipping()
        finally:
            self._write_the_refused()
            self._spool.seal()
            with suppress(OSError):
                self._spool.sync(self._spool.take_unsynced())

    async def flush(self) -> None:
        """Store all that has been written so far, by this process or by one that has ended."""
        async with self._shipping:
            if self.unwritten:
                records = list(map(decode_record, decode_lines(b"".join(self.unwritten)).payloads))
                await self._database.run(partial(store_records, records), SHIP_TIMEOUT)
            # In an outage the current segment stays open, or each second would leave a file.
            if not self.store_reachable:
                await self._ship_finished_segments()
            self._spool.seal()
            await self._ship_finished_segments()

    async def catch_up(self) -> None:
        """For a reader beside a running gateway: flush, and give that gateway time to ship its open segment."""
        await self.flush()
        pending = set(self._spool.segments())
        with trio.move_on_after(SHIP_TIMEOUT):
            while any(path.exists() for path in pending):  # noqa: ASYNC110
                await trio.sleep(0.05)
            return
        raise OperatorError(f"A gateway has not stored the usage in {self._spool.directory}. Look at its log.")

    async def _keep_syncing(self) -> None:
        while True:
            await trio.sleep(INTERVAL)
            self._write_the_refused()
            if paths := self._spool.take_unsynced():
                try:
                    await trio.to_thread.run_sync(self._spool.sync, paths)
                except OSError as error:
                    log.error("Cannot sync %s to disk: %s.", self._spool.directory, error)

    def _write_the_refused(self) -> None:
        with suppress(OSError):
            while self.unwritten:
                self._spool.append(self.unwritten[0])
                self.unwritten.popleft()

    async def _keep_shipping(self) -> None:
        looked_at = trio.current_time()
        while True:
            await trio.sleep(INTERVAL)
            if self.spooled_bytes or self.unwritten or trio.current_time() - looked_at >= ORPHAN_INTERVAL:
                looked_at = trio.current_time()
                try:
                    await self.flush()
                except (StoreUnavailable, psycopg.Error, OSError) as error:
                    if self.store_reachable:
                        log.error("Usage is waiting in %s. %s", self._spool.directory, error)
                    self.store_reachable = False
                else:
                    if not self.store_reachable:
                        log.info("Usage is being stored again.")
                    self.store_reachable = True

    async def _ship_finished_segments(self) -> None:
        before = self.spooled_bytes
        segments = await trio.to_thread.run_sync(self._spool.segments)
        self.spooled_bytes += sum(segments.values()) - before
        for path in self._spool.written.keys() - segments.keys():
            if not path.exists():  # another process shipped it
                del self._spool.written[path]
        for path, size in segments.items():
            shipped = await self._database.run(partial(self._ship, path), SHIP_TIMEOUT)
            if shipped is not None:
                self.spooled_bytes -= size
                self.stored += shipped
                if self._spool.written.pop(path, None) is None:
                    self.replayed += shipped

    def _ship(self, path: Path, connection: Connection) -> int | None:
        """Returns how many records the segment held, or None if it is not finished."""
        with self._spool.claim(path) as contents:
            if contents is None:
                return None
            records = []
            for payload in contents.payloads:
                with suppress(msgspec.DecodeError):
                    records.append(decode_record(payload))
            damaged = contents.damaged_lines + len(contents.payloads) - len(records)
            try:
                note_last_use(records, connection)
                store_records(records, connection)
                connection.commit()
            except (psycopg.DataError, OverflowError, ValueError):  # it must not block the segments after it
                connection.rollback()
                damaged, records = damaged + len(records), []
            if damaged:
                self.damaged += damaged
                kept = path.rename(path.with_suffix(".corrupt"))
                log.error("%d usage records could not be read or stored. They are kept in %s.", damaged, kept)
            else:
                path.unlink()
            return len(records)
