"""Which jobs to submit and which to retire, for a model to have a given number. No I/O.

A job that is about to drain does not count, so it gets a successor. It stays until that successor answers.
"""

from collections.abc import Collection
from typing import NamedTuple

from llmflow.cluster.claims import Claim


class Plan(NamedTuple):
    submit: int
    retire: frozenset[int]


def is_expiring(claim: Claim, lead: float, now: float) -> bool:
    job = claim.job
    return job.phase != "pending" and now >= claim.drains_at - min(lead, (job.end - job.start) / 2)


def plan(claims: Collection[Claim], ready: Collection[int], wanted: int, lead: float, now: float) -> Plan:
    """`ready` are the jobs that take requests, so one that has begun to drain stays the one to go."""

    def worth(claim: Claim) -> tuple[bool, bool, float, int]:
        return claim.job.id in ready, claim.job.phase == "running", claim.drains_at, -claim.job.id

    best_first = sorted(claims, key=worth, reverse=True)
    lasting = [claim.job.id for claim in best_first if not is_expiring(claim, lead, now)]
    expiring = [claim.job.id for claim in best_first if is_expiring(claim, lead, now)]
    gaps = wanted - sum(job_id in ready for job_id in lasting[:wanted])
    return Plan(max(0, wanted - len(lasting)), frozenset(lasting[wanted:] + expiring[gaps:]))
