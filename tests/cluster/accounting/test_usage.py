import os
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from llmflow.cluster.accounting.figures import SlurmUsage
from llmflow.cluster.accounting.usage import read_slurm_usage
from llmflow.config.settings import Settings
from tests.support.accounting import captured, gpu_seconds, joules, notes, sreport

SACCT, SREPORT = captured("sacct-december"), captured("sreport-P-seconds")
EXACT = {"univ_a": 10_070 * 60, "inst_b": 960 * 60, "": 20_160 * 60}
SHARED_ACCOUNT = """JobID|Account|User|Start|End|AllocTRES
1|univ_a|svc|2026-12-02T00:00:01|2026-12-02T00:01:01|gres/gpu=1
2|univ_a|bob|2026-12-30T00:00:01|2026-12-30T00:00:11|gres/gpu=1
"""


@pytest.fixture
def commands(tmp_path, monkeypatch):
    """Puts a stand-in for one of Slurm's commands on a PATH that has no other. It notes how it was called."""
    monkeypatch.setenv("PATH", str(tmp_path))

    def install(name, output, status=0):
        (tmp_path / f"{name}.out").write_text(output)
        script = f'echo "TZ=$TZ $*" >> $0.calls; PATH={os.defpath} cat $0.out >&{1 + bool(status)}; exit {status}'
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
        return lambda: (tmp_path / f"{name}.calls").read_text().splitlines()

    return install


def test_with_no_slurm_block_nothing_is_run(commands):
    commands("sacct", SACCT.read_text())
    period = datetime(2026, 12, 1, tzinfo=UTC), datetime(2027, 1, 1, tzinfo=UTC)
    assert read_slurm_usage(Settings(), None, *period, UTC) == SlurmUsage()


def test_accounts_that_nothing_places_are_listed_and_leave_the_partners_unknown(read):
    usage = read(SACCT, tree=False, orgs='org "univ_a" {}\norg "inst_b" {\nteam "b_robotics" {}\n}')
    labs = {"a_biology": 5400, "a_biology_shared_instruments": 1200, "a_lattice": 216_000, "a_physics": 381_600}
    assert gpu_seconds(usage) == EXACT | {"univ_a": None} | labs
    assert notes(usage)["unmapped"] == {"accounts": tuple(labs)}


def test_the_map_wins_over_the_tree_and_covers_sub_accounts(read):
    usage = read(SACCT, cluster='accounts = { a_physics = "inst_b", a_biology = "nobody" }')
    assert gpu_seconds(usage) == EXACT | {
        "univ_a": 0,
        "inst_b": 57_600 + 597_600,
        "a_biology": 5400,
        "a_biology_shared_instruments": 1200,
    }


def test_mirrored_organisations_are_partners(read):
    assert gpu_seconds(read(SACCT, orgs="", cluster="mirror {}")) == EXACT


@pytest.mark.parametrize(("name", "source"), [("P-seconds", "sreport"), ("P-hours", "sacct")])
def test_sreport_gives_sacct_its_tree_and_the_finer_one_gives_the_gpu_time(read, name, source):
    usage = read(SACCT, captured(f"sreport-{name}"), tree=False)
    assert (gpu_seconds(usage), usage.coverage.gpu_source) == (EXACT, source)
    assert joules(usage) == {"univ_a": 362_520_000, "inst_b": 37_440_000}


def test_jobs_that_were_purged_keep_their_gpu_time_and_have_unknown_energy(read):
    remaining = "".join(line for line in SACCT.read_text().splitlines(True) if "b_robotics" not in line)
    usage = read(remaining + "99|a_physics|2026-12-30T10:00:00|2026-12-30T10:00:00|0||", SREPORT)
    assert (gpu_seconds(usage), joules(usage)["inst_b"]) == (EXACT, None)
    assert notes(usage)["sources_differ"] == {"sacct": 1_813_800, "sreport": 1_871_400, "used": "sreport"}


def test_the_service_is_told_from_a_partner_in_one_account_by_its_user(read):
    jobs, expected = 'accounts = ["univ_a"]\nusers = ["svc"]', {"univ_a": 10, "inst_b": 0, "": 60}
    assert gpu_seconds(read(SHARED_ACCOUNT, jobs=jobs)) == expected
    totals = sreport([("root", "", 70), ("univ_a", "", 70), ("univ_a", "bob", 10), ("univ_a", "svc", 60)])
    assert gpu_seconds(read(sreport=totals, jobs=jobs)) == expected
    no_users = read(SHARED_ACCOUNT.replace("User", "Group"), jobs=jobs)
    assert (gpu_seconds(no_users)["univ_a"], notes(no_users)["service_not_apart"]) == (70, {"account": "univ_a"})


def test_a_file_with_only_the_services_jobs_says_nothing_of_the_partners(read):
    usage = read(SHARED_ACCOUNT.replace("univ_a", "svc_llm"))
    assert gpu_seconds(usage) == {"univ_a": None, "inst_b": None, "": 70}


def test_commands_are_asked_in_utc_for_the_zones_month(read, commands):
    sacct_calls = commands("sacct", SACCT.read_text())
    banner = SREPORT.read_text().replace("2026-12-01T00", "2026-11-30T23").replace("31T23", "31T22")
    sreport_calls = commands("sreport", banner)
    commands("scontrol", "AcctGatherEnergyType = acct_gather_energy/ipmi\nPrologFlags = Alloc,Contain\n")
    usage = read(zone=ZoneInfo("Europe/Paris"), cluster='cluster = "lab"')
    assert (gpu_seconds(usage), usage.coverage.sacct, usage.coverage.gpu_source) == (EXACT, "command", "sreport")
    [sacct], [totals] = sacct_calls(), sreport_calls()
    assert sacct.startswith("TZ=UTC -a -D -P")
    assert sacct.endswith("-M lab -X -S 2026-11-30T23:00:00 -E 2026-12-31T23:00:00")
    assert totals.startswith("TZ=UTC -M lab")
    assert totals.endswith("-t Seconds tree start=2026-11-30T23:00:00 end=2026-12-31T23:00:00")


def test_a_long_period_is_asked_for_in_parts_with_steps_and_no_job_counts_twice(read, commands):
    calls = commands("sacct", SACCT.read_text())
    commands("scontrol", "AcctGatherEnergyType = acct_gather_energy/ipmi\nPrologFlags = (null)\n")
    assert gpu_seconds(read(period=("2026-10-01", "2027-01-01"))) == EXACT
    assert ["-X" in call for call in calls()] == [False] * 3


def test_rollups_that_are_behind_give_way_to_sacct(read, commands):
    commands("sacct", SACCT.read_text())
    commands("sreport", sreport([]))
    usage = read()
    assert (gpu_seconds(usage), notes(usage)["sources_differ"]["used"]) == (EXACT, "sacct")


def test_private_data_is_noticed(read, commands, monkeypatch):
    monkeypatch.setattr("llmflow.cluster.accounting.commands.own_user", lambda: "svc_llm")
    commands("sacct", SACCT.read_text())
    commands("sacctmgr", "PrivateData = jobs,usage\n")
    usage = read()
    assert gpu_seconds(usage) == EXACT | {"univ_a": None, "inst_b": None}
    assert notes(usage)["hidden"] == {"program": "sacct"}


def test_a_command_or_a_configured_file_that_fails_is_a_note_without_the_path(read, commands, tmp_path):
    commands("sacct", "sacct: error: Connection refused", status=1)
    usage = read(cluster='sreport_file = "absent.txt"')
    assert usage.partners == {}
    assert [note.values["reason"] for note in usage.notes] == [
        "sreport_file cannot be read: No such file or directory.",
        "sacct failed: sacct: error: Connection refused",
    ]
    assert gpu_seconds(read(cluster=f'sreport_file = "{SREPORT}"')) == EXACT
