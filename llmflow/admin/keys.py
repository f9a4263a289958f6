"""Routes for API keys."""

from datetime import UTC, datetime
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Path, Query
from pydantic import BaseModel, ConfigDict, Field

from llmflow.admin.authorization import Caller, open_to
from llmflow.cluster.job_keys import confirm_job
from llmflow.cluster.reading import source_of
from llmflow.cluster.sources.source import Job
from llmflow.cluster.supervisor import Supervisor
from llmflow.config.settings import RequestClass
from llmflow.config.values import matching
from llmflow.errors import Refusal
from llmflow.fairshare.accounts import SLURM, Account, AccountTree
from llmflow.gateway.core import Gateway
from llmflow.identity import keys
from llmflow.store.database import Connection

TIMEOUT = 10
MAX_OWN_KEYS = 1000  # that a person makes for themselves, and again for each job

Person = Annotated[str, matching(r"\w[\w.@+-]{0,127}", "1 to 128 letters, digits and _ . @ + -")]
Label = Annotated[str, matching(r"[^\x00-\x1f\x7f-\x9f\ud800-\udfff]{0,128}", "one line of 128 characters at most")]


class NewKey(BaseModel):
    """A key is charged to an org, to a team, to a project of a team, or to a Slurm account."""

    model_config = ConfigDict(strict=True, extra="forbid")

    org: Label | None = None
    team: Label | None = None
    project: Label | None = None
    account: Label | None = Field(None, description="Its name in Slurm. The user's default, if nothing else is named.")
    job: int | None = Field(None, ge=1, lt=1 << 32, description="A running job of the user's, to follow and end with.")
    user: Person | None = Field(None, description="Its owner. Without one, the account alone owns it.")
    name: Label = ""
    request_class: RequestClass = Field("interactive", alias="class")


class KeyInfo(BaseModel):
    id: str
    org: str | None
    team: str | None
    project: str | None
    user: str | None
    job: int | None
    name: str
    request_class: RequestClass = Field(serialization_alias="class")
    created_at: datetime
    revoked_at: datetime | None


class CreatedKey(KeyInfo):
    key: str = Field(description="The secret. It is shown only this once.")


class KeyPage(BaseModel):
    keys: list[KeyInfo]
    next: str | None = Field(description="Give it as `after` to get the next page.")


def _describe(key: keys.Key, accounts: AccountTree) -> KeyInfo:
    account = accounts.resolve(key.account)
    kind, _, name = (account.id if account else key.account).partition(":")
    team, _, project = name.partition("/") if kind != "org" else ("", "", "")
    return KeyInfo(
        id=key.id,
        org=account.org if account else None if team else name,
        team=team or None,
        project=project or None,
        user=key.person,
        job=key.job_id,
        name=key.name,
        request_class=key.request_class,
        created_at=key.created_at,
        revoked_at=key.revoked_at,
    )


def _own(caller: Caller, user: str | None) -> str | None:
    if caller.person and user not in (None, caller.person):
        raise Refusal(403, "forbidden", f"You are {caller.person}, and may manage only your own keys.")
    return caller.person or user


def _account(wanted: NewKey, person: str | None, job: Job | None, accounts: AccountTree) -> Account:
    named = wanted.org or wanted.team or wanted.project
    if named and (wanted.account or job):
        raise Refusal(400, "invalid_request", "Name a Slurm account or a job, or else an org, team or project.")
    if job and (wanted.account or job.account).lower() != job.account:
        raise Refusal(400, "invalid_request", f"A job's key is charged to the job's account, {job.account}.")
    if job or wanted.account or (person and accounts.mirrored and not named):
        return accounts.find_slurm(job.account if job else wanted.account, person)
    return accounts.find(wanted.org, wanted.team, wanted.project)


def router(gateway: Gateway, slurm: Supervisor) -> APIRouter:
    routes = APIRouter(prefix="/admin/keys")

    @routes.post("", status_code=201)
    @open_to("people")
    async def create_key(wanted: NewKey, caller: Caller) -> CreatedKey:
        """Create a key. A person gets one for a Slurm account of their own."""
        person, cluster, job = _own(caller, wanted.user), gateway.site.settings.slurm, None
        if caller.person or wanted.job:
            if not (cluster and cluster.mirror and person):
                raise Refusal(
                    403, "no_mirror", "This gateway does not follow Slurm's accounts. Ask its operator for a key."
                )
            job = await confirm_job(wanted.job, person, source_of(cluster), slurm.reader) if wanted.job else None
        account = _account(wanted, person, job, gateway.site.accounts)
        account.check_use(person, as_member=bool(caller.person or job))

        def create(connection: Connection) -> tuple[keys.Key, str]:
            if caller.person and keys.count_live_keys(caller.person, wanted.job, connection) >= MAX_OWN_KEYS:
                raise Refusal(409, "too_many_keys", f"You have {MAX_OWN_KEYS} keys. Revoke those that you do not use.")
            return keys.create_key(
                connection,
                account=account.reference(person),
                person=person,
                name=wanted.name,
                request_class=wanted.request_class,
                job_id=wanted.job,
                job_ends_at=datetime.fromtimestamp(job.end, UTC) if job and job.end else None,
            )

        key, secret = await gateway.database.run(create, TIMEOUT)
        if job:
            slurm.job_keys.add(key)
        return CreatedKey(**dict(_describe(key, gateway.site.accounts)), key=secret)

    @routes.get("")
    @open_to("people")
    async def list_keys(
        caller: Caller,
        org: Label | None = None,
        team: Label | None = None,
        project: Label | None = None,
        account: Label | None = None,
        user: Person | None = None,
        live: Annotated[bool, Query(description="Leave out the revoked.")] = False,
        after: Label = "",
        limit: Annotated[int, Query(ge=1, le=1000)] = 1000,
    ) -> KeyPage:
        """List keys, without their secrets. An account's listing includes the accounts below it."""
        accounts, person, within = gateway.site.accounts, _own(caller, user), None
        if account or org or team or project:
            below = list(
                (accounts.find_slurm(account, person) if account else accounts.find(org, team, project)).walk()
            )
            within = [one.id for one in below] + [SLURM + one.name for one in below if one.mirrored]
        query = partial(keys.list_keys, accounts=within, person=person, live=live, after=after, limit=limit)
        found = await gateway.database.run(query, TIMEOUT)
        return KeyPage(
            keys=[_describe(key, accounts) for key in found],
            next=found[-1].id if len(found) == limit else None,
        )

    @routes.delete("/{key_id}")
    @open_to("people")
    async def revoke_key(key_id: Annotated[Label, Path()], caller: Caller) -> KeyInfo:
        """Revoke a key, at once. Its requests that are under way finish."""
        key = await gateway.database.run(partial(keys.find_key, key_id), TIMEOUT)
        if key is None or caller.person not in (None, key.person):
            raise Refusal(404, "key_not_found", "No key has this id. The list of keys gives their ids.")
        return _describe(await gateway.keyring.revoke(key_id) or key, gateway.site.accounts)

    return routes
