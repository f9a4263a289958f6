from urllib.parse import urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from llmflow.cluster.claims import Claim, instance_url, judge
from llmflow.cluster.planning import is_expiring, plan
from llmflow.cluster.sources.source import Job
from llmflow.config.slurm import ModelJobs

RULES = ModelJobs(accounts=["svc"], partitions=["gpu"], max_instance_capacity=64)
JOB = Job(1, "llmflow:org/m:7b:8000:16", "", "svc", "svc", "gpu", ("RUNNING",), node="gpu01", start=0, end=86400)


def verdict(**changes):
    return judge([replace(JOB, **changes)], "org/m:7b", RULES, ["svc"])


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"account": "lab"}, "account"),
        ({"partition": "gpu,debug"}, "partition"),
        ({"user": "dave"}, "user"),
        ({"name": "llmflow:org/m:7b:99999"}, "port"),
        ({"name": "llmflow:org/m:7b:8000:0"}, "capacity"),
        ({"node": "evil.example/x"}, "host"),
    ],
)
def test_a_job_needs_every_kind_of_trust(changes, reason):
    assert (verdict(**changes).trusted, [why for _, why in verdict(**changes).rejected]) == ([], [reason])


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, (8000, 16, 86100)),
        ({"name": "llmflow:org/m:7b", "comment": "llmflow:org/m:7b:81:999"}, (81, 64, 86100)),
        ({"name": "vllm", "comment": "llmflow:org/m:7b", "end": 400}, (None, 8, 300)),
    ],
)
def test_a_claim_gives_the_port_the_slots_and_the_time_to_drain(changes, expected):
    [claim] = verdict(**changes).trusted
    assert (claim.port, claim.capacity, claim.drains_at) == expected


@given(st.text() | st.text("a.:/@#?[]%1"))
def test_no_address_steers_the_url(address):
    if url := instance_url("http", address, 8000):
        assert urlsplit(url)[1:] in ((f"{address}:8000", "", "", ""), (f"[{address}]:8000", "", "", ""))


JOBS = st.lists(st.tuples(st.sampled_from(["PENDING", "RUNNING", "ready"]), st.sampled_from([1500, 9000])), max_size=8)


@given(JOBS, st.integers(0, 6))
def test_a_plan_reaches_the_number_is_idempotent_and_keeps_what_serves(described, wanted):
    def claim(number, state, end):
        return Claim(replace(JOB, id=number, states=(state.replace("ready", "RUNNING"),), end=end), 1, 1, 1, end - 300)

    claims = [claim(number, *one) for number, one in enumerate(described)]
    ready = {number for number, (state, _) in enumerate(described) if state == "ready"}
    first = plan(claims, ready, wanted, 600, 1000)
    kept = [one for one in claims if one.job.id not in first.retire]
    assert sum(not is_expiring(one, 600, 1000) for one in kept) + first.submit == wanted
    assert len(ready - first.retire) == min(wanted, len(ready))
    submitted = [claim(100 + number, "PENDING", 9000) for number in range(first.submit)]
    assert plan([*claims, *submitted], ready - first.retire, wanted, 600, 1000) == (0, first.retire)
