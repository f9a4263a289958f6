"""Routes for API keys."""

from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Query
from pydantic import AwareDatetime, Field

from llmflow.admin import key_access
from llmflow.admin.authorization import scoped
from llmflow.admin.calls import Call, Slurm
from llmflow.admin.key_access import KeyInfo, KeyWithSecret, describe
from llmflow.admin.shapes import Body, DurationText, Label, ModelList, Page, Paging, Person, own_names
from llmflow.cluster.job_keys import confirm_job
from llmflow.cluster.reading import source_of
from llmflow.cluster.sources.source import Job
from llmflow.cluster.supervisor import Supervisor
from llmflow.config.access import Tag
from llmflow.config.settings import RequestClass
from llmflow.errors import Refusal
from llmflow.fairshare.accounts import Account
from llmflow.gateway.callers import MAX_TAGS
from llmflow.identity import keys
from llmflow.identity.roles import Action
from llmflow.store.database import Connection

MAX_OWN_KEYS = 1000  # that a member makes for themselves, and again for each job

router = APIRouter(prefix="/admin/keys")


class KeySettings(Body):
    name: Label = ""
    request_class: RequestClass = Field("interactive", alias="class")
    expires_at: Annotated[AwareDatetime, Field(strict=False)] | None = None
    expires_in: DurationText | None = None
    models: ModelList = []
    tags: Annotated[list[Tag], Field(max_length=MAX_TAGS)] = []
    front_end: bool = Field(False, description="It may name the end user of each request. For proxy admins to set.")


class NewKey(KeySettings):
    """A key is charged to an org, to a team, to a project of a team, or to a Slurm account."""

    org: Label | None = None
    team: Label | None = None
    project: Label | None = None
    account: Label | None = Field(None, description="Its name in Slurm. The user's default, if nothing else is named.")
    job: int | None = Field(None, ge=1, lt=1 << 32, description="A running job of the user's, to follow and end with.")
    user: Person | None = Field(
        None, description="Its owner. Left out, that is a caller who is a member or names no team."
    )


class Keys(Page):
    keys: list[KeyInfo]


def _values(call: Call, settings: KeySettings, names: set[str]) -> dict[str, Any]:
    values = {name: getattr(settings, name) for name in names & KeySettings.model_fields.keys()}
    if "models" in values:
        values["models"] = own_names(settings.models, call.gateway)
    if life := values.pop("expires_in", None):
        values["expires_at"] = datetime.now(UTC) + timedelta(seconds=life)
    if settings.expires_at and (life or not datetime.now(UTC) < settings.expires_at < datetime(3000, 1, 1, tzinfo=UTC)):
        raise Refusal(400, "invalid_request", "expires_at must be in the future, and not be given with expires_in.")
    return values


async def _job(call: Call, job_id: int | None, person: str | None, slurm: Supervisor) -> Job | None:
    if job_id is None:
        return None
    cluster = call.gateway.site.settings.slurm
    if not (cluster and cluster.mirror and person):
        raise Refusal(400, "invalid_request", "A job's key needs a user, and a gateway that mirrors Slurm's accounts.")
    if person != call.principal.person:
        call.principal.require(Action.ADMINISTER)
    return await confirm_job(job_id, person, source_of(cluster), slurm.reader)


def _slurm_account(call: Call, name: str | None, person: str | None, action: Action) -> Account:
    tree = call.gateway.site.accounts
    account = tree.mirrored.get((name or tree.default_accounts.get(person or "", "")).lower())
    if account and call.principal.may(action, account):
        return account
    own = [one.name for one in tree.slurm_accounts_of(call.principal.person) if one.serves(call.principal.person)]
    remedy = f"Choose with -A among: {', '.join(own)}." if own else "If Slurm has only just added one, wait a minute."
    if not tree.mirrored or not (name or person):
        raise Refusal(400, "missing_account", "Name the key's account: an org, a team, a project, or one of Slurm's.")
    if name and call.principal.may(Action.SEE):
        raise Refusal(404, "account_not_found", f'llmflow has no Slurm account "{name}".')
    problem = f"is not in the Slurm account {name}" if name else "has no default account in llmflow"
    raise Refusal(403, "not_a_member", f"{person or 'The caller'} {problem}. {remedy}")


@router.post("", status_code=201)
@scoped
async def create_key(call: Call, wanted: NewKey, slurm: Slurm) -> KeyWithSecret:
    """Create a key: a member for themselves, an admin also for the account alone or for one of its people."""
    caller, named = call.principal, wanted.org or wanted.team or wanted.project
    person = wanted.user if "user" in wanted.model_fields_set else caller.person
    job = await _job(call, wanted.job, person, slurm)
    if (named and (wanted.account or job)) or (job and (wanted.account or job.account).lower() != job.account):
        raise Refusal(400, "invalid_request", "Name one account. A job's key is charged to the job's own.")
    if named:
        account = call.account(Action.USE, wanted.org, wanted.team, wanted.project)
    else:
        account = _slurm_account(call, job.account if job else wanted.account, person, Action.USE)
    manages = caller.may(Action.MANAGE, account)
    if named and caller.may(Action.SPEAK_FOR, account) and "user" not in wanted.model_fields_set:
        person = None
    if person is None:
        caller.require(Action.MANAGE, account)
    key_access.check_may_hold(call, person, account, wanted.front_end)
    # In a mirrored account a person's key takes an association, unless a proxy admin makes them a guest there.
    guest = caller.may(Action.ADMINISTER) or (person and call.gateway.principal(person).is_guest_of(account))
    account.check_use(person, as_member=bool(job or (account.mirrored and person and not guest)))
    placed = person and call.gateway.principal(person).is_placed_in(account.org, ("proxy_admin",))
    needs_association = bool(person and not (guest or placed))
    call.gateway.site.accounts.check_below_slurm(account, person, needs_association)
    if call.gateway.directory.is_closed(account) or call.gateway.directory.is_disabled(person):
        raise Refusal(409, "disabled", f"{account}, or the key's user, is disabled.")
    key_id, values = keys.new_id(), _values(call, wanted, set(KeySettings.model_fields))
    values |= {
        "account": account.reference(person),
        "person": person,
        "job_id": wanted.job,
        "needs_association": needs_association,
    }
    values["job_ends_at"] = datetime.fromtimestamp(job.end, UTC) if job and job.end else None

    def create(_: keys.Key | None, connection: Connection) -> tuple[keys.Key, str]:
        if person and not manages and keys.count_live_keys(person, wanted.job, connection) >= MAX_OWN_KEYS:
            raise Refusal(409, "too_many_keys", f"You have {MAX_OWN_KEYS} keys. Revoke those that you do not use.")
        return keys.create_key(connection, key_id, **values)

    key, secret = await call.change_key(key_id, create)
    if job:
        slurm.job_keys.add(key)
    return KeyWithSecret(**dict(describe(key, call.gateway.site.accounts)), key=secret)


def readable_keys(call: Call) -> keys.KeyFilter:
    caller, orgs = call.principal, call.gateway.site.accounts.orgs
    if caller.may(Action.READ_KEYS):
        return keys.KeyFilter(None, None)
    return keys.KeyFilter(
        [name for one in caller.accounts(Action.READ_KEYS, orgs) for name in one.references], caller.person
    )


@router.get("")
@scoped
async def list_keys(
    call: Call,
    paging: Paging,
    org: Label | None = None,
    team: Label | None = None,
    project: Label | None = None,
    account: Label | None = None,
    user: Person | None = None,
    live: Annotated[bool, Query(description="Leave out the revoked.")] = False,
) -> Keys:
    """List keys, without their secrets. An account's listing includes the accounts below it."""
    wanted, tree = readable_keys(call), call.gateway.site.accounts
    wanted.person, wanted.live = user, live
    if account or org or team or project:
        top = (
            _slurm_account(call, account, call.principal.person, Action.SEE)
            if account
            else call.account(Action.SEE, org, team, project)
        )
        wanted.accounts = [reference for below in top.walk() for reference in below.references]
    found = await call.read(partial(keys.list_keys, wanted, *paging))
    return Keys(keys=[describe(key, tree) for key in found], next=found[-1].id if len(found) == paging.limit else None)


@router.patch("/{key_id}")
@scoped
async def change_key(call: Call, key_id: Label, wanted: KeySettings) -> KeyInfo:
    """Change the settings that are given. For the account's admins, since an owner could lift their limits."""
    key, _ = await key_access.find(call, key_id, Action.MANAGE, or_owner=False)
    if wanted.front_end or key.front_end:
        call.principal.require(Action.ADMINISTER)
    return await key_access.update(call, key, **_values(call, wanted, wanted.model_fields_set))


@router.delete("/{key_id}")
@scoped
async def revoke_key(call: Call, key_id: Label) -> KeyInfo:
    """Revoke a key, at once. Its requests that are under way finish."""
    key, _ = await key_access.find(call, key_id, Action.MANAGE, or_owner=True)
    return await key_access.update(call, key, **{} if key.revoked_at else {"revoked_at": datetime.now(UTC)})
