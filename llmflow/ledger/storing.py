"""Puts spooled records into PostgreSQL. Doing so twice changes nothing."""

import functools
import hashlib
from datetime import UTC, date, datetime
from importlib import resources

import msgspec

from llmflow.ledger.records import Record, Series
from llmflow.store.database import Connection

_DAY_US = 86400 * 10**6
_NEW_ROWS_LOCK = int.from_bytes(b"llmf-use")

_ADD_SERIES = """
INSERT INTO usage_series (fingerprint, org, team, project, person, key_id, model, pool, class, unit, lab, tags)
VALUES (%s, %s, %s, %s, %s, %s, %s, %s, %s, %s, %s, %s)
ON CONFLICT DO NOTHING
"""
_FIND_SERIES = "SELECT fingerprint, id FROM usage_series WHERE fingerprint = ANY(%s)"

decode_record = msgspec.json.Decoder(Record).decode


@functools.cache
def _store_records_sql() -> bytes:
    return (resources.files("llmflow.ledger") / "store_records.sql").read_bytes()


def exclude_writers(connection: Connection) -> None:
    """Wait for whoever is storing records, and keep the others out until the transaction ends."""
    connection.execute("SELECT pg_advisory_xact_lock(%s)", [_NEW_ROWS_LOCK])


def store_records(records: list[Record], connection: Connection) -> None:
    """Takes the records over: their series are replaced by numbers."""
    # Creating a partition or a series, or closing a month, is not safe to race on, and writers are few.
    exclude_writers(connection)
    for month in {_month(day) for day in {record.ended_us // _DAY_US for record in records}}:
        connection.execute("SELECT add_usage_partition(%s)", [month])
    numbers = number_series(connection, {record.series for record in records})
    for record in records:
        record.series = numbers[record.series]  # type: ignore[assignment]
    connection.execute(_store_records_sql(), [msgspec.json.encode(records).decode()])


def _month(day: int) -> date:
    return datetime.fromtimestamp(day * 86400, UTC).date().replace(day=1)


def number_series(connection: Connection, wanted: set[Series]) -> dict[Series, int]:
    by_fingerprint = {hashlib.sha256(msgspec.json.encode(series)).digest(): series for series in wanted}

    def find() -> dict[Series, int]:
        rows = connection.execute(_FIND_SERIES, [list(by_fingerprint)])
        return {by_fingerprint[row["fingerprint"]]: row["id"] for row in rows}

    numbers = find()
    if len(numbers) == len(wanted):
        return numbers
    connection.cursor().executemany(
        _ADD_SERIES,
        [
            (fingerprint, *msgspec.structs.astuple(series)[:-1], list(series.tags))
            for fingerprint, series in by_fingerprint.items()
            if series not in numbers
        ],
    )
    return find()
