"""Routes for what was used, and for who holds the slots now."""

import math
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import Annotated, Any

import trio
from fastapi import APIRouter, Query, Response

from llmflow.admin.authorization import scoped
from llmflow.admin.calls import Call
from llmflow.fairshare.accounts import Account
from llmflow.fairshare.standing import Standing, standings
from llmflow.identity.roles import Action
from llmflow.ledger import spend
from llmflow.ledger.periods import parse_period
from llmflow.reports.orders import choose_period
from llmflow.tables import as_json

_MEDIA_TYPES = {"json": "application/json", "csv": "text/csv", "parsable2": "text/plain"}

router = APIRouter(prefix="/admin")

From = Annotated[str | None, Query(alias="from")]
To = Annotated[str | None, Query(alias="to")]


@router.get("/spend")
@scoped
async def read_spend(
    call: Call,
    start: From = None,
    end: To = None,
    month: str | None = None,
    group_by: str = "org,team",
    output: Annotated[spend.Format, Query(alias="format")] = "json",
    own: Annotated[bool, Query(description="Only the caller's own, whatever else they may see.")] = False,
) -> Response:
    """Usage and cost, this month unless `from` and `to` are given. It includes every answered request."""
    gateway, caller = call.gateway, call.principal
    scopes = [] if own and caller.person else caller.scopes(Action.READ_USAGE)
    zone, call.audited = gateway.site.settings.zone, call.audited and output == "json"  # the others are downloads
    now = datetime.now(UTC)
    query = spend.parse_query(
        choose_period(month, start, end, now, zone) if month else parse_period(start, end, now, zone), group_by
    )
    query = replace(query, reader=None if scopes is None else spend.Reader.of(caller.person, scopes))
    await gateway.ledger.flush()
    text = await gateway.database.run(partial(spend.render_spend, query, output), spend.TIMEOUT)
    return Response(text, media_type=_MEDIA_TYPES[output])


@router.get("/usage.csv")
@scoped
async def read_usage_csv(call: Call, start: From = None, end: To = None) -> Response:
    """The same by team and pool, as CSV."""
    return await read_spend(call, start, end, group_by="team,pool", output="csv")


@router.get("/fairshare")
@scoped
async def read_fair_share(call: Call) -> Response:
    """The live account tree of each pool, and of each model that has reservations of its own."""
    site, now, caller = call.gateway.site, trio.current_time(), call.principal
    seen, read = (set(caller.accounts(action, site.accounts.orgs)) for action in (Action.SEE, Action.READ_KEYS))

    def is_shown(account: Account, member: str | None) -> bool:
        return account in seen if member is None else account in read or member == caller.person

    pools = [
        {
            **arena._asdict(),
            "capacity": scheduler.capacity,
            "accounts": [_as_dict(row) for row in standings(scheduler, site.accounts, now, is_shown)],
        }
        for arena, scheduler in site.schedulers.items()
    ]
    return Response(as_json({"pools": pools}), media_type="application/json")


def _as_dict(row: Standing) -> dict[str, Any]:
    """JSON has no infinity, so it is spelled as sshare spells it."""
    return vars(row) | ({"level_fairshare": "inf"} if row.level_fairshare == math.inf else {})
