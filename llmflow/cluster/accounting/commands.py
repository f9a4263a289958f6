"""Runs sacct and sreport. Times go in and come out in UTC, so neither the host's zone nor summer time matters."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from typing import IO

from llmflow.cluster.accounting import sacct, sreport
from llmflow.cluster.programs import own_user, run, run_into, settings_of
from llmflow.cluster.sources.commands import CommandSource
from llmflow.cluster.sources.source import SlurmError

TIMEOUT = 600
WINDOW = timedelta(days=31)  # slurmdbd builds a whole answer in memory, and sites cap its range


def _stamp(instant: datetime) -> str:
    return f"{instant.astimezone(UTC):%Y-%m-%dT%H:%M:%S}"


def _on(cluster: str | None) -> list[str]:
    return ["-M", cluster] if cluster else []


@contextmanager
def sacct_output(start: datetime, end: datetime, cluster: str | None) -> Iterator[IO[bytes]]:
    """-D lists every run of a requeued job. There is no -T, which would cut a job's time and not its energy."""
    options = ["-a", "-D", "-P", "-o", sacct.FIELDS, *_on(cluster), *([] if _needs_steps(cluster) else ["-X"])]
    start, end = start.astimezone(UTC), end.astimezone(UTC)
    with tempfile.TemporaryFile() as file:
        while start < end:
            period = ["-S", _stamp(start), "-E", _stamp(min(end, start + WINDOW))]
            run_into(file, TIMEOUT, "sacct", *options, *period, TZ="UTC", SLURM_TIME_FORMAT="%s")
            start += WINDOW
            if start > datetime.now(UTC):
                break
        file.seek(0)
        yield file


@contextmanager
def sreport_output(start: datetime, end: datetime, cluster: str | None) -> Iterator[IO[bytes]]:
    period = [f"start={_stamp(start)}", f"end={_stamp(end)}"]
    with tempfile.TemporaryFile() as file:
        run_into(file, TIMEOUT, "sreport", *_on(cluster), *sreport.ARGUMENTS, *period, TZ="UTC")
        file.seek(0)
        yield file


def account_parents(cluster: str | None) -> dict[str, str]:
    """As far as Slurm shows them."""
    with suppress(SlurmError):
        associations = CommandSource().associations()
        return {one.account: one.parent for one in associations if not one.user and cluster in (None, one.cluster)}
    return {}


def hides_jobs() -> bool:
    """With PrivateData=jobs, sacct shows an ordinary user only their own, and says nothing."""
    dbd = settings_of("sacctmgr", "show", "config")
    privileged = {"root", *(dbd.get(name, "").partition("(")[0] for name in ("SlurmUser", "SlurmUserId"))}
    if "jobs" not in dbd.get("PrivateData", "").lower() or own_user() in privileged:
        return False
    level = run("sacctmgr", "--noheader", "--parsable2", "show", "user", own_user(), "format=AdminLevel")
    return level.strip().lower() not in ("operator", "administrator")


def _needs_steps(cluster: str | None) -> bool:
    """Steps make sacct several times slower. They hold the energy of jobs with no srun, unless jobs are contained."""
    with suppress(SlurmError):
        config = settings_of("scontrol", *_on(cluster), "show", "config")
        unmeasured = config.get("AcctGatherEnergyType", "").endswith(("none", "(null)"))
        return not unmeasured and "contain" not in config.get("PrologFlags", "").lower()
    return True
