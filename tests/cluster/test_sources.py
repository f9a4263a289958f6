"""Each source gives the same jobs and accounts, on every release, and fails rather than give less."""

import csv
import os
import sys
from types import SimpleNamespace

import pytest

from llmflow.cluster.accounts import build_mirror
from llmflow.cluster.claims import judge
from llmflow.cluster.reading import Reader
from llmflow.cluster.sources import commands
from llmflow.cluster.sources.library import LibrarySource
from llmflow.cluster.sources.rest import RestSource
from llmflow.cluster.sources.source import PARENT_SHARE, SlurmError
from llmflow.config.slurm import ModelJobs
from tests.support.captures import CAPTURES
from tests.support.slurmrestd import RELEASES, captured, token

RULES = ModelJobs(accounts=["svc_llm"], partitions=["gpu", "big"])
every_release = pytest.mark.parametrize("slurm", RELEASES, indirect=True)


@pytest.fixture
def rest(slurm, tmp_path):
    return RestSource(slurm.url, tmp_path / "slurm.jwt")


def serving(jobs, model):
    claims = judge(jobs, model, RULES, ["svc_llm"]).trusted
    return [(one.job.id, one.job.phase, one.port, one.capacity) for one in claims]


@every_release
def test_the_captured_jobs_give_the_right_members(rest):
    listing = rest.listing(["svc_llm"], None)
    jobs = listing.jobs
    assert serving(jobs, "llama") == [(6, "running", 8000, 8), (11, "paused", 8003, 8), (19, "pending", 8005, 8)]
    assert serving(jobs, "qwen") == [(7, "running", 8001, 8)]
    assert serving(jobs, "mistral") == [(9, "pending", 8010, 8), (15, "running", 8010, 8), (16, "running", 8010, 8)]
    [big] = judge(jobs, "big", RULES, ["svc_llm"]).trusted
    assert (big.job.id, big.job.node, big.capacity, big.gpus) == (13, "gpu01", 4, 2)
    assert [(job.id, why) for job, why in judge(jobs, "llama", RULES, ["svc_llm"]).rejected] == [(8, "account")]
    assert [job.array_task for job in jobs if job.id in (9, 15, 16)].count("") == 1
    assert 17 in listing.started - {job.id for job in jobs}  # bob's, which claims nothing
    assert rest.address("gpu02") == "127.0.0.2"


@every_release
def test_the_captured_associations_give_the_tree_that_sacctmgr_shows(rest, slurm):
    mirror = build_mirror(rest.associations(), None)
    with (CAPTURES / "slurm" / slurm.release / "sacctmgr-assoc-parent.txt").open() as file:
        rows = [
            [*(row[name] for name in ("Cluster", "Account", "User", "ParentName", "Share")), *[""] * 6]
            for row in csv.DictReader(file, delimiter="|")
        ]
    assert mirror.accounts == build_mirror([commands.parse_association(row, ()) for row in rows], "lab").accounts
    assert mirror.accounts["a_physics"].members == {"alice": 1, "bob": 1, "carol": None}
    assert (mirror.accounts["b_zero"].share, mirror.default_accounts["bob"]) == (0, "a_physics")


@every_release
def test_private_data_is_an_error_and_not_a_smaller_tree(rest, slurm):
    slurm.associations = captured(slurm.release, "associations-private-data.json")
    with pytest.raises(SlurmError, match="AdminLevel=Operator"):
        build_mirror(rest.associations(), None)


@every_release
def test_an_expired_token_is_an_error_until_its_file_changes(rest, slurm):
    assert rest.jobs([99999]) == []
    slurm.token = token(expires=2**32)
    for read in (lambda: rest.listing([], None), rest.associations, lambda: rest.jobs([6])):
        with pytest.raises(SlurmError, match="scontrol token") as raised:
            read()
        assert "mark" not in str(raised.value)
    rest.token_file.write_text(slurm.token)
    assert [job.id for job in rest.jobs([6])] == [6]


def test_a_later_poll_reads_only_the_new_jobs_and_the_trusted_users(rest, slurm):
    first = rest.listing(["svc_llm"], None)
    slurm.add_job("llmflow:llama:9000", user_name="dave")
    next(job for job in slurm.jobs if job["job_id"] == 18)["comment"] = "llmflow:llama:9001"
    slurm.asked.clear()
    second = rest.listing(["svc_llm"], first)
    assert not {"jobs", "17"} & {path.rpartition("/")[2] for path in slurm.asked}
    assert (18, "running", 9001, 8) in serving(second.jobs, "llama")
    assert [job.id for job, _ in judge(second.jobs, "llama", RULES, ["svc_llm"]).rejected] == [101]
    assert second.started == first.started | {101}


@pytest.mark.parametrize("release", [name for name in RELEASES if name != "22.05.8"])
def test_the_captured_states_name_the_same_jobs(release):
    states = {int(one["job_id"].replace("+", "_").partition("_")[0]) for one in captured(release, "jobs-state.json")}
    assert states == {job["job_id"] for job in captured(release, "jobs.json")}


def test_a_wrong_version_or_a_dead_server_says_so(rest, slurm):
    with pytest.raises(SlurmError, match="leave api_version out"):
        RestSource(slurm.url, rest.token_file, api_version="v0.0.1").listing([], None)
    with pytest.raises(SlurmError, match="Cannot reach slurmrestd"):
        RestSource("http://127.0.0.1:1", rest.token_file).listing([], None)


def test_a_jobs_name_cannot_forge_a_line_of_squeue():
    forged = "x|(null)|svc_llm|svc_llm|gpu|RUNNING\n66|llmflow:m:8000"
    values = [
        "8",
        forged,
        "(null)",
        "b",
        "dave",
        "gpu",
        "RUNNING",
        "None",
        "gpu01",
        "1",
        "NONE",
        "gres/gpu=2",
        "N/A",
        "8",
        "N/A",
    ]
    [job] = commands.parse_jobs("~secret".join([*values, "\n"]), "~secret")
    assert (job.id, job.name, job.user, job.end, job.gpus, job.array_task) == (8, forged, "dave", 0, 2, "")
    with pytest.raises(SlurmError, match="cut short"):
        commands.parse_jobs("~secret".join(values[:9]), "~secret")


def test_pyslurm_on_a_stand_in_that_follows_its_source(monkeypatch):
    """pyslurm 25.11.2 gives None for 0, except for limits and shares, and lists typed GPUs beside their total."""
    gpus = {"gpu": SimpleNamespace(type=None, count=2), "gpu:h100": SimpleNamespace(type="h100", count=2)}
    job = SimpleNamespace(
        id=15,
        name="llmflow:m:8000",
        comment=None,
        account="svc_llm",
        user_name="svc_llm",
        partition="gpu",
        state="RUNNING",
        state_reason=None,
        batch_host="gpu01",
        gpus=gpus,
        start_time=10,
        end_time=9000,
        heterogeneous_id=None,
        is_cronjob=False,
        array_id=9,
        array_task_id=None,
        array_tasks_waiting=None,
    )
    association = SimpleNamespace(
        cluster="lab",
        account="a",
        user="bob",
        parent_account=None,
        shares=PARENT_SHARE,
        is_default=True,
        max_jobs=0,
        max_submit_jobs="UNLIMITED",
        group_jobs=None,
        group_submit_jobs=None,
        group_tres=None,
        group_tres_mins=None,
    )
    stand_in = SimpleNamespace(
        RPCError=ConnectionError,
        Jobs=SimpleNamespace(load=lambda: {15: job}),
        Node=SimpleNamespace(load=lambda name: SimpleNamespace(address="10.0.0.1")),
        db=SimpleNamespace(Associations=SimpleNamespace(load=lambda: {1: association})),
    )
    monkeypatch.setitem(sys.modules, "pyslurm", stand_in)
    source = LibrarySource()
    [found], [member] = source.listing([], None).jobs, source.associations()
    assert (found.phase, found.gpus, found.array_task, source.address("gpu01")) == ("running", 2, "9_0", "10.0.0.1")
    assert (member.share, member.no_jobs, member.no_group_jobs, source.jobs([1])) == (PARENT_SHARE, True, False, [])


async def test_a_source_that_ends_its_process_is_an_error_here():
    with pytest.raises(SlurmError, match="process that reads Slurm ended"):
        await Reader().call(os._exit, 1)
