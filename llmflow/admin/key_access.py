"""How a key is shown, and who may reach one."""

from datetime import datetime
from functools import partial
from typing import Any

from pydantic import BaseModel, Field

from llmflow.admin.calls import Call
from llmflow.config.settings import RequestClass
from llmflow.errors import Refusal
from llmflow.fairshare.accounts import Account, AccountTree
from llmflow.identity import keys
from llmflow.identity.roles import Action
from llmflow.store.database import Connection


class Rotation(BaseModel):
    every: float = Field(description="In seconds.")
    grace_period: float
    target: str


class KeyInfo(BaseModel):
    id: str
    org: str | None
    team: str | None
    project: str | None
    user: str | None
    job: int | None
    name: str
    request_class: RequestClass = Field(serialization_alias="class")
    models: list[str]
    tags: list[str]
    cidrs: list[str]
    front_end: bool
    created_at: datetime
    expires_at: datetime | None
    last_used_at: datetime | None = Field(description="To the minute.")
    revoked_at: datetime | None
    previous_expires_at: datetime | None = Field(description="When the secret that the last rotation replaced ends.")
    rotation: Rotation | None


class KeyWithSecret(KeyInfo):
    key: str = Field(description="The secret. It is shown only this once.")


def describe(key: keys.Key, accounts: AccountTree) -> KeyInfo:
    account = accounts.resolve(key.account)
    kind, _, name = (account.id if account else key.account).partition(":")
    team, _, project = name.partition("/") if kind != "org" else ("", "", "")
    rotation = None
    if key.rotate_target:
        rotation = Rotation(every=key.rotate_every or 0, grace_period=key.rotate_grace or 0, target=key.rotate_target)
    return KeyInfo(
        id=key.id,
        org=account.org if account else None if team else name,
        team=team or None,
        project=project or None,
        user=key.person,
        job=key.job_id,
        name=key.name,
        request_class=key.request_class,
        models=key.models,
        tags=key.tags,
        cidrs=key.cidrs,
        front_end=key.front_end,
        created_at=key.created_at,
        expires_at=key.expires_at,
        last_used_at=key.last_used_at,
        revoked_at=key.revoked_at,
        previous_expires_at=key.previous_expires_at,
        rotation=rotation,
    )


async def find(call: Call, key_id: str, action: Action, or_owner: bool) -> tuple[keys.Key, Account | None]:
    """The key and its account, for someone who may do that in the account, or perhaps for its owner."""
    key = await call.read(partial(keys.find_key, key_id))
    if key is None:
        raise Refusal(404, "key_not_found", "No key has this id. The list of keys gives their ids.")
    account = call.gateway.site.accounts.resolve(key.account)
    if not (or_owner and key.person and key.person == call.principal.person):
        call.principal.require(action, account)
    return key, account


def check_may_hold(call: Call, person: str | None, account: Account | None, front_end: bool) -> None:
    """Whoever has a key's secret acts as its person, or with a front end's as many people."""
    caller = call.principal
    if front_end:
        caller.require(Action.ADMINISTER)
    if person not in (None, caller.person) and not caller.may(Action.ADMINISTER):
        caller.require(Action.SPEAK_FOR, account)
        if not (person and account and call.gateway.principal(person).is_placed_in(account.org, ("proxy_admin",))):
            message = f"No proxy admin has put {person} in your organisation. They can make their own key."
            raise Refusal(403, "not_placed", message)


async def update(call: Call, key: keys.Key, **values: Any) -> KeyInfo:
    def work(current: keys.Key | None, connection: Connection) -> keys.Key:
        if current and current.revoked_at:
            raise Refusal(409, "key_revoked", "This key is revoked, for good. Create another.")
        return keys.update_key(key.id, values, connection)

    return describe(await call.change_key(key.id, work) if values else key, call.gateway.site.accounts)
