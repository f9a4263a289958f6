"""Which jobs serve a model, and which only say so. No I/O.

A job serves model M on port P, with C slots, when its name or else its comment is llmflow:M:P or llmflow:M:P:C.
Plain llmflow:M is a job that has yet to announce its port. An owner can change a name at any time, and without
AccountingStorageEnforce anyone can use any account, so each listing is judged from scratch, by user too.
"""

import ipaddress
import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from llmflow.cluster.sources.source import CLAIM_PREFIX, Job
from llmflow.config.slurm import ModelJobs

_HOST = re.compile(r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,251}[A-Za-z0-9])?")


class Claim(NamedTuple):
    job: Job
    port: int | None
    capacity: int
    gpus: int
    drains_at: float  # seconds since 1970

    @property
    def endpoint(self) -> tuple[int, int, str, int | None]:
        """A requeued job keeps its id, and is another instance."""
        return self.job.id, self.job.start, self.job.node, self.port


class Verdict(NamedTuple):
    trusted: list[Claim]  # those that have not ended, oldest first
    rejected: list[tuple[Job, str]]


def judge(jobs: Collection[Job], model: str, rules: ModelJobs, users: Collection[str]) -> Verdict:
    pattern = re.compile(re.escape(CLAIM_PREFIX + model) + r"(?::([0-9]{1,5})(?::([0-9]{1,9}))?)?")
    verdict, gpus = Verdict([], []), Counter[int]()
    for job in jobs:
        gpus[job.leader or job.id] += job.gpus
    for job in sorted(jobs, key=lambda job: job.id):
        found = [match for text in (job.name, job.comment) if (match := pattern.fullmatch(text))]
        waits_in_scrontab = job.cron and job.phase == "pending"
        if not found or job.phase == "ended" or job.leader not in (0, job.id) or waits_in_scrontab:
            continue
        port, capacity = next((match.groups() for match in found if match[1]), (None, None))
        if reason := _objection(job, rules, users, port, capacity):
            verdict.rejected.append((job, reason))
        else:
            slots = min(int(capacity or rules.instance_capacity), rules.max_instance_capacity)
            drains_at = job.end - min(rules.drain_before, (job.end - job.start) / 4) if job.end else float("inf")
            verdict.trusted.append(Claim(job, int(port) if port else None, slots, gpus[job.id], drains_at))
    return verdict


def _objection(job: Job, rules: ModelJobs, users: Collection[str], port: str | None, capacity: str | None) -> str:
    objections = {
        "account": job.account not in rules.accounts,
        "partition": not set(job.partition.split(",")) <= set(rules.partitions),
        "user": job.user not in users,
        "port": port is not None and not 0 < int(port) < 65536,
        "capacity": capacity is not None and not int(capacity),
        "host": job.phase == "running" and not _HOST.fullmatch(job.node),
    }
    return next((reason for reason, holds in objections.items() if holds), "")


def instance_url(scheme: str, address: str, port: int) -> str | None:
    """None unless the address is a plain host name or number."""
    if _HOST.fullmatch(address):
        return f"{scheme}://{address}:{port}"
    with suppress(ValueError):
        if not ipaddress.IPv6Address(address).scope_id:
            return f"{scheme}://[{address}]:{port}"
    return None
