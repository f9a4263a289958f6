"""The energy of a period: whose it was, and how much of the period was measured."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, datetime, tzinfo
from fractions import Fraction
from typing import Any, NamedTuple

from llmflow.config.settings import Settings
from llmflow.energy.attribution import attribute
from llmflow.energy.stored import read_instances, read_months
from llmflow.errors import Refusal
from llmflow.store.database import Connection

DIMENSIONS = ("org", "team", "project", "user", "model", "pool", "day", "month")


class EnergyRow(NamedTuple):
    """A dimension that was not asked for is None. Rows are always split by month, since prices are.

    Where "org" was asked for, None is idle energy that no organisation can be charged for. An organisation that
    bears idle energy in a month when it used nothing has it in rows whose team is None.
    """

    month: str  # such as "2027-01", for `tariffs.tariff`
    active_mj: int
    idle_mj: int
    org: str | None = None
    team: str | None = None
    project: str | None = None
    user: str | None = None
    model: str | None = None
    pool: str | None = None
    day: date | None = None

    @property
    def millijoules(self) -> int:
        return self.active_mj + self.idle_mj


@dataclass(frozen=True)
class Measured:
    """What some instances drew, and for how much of their time that is known. Times add up over instances."""

    millijoules: int | None = None  # None if nothing was measured
    measured_ms: int = 0
    expected_ms: int = 0  # while they were watched or took requests, with or without an exporter

    @property
    def coverage(self) -> Fraction | None:
        return Fraction(self.measured_ms, self.expected_ms) if self.expected_ms else None

    def __add__(self, other: "Measured") -> "Measured":
        known = [one.millijoules for one in (self, other) if one.millijoules is not None]
        times = self.measured_ms + other.measured_ms, self.expected_ms + other.expected_ms
        return Measured(sum(known) if known else None, *times)


@dataclass(frozen=True)
class Energy:
    rows: list[EnergyRow]
    """They add up to `total.millijoules`. There are none for what was not measured: that is unknown, not 0."""
    total: Measured
    models: dict[str, Measured]
    jobs: dict[int, Measured]
    """The service's Slurm jobs, by the ids of `SlurmUsage.service_jobs`. Start-up is included."""


def read_energy(
    connection: Connection, settings: Settings, start: datetime, end: datetime, zone: tzinfo, group_by: Sequence[str]
) -> Energy:
    """`start` and `end` fall on quarter hours, and `end` is not included. `zone` decides days and months.

    Each call reads the usage of every month that it touches, and a finer grouping adds up to a coarser one exactly.
    So for several groupings, ask once for all their dimensions and add the rows up.
    """
    if unknown := [name for name in group_by if name not in DIMENSIONS]:
        message = f'Energy cannot be grouped by "{unknown[0][:64]}". Choose among {", ".join(DIMENSIONS)}.'
        raise Refusal(400, "invalid_group", message)
    names = [name for name in DIMENSIONS if name in group_by and name != "month"]
    rows = []
    for month in read_months(connection, settings, start, end, zone):
        active, idle = Counter[tuple[object, ...]](), Counter[tuple[object, ...]]()
        for group, active_mj, idle_mj in attribute(month, settings.fluids.idle_energy, names):
            active[group] += active_mj
            idle[group] += idle_mj
        for group in sorted(active, key=lambda group: [(value is None, value) for value in group]):
            labels: dict[str, Any] = dict(zip(names, group, strict=True))
            rows.append(EnergyRow(month.name, active[group], idle[group], **labels))
    models, jobs = defaultdict[str, Measured](Measured), defaultdict[int, Measured](Measured)
    for model, job_id, *figures in read_instances(connection, start, end):
        models[model] += Measured(*figures)
        if job_id is not None:
            jobs[job_id] += Measured(*figures)
    return Energy(rows, sum(models.values(), Measured()), dict(models), dict(jobs))
