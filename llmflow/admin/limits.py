"""Sets an account's list of models or of networks. One that was set from above can be narrowed, and not widened."""

from typing import Literal

from msgspec.structs import replace

from llmflow.admin.calls import Call
from llmflow.config.access import parse_network
from llmflow.errors import Refusal
from llmflow.fairshare.accounts import Account
from llmflow.identity.account_rules import AccountRow
from llmflow.identity.roles import Action
from llmflow.store.database import Connection

Kind = Literal["models", "cidrs"]


def _is_inside(kind: Kind, value: str, limit: str) -> bool:
    if kind == "models":
        return value == limit
    inner, outer = parse_network(value), parse_network(limit)
    return inner.network_address in outer and inner.broadcast_address in outer


async def set_limit(call: Call, account: Account, kind: Kind, values: list[str]) -> None:
    scopes = call.principal.scopes(Action.MANAGE)
    rank = 0 if scopes is None else min(len(scope.names) for scope in scopes if account.is_within(scope))

    def work(row: AccountRow, _: Connection) -> AccountRow:
        limits, set_by = (row.models, row.models_rank) if kind == "models" else (row.cidrs, row.cidrs_rank)
        if not limits or rank <= set_by:
            set_by = rank
        elif not (values and all(any(_is_inside(kind, value, limit) for limit in limits) for value in values)):
            raise Refusal(
                403, "limit_from_above", f"An admin above you limited {account} to {', '.join(limits)}. Ask them."
            )
        return replace(row, **{kind: values, f"{kind}_rank": set_by})

    await call.change_account(call.gateway.directory.row(account).reference, work)
