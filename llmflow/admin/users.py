"""Routes for people: users, their admin tokens and their roles."""

from datetime import datetime
from functools import partial

from fastapi import APIRouter
from pydantic import BaseModel, Field

from llmflow.admin.authorization import scoped
from llmflow.admin.calls import Call
from llmflow.admin.shapes import Body, Label, Page, Paging, Person
from llmflow.errors import Refusal
from llmflow.fairshare.accounts import Account
from llmflow.identity import people
from llmflow.identity.roles import UNSCOPED, Action, Grant, Provenance, Role, action_to_grant, forbidden
from llmflow.store.database import Connection

MAX_TOKENS = 100  # for one person

router = APIRouter(prefix="/admin")


class RoleInfo(BaseModel):
    role: str
    org: str | None
    team: str | None
    project: str | None
    provenance: Provenance


class Roles(BaseModel):
    user: str | None
    roles: list[RoleInfo]


class UserInfo(BaseModel):
    name: str
    disabled: bool
    roles: list[RoleInfo]


class Users(Page):
    users: list[UserInfo]


class TokenInfo(BaseModel):
    id: str
    created_at: datetime


class Tokens(BaseModel):
    tokens: list[TokenInfo]


class CreatedToken(BaseModel):
    id: str
    token: str = Field(description="The secret. It is shown only this once.")


class NewUser(Body):
    name: Person


class NewRole(Body):
    role: Role
    org: Label | None = None
    team: Label | None = None
    project: Label | None = None


def _role(grant: Grant) -> RoleInfo:
    org, team, project = (grant.account.org, grant.account.team, grant.account.project) if grant.account else [None] * 3
    return RoleInfo(role=grant.role, org=org, team=team, project=project, provenance=grant.provenance)


def _visible_roles(call: Call, name: str) -> list[RoleInfo]:
    grants, caller = call.gateway.principal(name).grants, call.principal
    return [_role(grant) for grant in grants if name == caller.person or caller.may(Action.READ_KEYS, grant.account)]


def _describe(call: Call, name: str) -> UserInfo:
    return UserInfo(name=name, disabled=call.gateway.directory.is_disabled(name), roles=_visible_roles(call, name))


def _visible_people(call: Call) -> set[str]:
    caller, tree = call.principal, call.gateway.site.accounts
    accounts = list(caller.accounts(Action.READ_KEYS, tree.orgs))
    references = {reference for account in accounts for reference in account.references}
    everyone = caller.may(Action.READ_KEYS)
    return {name for account in accounts for name in (*account.member_shares, *account.coordinators)} | {
        user.name
        for user in call.gateway.directory.users.values()
        if everyone
        or caller.person in (user.name, user.created_by or user.name)
        or any(binding.account in references for binding in user.bindings)
    }


def _must_exist(call: Call, name: str) -> None:
    known = name in call.gateway.directory.users or call.gateway.site.accounts.slurm_accounts_of(name)
    if not (known or name == call.principal.person):
        raise Refusal(404, "user_not_found", f'There is no user "{name}". Create it first.')


def _own_tokens(call: Call, name: str) -> list[people.Token]:
    """A token carries all its person's roles, in every organisation."""
    if name != call.principal.person:
        call.principal.require(Action.ADMINISTER)
    _must_exist(call, name)
    return user.tokens if (user := call.gateway.directory.users.get(name)) else []


def _scope(call: Call, wanted: NewRole) -> Account | None:
    action, named = action_to_grant(wanted.role), wanted.org or wanted.team or wanted.project
    if call.principal.scopes(action) == []:
        raise forbidden(action)
    fits = {"org_admin": wanted.org and not wanted.team, "team_admin": wanted.team, "member": wanted.team}
    if not fits.get(wanted.role, bool(named) != (wanted.role in UNSCOPED)):
        scope = {"org_admin": "an org", "viewer": "an org or a team"}.get(wanted.role, "a team")
        raise Refusal(
            400, "invalid_scope", f"{wanted.role} takes {'no org or team' if wanted.role in UNSCOPED else scope}."
        )
    return call.account(action, wanted.org, wanted.team, wanted.project) if named else None


@router.get("/whoami")
@scoped
async def whoami(call: Call) -> Roles:
    """The caller and their roles."""
    return Roles(user=call.principal.person, roles=list(map(_role, call.principal.grants)))


@router.get("/users")
@scoped
async def list_users(call: Call, paging: Paging) -> Users:
    """List people, Slurm's included, with the roles that the caller may see."""
    names, last = paging.of(_visible_people(call), str)
    return Users(users=[_describe(call, name) for name in names], next=last)


@router.post("/users", status_code=201)
@scoped
async def create_user(call: Call, wanted: NewUser) -> UserInfo:
    """Create a user. For a proxy admin, this also enables a disabled one again."""
    caller, name = call.principal, wanted.name
    if caller.scopes(Action.APPOINT) == []:
        raise forbidden(Action.APPOINT)
    may_enable = caller.may(Action.ADMINISTER)
    if name in call.gateway.directory.users and not (may_enable and call.gateway.directory.is_disabled(name)):
        raise Refusal(409, "user_exists", f'The name "{name}" is taken.')
    await call.change_user(name, partial(people.put_user, name, caller.person, False if may_enable else None))
    return _describe(call, name)


@router.delete("/users/{name}")
async def disable_user(call: Call, name: Person) -> UserInfo:
    """Disable a person everywhere: their tokens end, and their login and keys stop until they are enabled."""
    _must_exist(call, name)
    await call.change_user(name, partial(people.put_user, name, call.principal.person, True))
    return _describe(call, name)


@router.get("/users/{name}/tokens")
@scoped
async def list_tokens(call: Call, name: Person) -> Tokens:
    """List a person's admin tokens. For that person and proxy admins."""
    return Tokens(tokens=[TokenInfo(id=token.id, created_at=token.created_at) for token in _own_tokens(call, name)])


@router.post("/users/{name}/tokens", status_code=201)
@scoped
async def create_token(call: Call, name: Person) -> CreatedToken:
    """Create an admin token."""
    if len(_own_tokens(call, name)) >= MAX_TOKENS:
        raise Refusal(409, "too_many_tokens", f"{name} has {MAX_TOKENS} tokens. Revoke one first.")

    def create(connection: Connection) -> tuple[str, str]:
        people.put_user(name, call.principal.person, None, connection)
        if people.read_users(name, connection)[0].disabled:
            raise Refusal(409, "disabled", f"{name} is disabled. Enable them first.")
        return people.create_token(name, connection)

    token_id, secret = await call.change_user(name, create)
    return CreatedToken(id=token_id, token=secret)


@router.delete("/users/{name}/tokens/{token_id}")
@scoped
async def revoke_token(call: Call, name: Person, token_id: Label) -> TokenInfo:
    """Revoke an admin token."""
    for token in _own_tokens(call, name):
        if token.id == token_id:
            await call.change_user(name, partial(people.delete_token, name, token_id))
            return TokenInfo(id=token.id, created_at=token.created_at)
    raise Refusal(404, "token_not_found", f"{name} has no token with this id.")


@router.get("/users/{name}/roles")
@scoped
async def list_roles(call: Call, name: Person) -> Roles:
    """A person's roles that the caller may see, and who gave each."""
    roles = _visible_roles(call, name)
    if not roles and name != call.principal.person:
        call.principal.require(Action.READ_KEYS)
        _must_exist(call, name)
    return Roles(user=name, roles=roles)


@router.put("/users/{name}/roles")
@scoped
async def grant_role(call: Call, name: Person, wanted: NewRole) -> Roles:
    """Grant a role. Only a proxy admin may bring a person into an organisation."""
    account, caller = _scope(call, wanted), call.principal
    by_proxy_admin = caller.may(Action.ADMINISTER)
    if not by_proxy_admin and not (
        account and call.gateway.principal(name).is_placed_in(account.org, ("proxy_admin", "slurm"))
    ):
        message = f"{name} is not in your organisation. Slurm or a proxy admin must put them in one of its teams first."
        raise Refusal(403, "not_placed", message)
    if name == caller.person and not caller.may(Action.APPOINT, account):
        raise Refusal(403, "forbidden", "A role that you gave yourself would outlast your present one. Ask your admin.")
    _must_exist(call, name)
    binding = people.Binding(
        wanted.role, account.references[0] if account else "", "proxy_admin" if by_proxy_admin else "org_admin"
    )

    def grant(connection: Connection) -> None:
        people.put_user(name, None, None, connection)
        people.bind(name, binding, connection)

    await call.change_user(name, grant)
    return Roles(user=name, roles=_visible_roles(call, name))


@router.delete("/users/{name}/roles")
@scoped
async def remove_role(
    call: Call,
    name: Person,
    role: Role,
    org: Label | None = None,
    team: Label | None = None,
    project: Label | None = None,
) -> Roles:
    """Remove a role. Those that come from Slurm are changed there."""
    account = _scope(call, NewRole(role=role, org=org, team=team, project=project))
    user, references = call.gateway.directory.users.get(name), list(account.references) if account else [""]
    if not (user and any(one.role == role and one.account in references for one in user.bindings)):
        raise Refusal(404, "role_not_found", f"{name} was not granted that role there. Slurm's are changed in Slurm.")
    await call.change_user(name, partial(people.unbind, name, role, references))
    return Roles(user=name, roles=_visible_roles(call, name))
