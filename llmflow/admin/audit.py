"""Routes that read the audit log."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Response

from llmflow.admin.authorization import needs
from llmflow.admin.calls import Call
from llmflow.audit.chain import read_entries
from llmflow.identity.roles import Action
from llmflow.tables import as_json

router = APIRouter(prefix="/admin/audit")


@router.get("")
@needs(Action.AUDIT)
async def list_entries(
    call: Call,
    start: Annotated[int, Query(alias="from", ge=0, lt=1 << 62)] = 1,
    limit: Annotated[int, Query(ge=1, le=200)] = 50,
) -> Response:
    """The entries from a sequence number on, as a list."""
    await call.gateway.audit.backlog.write()
    return Response(as_json(await call.read(partial(read_entries, start, limit))), media_type="application/json")


@router.post("/verify")
@needs(Action.AUDIT)
async def verify(call: Call) -> Response:
    """Check the chain, its checkpoints and its anchor, with the gateway's own key."""
    call.audited = True  # it changes nothing
    return Response(as_json(await call.gateway.audit.verify()), media_type="application/json")
