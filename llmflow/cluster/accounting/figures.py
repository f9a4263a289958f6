"""What a report gets from Slurm's accounting. A figure that is unknown is None, never 0."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

Program = Literal["sacct", "sreport"]
Origin = Literal["command", "file"]

NoteCode = Literal[
    "unavailable",  # program, reason (English): it could not be run, or its configured file was refused
    "hidden",  # program: it shows only some accounts (PrivateData, or a filter), so the others are unknown
    "outside_period",  # jobs: none of the file's falls in the period
    "partial_period",  # first, last (datetimes): the file spans only this part of the period
    "zone_assumed",  # zone: a file's times name no zone, and were taken to be in this one
    "rounded",  # unit ("minutes" or "hours"): sreport rounded each of its rows
    "sources_differ",  # sacct, sreport (the GPU-seconds of each), used (a program)
    "no_gpus",  # sacct shows no GPU on any job, so Slurm may not be tracking them
    "no_energy",  # sacct gives no job's energy
    "energy_missing",  # jobs, of: so many of the period's jobs have no energy, and the sums leave them out
    "energy_implausible",  # jobs: more than their nodes can draw. They count as missing
    "energy_clipped",  # jobs: sacct -T cut their times but not their energy. They count as missing
    "shared_nodes",  # jobs, joules: they shared a node, and Slurm gives each job the whole node's energy
    "sharing_unknown",  # sacct's nodes are not known, so shared nodes may inflate the energy unseen
    "service_not_apart",  # account: the service runs in a partner's account, and sacct's file has no User
    "unmapped",  # accounts (a tuple of names): they belong to no partner
]


@dataclass(frozen=True)
class Note:
    """Something that a reader of the figures should know. `NoteCode` lists the values of each."""

    code: NoteCode
    values: dict[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Usage:
    """What some jobs used within the period."""

    gpu_seconds: int | None = None
    joules: int | None = None
    """Of whole nodes, for those jobs that have a figure. A job that crosses the period's edge is prorated."""
    shared_joules: int | None = None
    """The part of `joules` from jobs that shared a node, which is inflated. None if that cannot be told."""
    jobs: int | None = None
    jobs_without_energy: int | None = None


@dataclass(frozen=True)
class Coverage:
    sacct: Origin | None = None  # None if it was not read
    sreport: Origin | None = None
    gpu_source: Program | None = None  # of the GPU-seconds, except those of `service_jobs`, which are sacct's
    jobs: int = 0  # that ran in the period. Each run of a requeued job is one
    prorated: int = 0  # of those
    running: int = 0  # of those
    outside: int = 0  # in the file, but not in the period
    first: datetime | None = None  # the earliest and the latest instant in sacct's output
    last: datetime | None = None
    spans_period: bool = False  # if not, sacct's figures should not be compared with the gateway's


@dataclass(frozen=True)
class SlurmUsage:
    """Each job is in exactly one of `partners`, `service` and `unmapped`."""

    partners: dict[str, Usage] = field(default_factory=dict)
    """Batch work, for every organisation. Empty if nothing of Slurm's was read."""
    service: Usage = Usage()
    """The jobs that serve the models."""
    service_jobs: dict[int, Usage] = field(default_factory=dict)
    """Those of them whose id sacct gives, by the id that the gateway records."""
    unmapped: dict[str, Usage] = field(default_factory=dict)
    """By Slurm account."""
    coverage: Coverage = Coverage()
    notes: list[Note] = field(default_factory=list)
