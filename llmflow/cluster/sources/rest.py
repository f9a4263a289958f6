"""slurmrestd, from Slurm 22.05 (v0.0.38) on.

/jobs has no filter, and takes 8 kB for each job. So where /jobs/state exists, a poll reads that, and then only the
jobs that are new or that matter.
"""

import base64
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import httpx
import msgspec

from llmflow.cluster.sources.source import (
    Association,
    Job,
    Listing,
    SlurmError,
    count_gpus,
    forbids_cpus,
    forbids_jobs,
    parse_tres,
    phase,
)
from llmflow.config.secret_files import read_secret

MAX_ANSWER_BYTES = 2 << 30  # about 250,000 jobs
MAX_SINGLE_READS = 200
OLDEST_VERSION, STATES_SINCE = 38, 40
NEWEST_TESTED = 45
_UNKNOWN_JOB, _BAD_TOKEN = 2017, 1007

_versions: dict[str, str] = {}  # found by this process, by URL


class _Flagged(msgspec.Struct, gc=False):
    set: bool = False
    infinite: bool = False
    number: int = 0


Number = int | _Flagged | None


def plain_number(value: Number) -> int | None:
    return (value.number if value.set and not value.infinite else None) if isinstance(value, _Flagged) else value


class Answer(msgspec.Struct, kw_only=True):
    errors: list[dict[str, Any]] = []


class _Job(msgspec.Struct, gc=False):
    job_id: int
    job_state: str | tuple[str, ...]
    name: str | None = None
    comment: str | None = None
    account: str | None = None
    user_name: str | None = None
    partition: str | None = None
    state_reason: str | None = None
    batch_host: str | None = None
    start_time: Number = None
    end_time: Number = None
    tres_alloc_str: str | None = None
    het_job_id: Number = None
    array_job_id: Number = None
    array_task_id: Number = None
    cron: str | None = None

    def normalised(self) -> Job:
        task = plain_number(self.array_task_id)
        return Job(
            self.job_id,
            self.name or "",
            self.comment or "",
            self.account or "",
            self.user_name or "",
            self.partition or "",
            (self.job_state,) if isinstance(self.job_state, str) else self.job_state,
            self.state_reason or "",
            self.batch_host or "",
            plain_number(self.start_time) or 0,
            plain_number(self.end_time) or 0,
            count_gpus(parse_tres(self.tres_alloc_str or "")),
            plain_number(self.het_job_id) or 0,
            "" if task is None else f"{plain_number(self.array_job_id)}_{task}",
            bool(self.cron),
        )


class _Jobs(Answer):
    jobs: list[_Job]


class _State(msgspec.Struct, gc=False):
    job_id: str  # the job's own number, then perhaps _TASK or +OFFSET
    state: tuple[str, ...]


class _States(Answer):
    jobs: list[_State]


class _Node(msgspec.Struct):
    name: str
    address: str


class _Nodes(Answer):
    nodes: list[_Node]


class _Association(msgspec.Struct, gc=False):
    cluster: str
    account: str
    user: str | None = None
    parent_account: str | None = None
    shares_raw: Number = None
    is_default: int | bool | None = None
    max: dict[str, Any] = {}

    def normalised(self) -> Association:
        def limit(*path: str) -> Any:
            value: Any = self.max
            for name in path:
                value = (value or {}).get(name)
            return value

        def jobs(*path: str) -> int | None:
            return plain_number(msgspec.convert(limit("jobs", *path), Number))

        def tres(*path: str) -> dict[str, int]:
            return {one["type"]: one["count"] for one in limit("tres", *path) or ()}

        share = plain_number(self.shares_raw)
        return Association(
            self.cluster,
            self.account,
            self.user or "",
            self.parent_account or "",
            1 if share is None else share,
            bool(self.is_default),
            forbids_jobs(jobs("active"), jobs("total")),
            bool(forbids_jobs(jobs("per", "count"), jobs("per", "submitted")))
            or forbids_cpus(tres("total"), tres("group", "minutes")),
        )


class _Associations(Answer):
    associations: list[_Association]


class _Named(msgspec.Struct, gc=False):
    name: str
    coordinators: "list[_Named] | None" = None


class _Accounts(Answer):
    accounts: list[_Named]


Kind = TypeVar("Kind", bound=Answer)


class _NoSuchJob(SlurmError):
    pass


class _NoSuchRoute(SlurmError):
    pass


def token_claims(token: str) -> dict[str, Any]:
    """Unverified: only to name the token's user and its expiry."""
    with suppress(ValueError, IndexError):
        return msgspec.json.decode(base64.urlsafe_b64decode(token.split(".")[1] + "=="), type=dict)
    return {}


class RestSource(msgspec.Struct, frozen=True):
    url: str
    token_file: Path
    user_name: str | None = None
    api_version: str | None = None
    ca_file: Path | None = None

    def token(self) -> str:
        """Read for each call, so that a renewed token needs no reload."""
        try:
            token = read_secret(self.token_file).removeprefix("SLURM_JWT=")
        except ValueError as error:
            raise SlurmError(f"token_file ({self.token_file}) {error}") from None
        if not re.fullmatch(r"[!-~]+", token):
            raise SlurmError(f"{self.token_file} must hold what `scontrol token` prints, and nothing else.")
        return token

    def caller(self) -> str | None:
        return self.user_name or token_claims(self.token()).get("sun")

    def listing(self, users: Collection[str], earlier: Listing | None) -> Listing:
        with self.client() as client:
            if earlier and self._version_number(client) >= STATES_SINCE:
                with suppress(_NoSuchRoute):
                    if listing := self._changes(client, users, earlier):
                        return listing
            jobs = self.get(client, "slurm", "jobs", _Jobs).jobs
        return Listing.of([job.normalised() for job in jobs], users, self.caller())

    def jobs(self, ids: Iterable[int]) -> list[Job]:
        with self.client() as client:
            return self._some_jobs(client, ids)

    def address(self, node: str) -> str:
        with self.client() as client:
            for found in self.get(client, "slurm", f"node/{node}", _Nodes).nodes:
                if found.name == node:
                    return found.address
        raise SlurmError(f"slurmrestd does not know the node {node}.")

    def associations(self) -> list[Association]:
        with self.client() as client:
            found = self.get(client, "slurmdb", "associations", _Associations).associations
        return [association.normalised() for association in found]

    def coordinators(self) -> dict[str, set[str]]:
        with self.client() as client, suppress(_NoSuchRoute):
            number = self._version_number(client)
            query = "?WithCoordinators=true" if number > 40 else "?with_coords=true" if number == 40 else ""
            accounts = self.get(client, "slurmdb", f"accounts{query}", _Accounts).accounts
            return {account.name: {one.name for one in account.coordinators or ()} for account in accounts}
        return {}

    def _changes(self, client: httpx.Client, users: Collection[str], earlier: Listing) -> Listing | None:
        """None if reading all the jobs is quicker. A job's user never changes, so a stranger's is read only once."""
        listed = self.get(client, "slurm", "jobs/state/", _States).jobs
        phases = {int(re.split(r"\D", one.job_id)[0]): phase(one.state) for one in listed}
        wanted = {number for number in phases.keys() - earlier.seen if phases[number] != "ended"}
        wanted |= {job.id for job in earlier.jobs if job.user in users and job.phase != "ended"} & phases.keys()
        if len(wanted) > MAX_SINGLE_READS:
            return None
        fresh, seen = Listing.of(self._some_jobs(client, wanted), users, self.caller()), frozenset(phases)
        started = frozenset(number for number in seen if phases[number] in ("running", "paused"))
        return Listing(fresh.jobs, fresh.caller, seen, started, fresh.foreign | (earlier.foreign & seen))

    def _some_jobs(self, client: httpx.Client, ids: Iterable[int]) -> list[Job]:
        found: dict[int, Job] = {}
        for number in sorted(ids):
            if number not in found:  # an array or a heterogeneous job comes whole
                with suppress(_NoSuchJob):
                    jobs = self.get(client, "slurm", f"job/{number}", _Jobs).jobs
                    found |= {job.job_id: job.normalised() for job in jobs}
        return list(found.values())

    def client(self) -> httpx.Client:
        """With no proxy and no redirects, so that the token goes to slurmrestd alone."""
        headers = {"x-slurm-user-token": self.token()}
        if caller := self.caller():
            headers["x-slurm-user-name"] = caller
        verify = self.url.startswith("https:") and httpx.create_ssl_context(str(self.ca_file or "") or True)
        return httpx.Client(base_url=self.url, headers=headers, trust_env=False, verify=verify, timeout=300)

    def _version_number(self, client: httpx.Client) -> int:
        return int(self._version(client).rpartition(".")[2])

    def _version(self, client: httpx.Client) -> str:
        if version := self.api_version or _versions.get(self.url):
            return version
        status, body = self._read(client, "/openapi/v3")
        served = {int(number) for number in re.findall(rb"/slurm\\?/v0\.0\.(\d+)", body)}
        usable = [number for number in served if number >= OLDEST_VERSION]
        if not usable:
            raise self._failure("/openapi/v3", status, [], f"it lists no version from v0.0.{OLDEST_VERSION} on")
        best = max([number for number in usable if number <= NEWEST_TESTED] or [min(usable)])
        _versions[self.url] = f"v0.0.{best}"
        return _versions[self.url]

    def get(self, client: httpx.Client, plugin: str, route: str, kind: type[Kind]) -> Kind:
        path = f"/{plugin}/{self._version(client)}/{route}"
        status, body = self._read(client, path)
        errors, problem = [], ""
        try:
            answer = msgspec.json.decode(body if body.isascii() else body.decode(errors="replace"), type=kind)
            if status == 200 and not answer.errors:
                return answer
            errors = answer.errors
        except msgspec.DecodeError as error:
            problem = f"it is not what that route gives: {error}"
            with suppress(msgspec.DecodeError):
                errors = msgspec.json.decode(body, type=Answer).errors
        raise self._failure(path, status, errors, problem)

    def _read(self, client: httpx.Client, path: str) -> tuple[int, bytearray]:
        body = bytearray()
        try:
            with client.stream("GET", path) as response:
                for piece in response.iter_bytes():
                    body += piece
                    if len(body) > MAX_ANSWER_BYTES:
                        raise SlurmError(f'slurmrestd\'s {path} is over 2 GiB. Use source = "commands".')
        except httpx.HTTPError as error:
            raise SlurmError(f"Cannot reach slurmrestd at {self.url} ({error or type(error).__name__}).") from None
        return response.status_code, body

    def _failure(self, path: str, status: int, errors: list[dict[str, Any]], problem: str) -> SlurmError:
        numbers = {error.get("error_number") for error in errors}
        said = "; ".join(str(error.get("description") or error.get("error")) for error in errors) or problem
        message = f"slurmrestd answered {path} with {status}"
        if numbers == {_UNKNOWN_JOB}:
            return _NoSuchJob(message)
        if status == 404 and not errors:
            _versions.pop(self.url, None)  # Slurm may have been upgraded
            return _NoSuchRoute(f"{message}. Check url, and leave api_version out for llmflow to find it.")
        if status in (401, 500, 502, 511) or _BAD_TOKEN in numbers:
            remedy = f"If the token has expired, write a new one to {self.token_file}: scontrol token lifespan=SECONDS"
            if "slurmdb" in path:
                remedy += ". With PrivateData, its user needs AdminLevel=Operator."
            return SlurmError(f"{message} ({said}). {remedy}")
        return SlurmError(f"{message} ({said}).")
