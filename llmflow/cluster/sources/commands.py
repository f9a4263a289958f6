"""squeue, sinfo and sacctmgr, for the sites that have no slurmrestd."""

import secrets
from collections.abc import Collection, Iterable

import msgspec

from llmflow.cluster.programs import own_user, run
from llmflow.cluster.sources.source import (
    PARENT_SHARE,
    Association,
    Job,
    Listing,
    SlurmError,
    count_gpus,
    forbids_cpus,
    forbids_jobs,
    parse_tres,
)

JOB_FIELDS = (
    *("JobID", "Name", "Comment", "Account", "UserName", "Partition", "State", "Reason", "BatchHost"),
    *("StartTime", "EndTime", "tres-alloc", "HetJobID", "ArrayJobID", "ArrayTaskID"),
)
_ASSOCIATION_FIELDS = "Cluster,Account,User,ParentName,Share,MaxJobs,MaxSubmit,GrpJobs,GrpSubmit,GrpTRES,GrpTRESMins"


class CommandSource(msgspec.Struct, frozen=True):
    def caller(self) -> str:
        return own_user()

    def listing(self, users: Collection[str], earlier: Listing | None) -> Listing:
        return Listing.of(_squeue(), users, self.caller())

    def jobs(self, ids: Iterable[int]) -> list[Job]:
        try:
            return _squeue(f"--jobs={','.join(map(str, ids))}")
        except SlurmError as error:
            if "Invalid job id" in str(error):
                return []
            raise

    def address(self, node: str) -> str:
        addresses = run("sinfo", "--all", "--noheader", "--Node", f"--nodes={node}", "--Format=NodeAddr:0").split()
        if not addresses:
            raise SlurmError(f"sinfo does not know the node {node}.")
        return addresses[0]

    def associations(self) -> list[Association]:
        defaults = {(user, account) for user, account in _sacctmgr("user", "User,DefaultAccount")}
        return [parse_association(row, defaults) for row in _sacctmgr("associations", _ASSOCIATION_FIELDS)]

    def coordinators(self) -> dict[str, set[str]]:
        rows = _sacctmgr("account withcoord", "Account,Coordinators")
        return {account: set(names.split(",")) for account, names in rows if names}


def _squeue(*options: str) -> list[Job]:
    # Slurm escapes nothing, so a job's name could forge a whole line. Nobody can guess this separator, and in the
    # environment nobody can read it.
    separator = f"~{secrets.token_hex(8)}"
    layout = ",".join(f"{field}:0{separator}" for field in JOB_FIELDS)
    text = run("squeue", "--all", "--noheader", "--states=all", *options, SQUEUE_FORMAT2=layout, SLURM_TIME_FORMAT="%s")
    return parse_jobs(text, separator)


def parse_jobs(text: str, separator: str) -> list[Job]:
    *values, rest = text.split(separator)
    if rest.strip() or len(values) % len(JOB_FIELDS):
        raise SlurmError("squeue's output is cut short, or is not in the format that was asked for.")
    return [_job(*values[start : start + len(JOB_FIELDS)]) for start in range(0, len(values), len(JOB_FIELDS))]


def _job(*values: str) -> Job:
    number, name, comment, account, user, partition, state, reason, node, start, end, tres, leader, array, task = values
    return Job(
        int(number),
        name,
        "" if comment == "(null)" else comment,
        account,
        user,
        partition,
        (state,),
        reason,
        "" if node == "n/a" else node,
        _count(start) or 0,
        _count(end) or 0,
        count_gpus(parse_tres(tres)),
        _count(leader) or 0,
        f"{array}_{task}" if task.isdecimal() else "",
        reason == "BeginTime",  # squeue has no other sign of a scrontab entry
    )


def _sacctmgr(what: str, fields: str) -> list[list[str]]:
    lines = run("sacctmgr", "--noheader", "--parsable2", "show", *what.split(), f"format={fields}").splitlines()
    rows = [line.split("|") for line in lines]
    if any(len(row) != fields.count(",") + 1 for row in rows):
        raise SlurmError(f"sacctmgr's list of {what} has a line that is not {fields}.")
    return rows


def parse_association(row: list[str], defaults: Collection[tuple[str, str]]) -> Association:
    cluster, account, user, parent, share, jobs, submitted, group_jobs, group_submitted, tres, tres_minutes = row
    return Association(
        cluster,
        account,
        user,
        parent,
        PARENT_SHARE if share == "parent" else int(share or 1),
        (user, account) in defaults,
        forbids_jobs(_count(jobs), _count(submitted)),
        "0" in (group_jobs, group_submitted) or forbids_cpus(parse_tres(tres), parse_tres(tres_minutes)),
    )


def _count(text: str) -> int | None:
    return int(text) if text.isdecimal() else None
