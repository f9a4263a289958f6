"""Adds up the part of sacct's runs that falls in a period. No I/O."""

from collections.abc import Callable, Hashable, Sequence
from datetime import UTC, datetime, time, tzinfo
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from llmflow.cluster.accounting.figures import Coverage, Note, NoteCode, Usage
from llmflow.cluster.accounting.nodes import shared_a_node
from llmflow.cluster.accounting.sacct import UNKNOWN, Listing, Numbers, Submitter

MAX_NODE_WATTS = 50_000
_SAMPLING_SECONDS = 300  # by which a node's meter may be read before or after the job
_CROWD = 5

Key = TypeVar("Key", bound=Hashable)


class Tally:
    def __init__(self, listing: Listing, start: datetime, end: datetime, zone: tzinfo, from_file: bool) -> None:
        self.notes: list[Note] = []
        self._submitters = listing.submitters
        runs, since, until = listing.runs, int(start.timestamp()), int(end.timestamp())
        running = runs.end == UNKNOWN
        ends = np.maximum(runs.end, runs.start + np.maximum(runs.elapsed, 0))
        ends[running & (runs.elapsed == UNKNOWN)] = ends.max(initial=0)
        lengths = ends - runs.start
        overlaps = np.minimum(ends, until) - np.maximum(runs.start, since)
        inside = (overlaps > 0) | ((runs.start >= since) & (runs.start < until))
        parts = np.divide(overlaps, lengths, out=np.ones(len(ends)), where=lengths > 0) * inside

        measured = inside & ~running & (runs.joules != UNKNOWN)
        most = MAX_NODE_WATTS * runs.nodes.astype(float) * (lengths + _SAMPLING_SECONDS)
        doubtful: dict[NoteCode, NDArray[np.bool_]] = {
            "energy_clipped": _cut_by_sacct(runs.start, ends, zone) & from_file,
            "energy_implausible": (runs.nodes > 0) & (runs.joules > most),
        }
        for code, doubt in doubtful.items():
            if jobs := _count(measured & doubt):
                self._note(code, jobs=jobs)
                measured &= ~doubt
        joules = np.rint(runs.joules * parts * measured)
        shared = None
        if listing.hostlists is not None and measured.any():
            shared = shared_a_node(listing.hostlists, runs.hostlist, runs.start, ends)
        missing = inside & ~measured & (lengths > 0)

        def by_submitter(values: NDArray[Any]) -> NDArray[Any]:
            return np.bincount(runs.submitter, values, len(listing.submitters))

        seconds = np.where(runs.elapsed == UNKNOWN, lengths, runs.elapsed) * parts
        shared_joules = joules * (False if shared is None else shared)
        columns = (np.rint(seconds * runs.gpus), joules, shared_joules, inside, missing)
        self._sums = np.column_stack([by_submitter(column) for column in columns])
        self._knows_gpus = bool(runs.gpus.any()) or not len(ends)
        self._knows_energy = bool(measured.any())
        self._knows_sharing = shared is not None

        first, last = (int(runs.start.min()), int(ends.max())) if len(ends) else (since, since)
        # A month that is still open cannot have been covered beyond today.
        passed = max(min(until, int(datetime.now(UTC).timestamp())), min(last, until)) - since
        self.coverage = Coverage(
            jobs=_count(inside),
            prorated=_count(inside & (parts < 1)),
            running=_count(inside & running),
            outside=_count(~inside),
            first=datetime.fromtimestamp(first, UTC) if len(ends) else None,
            last=datetime.fromtimestamp(last, UTC) if len(ends) else None,
            spans_period=not from_file or (bool(inside.any()) and 2 * (min(last, until) - max(first, since)) >= passed),
        )
        if inside.any():
            self._describe(_count(missing), _count(measured & shared) if shared is not None else None)

    def by(self, key: Callable[[Submitter], Key]) -> dict[Key, Usage]:
        """For the keys that have a job in the period."""
        totals: dict[Key, NDArray[Any]] = {}
        for submitter, sums in zip(self._submitters, self._sums, strict=True):
            if sums[3]:
                name = key(submitter)
                totals[name] = totals.get(name, 0) + sums
        return {name: self._usage(list(map(int, sums))) for name, sums in totals.items()}

    @property
    def nothing(self) -> Usage:
        """The usage of someone who ran no job."""
        return self._usage([0] * 5)

    @property
    def gpu_seconds(self) -> int | None:
        return int(self._sums[:, 0].sum()) if self._knows_gpus else None

    def _usage(self, sums: Sequence[int]) -> Usage:
        gpu_seconds, joules, shared_joules, jobs, missing = sums
        knows_energy = self._knows_energy and (joules > 0 or not missing)
        return Usage(
            gpu_seconds if self._knows_gpus else None,
            joules if knows_energy else None,
            shared_joules if knows_energy and self._knows_sharing else None,
            jobs,
            missing,
        )

    def _describe(self, missing: int, shared: int | None) -> None:
        if not self.coverage.spans_period:
            self._note("partial_period", first=self.coverage.first, last=self.coverage.last)
        if not self._knows_energy:
            self._note("no_energy")
            return
        if missing:
            self._note("energy_missing", jobs=missing, of=self.coverage.jobs)
        if shared is None:
            self._note("sharing_unknown")
        elif shared:
            self._note("shared_nodes", jobs=shared, joules=int(self._sums[:, 2].sum()))

    def _note(self, code: NoteCode, **values: object) -> None:
        self.notes.append(Note(code, values))


def _count(chosen: NDArray[np.bool_]) -> int:
    return int(np.count_nonzero(chosen))


def _cut_by_sacct(starts: Numbers, ends: Numbers, zone: tzinfo) -> NDArray[np.bool_]:
    """-T leaves no mark but this: several jobs that begin, or end, at the very midnight where the output does."""
    cut = np.zeros(len(starts), bool)
    if not len(starts):
        return cut
    edges = [
        instants == edge
        for instants, edge in ((starts, int(starts.min())), (ends, int(ends.max())))
        if edge % 86400 == 0 or datetime.fromtimestamp(edge, zone).time() == time()
    ]
    if max(map(_count, edges), default=0) >= (2 if len(edges) == 2 else _CROWD):
        for edge_runs in edges:
            cut |= edge_runs
    return cut
