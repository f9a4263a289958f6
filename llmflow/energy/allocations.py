"""Asks Slurm which GPUs of which nodes a job holds. It blocks."""

import re
from collections.abc import Iterator

import msgspec

from llmflow.cluster.accounting.hostlists import expand
from llmflow.cluster.programs import run
from llmflow.cluster.sources.rest import Answer, Number, RestSource, plain_number
from llmflow.cluster.sources.source import SlurmError, Source

Allocation = dict[str, list[int]]

_INDEXES = re.compile(r"(?:^|,)gpu(?::[^,(]*)?\(IDX:([0-9,-]+)\)")
_NODES = re.compile(r"(?m)^ +Nodes=(\S+) CPU_IDs=\S* Mem=\S* GRES=(\S*)")


class _Job(msgspec.Struct):
    job_id: int
    het_job_id: Number = None
    nodes: str | None = None
    gres_detail: list[str | None] = []  # for each node


class _Jobs(Answer):
    jobs: list[_Job]


def read_allocation(source: Source, job_id: int) -> Allocation:
    """The indexes by node, for all the components of a heterogeneous job. pyslurm's sites have scontrol."""
    if isinstance(source, RestSource):
        with source.client() as client:
            details = _rest_details(source.get(client, "slurm", f"job/{job_id}", _Jobs).jobs, job_id)
    else:
        details = _scontrol_details(run("scontrol", "--details", "show", "job", str(job_id)), job_id)
    allocation: Allocation = {}
    for node, gres in details:
        for ranges in _INDEXES.findall(gres):
            allocation.setdefault(node, []).extend(map(int, expand(f"[{ranges}]")))
    if not allocation:
        raise SlurmError("Slurm does not say which GPUs it has. Ask for whole GPUs, with File= in gres.conf.")
    return allocation


def _rest_details(jobs: list[_Job], job_id: int) -> Iterator[tuple[str, str]]:
    for job in jobs:  # an array's id also brings its other tasks
        if job_id in (job.job_id, plain_number(job.het_job_id)) and job.gres_detail:
            nodes = expand(job.nodes or "")
            if len(nodes) != len(job.gres_detail):
                raise SlurmError("Slurm lists GPUs for only some of its nodes, and does not say which.")
            yield from zip(nodes, (gres or "" for gres in job.gres_detail), strict=True)


def _scontrol_details(text: str, job_id: int) -> Iterator[tuple[str, str]]:
    for record in re.split(r"(?m)^(?=JobId=)", text):
        if re.match(rf"JobId=(?:[0-9]+ HetJobId=)?{job_id} ", record):
            for nodes, gres in _NODES.findall(record):
                yield from ((node, gres) for node in expand(nodes))
