"""The entries in PostgreSQL. They are numbered from 1 without gaps, and each hash covers all before it.

Writers take turns under a lock that lasts until their commit, so replicas write one chain, and a reader
never sees an entry before the one it follows.
"""

import hashlib
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec
from psycopg.rows import tuple_row

from llmflow.audit.events import Entry, Event, encode_event, escaped
from llmflow.store.database import Connection

# What one step of a long job reads: little memory, and about a millisecond of the interpreter.
BATCH_ENTRIES = 500
BATCH_BYTES = 4 << 20
LAST_POSSIBLE = (1 << 63) - 1

_LOCK = int.from_bytes(b"llmaudit")


class Link(NamedTuple):
    seq: int
    hash: bytes


ORIGIN = Link(0, bytes(32))

Row = tuple[int, bytes, bytes]  # seq, entry, hash


def link_hash(previous: bytes, entry: bytes) -> bytes:
    return hashlib.sha256(b"\x00" + previous + entry).digest()


def opening(seq: int) -> bytes:
    return b'{"seq":%d,' % seq


def append(events: Sequence[Event], connection: Connection) -> None:
    """Part of the caller's transaction. Call it last: every other writer waits from here to the commit."""
    if events:
        now = datetime.now(UTC)
        append_encoded([encode_event(event, now) for event in events], connection)


def append_encoded(events: Sequence[bytes], connection: Connection) -> Link:
    take_turn(connection)
    seq, previous = newest(connection)
    with connection.cursor().copy("COPY audit_entries (seq, entry, hash) FROM STDIN") as copy:
        for event in events:
            seq += 1
            entry = opening(seq) + event[1:]
            previous = link_hash(previous, entry)
            copy.write_row((seq, entry.decode(), previous))
    return Link(seq, previous)


def take_turn(connection: Connection) -> None:
    connection.execute("SELECT pg_advisory_xact_lock(%s)", [_LOCK])


def newest(connection: Connection) -> Link:
    row = connection.execute("SELECT seq, hash FROM audit_entries ORDER BY seq DESC LIMIT 1").fetchone()
    return Link(**row) if row else ORIGIN


def holds(link: Link, connection: Connection) -> bool:
    return bool(connection.execute("SELECT FROM audit_entries WHERE seq = %s AND hash = %s", link).rowcount)


_BATCH = """
SELECT seq, entry, hash
FROM (SELECT *, sum(length(entry)) OVER (ORDER BY seq) - length(entry) AS bytes_before
      FROM (SELECT seq, convert_to(entry::text, 'UTF8') AS entry, hash
            FROM audit_entries WHERE seq > %s AND seq <= %s ORDER BY seq LIMIT %s) AS next) AS measured
WHERE bytes_before < %s ORDER BY seq
"""


def read_batch(after: int, through: int, connection: Connection) -> list[Row]:
    """The next entries as they were hashed. The same arguments always give the same batch."""
    cursor = connection.cursor(row_factory=tuple_row, binary=True)
    # Unprepared, since a plan that does not know the range may sort all of it.
    return cursor.execute(_BATCH, [after, through, BATCH_ENTRIES, BATCH_BYTES], prepare=False).fetchall()


_ENTRIES = """
SELECT seq, entry::text, hash FROM audit_entries
WHERE seq >= %(start)s AND (%(wanted)s::jsonb = '{{}}' OR entry::jsonb @> %(wanted)s::jsonb)
ORDER BY seq {} LIMIT %(limit)s
"""


def read_entries(
    start: int, limit: int, connection: Connection, *, matching: Mapping[str, str] | None = None, last: bool = False
) -> list[Entry]:
    """The first `limit` entries from number `start` on, or the last, oldest first. `matching` is by field."""
    wanted = msgspec.json.encode({name: escaped(text) for name, text in (matching or {}).items()}).decode()
    parameters = {"start": min(start, LAST_POSSIBLE), "limit": limit, "wanted": wanted}
    rows = connection.execute(_ENTRIES.format("DESC" if last else "ASC").encode(), parameters, prepare=False)
    return sorted((_decode(row["seq"], row["entry"], row["hash"]) for row in rows), key=lambda entry: entry.seq)


def _decode(seq: int, text: str, digest: bytes) -> Entry:
    try:
        entry = msgspec.json.decode(text, type=Entry)
    except (msgspec.DecodeError, RecursionError):
        entry = Entry("system", "audit.unreadable", seq=seq, request=text)
    return msgspec.structs.replace(entry, seq=seq, hash=digest.hex())
