"""A report in the formats that were asked for."""

from typing import Any

import msgspec

from llmflow.config.reporting import Format
from llmflow.reports import fluids, sheets, summary
from llmflow.reports.figures import Report
from llmflow.reports.orders import Order, Rendered
from llmflow.reports.sheets import Sheet
from llmflow.reports.wording import Wording
from llmflow.tables import as_csv, as_json

_CSV = {
    "decision": sheets.partners,
    "lending": sheets.lending,
    "chargeback": sheets.chargeback,
    "adoption": sheets.adoption,
}
_HEAD = ("from", "to", "month", "timezone", "closed")


def render(report: Report, order: Order) -> Rendered:
    say = Wording(order.language)
    title, status = summary.title(report, say), summary.status(report, say)

    def file(style: Format) -> bytes:
        # Each library takes a noticeable time to load.
        if style == "pdf":
            from llmflow.reports.pdf.document import as_pdf

            return as_pdf(report, say)
        if style == "xlsx":
            from llmflow.reports.workbook import as_workbook

            about = [title, status, say("about.unknown"), *summary.notes(report, say), *summary.terms(say)]
            return as_workbook(sheets.workbook_sheets(report, order.kind), about, say)
        return _csv(_CSV[order.kind](report)) if style == "csv" else _json(_part(report, order.kind))

    files = {style: file(style) for style in order.formats}
    troubles = [summary.sentence(note, say) for note in report.notes if note.code == "unavailable"]
    return Rendered(files, troubles, report.closed.sha256 if report.closed else None)


def render_fluids(rows: list[dict[str, Any]], order: Order) -> Rendered:
    from llmflow.reports.workbook import as_workbook

    period, say = order.period, Wording(order.language)
    sheet = Sheet("fluids", [*order.group_by, *fluids.COLUMNS], rows)
    title = f"{say('sheet.fluids')}, {say.day(period.first_day)} \u2013 {say.day(period.last_day)}"
    ends = {"from": period.start.astimezone(period.zone), "to": period.end.astimezone(period.zone)}

    def file(style: Format) -> bytes:
        if style == "xlsx":
            return as_workbook([sheet], [title, say("about.unknown")], say)
        whole = ends | {"timezone": period.zone.key, "group_by": order.group_by, "rows": rows}
        return _csv(sheet) if style == "csv" else _json(whole)

    return Rendered({style: file(style) for style in order.formats}, [], None)


def _csv(sheet: Sheet) -> bytes:
    rows = [{name.replace(":", "_"): row[name] for name in sheet.columns} for row in sheet.rows]
    return as_csv([name.replace(":", "_") for name in sheet.columns], rows).encode()


def _json(value: object) -> bytes:
    return f"{as_json(value)}\n".encode()


def _part(report: Report, kind: str) -> object:
    if kind == "decision":
        return report
    fields = {field.encode_name: getattr(report, field.name) for field in msgspec.structs.fields(report)}
    head = {name: fields[name] for name in _HEAD}
    if kind == "chargeback":
        return head | {"rows": report.chargeback}
    if kind == "lending":
        sheet = sheets.lending(report)
        return head | {
            "rows": [{name: row[name] for name in sheet.columns} for row in sheet.rows],
            "matrix": report.lending,
        }
    by_partner = {partner.name: partner.adoption for partner in report.partners}
    return head | {"min_users": report.adoption_min_users, "all": report.adoption, "partners": by_partner}
