"""Turns rounds of readings into each instance's energy by quarter hour. No I/O.

Durations come from the monotonic clock. The wall clock only names the bucket, so a step in it moves energy and makes
none. A GPU is known by its UUID, so it counts once however many instances and URLs lead to it.
"""

import uuid
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from llmflow.energy.counters import EnergyCounter, Reading, Span
from llmflow.energy.dcgm import Sample
from llmflow.energy.splitting import split

BUCKET_SECONDS = 900
LONGEST_GAP_MS = 3_600_000  # that is bridged. Past it, nobody can say when the energy was drawn


class Instance(NamedTuple):
    model: str
    pool: str
    name: str
    job_id: int | None = None


class Watched(NamedTuple):
    """An instance during one round."""

    instance: Instance
    gpus: Mapping[str, Iterable[int] | None]  # by exporter: the indexes of its own, or None for all
    busy: bool


class Cell(msgspec.Struct):
    """A row of `energy_readings`."""

    bucket: int  # seconds since 1970
    instance: Instance
    id: uuid.UUID = msgspec.field(default_factory=uuid.uuid4)
    active_mj: int = 0
    idle_mj: int = 0
    watched_ms: int = 0
    measured_ms: float = 0


class _Holder(NamedTuple):
    instance: Instance
    busy: bool
    gpus: int  # that it has in all


class _Round(NamedTuple):
    until: int
    length: int
    bucket: int
    holders: list[_Holder]


@dataclass
class _Gpu:
    counter: EnergyCounter = field(default_factory=EnergyCounter)
    rounds: deque[_Round] = field(default_factory=deque)  # whose energy is not known yet


class Meter:
    def __init__(self) -> None:
        self.cells: dict[tuple[int, Instance], Cell] = {}
        self.millijoules = Counter[tuple[str, str]]()  # by model and kind
        self.resets = 0
        self._gpus: dict[str, _Gpu] = {}
        self._layouts: dict[str, dict[int, Sample]] = {}  # what each exporter has shown, for when it shows nothing
        self._read_at: int | None = None

    def interrupt(self) -> None:
        """Nothing is watched for now."""
        self._gpus, self._layouts, self._read_at = {}, {}, None

    def take(
        self,
        watched: list[Watched],
        samples: Mapping[str, Mapping[int, Sample]],
        now: int,
        wall_clock: float,
        idle_watts: float,
    ) -> None:
        """`samples` are by exporter, for those that answered. `now` is in milliseconds."""
        if now == self._read_at:
            return
        if self._read_at is not None and now - self._read_at > LONGEST_GAP_MS:
            self.interrupt()
        length, self._read_at = 0 if self._read_at is None else now - self._read_at, now
        bucket = int(wall_clock - length / 2000) // BUCKET_SECONDS * BUCKET_SECONDS
        urls = {url for one in watched for url in one.gpus}
        self._layouts = {url: {**self._layouts.get(url, {}), **samples.get(url, {})} for url in urls}
        holders = defaultdict[str, list[_Holder]](list)
        for one in watched:
            known, count = self._identify(one)
            for name in known:
                holders[name].append(_Holder(one.instance, one.busy, count))
            if length:
                self._cell(bucket, one.instance).watched_ms += length

        values = {sample.uuid: sample.millijoules for url in sorted(samples) for sample in samples[url].values()}
        # A GPU that nobody holds is forgotten with its last rounds: another user's job may have had it by then.
        self._gpus = {name: self._gpus.get(name) or _Gpu() for name in holders}
        for name, gpu in self._gpus.items():
            if gpu.rounds and now - gpu.rounds[0].until > LONGEST_GAP_MS:
                gpu = self._gpus[name] = _Gpu()
            gpu.rounds.append(_Round(now, length, bucket, holders[name]))
            if name in values and (span := gpu.counter.read(Reading(now, values[name]))):
                self._book(gpu.rounds, span, idle_watts)

    def _identify(self, one: Watched) -> tuple[list[str], int]:
        """The UUIDs of those of its GPUs that have been seen, and how many it has."""
        known, count = [], 0
        for url, indexes in one.gpus.items():
            layout = self._layouts[url]
            own = set(layout if indexes is None else indexes)
            count += len(own)
            # With MIG, Slurm's indexes count the slices, and a GPU's energy is not the job's alone.
            if one.instance.job_id is None or not any(sample.partitioned for sample in layout.values()):
                known += [layout[index].uuid for index in sorted(own & layout.keys())]
        return list(dict.fromkeys(known)), count

    def _book(self, pending: deque[_Round], span: Span, idle_watts: float) -> None:
        rounds = []
        while pending and pending[0].until <= span.until:
            if (one := pending.popleft()).until > span.since:
                rounds.append(one)
        if span.millijoules is None:
            self.resets += 1
            return
        for one, drawn in zip(rounds, split(span.millijoules, [one.length for one in rounds]), strict=True):
            busy = [int(holder.busy) for holder in one.holders]
            idle = min(drawn, round(idle_watts * one.length)) if any(busy) else drawn
            parts = split(drawn - idle, busy) if any(busy) else busy, split(idle, [1] * len(busy))
            for holder, active_mj, idle_mj in zip(one.holders, *parts, strict=True):
                cell = self._cell(one.bucket, holder.instance)
                cell.active_mj += active_mj
                cell.idle_mj += idle_mj
                cell.measured_ms += one.length / holder.gpus
                self.millijoules[holder.instance.model, "active"] += active_mj
                self.millijoules[holder.instance.model, "idle"] += idle_mj

    def _cell(self, bucket: int, instance: Instance) -> Cell:
        if (bucket, instance) not in self.cells:
            self.cells[bucket, instance] = Cell(bucket, instance)
        return self.cells[bucket, instance]
