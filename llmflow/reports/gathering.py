"""Reads all that a report needs from the store, as it stood at one moment."""

from collections import Counter
from dataclasses import dataclass, replace
from datetime import datetime
from decimal import Decimal

import msgspec
import pandas as pd

from llmflow.config.settings import Settings
from llmflow.energy.reading import Energy, read_energy
from llmflow.ledger.closing import read_frozen
from llmflow.ledger.periods import QUARTER_HOUR, Period, use_zone
from llmflow.reports import guarantee
from llmflow.reports.capacity import Capacity, read_capacity, read_quarters
from llmflow.reports.figures import Charge, Closing, Report
from llmflow.reports.lending import loans
from llmflow.reports.reconciliation import Served, read_served
from llmflow.reports.usage import Usage, read_totals, read_usage
from llmflow.store.database import Connection


@dataclass
class Gathered:
    usage: Usage
    previous: dict[str, tuple[int, Decimal | None]]
    capacity: Capacity
    reserved: pd.DataFrame  # guaranteed_us and reserved_slot_us, by org and day
    loans: Counter[tuple[str, str]]
    waits: guarantee.Findings
    energy: Energy
    served: dict[str, Served]
    booked: dict[str, list[Charge]]  # of the closed months in the period


def read_closed(period: Period, connection: Connection) -> Report | None:
    if not (frozen := read_frozen(period, connection)):
        return None
    report = msgspec.json.decode(frozen.figures, type=Report)
    report.closed = Closing(frozen.closed_at, frozen.sha256)
    return report


def gather(settings: Settings, period: Period, now: datetime, connection: Connection) -> Gathered:
    # One snapshot, or records that arrive meanwhile would be in some of the figures only.
    [limit] = connection.execute("SHOW statement_timeout")
    connection.commit()
    connection.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
    connection.execute("SELECT set_config('statement_timeout', %(statement_timeout)s, true)", limit)
    use_zone(connection, period.zone)
    connection.execute("SET LOCAL jit = off; SET LOCAL work_mem = '64MB'")
    elapsed = replace(period, end=max(period.start, min(period.end, now)))
    previous = period.previous()
    if now < period.end:  # a month under way is compared with as much of the one before
        previous = replace(previous, end=min(previous.end, previous.start + (elapsed.end - period.start)))

    lent, waits, reserved = Counter[tuple[str, str]](), guarantee.Findings(Counter(), Counter()), []
    for month in period.months():
        quarters = read_quarters(month, connection)
        lent.update(loans(quarters))
        found = guarantee.examine(quarters, connection)
        waits.kept_waiting.update(found.kept_waiting)
        waits.unchecked.update(found.unchecked)
        days = {n: datetime.fromtimestamp(n * QUARTER_HOUR, period.zone).date() for n in quarters["quarter"].unique()}
        by_day = quarters.assign(day=quarters["quarter"].map(days)).groupby(["org", "day"])
        reserved.append(by_day[["guaranteed_us", "reserved_slot_us"]].sum().reset_index())
    usage = read_usage(period, connection)
    closed = [read_closed(month, connection) for month in period.months()]
    return Gathered(
        usage,
        read_totals(previous, connection),
        read_capacity(elapsed, connection),
        pd.concat(reserved),
        lent,
        waits,
        read_energy(connection, settings, period.start, period.end, period.zone, ["org", "team", "project", "model"]),
        read_served(period, usage.accounts, connection),
        {report.month: report.chargeback for report in closed if report and report.month},
    )
