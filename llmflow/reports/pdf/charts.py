"""The charts: bars for each partner, and columns over time."""

from collections.abc import Sequence
from datetime import date
from decimal import Decimal
from typing import NamedTuple

from reportlab.graphics.charts.barcharts import VerticalBarChart
from reportlab.graphics.shapes import Drawing, Line, PolyLine, Rect, String
from reportlab.lib.colors import Color
from reportlab.pdfbase.pdfmetrics import stringWidth

from llmflow.reports.pdf.layout import INK, MUTED, REGULAR, RULE, WIDTH, shortened
from llmflow.reports.wording import Wording

_TYPE, _LEGEND = 7, 16


class Series(NamedTuple):
    name: str
    colour: Color
    values: Sequence[Decimal | float | None]

    @property
    def sizes(self) -> list[float]:
        return [float(value or 0) for value in self.values]


def bars(names: Sequence[str], stacked: Sequence[Series], mark: Series | None = None) -> Drawing:
    """A stacked bar for each name. `mark` puts a tick across it."""
    pitch = 20 if len(names) < 6 else 11
    drawing = _with_legend(len(names) * pitch + _LEGEND + 2, stacked, mark)
    left = min(150, max(stringWidth(name, REGULAR, _TYPE) for name in names) + 10)
    longest = max([*_totals(stacked), *(mark.sizes if mark else [])])
    scale = (WIDTH - left - 2) / (longest or 1)
    for row, name in enumerate(names):
        x, middle = left, (len(names) - row - 0.5) * pitch
        drawing.add(_label(0, middle - 2.5, shortened(name, left - 8, _TYPE), INK))
        for series in stacked:
            length = series.sizes[row] * scale
            drawing.add(Rect(x, middle - pitch * 0.3, length, pitch * 0.6, fillColor=series.colour, strokeColor=None))
            x += length
        if mark and mark.sizes[row]:
            x = left + mark.sizes[row] * scale
            drawing.add(Line(x, middle - pitch * 0.44, x, middle + pitch * 0.44, strokeColor=INK, strokeWidth=1.4))
    return drawing


def columns(days: Sequence[date], stacked: Sequence[Series], say: Wording, line: Series | None = None) -> Drawing:
    """A stacked column for each day or week. `line` steps along above them."""
    drawing, chart = _with_legend(135, stacked, line), VerticalBarChart()
    chart.x, chart.y, chart.width, chart.height = 38, 14, int(WIDTH) - 42, 135 - 22 - _LEGEND
    chart.data = [series.sizes for series in stacked]
    chart.groupSpacing, chart.bars.strokeColor = 3, None
    for number, series in enumerate(stacked):
        chart.bars[number].fillColor = series.colour
    top = max([*_totals(stacked), *(line.sizes if line else [])]) * 1.05 or 1
    values, categories = chart.valueAxis, chart.categoryAxis
    values.valueMin, values.valueMax, values.maximumTicks = 0, top, 5
    values.visibleAxis = values.visibleTicks = categories.visibleTicks = False
    values.visibleGrid, values.gridStrokeColor, values.gridStrokeWidth = True, RULE, 0.4
    values.labelTextFormat = lambda value: say.amount(Decimal(f"{value:.9f}").normalize())
    categories.style, categories.strokeColor, categories.strokeWidth = "stacked", MUTED, 0.5
    categories.categoryNames = _day_labels(days)
    for axis in (values, categories):
        axis.labels.fontName, axis.labels.fontSize, axis.labels.fillColor = REGULAR, 6.3, MUTED
    drawing.add(chart)
    if line:
        step = chart.width / len(days)
        corners = [
            (chart.x + (number + side) * step, chart.y + size / top * chart.height)
            for number, size in enumerate(line.sizes)
            for side in (0, 1)
        ]
        drawing.add(PolyLine([at for corner in corners for at in corner], strokeColor=line.colour, strokeWidth=1.1))
    return drawing


def _day_labels(days: Sequence[date]) -> list[str]:
    if days[0].replace(day=1) == days[-1].replace(day=1):
        return [str(day.day) for day in days]
    every = len(days) // 12 + 1
    return ["" if number % every else f"{day:%d/%m}" for number, day in enumerate(days)]


def _totals(stacked: Sequence[Series]) -> list[float]:
    return [sum(parts) for parts in zip(*(series.sizes for series in stacked), strict=True)]


def _label(x: float, y: float, words: str, colour: Color = MUTED) -> String:
    return String(x, y, words, fontName=REGULAR, fontSize=_TYPE, fillColor=colour)


def _with_legend(height: float, stacked: Sequence[Series], stroke: Series | None) -> Drawing:
    drawing, x, y = Drawing(WIDTH, height, initialFontName=REGULAR), 0.0, height - 10
    for series in [*stacked, *([stroke] if stroke else [])]:
        thickness = 1.4 if series is stroke else 7
        drawing.add(Rect(x, y + 2.7 - thickness / 2, 7, thickness, fillColor=series.colour, strokeColor=None))
        drawing.add(_label(x + 11, y, series.name))
        x += stringWidth(series.name, REGULAR, _TYPE) + 26
    return drawing
