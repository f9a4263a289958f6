"""Routes for API keys."""

from datetime import datetime
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Path, Query
from pydantic import BaseModel, ConfigDict, Field

from llmflow.config.settings import RequestClass
from llmflow.config.values import matching
from llmflow.errors import Refusal
from llmflow.fairshare.accounts import AccountTree
from llmflow.gateway.core import Gateway
from llmflow.identity import keys

TIMEOUT = 10

Person = Annotated[str, matching(r"\w[\w.@+-]{0,127}", "1 to 128 letters, digits and _ . @ + -")]
Label = Annotated[str, matching(r"[^\x00-\x1f\x7f-\x9f\ud800-\udfff]{0,128}", "one line of 128 characters at most")]


class NewKey(BaseModel):
    """A key is charged to an org, to a team, or to a project of a team."""

    model_config = ConfigDict(strict=True, extra="forbid")

    org: Label | None = None
    team: Label | None = None
    project: Label | None = None
    user: Person | None = Field(None, description="Its owner. Without one, the account alone owns it.")
    name: Label = ""
    request_class: RequestClass = Field("interactive", alias="class")


class KeyInfo(BaseModel):
    id: str
    org: str | None
    team: str | None
    project: str | None
    user: str | None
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
    kind, _, name = key.account.partition(":")
    team, _, project = name.partition("/") if kind != "org" else ("", "", "")
    account = accounts.by_id.get(key.account)
    return KeyInfo(
        id=key.id,
        org=account.org if account else None if team else name,
        team=team or None,
        project=project or None,
        user=key.person,
        name=key.name,
        request_class=key.request_class,
        created_at=key.created_at,
        revoked_at=key.revoked_at,
    )


def router(gateway: Gateway) -> APIRouter:
    routes = APIRouter(prefix="/admin/keys")

    @routes.post("", status_code=201)
    async def create_key(wanted: NewKey) -> CreatedKey:
        """Create a key."""
        accounts = gateway.site.accounts
        account = accounts.find(wanted.org, wanted.team, wanted.project)
        create = partial(
            keys.create_key,
            account=account.id,
            person=wanted.user,
            name=wanted.name,
            request_class=wanted.request_class,
        )
        key, secret = await gateway.database.run(create, TIMEOUT)
        return CreatedKey(**dict(_describe(key, accounts)), key=secret)

    @routes.get("")
    async def list_keys(
        org: Label | None = None,
        team: Label | None = None,
        project: Label | None = None,
        user: Person | None = None,
        after: Label = "",
        limit: Annotated[int, Query(ge=1, le=1000)] = 1000,
    ) -> KeyPage:
        """List keys, without their secrets. An account's listing includes the accounts below it."""
        accounts = gateway.site.accounts
        within = [one.id for one in accounts.find(org, team, project).walk()] if org or team or project else None
        query = partial(keys.list_keys, accounts=within, person=user, after=after, limit=limit)
        found = await gateway.database.run(query, TIMEOUT)
        return KeyPage(
            keys=[_describe(key, accounts) for key in found],
            next=found[-1].id if len(found) == limit else None,
        )

    @routes.delete("/{key_id}")
    async def revoke_key(key_id: Annotated[Label, Path()]) -> KeyInfo:
        """Revoke a key, at once. Its requests that are under way finish."""
        key = await gateway.keyring.revoke(key_id)
        if key is None:
            raise Refusal(404, "key_not_found", "No key has this id. The list of keys gives their ids.")
        return _describe(key, gateway.site.accounts)

    return routes
