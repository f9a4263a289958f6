"""Routes for organisations, teams and projects, and for the models that they may use."""

from collections.abc import Iterable
from typing import Literal

from fastapi import APIRouter
from msgspec.structs import replace
from pydantic import BaseModel, Field

from llmflow.admin.authorization import scoped
from llmflow.admin.calls import Call
from llmflow.admin.limits import set_limit
from llmflow.admin.shapes import Body, Label, ModelList, Page, Paging, own_names
from llmflow.config.values import Name
from llmflow.errors import Refusal
from llmflow.fairshare.accounts import Account, child_id
from llmflow.identity.account_rules import AccountRow, was_ever_used
from llmflow.identity.keys import revoke_keys_of
from llmflow.identity.roles import Action
from llmflow.store.database import Connection

MAX_DEPTH = 16

router = APIRouter(prefix="/admin")


class AccountInfo(BaseModel):
    name: str
    org: str
    team: str | None
    project: str | None
    share: float | None
    source: Literal["config", "slurm", "api"]
    disabled: bool
    models: list[str]


class Accounts(Page):
    accounts: list[AccountInfo]


class Orgs(Page):
    orgs: list[AccountInfo]


class Teams(Page):
    teams: list[AccountInfo]


class Projects(Page):
    projects: list[AccountInfo]


class NewAccount(Body):
    name: Name


class NewTeam(NewAccount):
    org: Label


class NewProject(NewAccount):
    parent: Label | None = Field(None, description="The project that it is part of, if any.")


class Models(Body):
    models: ModelList


def _describe(call: Call, account: Account) -> AccountInfo:
    directory = call.gateway.directory
    row = directory.row(account)
    return AccountInfo(
        name=account.name,
        org=account.org,
        team=account.team,
        project=account.project,
        share=account.share,
        source="slurm" if account.mirrored else "api" if row.name else "config",
        disabled=directory.is_closed(account),
        models=row.models,
    )


def _visible(call: Call, org: str | None = None) -> Iterable[Account]:
    found = call.principal.accounts(Action.SEE, call.gateway.site.accounts.orgs)
    return (account for account in found if org in (None, account.org))


def _page(call: Call, accounts: Iterable[Account], paging: Paging) -> tuple[list[AccountInfo], str | None]:
    found, last = paging.of(accounts, lambda account: " ".join(account.names))
    return [_describe(call, account) for account in found], last


async def _create(call: Call, name: str, parent: Account | None) -> AccountInfo:
    """Naming a disabled account enables it again, but only for someone who could have disabled it as firmly."""
    gateway, wanted = call.gateway, child_id(name, parent)
    existing = gateway.site.accounts.by_id.get(wanted)
    taken = Refusal(409, "account_exists", f'The name "{name}" is taken. Team names are unique across organisations.')
    if parent and (gateway.directory.is_closed(parent) or len(parent.names) >= MAX_DEPTH):
        raise Refusal(409, "parent_unusable", f"{parent} is disabled, or is {MAX_DEPTH} levels deep. Choose another.")
    if existing and existing.parent is not parent:
        raise taken

    def create(row: AccountRow, connection: Connection) -> AccountRow:
        if row.disabled_by == "proxy_admin":
            call.principal.require(Action.ADMINISTER)
        if existing and row.disabled_by:
            return replace(row, disabled_by=None)
        if existing or row.name:
            raise taken
        # Or the keys, roles and usage of a removed account would pass to whoever took its name.
        if not call.principal.may(Action.ADMINISTER) and was_ever_used(wanted, connection):
            raise taken
        return AccountRow(wanted, name, parent.references[0] if parent else None)

    await call.change_account(gateway.directory.row(existing).reference if existing else wanted, create)
    return _describe(call, gateway.site.accounts.by_id[wanted])


async def _disable(call: Call, account: Account) -> AccountInfo:
    call.principal.require(Action.MANAGE, account.parent)
    by: Literal["proxy_admin", "org_admin"] = "proxy_admin" if call.principal.may(Action.ADMINISTER) else "org_admin"
    references = [reference for below in account.walk() for reference in below.references]

    def disable(row: AccountRow, connection: Connection) -> AccountRow:
        revoke_keys_of(references, connection)
        return row if row.disabled_by == "proxy_admin" else replace(row, disabled_by=by)

    with call.gateway.keyring.changing(accounts=references):
        await call.change_account(call.gateway.directory.row(account).reference, disable)
    return _describe(call, account)


async def _set_models(call: Call, account: Account, wanted: Models) -> Models:
    models = own_names(wanted.models, call.gateway)
    await set_limit(call, account, "models", models)
    return Models(models=models)


@router.get("/accounts")
@scoped
async def list_accounts(call: Call, paging: Paging, org: Label | None = None) -> Accounts:
    """List accounts of every depth, each before those below it."""
    accounts, last = _page(call, _visible(call, org), paging)
    return Accounts(accounts=accounts, next=last)


@router.get("/orgs")
@scoped
async def list_orgs(call: Call, paging: Paging) -> Orgs:
    """List organisations."""
    orgs, last = _page(call, (one for one in _visible(call) if not one.team), paging)
    return Orgs(orgs=orgs, next=last)


@router.post("/orgs", status_code=201)
async def create_org(call: Call, wanted: NewAccount) -> AccountInfo:
    """Create an organisation, or enable one again. It has no share, and only borrows."""
    return await _create(call, wanted.name, None)


@router.delete("/orgs/{name}")
async def disable_org(call: Call, name: Label) -> AccountInfo:
    """Disable an organisation and all below it, and revoke their keys."""
    return await _disable(call, call.account(Action.MANAGE, name))


@router.get("/teams")
@scoped
async def list_teams(call: Call, paging: Paging, org: Label | None = None) -> Teams:
    """List teams."""
    teams, last = _page(call, (one for one in _visible(call, org) if one.team and not one.project), paging)
    return Teams(teams=teams, next=last)


@router.post("/teams", status_code=201)
@scoped
async def create_team(call: Call, wanted: NewTeam) -> AccountInfo:
    """Create a team, or enable one again."""
    return await _create(call, wanted.name, call.account(Action.MANAGE, wanted.org))


@router.delete("/teams/{name}")
@scoped
async def disable_team(call: Call, name: Label) -> AccountInfo:
    """Disable a team and its projects, and revoke their keys."""
    return await _disable(call, call.account(Action.MANAGE, team=name))


@router.get("/teams/{team}/projects")
@scoped
async def list_projects(call: Call, paging: Paging, team: Label) -> Projects:
    """List a team's projects, at every depth."""
    call.account(Action.SEE, team=team)
    projects, last = _page(call, (one for one in _visible(call) if one.team == team and one.project), paging)
    return Projects(projects=projects, next=last)


@router.post("/teams/{team}/projects", status_code=201)
@scoped
async def create_project(call: Call, team: Label, wanted: NewProject) -> AccountInfo:
    """Create a project, or enable one again."""
    return await _create(call, wanted.name, call.account(Action.MANAGE, None, team, wanted.parent))


@router.delete("/teams/{team}/projects/{name:path}")
@scoped
async def disable_project(call: Call, team: Label, name: Label) -> AccountInfo:
    """Disable a project and those below it, and revoke their keys."""
    if not name:
        raise Refusal(404, "account_not_found", "Name the project at the end of the path.")
    return await _disable(call, call.account(Action.MANAGE, None, team, name))


@router.get("/orgs/{name}/models")
@scoped
async def read_org_models(call: Call, name: Label) -> Models:
    """The models that an organisation may use."""
    return Models(models=call.gateway.directory.row(call.account(Action.SEE, name)).models)


@router.put("/orgs/{name}/models")
@scoped
async def set_org_models(call: Call, name: Label, wanted: Models) -> Models:
    """Limit an organisation to some models. No list below it can widen this one."""
    return await _set_models(call, call.account(Action.MANAGE, name), wanted)


@router.get("/teams/{team}/models")
@scoped
async def read_team_models(call: Call, team: Label, project: Label | None = None) -> Models:
    """The models that a team, or one of its projects, may use."""
    return Models(models=call.gateway.directory.row(call.account(Action.SEE, None, team, project)).models)


@router.put("/teams/{team}/models")
@scoped
async def set_team_models(call: Call, team: Label, wanted: Models, project: Label | None = None) -> Models:
    """Limit a team, or one of its projects, to some models. To its keys the others do not exist."""
    return await _set_models(call, call.account(Action.MANAGE, None, team, project), wanted)
