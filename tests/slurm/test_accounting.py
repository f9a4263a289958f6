"""llmflow's figures against real Slurm's own."""

import os
import subprocess
from datetime import datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest

from llmflow.cluster.accounting.usage import read_slurm_usage
from llmflow.cluster.accounts import build_mirror
from llmflow.cluster.sources.commands import CommandSource
from llmflow.cluster.sources.rest import RestSource
from llmflow.config.loading import parse_settings
from llmflow.energy.allocations import read_allocation
from tests.support.accounting import gpu_seconds
from tests.support.processes import wait_until

pytestmark = pytest.mark.slurm

SITE = """
org "univ_a" {}
org "inst_b" {}
org "lattice" {}
slurm {
  source   = "commands"
  accounts = { a_lattice = "lattice" }
}
pool "gpu" {}
model "m" {
  pool = "gpu"
  slurm {
    accounts   = ["svc_llm"]
    partitions = ["gpu"]
  }
}
"""


def slurm(line, user=None, zone="UTC"):
    environment = {"PATH": os.environ["PATH"], "SLURM_CONF": os.environ["SLURM_CONF"], "TZ": zone}
    options = {"user": user, "env": environment, "cwd": "/", "timeout": 120}
    return subprocess.run(line.split(), check=True, stdout=subprocess.PIPE, **options).stdout


def submit(account, gpus, script):
    return int(slurm(f"sbatch --parsable -o /dev/null -A {account} --gres=gpu:{gpus} {script}", "bob"))


@pytest.fixture
def script():
    path = Path(os.environ["LAB_DIR"]) / f"accounting-{os.getpid()}.sh"
    path.write_text("#!/bin/sh\nsleep $1\n")
    path.chmod(0o755)
    yield path
    path.unlink()


def test_the_figures_equal_sreports(script):
    zone = ZoneInfo("Asia/Tokyo")
    wait_until(lambda: f"{datetime.now(zone):%M:%S}" < "59:35")  # so that the jobs run within one hour
    start = datetime.now(zone).replace(minute=0, second=0, microsecond=0)
    end = start + timedelta(hours=1)
    jobs = f"{submit('a_physics', 2, f'{script} 2')},{submit('a_lattice', 1, f'{script} 3')}"
    wait_until(lambda: slurm(f"sacct -X -n -j {jobs} -o State").split() == [b"COMPLETED"] * 2)
    # sreport leaves the current hour out until it is rolled up, and would then count a running job to the hour's end.
    wait_until(lambda: not slurm("sacct -a -X -n -s RUNNING -o JobID"))
    slurm(f"sacctmgr -i rollup {start:%FT%T} {end:%FT%T}", zone=zone.key)
    # Asked for a longer period, it would stop at the hour that is nearest to now.
    report = f"sreport -P cluster AccountUtilizationByUser -T gres/gpu -t Seconds start={start:%FT%T} end={end:%FT%T}"
    totals = slurm(report, zone=zone.key)
    rows = [line.split("|") for line in totals.decode().splitlines()[5:]]
    charged = {account: int(used) for _, account, login, _, _, used in rows if not login}
    expected = {
        "univ_a": charged["univ_a"] - charged["a_lattice"],
        "lattice": charged["a_lattice"],
        "inst_b": charged.get("inst_b", 0),
        "": charged.get("svc_llm", 0),
    }
    assert min(expected["univ_a"], expected["lattice"]) >= 1

    settings = parse_settings(SITE, Path("gateway.hcl"))
    live = read_slurm_usage(settings, None, start, end, zone)
    assert (live.coverage.sacct, live.coverage.sreport, live.coverage.gpu_source) == ("command", "command", "sacct")
    assert gpu_seconds(live) == expected
    assert gpu_seconds(read_slurm_usage(settings, None, start, end, zone, sreport=totals)) == expected
    mirror = build_mirror(CommandSource().associations(), None)
    for layout in ("-P -o JobID,Account,Start,End,AllocTRES", "-X -o JobID,Account,Start,End,AllocTRES%90"):
        listed = slurm(f"sacct -a -D {layout} -S {start:%FT%T}", zone=zone.key)
        partners = read_slurm_usage(settings, mirror, start, end, zone, sacct=listed).partners
        assert [partners[name].gpu_seconds for name in ("univ_a", "lattice")] == [
            expected["univ_a"],
            expected["lattice"],
        ]


def test_both_sources_say_which_gpus_a_job_holds(script):
    jobs = [submit("a_physics", gpus, f"{script} 60") for gpus in (1, 2)]
    try:
        wait_until(lambda: slurm(f"squeue -h -j {jobs[0]},{jobs[1]} -o %T").split() == [b"RUNNING"] * 2)
        rest = RestSource(os.environ["SLURMRESTD_URL"], Path(os.environ["SLURM_TOKEN_FILE"]))
        one, two = (read_allocation(CommandSource(), job) for job in jobs)
        assert [read_allocation(rest, job) for job in jobs] == [one, two]
        assert (len(one["gpu01"]), len(two["gpu01"]), len({*one["gpu01"], *two["gpu01"]})) == (1, 2, 3)
    finally:
        slurm(f"scancel {jobs[0]} {jobs[1]}")
