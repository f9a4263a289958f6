"""Routes for what was used, and for who holds the slots now."""

import math
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import Annotated, Any

import trio
from fastapi import APIRouter, Query, Response

from llmflow.admin.authorization import Caller, open_to
from llmflow.fairshare.standing import Standing, standings
from llmflow.gateway.core import Gateway
from llmflow.ledger import spend
from llmflow.tables import as_json

_MEDIA_TYPES = {"json": "application/json", "csv": "text/csv", "parsable2": "text/plain"}


def router(gateway: Gateway) -> APIRouter:
    routes = APIRouter(prefix="/admin")

    @routes.get("/spend")
    @open_to("people")
    async def read_spend(
        caller: Caller,
        start: Annotated[str | None, Query(alias="from")] = None,
        end: Annotated[str | None, Query(alias="to")] = None,
        group_by: str = "org,team",
        output: Annotated[spend.Format, Query(alias="format")] = "json",
    ) -> Response:
        """Usage and cost, this month unless `from` and `to` are given. It includes every answered request.

        A person gets their own.
        """
        query = replace(spend.parse_query(start, end, group_by, datetime.now(UTC)), person=caller.person)
        await gateway.ledger.flush()
        text = await gateway.database.run(partial(spend.render_spend, query, output), spend.TIMEOUT)
        return Response(text, media_type=_MEDIA_TYPES[output])

    @routes.get("/fairshare")
    async def read_fair_share() -> Response:
        """The live account tree of each pool, and of each model that has reservations of its own."""
        site, now = gateway.site, trio.current_time()
        pools = [
            {
                **arena._asdict(),
                "capacity": scheduler.capacity,
                "accounts": [_as_dict(row) for row in standings(scheduler, site.accounts, now)],
            }
            for arena, scheduler in site.schedulers.items()
        ]
        return Response(as_json({"pools": pools}), media_type="application/json")

    return routes


def _as_dict(row: Standing) -> dict[str, Any]:
    """JSON has no infinity, so it is spelled as sshare spells it."""
    return vars(row) | ({"level_fairshare": "inf"} if row.level_fairshare == math.inf else {})
