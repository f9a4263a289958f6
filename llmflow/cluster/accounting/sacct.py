"""Reads sacct's output into arrays, with an entry for each run of a job. A run takes about 50 bytes."""

import re
from array import array
from collections.abc import Callable
from dataclasses import dataclass, fields
from datetime import datetime, tzinfo
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llmflow.cluster.accounting.table import Table
from llmflow.cluster.sources.source import count_gpus, parse_tres

FIELDS = "JobID,JobIDRaw,Account,User,Start,End,ElapsedRaw,AllocTRES,ConsumedEnergyRaw,NodeList"
REMEDY = f"Make it with: sacct -a -D -P -o {FIELDS} -S START -E END"
MAX_RUNS = 20_000_000
UNKNOWN = -1

_LATEST = 2**32 - 1  # in the year 2106
_NO_VALUE = 2**62  # Slurm's marks for "not measured" are just below 2**64
_NO_TIME = frozenset({"", "unknown", "none"})
_JOB_ID = re.compile(r"([0-9]{1,10})(?:(\+)[0-9]+|(_)[0-9]+)?")

Numbers = NDArray[np.int64]


@dataclass
class Runs:
    """Times are in seconds since 1970."""

    start: Numbers
    end: Numbers  # UNKNOWN while it runs
    elapsed: Numbers  # which leaves suspensions out. It may be UNKNOWN
    joules: Numbers  # or UNKNOWN
    gpus: NDArray[np.int32]
    nodes: NDArray[np.int32]  # 0 if that is not known
    submitter: NDArray[np.int32]  # a place in `Listing.submitters`
    hostlist: NDArray[np.int32]  # a place in `Listing.hostlists`


class Submitter(NamedTuple):
    account: str
    user: str | None  # None if the output has no such column
    job_id: int | None  # only in the accounts that were asked for, and where the output gives it


class Listing(NamedTuple):
    runs: Runs
    submitters: list[Submitter]
    hostlists: list[str] | None
    local_times: bool  # some named no zone


class _Clock:
    """Working out a zone's offset is slow, so it is done once for each hour."""

    def __init__(self, table: Table, zone: tzinfo) -> None:
        self.local = False
        self._table = table
        self._zone = zone
        self._hours: dict[str, int] = {}
        self._seconds = {f":{second // 60:02}:{second % 60:02}": second for second in range(3600)}

    def read(self, text: str) -> int:
        if len(text) == 10 and text.isdecimal():
            return int(text)
        try:
            return self._hours[text[:13]] + self._seconds[text[13:]]
        except KeyError:
            instant = self._parse(text.strip())
        if instant != UNKNOWN and text[13:] in self._seconds:
            self._hours[text[:13]] = instant - self._seconds[text[13:]]
        return instant

    def _parse(self, text: str) -> int:
        if text.lower() in _NO_TIME:
            return UNKNOWN
        if len(text) == 10 and text.isdecimal():
            return int(text)
        try:
            when = datetime.fromisoformat(text.replace("/", "-"))
            instant = int(when.replace(tzinfo=when.tzinfo or self._zone).timestamp())
        except (ValueError, OverflowError):
            instant = UNKNOWN
        if not 0 <= instant <= _LATEST or ":" not in text:
            raise self._table.bad_value(text, "a time such as 2027-01-31T08:00:00")
        self.local |= when.tzinfo is None
        return instant


def read_sacct(table: Table, zone: tzinfo, cluster: str | None, by_job: Callable[[str], bool]) -> Listing:
    """`by_job` says of an account whether its jobs must be told apart."""
    at_id, at_account = table.require("JobID", "JobIDRaw"), table.require("Account")
    at_start, at_end = table.require("Start"), table.require("End")
    at_raw, at_user, at_cluster = table.column("JobIDRaw"), table.column("User"), table.column("Cluster")
    at_elapsed, at_hosts = table.column("ElapsedRaw"), table.column("NodeList")
    at_tres, at_energy = table.column("AllocTRES"), table.column("ConsumedEnergyRaw")
    if at_tres is None and at_energy is None:
        raise table.refusal("has neither AllocTRES nor ConsumedEnergyRaw (ConsumedEnergy is rounded)")

    def count(text: str) -> int:
        number = int(text) if text.isdecimal() and len(text) < 19 else table.count(text) if text.strip() else UNKNOWN
        return number if number < _NO_VALUE else UNKNOWN

    @lru_cache(4096)
    def resources(tres: str) -> tuple[int, int]:
        counts = parse_tres(re.sub(r"\s", "", tres).lower())
        gpus, nodes = count_gpus(counts), counts.get("node", 0)
        if tres.rstrip().endswith("+") or (tres.strip() and not counts) or max(gpus, nodes) >= 2**31:
            raise table.bad_value(tres, "a whole list of resources")
        return gpus, nodes

    clock = _Clock(table, zone)
    instant, apart = clock.read, lru_cache(None)(by_job)
    submitters: dict[tuple[str, str | None, int | None], int] = {}
    hostlists: dict[str, int] = {}
    wide, narrow = array("q"), array("i")
    awaits_step = ""  # the job just read, if it has no energy of its own
    steps = False
    for cells in table.rows():
        job = cells[at_id]
        if "." in job or "," in job:  # a step, or pending tasks of an array
            # A job that never calls srun has its energy on these. Steps overlap, so they are never added up.
            steps = steps or "." in job
            if awaits_step and at_energy is not None:
                owner, _, step = job.strip().lower().partition(".")
                if owner == awaits_step and step in ("batch", "extern"):
                    wide[-2] = max(wide[-2], count(cells[at_energy]) or UNKNOWN)
            continue
        awaits_step = ""
        start, end = instant(cells[at_start]), instant(cells[at_end])
        if start == UNKNOWN or (cluster and at_cluster is not None and cells[at_cluster].strip().lower() != cluster):
            continue
        if 0 <= end < start - 3600:  # less may be the end of summer time
            raise table.bad_value(cells[at_end], "after the job's start")
        # Each job's energy differs, and would defeat the cache.
        before, _, after = ("" if at_tres is None else cells[at_tres]).partition("energy=")
        listed, _, after = after.partition(",")
        joules = count(listed if at_energy is None else cells[at_energy]) or UNKNOWN
        if joules == UNKNOWN:
            awaits_step = job.strip()
        account, user = cells[at_account], None if at_user is None else cells[at_user]
        job_id = _job_id(table, job, None if at_raw is None else cells[at_raw]) if apart(account) else None
        elapsed = UNKNOWN if at_elapsed is None else count(cells[at_elapsed])
        if elapsed > _LATEST:
            raise table.bad_value(str(elapsed), "a job's seconds")
        wide.extend((start, end, elapsed, joules, hash((job.strip(), start))))
        narrow.extend(resources(before + after))
        narrow.append(submitters.setdefault((account, user, job_id), len(submitters)))
        narrow.append(0 if at_hosts is None else hostlists.setdefault(cells[at_hosts], len(hostlists)))
        if len(narrow) > 4 * MAX_RUNS:
            raise table.refusal(f"has more than {MAX_RUNS:,} jobs; ask for a shorter period")

    if steps and not wide:
        raise table.refusal("has only steps and no job: each JobID has a point in it")
    times, counts = np.frombuffer(wide, np.int64).reshape(-1, 5).T, np.frombuffer(narrow, np.int32).reshape(-1, 4).T
    runs, identities = Runs(times[0], times[1], times[2], times[3], *counts), times[4]
    return Listing(
        _without_repeats(runs, identities),
        [Submitter(account.strip().lower(), user and user.strip(), job_id) for account, user, job_id in submitters],
        None if at_hosts is None else [text.strip() for text in hostlists],
        clock.local,
    )


def _job_id(table: Table, job: str, raw: str | None) -> int | None:
    """The gateway knows a heterogeneous job by its leader, and an array's task by its own number."""
    found = _JOB_ID.fullmatch(job.strip())
    if found and not found[3]:
        return int(found[1])
    return table.count(raw) if raw else None


def _without_repeats(runs: Runs, identities: Numbers) -> Runs:
    """Outputs that were joined both list the jobs at their seam. The later one knows more."""
    _, from_the_end = np.unique(identities[::-1], return_index=True)
    if len(from_the_end) == len(identities):
        return runs
    kept = len(identities) - 1 - from_the_end
    columns: list[Any] = [getattr(runs, column.name)[kept] for column in fields(runs)]
    return Runs(*columns)
