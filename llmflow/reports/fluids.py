"""Energy as the reports give it: kWh, CO2 and cost, each month at its own tariff."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from fractions import Fraction
from typing import Any

from llmflow.config.settings import GPU_HOURS, Settings
from llmflow.energy.reading import EnergyRow, read_energy
from llmflow.energy.tariffs import kwh, tariff
from llmflow.ledger.periods import Period, use_zone
from llmflow.ledger.records import NANO
from llmflow.reports.money import ratio
from llmflow.store.database import Connection

KWH = ("kwh", "kwh_active", "kwh_idle", "facility_kwh", "co2_kg")
COLUMNS = ("gpu_hours", *KWH, "fluids_cost", "currency")

_NAMED_IN_SQL = {"user": "person", "day": "bucket::date", "month": "to_char(bucket, 'YYYY-MM')"}
_PRICED = """
SELECT {groups} sum(cost_nano) FILTER (WHERE unit = %(unit)s) AS cost_nano, bool_or(unit = %(unit)s) AS in_gpu_hours
FROM usage_rollups JOIN usage_series ON id = series
WHERE bucket >= %(start)s AND bucket < %(end)s AND requests > 0 GROUP BY {positions} HAVING count(*) > 0
"""


def grouped(rows: Iterable[EnergyRow], key: Callable[[EnergyRow], Hashable]) -> dict[Any, list[EnergyRow]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return dict(groups)


class Meter:
    def __init__(self, settings: Settings, period: Period) -> None:
        names = [f"{month.first_day:%Y-%m}" for month in period.months()]
        self.tariffs = {name: tariff(settings.fluids, name) for name in names}

    def energy(self, rows: Sequence[EnergyRow] | None) -> dict[str, Any]:
        """The fields named in `KWH`. None is for what was not measured."""
        if rows is None:
            return dict.fromkeys(KWH)
        active, idle = sum(row.active_mj for row in rows), sum(row.idle_mj for row in rows)
        exact = (kwh(active + idle), kwh(active), kwh(idle), self._sum("facility_kwh", rows), self._sum("co2_kg", rows))
        return {name: None if value is None else ratio(value) for name, value in zip(KWH, exact, strict=True)}

    def cost(self, rows: Sequence[EnergyRow] | None) -> Fraction | None:
        return None if rows is None else self._sum("cost", rows)

    def _sum(self, measure: str, rows: Sequence[EnergyRow]) -> Fraction | None:
        """Unknown if any of their months lacks its rate."""
        months = {month: sum(row.millijoules for row in own) for month, own in grouped(rows, lambda r: r.month).items()}
        parts = [
            getattr(self.tariffs[month], measure)(mj)
            for month, mj in (months or dict.fromkeys(self.tariffs, 0)).items()
        ]
        return None if None in parts else sum(parts, Fraction())


def read_fluids(
    settings: Settings, period: Period, group_by: Sequence[str], orgs: frozenset[str] | None, connection: Connection
) -> list[dict[str, Any]]:
    """A row for each group, with `COLUMNS`. Its cost is not rounded to the cent, so that every grouping adds up."""
    names = list(dict.fromkeys(group_by if orgs is None else [*group_by, "org"]))
    rows = read_energy(connection, settings, period.start, period.end, period.zone, names).rows
    energy = grouped(
        (row for row in rows if orgs is None or row.org in orgs), lambda row: tuple(getattr(row, n) for n in group_by)
    )
    priced: dict[tuple[Any, ...], int | None] = {}
    for row in _read_priced(period, names, connection):
        if orgs is None or row["org"] in orgs:
            group, cost = tuple(row[name] for name in group_by), row["cost_nano"] if row["in_gpu_hours"] else 0
            priced[group] = priced.get(group) if cost is None else (priced.get(group) or 0) + int(cost)
    meter, found = Meter(settings, period), []
    for group in sorted(energy.keys() | priced.keys(), key=lambda group: [(one is None, one) for one in group]):
        cost, tokens = meter.cost(energy.get(group)), priced.get(group, 0)
        found.append(
            {
                **dict(zip(group_by, group, strict=True)),
                "gpu_hours": None if tokens is None else ratio(tokens, NANO),
                **meter.energy(energy.get(group)),
                "fluids_cost": None if cost is None else ratio(cost),
                "currency": settings.fluids.currency,
            }
        )
    return found


def _read_priced(period: Period, names: list[str], connection: Connection) -> list[dict[str, Any]]:
    """`read_energy` has checked the names."""
    use_zone(connection, period.zone)
    groups = "".join(f'{_NAMED_IN_SQL.get(name, name)} AS "{name}", ' for name in names)
    positions = ", ".join(str(number + 1) for number in range(len(names))) or "()"
    query = _PRICED.format(groups=groups, positions=positions)
    return connection.execute(query.encode(), vars(period) | {"unit": GPU_HOURS}).fetchall()
