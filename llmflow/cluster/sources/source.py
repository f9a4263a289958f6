"""What every source gives, whatever Slurm's release. A source raises `SlurmError` rather than give less."""

from collections.abc import Collection, Iterable, Mapping
from typing import Literal, Protocol

import msgspec

from llmflow.errors import OperatorError

CLAIM_PREFIX = "llmflow:"
PARENT_SHARE = 2147483647  # fairshare=parent

Phase = Literal["pending", "running", "paused", "ended"]
_ENDED = frozenset(
    "BOOT_FAIL CANCELLED COMPLETED COMPLETING DEADLINE FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED REVOKED TIMEOUT".split()  # noqa: SIM905
)


class SlurmError(OperatorError):
    """Slurm's answer is missing or incomplete. It says nothing about what exists."""


class Job(msgspec.Struct, frozen=True, gc=False):
    id: int
    name: str
    comment: str
    account: str
    user: str
    partition: str  # several, with commas, while it is pending
    states: tuple[str, ...]
    reason: str = ""
    node: str = ""
    start: int = 0  # seconds since 1970, or 0
    end: int = 0  # while it runs, its time limit
    gpus: int = 0
    leader: int = 0  # of a heterogeneous job's components
    array_task: str = ""  # as scancel names it
    cron: bool = False

    @property
    def phase(self) -> Phase:
        return phase(self.states)


def phase(states: Collection[str]) -> Phase:
    """Any flag beside RUNNING means that the job is starting, stopping or changing."""
    if not _ENDED.isdisjoint(states):
        return "ended"
    if set(states) == {"RUNNING"}:
        return "running"
    return "paused" if {"SUSPENDED", "STOPPED", "SIGNALING", "RESIZING"}.intersection(states) else "pending"


class Listing(msgspec.Struct, frozen=True):
    jobs: list[Job]
    """Those of the users that were asked for, and those of anyone that claim a model."""
    caller: str | None
    seen: frozenset[int]
    """The ids of all the cluster's jobs, the recently ended included."""
    started: frozenset[int]
    """Of those, the running and the paused."""
    foreign: frozenset[int]
    """Of those, some that are known not to be the caller's."""

    @classmethod
    def of(cls, jobs: Collection[Job], users: Collection[str], caller: str | None) -> "Listing":
        kept = [
            job
            for job in jobs
            if job.user in users or job.name.startswith(CLAIM_PREFIX) or job.comment.startswith(CLAIM_PREFIX)
        ]
        started = frozenset(job.id for job in jobs if job.phase in ("running", "paused"))
        foreign = frozenset(job.id for job in jobs if job.user != caller)
        return cls(kept, caller, frozenset(job.id for job in jobs), started, foreign)

    def may_hide(self, job_id: int, user: str) -> bool:
        """PrivateData leaves out other users' jobs, and gives no sign of it but that none is listed."""
        return job_id not in self.seen and self.caller not in (None, user) and not self.foreign


class Association(msgspec.Struct, frozen=True, gc=False):
    cluster: str
    account: str
    user: str  # empty for the account's own
    parent: str
    share: int
    is_default: bool = False
    no_jobs: bool | None = None  # MaxJobs or MaxSubmitJobs is 0; None when both are inherited
    no_group_jobs: bool = False  # a Grp limit is 0, which binds everything below


def forbids_jobs(*limits: int | None) -> bool | None:
    return None if all(limit is None for limit in limits) else 0 in limits


def forbids_cpus(*limits: Mapping[str, int]) -> bool:
    """No GPUs is no suspension: people without any are the ones who need a shared model."""
    return any(tres.get(name) == 0 for tres in limits for name in ("cpu", "node", "billing"))


def parse_tres(text: str) -> dict[str, int]:
    """The plain counts in a list such as cpu=4,mem=62.50G,gres/gpu=2."""
    pairs = (part.partition("=") for part in text.split(","))
    return {name: int(count) for name, _, count in pairs if count.isdecimal()}


def count_gpus(tres: Mapping[str, int]) -> int:
    """gres/gpu already includes each gres/gpu:TYPE."""
    return tres.get("gres/gpu") or sum(count for name, count in tres.items() if name.startswith("gres/gpu:"))


class Source(Protocol):
    def caller(self) -> str | None:
        """The user that Slurm takes us for, if that is known."""

    def listing(self, users: Collection[str], earlier: Listing | None) -> Listing: ...

    def jobs(self, ids: Iterable[int]) -> list[Job]:
        """Those of these that Slurm knows, and perhaps others."""

    def address(self, node: str) -> str: ...

    def associations(self) -> list[Association]: ...

    def coordinators(self) -> dict[str, set[str]]:
        """By account."""
