"""Sheets as an XLSX workbook. A figure is a number, an unknown one is empty, and a name is always text."""

import io
from collections.abc import Iterable
from datetime import date
from decimal import Decimal
from typing import Any

from openpyxl import Workbook
from openpyxl.cell import WriteOnlyCell
from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE
from openpyxl.styles import Alignment, Font, PatternFill
from openpyxl.utils import get_column_letter

from llmflow.reports.money import places
from llmflow.reports.sheets import Sheet
from llmflow.reports.wording import Wording

_NARROWEST, _WIDEST = 16, 60
_FRACTIONS = ("share", "change", "in_share_prompt", "borrowing_prompt", "kwh_difference")
_TRANSLATED = ("verdict", "per")


def as_workbook(sheets: Iterable[Sheet], about: list[str], say: Wording) -> bytes:
    book = Workbook(write_only=True)
    book.properties.creator, book.properties.title = "llmflow", about[0]
    for sheet in sheets:
        _write(book.create_sheet(say(f"sheet.{sheet.name}")), sheet, say)
    page = book.create_sheet(say("sheet.about"))
    page.column_dimensions["A"].width = 120
    for number, line in enumerate(about):
        cell = _cell(page, line)
        cell.alignment, cell.font = (
            Alignment(wrap_text=True, vertical="top"),
            Font(name="Calibri", size=11, bold=not number),
        )
        page.append([cell])
    book.save(output := io.BytesIO())
    return output.getvalue()


def _write(page: Any, sheet: Sheet, say: Wording) -> None:
    columns = [
        [say(f"{name}.{row[name]}") if name in _TRANSLATED else row[name] for row in sheet.rows]
        for name in sheet.columns
    ]
    formats = list(map(_number_format, sheet.columns, columns))
    headings = []
    for number, (name, values, look) in enumerate(zip(sheet.columns, columns, formats, strict=True), 1):
        cell = _cell(page, say.heading(name))
        shown = [f"{value:,.4f}" if isinstance(value, int | float | Decimal) else str(value or "") for value in values]
        longest = max(map(len, [*shown, *cell.value.split(), cell.value[::2]]))  # a heading may take three lines
        page.column_dimensions[get_column_letter(number)].width = min(_WIDEST, max(_NARROWEST, longest + 2))
        cell.font, cell.fill = Font(name="Calibri", size=11, bold=True, color="FFFFFF"), PatternFill("solid", "1F5A96")
        cell.alignment = Alignment("right" if look else "left", "top", wrap_text=True)
        headings.append(cell)
    page.row_dimensions[1].height = 48
    page.freeze_panes = "B2"
    page.auto_filter.ref = f"A1:{get_column_letter(len(headings))}{len(sheet.rows) + 1}"
    page.page_setup.orientation, page.print_title_rows = "landscape", "1:1"
    page.append(headings)
    for values in map(list, zip(*columns, strict=True)):
        page.append(
            [None if value is None else _cell(page, value, look) for value, look in zip(values, formats, strict=True)]
        )


def _number_format(name: str, values: list[Any]) -> str | None:
    known = [value for value in values if value is not None]
    if not known or isinstance(known[0], str | bool):
        return None
    if isinstance(known[0], date):
        return "yyyy-mm-dd"
    if name in _FRACTIONS:
        return "0.00%"
    if name.endswith(("_per_mtok", "_seconds")):
        return "0.000000" if name.endswith("_per_mtok") else "0.000"
    if all(isinstance(value, int) for value in known):
        return "#,##0"
    if "cost" in name and (booked := max(places(Decimal(value)) for value in known)) <= 3:
        return f"#,##0.{'0' * booked}".rstrip(".")
    return "#,##0.00" if max(map(abs, known)) >= 1 or not any(known) else "0.000000"


def _cell(page: Any, value: Any, number_format: str | None = None) -> Any:
    if isinstance(value, str):
        cell = WriteOnlyCell(page, ILLEGAL_CHARACTERS_RE.sub("\ufffd", value))
        cell.data_type = "s"  # openpyxl takes "=..." for a formula, and "#N/A" for an error
    else:
        cell = WriteOnlyCell(page, value)
        cell.number_format = (
            f"{number_format}_)" if number_format else "General"
        )  # a little room before the next column
    return cell
