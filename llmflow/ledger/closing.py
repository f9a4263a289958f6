"""Closed months. Sealing one sends its late records to the next open month; freezing it keeps its figures."""

import hashlib
from datetime import datetime
from typing import NamedTuple

from llmflow.audit import chain
from llmflow.audit.events import Event
from llmflow.errors import OperatorError, Refusal
from llmflow.ledger.periods import Period, parse_month
from llmflow.ledger.storing import exclude_writers
from llmflow.store.database import Connection


class Frozen(NamedTuple):
    figures: bytes
    sha256: str
    closed_at: datetime


def check_against_closed(period: Period, for_booking: bool, connection: Connection) -> None:
    """Refuses a period whose figures would count again, or price anew, what has been booked."""
    for row in connection.execute("SELECT month, since, until FROM closed_months"):
        month = parse_month(row["month"], period.zone)
        if (month.start, month.end) != (row["since"], row["until"]):
            raise OperatorError(
                f"{month.month} was closed in another time zone, so the hours beside it would be billed twice or "
                "never. Set timezone back to that one."
            )
        if for_booking and any(month.start < edge < month.end for edge in (period.start, period.end)):
            raise Refusal(409, "month_closed", f"{month.month} is closed, and is booked whole. Ask for all of it.")


def seal(month: Period, connection: Connection) -> None:
    exclude_writers(connection)
    connection.execute(
        "INSERT INTO closed_months (month, since, until) VALUES (%s, %s, %s) ON CONFLICT (month) DO NOTHING",
        [month.month, month.start, month.end],
    )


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
