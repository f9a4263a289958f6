"""Routes for the reports. Each download is audited, and holds only the organisations that its reader may see."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Query, Request, Response

from llmflow.admin.authorization import scoped
from llmflow.admin.calls import Call
from llmflow.admin.usage import From, To, read_spend
from llmflow.config.reporting import Format, Language
from llmflow.errors import Refusal
from llmflow.identity.roles import Action
from llmflow.reports.orders import MEDIA_TYPES, Kind
from llmflow.reports.service import Reports

UPLOAD_PATHS = ("/admin/decision", "/admin/export")
_TEXT_BODY = {"requestBody": {"content": {"text/plain": {"schema": {"type": "string"}}}, "required": True}}

router = APIRouter(prefix="/admin")

Table = Annotated[Literal["json", "csv", "xlsx"], Query(alias="format")]
AnyFormat = Annotated[Format, Query(alias="format")]
Upload = Annotated[Literal["sreport", "sacct"], Query(description="Whose output the body is.")]


class _Download:
    def __init__(
        self,
        call: Call,
        request: Request,
        month: str | None = None,
        start: From = None,
        end: To = None,
        language: Language | None = None,
    ) -> None:
        self.call = call
        self.period: dict[str, Any] = {"month": month, "start": start, "end": end}
        self._language = language
        self._reports: Reports = request.app.state.reports

    async def of(self, kind: Kind, style: Format, **more: Any) -> Response:
        self.call.audited = False
        scopes = self.call.principal.scopes(Action.READ_USAGE)
        orgs = None if scopes is None else frozenset(account.org for account in scopes if not account.team)
        if orgs == frozenset():
            raise Refusal(403, "forbidden", "This report takes a role on a whole organisation. /admin/spend has yours.")
        content, name = await self._reports.render(
            kind, style, orgs=orgs, language=self._language, **self.period, **more
        )
        return Response(content, 200, {"content-disposition": f'attachment; filename="{name}"'}, MEDIA_TYPES[style])


Download = Annotated[_Download, Depends()]


@router.get("/decision")
@scoped
async def read_decision(download: Download, style: AnyFormat = "pdf") -> Response:
    """The steering committee's report. Like the four below, it is of last month unless told."""
    return await download.of("decision", style)


@router.get("/lending")
@scoped
async def read_lending(download: Download, style: Table = "json") -> Response:
    """What each partner was guaranteed, used, borrowed and lent."""
    return await download.of("lending", style)


@router.get("/chargeback")
@scoped
async def read_chargeback(download: Download, style: Table = "csv") -> Response:
    """The amounts by month and cost centre."""
    return await download.of("chargeback", style)


@router.get("/adoption")
@scoped
async def read_adoption(download: Download, style: Table = "json") -> Response:
    """How many people used the service."""
    return await download.of("adoption", style)


@router.get("/fluids")
@scoped
async def read_fluids(download: Download, style: Table = "json", group_by: str = "org") -> Response:
    """Energy, its cost and its CO2."""
    return await download.of("fluids", style, group_by=group_by)


@router.get("/export")
@scoped
async def export(download: Download, style: AnyFormat = "csv", group_by: str = "org,team") -> Response:
    """As CSV or JSON, the rows of `/admin/spend`. As PDF or XLSX, the committee's report."""
    if style in ("pdf", "xlsx"):
        return await download.of("decision", style)
    download.call.audited = False
    return await read_spend(
        download.call, **download.period, group_by=group_by, output="csv" if style == "csv" else "json"
    )


@router.post("/decision", openapi_extra=_TEXT_BODY)
@router.post("/export", openapi_extra=_TEXT_BODY)
@scoped
async def reconcile(download: Download, style: AnyFormat = "pdf", upload: Upload = "sreport") -> Response:
    """The committee's report, with Slurm's figures from the body: 32 MiB at most, on the admin listener."""
    return await download.of("decision", style, **{upload: download.call.body})
