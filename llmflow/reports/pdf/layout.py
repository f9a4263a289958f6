"""The look of the pages: fonts, colours, text and tables. Text is never read as markup."""

from collections.abc import Sequence
from importlib import resources
from typing import Any, NamedTuple
from xml.sax.saxutils import escape

from reportlab.lib.colors import Color, HexColor
from reportlab.lib.enums import TA_RIGHT
from reportlab.lib.pagesizes import A4
from reportlab.lib.styles import ParagraphStyle
from reportlab.lib.units import mm
from reportlab.pdfbase import pdfmetrics
from reportlab.pdfbase.ttfonts import TTFont
from reportlab.platypus import Flowable, Paragraph, Table

REGULAR, BOLD = "DejaVuSans", "DejaVuSans-Bold"
MARGIN = 17 * mm
WIDTH, HEIGHT = A4[0] - 2 * MARGIN, A4[1] - 2 * MARGIN - 2 * mm

INK, MUTED, RULE, PALE = map(HexColor, ("#1c2733", "#5d6b79", "#d5dbe1", "#f1f4f7"))
BLUE, ORANGE, TEAL, GREY = map(HexColor, ("#1f5a96", "#e08a2b", "#7cc4bd", "#dde3e9"))
GREEN, RED = map(HexColor, ("#1d7a46", "#b3261e"))

_PADDING = 4
_NARROWEST_NAME, _USUAL_NAME, _WIDEST_NAME, _NARROWEST_FIGURE = 80, 85, 190, 27


def register_fonts() -> None:
    for name in {REGULAR, BOLD} - set(pdfmetrics.getRegisteredFontNames()):
        with (resources.files(__package__) / f"fonts/{name}.ttf").open("rb") as file:
            pdfmetrics.registerFont(TTFont(name, file))


def style(size: float, font: str = REGULAR, colour: Color = INK, **more: Any) -> ParagraphStyle:
    return ParagraphStyle(
        "", fontName=font, bulletFontName=font, fontSize=size, leading=size * 1.35, textColor=colour, **more
    )


TITLE = style(21, BOLD, spaceAfter=2)
SUBTITLE = style(9.5, colour=MUTED, spaceAfter=10)
CHAPTER = style(15, BOLD, spaceBefore=22, spaceAfter=6)
SECTION = style(10, BOLD, BLUE, spaceBefore=12, spaceAfter=4, keepWithNext=True)
BODY = style(8.8, spaceAfter=5)
POINT = style(8.8, spaceAfter=3, leftIndent=11)
NOTE = style(7.3, colour=MUTED, spaceBefore=4, spaceAfter=3)


def text(words: str, look: ParagraphStyle = BODY) -> Paragraph:
    return Paragraph(escape(words).replace("\n", "<br/>"), look, bulletText="•" if look is POINT else None)


def shortened(words: str, width: float, size: float) -> str:
    """Names often differ only at the end, so the middle goes."""
    shown, kept = words, len(words) // 2
    while kept > 1 and pdfmetrics.stringWidth(shown, REGULAR, size) > width:
        kept -= 1
        shown = f"{words[:kept]}…{words[-kept:]}"
    return shown


class Marked(NamedTuple):
    """A table's cell that stands out."""

    words: str
    colour: Color = INK
    background: Color | None = None


def table(
    headings: Sequence[str], rows: Sequence[Sequence[str | Marked]], names: int = 1, total: bool = False
) -> Flowable:
    """The first `names` columns are text, which wraps. The others are figures, which never do.

    With `total`, the last row is one.
    """
    plain = [[cell.words if isinstance(cell, Marked) else cell for cell in row] for row in rows]
    size, widths = _fit(headings, plain, names)
    commands: list[tuple[Any, ...]] = [
        ("FONT", (0, 0), (-1, -1), REGULAR, size, size * 1.35),
        ("TEXTCOLOR", (0, 0), (-1, -1), INK),
        ("ALIGN", (names, 0), (-1, -1), "RIGHT"),
        ("VALIGN", (0, 0), (-1, 0), "BOTTOM"),
        ("VALIGN", (0, 1), (-1, -1), "MIDDLE"),
        ("LINEBELOW", (0, 1), (-1, -1), 0.4, RULE),
        ("LINEBELOW", (0, 0), (-1, 0), 0.8, INK),
        *((f"{side}PADDING", (0, 0), (-1, -1), _PADDING) for side in ("LEFT", "RIGHT")),
        *((f"{side}PADDING", (0, 0), (-1, -1), 3.5 if len(rows) < 10 else 2) for side in ("TOP", "BOTTOM")),
    ]
    if total:
        commands += [("FONTNAME", (0, -1), (-1, -1), BOLD), ("BACKGROUND", (0, -1), (-1, -1), PALE)]
    left, right = style(size - 0.7, colour=MUTED), style(size - 0.7, colour=MUTED, alignment=TA_RIGHT)
    cells: list[list[Any]] = [[text(words, left if x < names else right) for x, words in enumerate(headings)], *plain]
    for y, row in enumerate(rows, 1):
        for x, cell in enumerate(row):
            if isinstance(cell, Marked):
                commands += [("TEXTCOLOR", (x, y), (x, y), cell.colour)]
                at = (x, y), (x, y)
                commands += [("BACKGROUND", *at, cell.background) if cell.background else ("FONTNAME", *at, BOLD)]
            elif x < names and _width(cell, size) > widths[x]:
                cells[y][x] = text(cell, style(size))
    return Table(cells, widths, style=commands, repeatRows=1, hAlign="LEFT", spaceBefore=4, spaceAfter=6)


def _width(words: str, size: float, font: str = REGULAR) -> float:
    return max(pdfmetrics.stringWidth(line, font, size) for line in words.split("\n")) + 2 * _PADDING + 0.1


def _fit(headings: Sequence[str], rows: list[list[str]], names: int) -> tuple[float, list[float]]:
    """The largest type at which the figures leave room for the names."""
    for size in (8, 7.5, 7, 6.5, 6, 5):
        widths = [
            max(
                [_width(heading.replace(" ", "\n"), size - 0.7)]
                + [_width(row[x], size, REGULAR if x < names else BOLD) for row in rows]
            )
            for x, heading in enumerate(headings)
        ]
        widths = [min(one, _WIDEST_NAME) if x < names else max(one, _NARROWEST_FIGURE) for x, one in enumerate(widths)]
        room = WIDTH - sum(widths[names:])
        if room >= sum(min(width, _NARROWEST_NAME) for width in widths[:names]):
            break
    while (excess := sum(widths[:names]) - max(room, 40 * names)) > 0.01:
        widest = widths.index(max(widths[:names]))
        widths[widest] -= min(excess, 5)
    # What is left goes to the narrowest figures first, so that tables line up with each other.
    while WIDTH - sum(widths) > 0.01:
        cramped = [x for x in range(names) if widths[x] < _USUAL_NAME]
        narrowest = min(cramped or range(names, len(widths)), key=widths.__getitem__)
        widths[narrowest] += min(1, WIDTH - sum(widths))
    return size, widths


def tiles(figures: Sequence[tuple[str, str, str]]) -> Flowable:
    """A row of large figures, each with what it is above and a remark below."""
    each = WIDTH / len(figures)
    size = min(15, *(15 * (each - 18) / _width(figure, 15, BOLD) for _, figure, _ in figures))
    small, large = style(7.3, colour=MUTED), style(size, BOLD)
    cells = [[text(figure[n], look) for figure in figures] for n, look in enumerate((small, large, small))]
    commands = [
        ("BACKGROUND", (0, 0), (-1, -1), PALE),
        ("LINEAFTER", (0, 0), (-2, -1), 4, HexColor("#ffffff"), 0),
        ("VALIGN", (0, 0), (-1, -1), "TOP"),
        ("LEFTPADDING", (0, 0), (-1, -1), 10),
        ("TOPPADDING", (0, 0), (-1, -1), 0),
        ("BOTTOMPADDING", (0, 0), (-1, -1), 1),
        ("TOPPADDING", (0, 0), (-1, 0), 7),
        ("BOTTOMPADDING", (0, -1), (-1, -1), 7),
    ]
    return Table(cells, [each] * len(figures), style=commands, hAlign="LEFT", spaceAfter=4)  # type: ignore[arg-type]
