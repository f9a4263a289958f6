"""Routes for the networks that an account's keys, or one key, may be used from."""

from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter
from pydantic import AfterValidator, Field

from llmflow.admin import key_access
from llmflow.admin.authorization import scoped
from llmflow.admin.calls import Call
from llmflow.admin.keys import readable_keys
from llmflow.admin.limits import set_limit
from llmflow.admin.shapes import Body, Label, Page, Paging
from llmflow.config.access import parse_network
from llmflow.identity.keys import list_keys
from llmflow.identity.roles import Action

router = APIRouter(prefix="/admin/allowlists")

Cidr = Annotated[str, AfterValidator(lambda text: str(parse_network(text)))]


class Allowlist(Body):
    kind: Literal["org", "team", "project", "key"]
    name: Label = Field(description="TEAM/PROJECT for a project, and its id for a key.")
    cidrs: Annotated[list[Cidr], Field(max_length=256, description="Empty removes the list.")]


class Allowlists(Page):
    allowlists: list[Allowlist]


@router.get("")
@scoped
async def list_allowlists(call: Call, paging: Paging) -> Allowlists:
    """List the allowlists."""
    gateway, wanted = call.gateway, readable_keys(call)
    wanted.live = wanted.with_networks = True
    accounts = call.principal.accounts(Action.SEE, gateway.site.accounts.orgs)
    lists = {account.id: cidrs for account in accounts if (cidrs := gateway.directory.row(account).cidrs)}
    if paging.after < "key;":  # the keys' lists sort first
        found = await call.read(partial(list_keys, wanted, paging.after.removeprefix("key:"), paging.limit))
        lists |= {f"key:{key.id}": key.cidrs for key in found}
    names, last = paging.of(lists, str)
    rows = [dict(zip(("kind", "name"), name.split(":", 1), strict=True), cidrs=lists[name]) for name in names]
    return Allowlists.model_validate({"allowlists": rows, "next": last})


@router.put("")
@scoped
async def set_allowlist(call: Call, wanted: Allowlist) -> Allowlist:
    """Set one. A request must come from within every list of its key, its account and those above."""
    if wanted.kind == "key":
        key, _ = await key_access.find(call, wanted.name, Action.MANAGE, or_owner=False)
        if key.front_end:
            call.principal.require(Action.ADMINISTER)
        await key_access.update(call, key, cidrs=wanted.cidrs)
    else:
        team, _, project = wanted.name.partition("/")
        names = {"org": (wanted.name,), "team": (None, wanted.name), "project": (None, team, project or "/")}[
            wanted.kind
        ]
        await set_limit(call, call.account(Action.MANAGE, *names), "cidrs", wanted.cidrs)
    return wanted
