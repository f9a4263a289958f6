"""Slurm's accounting of a period, by partner.

Energy and single jobs come from sacct. GPU time comes from sreport where that can be relied on, since it is what the
site charges by and it outlives purged jobs, and otherwise from sacct.
"""

from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta, tzinfo
from functools import partial
from pathlib import Path
from typing import NamedTuple

from llmflow.cluster.accounting import commands
from llmflow.cluster.accounting import sacct as jobs
from llmflow.cluster.accounting import sreport as totals
from llmflow.cluster.accounting.figures import Coverage, Note, SlurmUsage, Usage
from llmflow.cluster.accounting.inputs import Input
from llmflow.cluster.accounting.owners import SERVICE, Owner, Owners
from llmflow.cluster.accounting.table import Table
from llmflow.cluster.accounting.tally import Tally
from llmflow.cluster.sources.source import SlurmError
from llmflow.config.mirror import Mirror
from llmflow.config.settings import Settings
from llmflow.config.slurm import Cluster

ROLLUP_DELAY = timedelta(hours=2)
NOTABLE_DIFFERENCE = 0.001


class _Jobs(NamedTuple):
    tally: Tally
    by_owner: dict[Owner, Usage]
    hidden: bool
    local_times: bool


def read_slurm_usage(
    settings: Settings,
    mirror: Mirror | None,
    start: datetime,
    end: datetime,
    zone: tzinfo,
    sacct: Path | bytes | None = None,
    sreport: Path | bytes | None = None,
) -> SlurmUsage:
    """Blocks. `end` is not included, and a file's times are taken to be in `zone`.

    A `sacct` or `sreport` that is given and cannot be used raises `OperatorError`. A command or a configured file
    that fails earns a note instead. With no slurm block and no file, the result is `SlurmUsage()`.
    """
    block = settings.slurm or Cluster()
    cluster = block.cluster and block.cluster.lower()
    on_slurm = settings.slurm or any(model.slurm for model in settings.model.values())
    live = on_slurm and sacct is None and sreport is None
    whole_hours = not (start.timestamp() % 3600 or end.timestamp() % 3600)  # which is all that sreport knows
    run_sacct = partial(commands.sacct_output, start, end, cluster) if live else None
    run_sreport = partial(commands.sreport_output, start, end, cluster) if live and whole_hours else None
    of_jobs = Input("sacct", jobs.REMEDY, sacct, block.sacct_file, run_sacct)
    of_totals = Input("sreport", totals.REMEDY, sreport, block.sreport_file, run_sreport)

    notes: list[Note] = []
    parents = {name: account.parent for name, account in mirror.accounts.items()} if mirror else {}
    if of_jobs.origin == "command" and not parents:
        parents = commands.account_parents(cluster)

    def read_totals(table: Table) -> totals.Utilization:
        its_zone = zone if of_totals.origin == "file" else UTC
        found = totals.read_sreport(table, start, end, its_zone, cluster, Owners(settings, mirror, parents))
        _charged(found, Owners(settings, mirror, found.parents | parents))  # so that a cut name is this file's fault
        return found

    utilization = of_totals.read(read_totals, notes)
    owners = Owners(settings, mirror, (utilization.parents if utilization else {}) | parents)
    listed = of_jobs.read(partial(_read_jobs, owners, start, end, zone, cluster, of_jobs.origin == "file"), notes)
    coverage = replace(
        listed.tally.coverage if listed else Coverage(),
        sacct=of_jobs.origin if listed else None,
        sreport=of_totals.origin if utilization else None,
    )
    if coverage.sacct == "file" and not coverage.jobs:
        notes.append(Note("outside_period", {"jobs": coverage.outside}))
        listed = None
    if not (listed or utilization):
        return SlurmUsage(coverage=coverage, notes=notes)
    local_times = coverage.sreport == "file" or (listed and listed.local_times)
    if local_times and any(edge.astimezone(zone).utcoffset() for edge in (start, end)):
        notes.append(Note("zone_assumed", {"zone": str(zone)}))
    return _combine(owners, listed, utilization, coverage, notes, end)


def _read_jobs(
    owners: Owners, start: datetime, end: datetime, zone: tzinfo, cluster: str | None, from_file: bool, table: Table
) -> _Jobs:
    listing = jobs.read_sacct(table, zone, cluster, owners.serves)
    tally = Tally(listing, start, end, zone, from_file)
    by_owner = tally.by(lambda submitter: owners.of(submitter.account, submitter.user))
    # A file with nothing but the service's jobs is what its user gets under PrivateData, or without -a.
    hidden = by_owner.keys() == {SERVICE}
    if not from_file:
        with suppress(SlurmError):
            hidden = commands.hides_jobs()
    return _Jobs(tally, by_owner, hidden, listing.local_times)


def _charged(utilization: totals.Utilization, owners: Owners) -> dict[Owner, int]:
    seconds = Counter[Owner]()
    people = {charge.account: charge.user for charge in utilization.charges if charge.user}
    for account, user, used in utilization.charges:
        # What rounding left over goes with the account's people.
        seconds[owners.of(account, user or people.get(account, ""))] += used
    return {owner: max(0, used) for owner, used in seconds.items()}


def _combine(
    owners: Owners,
    listed: _Jobs | None,
    utilization: totals.Utilization | None,
    coverage: Coverage,
    notes: list[Note],
    end: datetime,
) -> SlurmUsage:
    usages: dict[Owner, Usage] = {}
    service_jobs: dict[int, Usage] = {}
    if listed:
        notes += listed.tally.notes
        if listed.hidden:
            notes.append(Note("hidden", {"program": "sacct"}))
            usages = {owner: usage for owner, usage in listed.by_owner.items() if owner == SERVICE}
        else:
            idle = _idle(owners, listed.by_owner) if coverage.spans_period else []
            usages = dict.fromkeys(idle, listed.tally.nothing) | listed.by_owner
        by_job = listed.tally.by(lambda one: one.job_id if owners.of(one.account, one.user) == SERVICE else None)
        service_jobs = {job_id: usage for job_id, usage in by_job.items() if job_id is not None}
        notes += [Note("service_not_apart", {"account": account}) for account in sorted(owners.mixed)]

    if utilization and _prefers_sreport(listed, utilization, coverage, notes, end):
        coverage = replace(coverage, gpu_source="sreport")
        usages = _with_gpu_time(usages, owners, utilization, notes)
        if utilization.end < min(end, datetime.now(UTC) - ROLLUP_DELAY) and not listed:
            notes.append(Note("partial_period", {"first": utilization.start, "last": utilization.end}))
    elif listed and listed.tally.gpu_seconds is not None:
        coverage = replace(coverage, gpu_source="sacct")
    else:
        notes.append(Note("no_gpus"))

    unmapped = {owner.name: usage for owner, usage in sorted(usages.items()) if owner.kind == "unmapped"}
    unmapped = {name: usage for name, usage in unmapped.items() if usage.gpu_seconds or usage.jobs}
    if unmapped:
        notes.append(Note("unmapped", {"accounts": tuple(unmapped)}))
    partners = {name: usages.get(Owner("partner", name), Usage()) for name in owners.partners}
    return SlurmUsage(partners, usages.get(SERVICE, Usage()), service_jobs, unmapped, coverage, notes)


def _idle(owners: Owners, present: Collection[Owner]) -> list[Owner]:
    """Those who ran nothing if they are absent. A partner with no known account may be behind an unmapped one."""
    doubt = any(owner.kind == "unmapped" and owner.name != "root" for owner in present)
    return [SERVICE, *(Owner("partner", name) for name in (owners.located if doubt else owners.partners))]


def _prefers_sreport(
    listed: _Jobs | None, utilization: totals.Utilization, coverage: Coverage, notes: list[Note], end: datetime
) -> bool:
    from_jobs = listed.tally.gpu_seconds if listed and not listed.hidden else None
    if from_jobs is None:
        return True
    unfinished = utilization.end < end or (coverage.sreport == "command" and end > datetime.now(UTC) - ROLLUP_DELAY)
    if not utilization.complete or (unfinished and coverage.spans_period):
        return False
    from_totals = sum(charge.seconds for charge in utilization.charges)
    if abs(from_totals - from_jobs) <= utilization.rounding + NOTABLE_DIFFERENCE * from_totals:
        return not utilization.rounding
    # sreport falls short when slurmdbd is behind with its rollups.
    preferred = from_totals > from_jobs or coverage.sreport == "file"
    used = "sreport" if preferred else "sacct"
    notes.append(Note("sources_differ", {"sacct": from_jobs, "sreport": from_totals, "used": used}))
    return preferred


def _with_gpu_time(
    usages: dict[Owner, Usage], owners: Owners, utilization: totals.Utilization, notes: list[Note]
) -> dict[Owner, Usage]:
    charged = _charged(utilization, owners)
    if utilization.complete:
        charged = dict.fromkeys(_idle(owners, [owner for owner in charged if charged[owner]]), 0) | charged
    else:
        notes.append(Note("hidden", {"program": "sreport"}))
        whole = owners.heads(charge.account for charge in utilization.charges)
        charged = {owner: used for owner, used in charged.items() if owner.kind != "partner" or owner.name in whole}
    if utilization.rounding:
        notes.append(Note("rounded", {"unit": utilization.unit}))
    combined = {}
    for owner in usages.keys() | charged.keys():
        usage, used = usages.get(owner, Usage()), charged.get(owner)
        if used is None and utilization.complete and usage.jobs:
            used = 0
        # If sacct lacks the jobs that were charged, their energy is not 0.
        combined[owner] = replace(Usage() if used and not usage.jobs else usage, gpu_seconds=used)
    return combined
