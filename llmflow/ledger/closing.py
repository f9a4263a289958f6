"""Closed months. Sealing one sends its late records to the next open month; freezing it keeps its figures."""

import hashlib
from datetime import datetime
from typing import NamedTuple

import psycopg

from llmflow.audit import chain
from llmflow.audit.events import Event
from llmflow.errors import OperatorError
from llmflow.ledger.periods import Period
from llmflow.ledger.storing import exclude_writers
from llmflow.store.database import Connection


class Frozen(NamedTuple):
    figures: bytes
    sha256: str
    closed_at: datetime


def seal(month: Period, connection: Connection) -> None:
    exclude_writers(connection)
    try:
        connection.execute(
            "INSERT INTO closed_months (month, since, until) VALUES (%s, %s, %s) ON CONFLICT (month) DO NOTHING",
            [month.month, month.start, month.end],
        )
    except psycopg.errors.ExclusionViolation:
        raise OperatorError(
            f"{month.month} overlaps a month that was closed in another time zone. Set timezone back to that one."
        ) from None


def freeze(month: Period, figures: bytes, connection: Connection) -> None:
    """The first to freeze a sealed month wins."""
    checksum = hashlib.sha256(figures).hexdigest()
    frozen = connection.execute(
        "UPDATE closed_months SET figures = %s, sha256 = %s, closed_at = now() WHERE month = %s AND figures IS NULL",
        [figures, checksum, month.month],
    )
    if frozen.rowcount:  # a checksum beside its figures could be replaced with them
        chain.append(
            [Event("system", "report.closed", target=str(month.month), after={"sha256": checksum})], connection
        )


def read_frozen(month: Period, connection: Connection) -> Frozen | None:
    row = connection.execute(
        "SELECT figures, sha256, closed_at FROM closed_months WHERE month = %s AND figures IS NOT NULL", [month.month]
    ).fetchone()
    if row and hashlib.sha256(row["figures"]).hexdigest() != row["sha256"]:
        raise OperatorError(
            f"The figures of {month.month} no longer match the checksum that they were closed with. "
            "Restore the table closed_months from a backup."
        )
    return Frozen(**row) if row else None
