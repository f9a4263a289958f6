"""pyslurm 25.11, which builds only against Slurm 25.11.

Importing it ends the process when there is no Slurm configuration, so only a child process may call these methods.
"""

import importlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from llmflow.cluster.programs import own_user
from llmflow.cluster.sources.commands import CommandSource
from llmflow.cluster.sources.source import Association, Job, Listing, SlurmError, forbids_cpus, forbids_jobs


@contextmanager
def _pyslurm() -> Iterator[Any]:
    try:
        pyslurm = importlib.import_module("pyslurm")
    except ImportError as error:
        raise SlurmError(f"pyslurm cannot be loaded ({error}). Build it against this Slurm.") from None
    try:
        yield pyslurm
    except pyslurm.RPCError as error:
        raise SlurmError(f"pyslurm failed: {error}") from None


class LibrarySource(msgspec.Struct, frozen=True):
    def caller(self) -> str:
        return own_user()

    def listing(self, users: Collection[str], earlier: Listing | None) -> Listing:
        return Listing.of(self._all_jobs(), users, self.caller())

    def jobs(self, ids: Iterable[int]) -> list[Job]:
        wanted = set(ids)
        return [job for job in self._all_jobs() if job.id in wanted]

    def address(self, node: str) -> str:
        with _pyslurm() as pyslurm:
            return str(pyslurm.Node.load(node).address)

    def associations(self) -> list[Association]:
        with _pyslurm() as pyslurm:
            return [_association(one) for one in pyslurm.db.Associations.load().values()]

    def coordinators(self) -> dict[str, set[str]]:
        return CommandSource().coordinators()  # pyslurm does not wrap them

    def _all_jobs(self) -> list[Job]:
        with _pyslurm() as pyslurm:
            return [_job(job) for job in pyslurm.Jobs.load().values()]


def _job(job: Any) -> Job:
    """pyslurm gives None for a 0, even as an array's task."""
    gpus = {gpu.type: gpu.count for gpu in job.gpus.values()}
    return Job(
        job.id,
        job.name or "",
        job.comment or "",
        job.account or "",
        job.user_name or "",
        job.partition or "",
        (job.state,),
        job.state_reason or "",
        job.batch_host or "",
        job.start_time or 0,
        job.end_time or 0,
        gpus.get(None) or sum(gpus.values()),
        job.heterogeneous_id or 0,
        f"{job.array_id}_{job.array_task_id or 0}" if job.array_id and not job.array_tasks_waiting else "",
        job.is_cronjob,
    )


def _association(one: Any) -> Association:
    def count(limit: object) -> int | None:
        return limit if isinstance(limit, int) else None  # or "UNLIMITED"

    def tres(limits: Any) -> dict[str, int]:
        return {name: found.count for name in ("cpu", "node", "billing") if (found := getattr(limits, name, None))}

    return Association(
        one.cluster,
        one.account,
        one.user or "",
        one.parent_account or "",
        1 if count(one.shares) is None else one.shares,
        one.is_default,
        forbids_jobs(count(one.max_jobs), count(one.max_submit_jobs)),
        0 in (one.group_jobs, one.group_submit_jobs) or forbids_cpus(tres(one.group_tres), tres(one.group_tres_mins)),
    )
