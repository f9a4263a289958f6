"""The charts: bars for each partner, and columns over time."""

from collections.abc import Sequence
from datetime import date
from decimal import Decimal
from typing import NamedTuple

from reportlab.graphics.charts.barcharts import VerticalBarChart
from reportlab.graphics.shapes import Drawing, PolyLine, Rect, String
from reportlab.lib.colors import Color
from reportlab.pdfbase.pdfmetrics import stringWidth

from llmflow.reports.pdf.layout import INK, MUTED, REGULAR, RULE, WIDTH, shortened
from llmflow.reports.wording import Wording

_TYPE, _LEGEND, _HEIGHT = 7, 16, 160


class Series(NamedTuple):
    name: str
    colour: Color
    values: Sequence[Decimal | float | None]

    @property
    def sizes(self) -> list[float]:
        return [float(value or 0) for value in self.values]


def bars(
    names: Sequence[str], stacked: Sequence[Series], remarks: Sequence[str], track: Series | None = None
) -> Drawing:
    """A stacked bar for each name, with its remark at the right. `track` lies behind the bars, and ends in a tick."""
    pitch = 21 if len(names) < 6 else 11.5
    drawing = _with_legend(len(names) * pitch + _LEGEND + 2, [*stacked, *filter(None, [track])], None)
    left, right = (min(150, max(stringWidth(one, REGULAR, _TYPE) for one in side) + 10) for side in (names, remarks))
    longest = max([*_totals(stacked), *(track.sizes if track else [])])
    scale = (WIDTH - left - right) / (longest or 1)
    for row, (name, remark) in enumerate(zip(names, remarks, strict=True)):
        x, middle = left, (len(names) - row - 0.5) * pitch
        drawing.add(_label(0, middle - 2.5, shortened(name, left - 8, _TYPE), INK))
        drawing.add(_label(WIDTH - stringWidth(remark, REGULAR, _TYPE), middle - 2.5, remark, INK))
        reach = track.sizes[row] * scale if track else 0
        if track and reach:
            drawing.add(_box(left, middle, reach, pitch * 0.8, track.colour))
        for series in stacked:
            drawing.add(_box(x, middle, series.sizes[row] * scale, pitch * 0.5, series.colour))
            x += series.sizes[row] * scale
        if reach:
            drawing.add(_box(left + reach - 1, middle, 1, pitch * 0.8, INK))
    return drawing


def columns(days: Sequence[date], stacked: Sequence[Series], say: Wording, line: Series | None = None) -> Drawing:
    """A stacked column for each day or week. `line` steps along above them."""
    drawing, chart = _with_legend(_HEIGHT, stacked, line), VerticalBarChart()
    chart.x, chart.y, chart.width, chart.height = 38, 14, int(WIDTH) - 42, _HEIGHT - 22 - _LEGEND
    chart.data = [series.sizes for series in stacked]
    chart.groupSpacing, chart.bars.strokeColor = 3, None
    for number, series in enumerate(stacked):
        chart.bars[number].fillColor = series.colour
    top = max([*_totals(stacked), *(line.sizes if line else [])]) * 1.05 or 1
    values, categories = chart.valueAxis, chart.categoryAxis
    values.valueMin, values.valueMax, values.maximumTicks = 0, top, 7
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


def _box(left: float, middle: float, width: float, height: float, colour: Color) -> Rect:
    box = Rect(left, middle - height / 2, width, height)
    box.fillColor, box.strokeColor = colour, None
    return box


def _label(x: float, y: float, words: str, colour: Color = MUTED) -> String:
    return String(x, y, words, fontName=REGULAR, fontSize=_TYPE, fillColor=colour)


def _with_legend(height: float, stacked: Sequence[Series], stroke: Series | None) -> Drawing:
    drawing, x, y = Drawing(WIDTH, height, initialFontName=REGULAR), 0.0, height - 10
    for series in [*stacked, *([stroke] if stroke else [])]:
        thickness = 1.4 if series is stroke else 7
        drawing.add(_box(x, y + 2.7, 7, thickness, series.colour))
        drawing.add(_label(x + 11, y, series.name))
        x += stringWidth(series.name, REGULAR, _TYPE) + 26
    return drawing
