"""What a reader must know about how complete the figures are."""

from collections.abc import Iterator
from datetime import datetime

from llmflow.cluster.accounting.figures import SlurmUsage
from llmflow.ledger.periods import Period
from llmflow.reports.figures import Note
from llmflow.reports.gathering import Gathered

NEARLY_ALL = 0.99
_MOST_NAMES = 10


def notes(found: Gathered, slurm: SlurmUsage, period: Period) -> Iterator[Note]:
    capacity, energy = found.capacity, found.energy.total
    if not capacity.shares and not capacity.on_record:
        yield Note("no_history")
    elif capacity.on_record < NEARLY_ALL:
        yield Note("partial_history", {"percent": round(capacity.on_record * 100) or "<1"})
    if capacity.partly_unknown or found.usage.accounts["unmeasured_requests"].any():
        yield Note("gpus_unknown")
    if found.usage.accounts["unpriced_requests"].any():
        yield Note("unpriced")
    if energy.millijoules is not None and energy.coverage is not None and energy.coverage < NEARLY_ALL:
        yield Note("energy_partial", {"percent": round(energy.coverage * 100)})
    if slurm.coverage.sacct:
        counts = {name: getattr(slurm.coverage, name) for name in ("jobs", "prorated", "running", "outside")}
        yield Note("slurm_jobs", counts)
    if slurm.coverage.gpu_source:
        yield Note("slurm_source", {"program": slurm.coverage.gpu_source})
    for note in slurm.notes:
        yield Note(note.code, {name: _plain(value, period) for name, value in note.values.items()})


def _plain(value: object, period: Period) -> str | int:
    if isinstance(value, datetime):
        return f"{value.astimezone(period.zone):%Y-%m-%d %H:%M}"
    if isinstance(value, tuple):
        return ", ".join(value[:_MOST_NAMES]) + "…" * (len(value) > _MOST_NAMES)
    return value if isinstance(value, int) else str(value)
