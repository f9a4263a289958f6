"""Page one: all that a committee needs in order to decide."""

from collections.abc import Callable

from reportlab.lib.colors import Color
from reportlab.platypus import Flowable, KeepInFrame

from llmflow.reports import summary
from llmflow.reports.figures import Balance, Partner, Report
from llmflow.reports.money import fraction
from llmflow.reports.pdf import charts, layout
from llmflow.reports.pdf.layout import BLUE, INK, NOTE, ORANGE, POINT, SECTION, Marked, text
from llmflow.reports.wording import Wording

MOST_ON_ONE_PAGE = 16
_NAME_WIDTH = 105
_VERDICT_COLOURS = {"held": layout.GREEN, "missed": layout.RED}


def decision_page(report: Report, say: Wording) -> list[Flowable]:
    story = [
        text(summary.title(report, say), layout.TITLE if report.month else layout.style(15, layout.BOLD)),
        text(summary.status(report, say), layout.SUBTITLE),
        _headlines(report, say),
        text(say("section.findings"), SECTION),
        *(text(sentence, POINT) for sentence in summary.findings(report, say)),
    ]
    if report.partners:
        story += [text(say("section.partners"), SECTION), _table(report, say), text(say("caption.decision"), NOTE)]
    if len(report.partners) > MOST_ON_ONE_PAGE:
        return story
    if report.total.occupied_gpu_hours:
        story += [text(say("section.use"), SECTION), _bars(report.partners, say)]
        if len(report.partners) <= 5:
            story += [text(say("section.daily"), SECTION), daily_chart(report.partners, say)]
    return [KeepInFrame(layout.WIDTH, layout.HEIGHT, story, mode="shrink")]


def verdict(partner: Partner, say: Wording) -> Marked:
    found = partner.guarantee.verdict
    return Marked(say(f"verdict.{found}"), _VERDICT_COLOURS.get(found, layout.MUTED))


def use_tile(balance: Balance, say: Wording) -> tuple[str, str, str]:
    part = fraction(balance.occupied_gpu_hours, balance.guaranteed_gpu_hours)
    remark = say("tile.of_guaranteed", part=say.percent(part), hours=say.measure(balance.guaranteed_gpu_hours))
    return say("tile.used"), say.measure(balance.occupied_gpu_hours), "" if part is None else remark


def change_tile(balance: Balance, report: Report, say: Wording) -> tuple[str, str, str]:
    before, under_way = balance.previous_occupied_gpu_hours, report.generated_at < report.end
    remark = say("tile.before_so_far" if under_way else "tile.before", hours=say.measure(before))
    heading = say("tile.change_month" if report.month else "tile.change_period")
    return heading, _change(balance, say), say("tile.no_before") if before is None else remark


def daily_chart(partners: list[Partner], say: Wording) -> Flowable:
    days = list(zip(*(partner.days for partner in partners), strict=True))

    def series(name: str, colour: Color) -> charts.Series:
        values = [sum(getattr(own, f"{name}_gpu_hours") or 0 for own in day) for day in days]
        return charts.Series(say(f"short.{name}"), colour, values)

    stacked, guaranteed = [series("in_share", BLUE), series("borrowed", ORANGE)], series("guaranteed", INK)
    return charts.columns([day[0].day for day in days], stacked, say, guaranteed if any(guaranteed.values) else None)


def _change(balance: Balance, say: Wording) -> str:
    return say("format.none") if balance.change is None else say.percent(balance.change, signed=True)


def _headlines(report: Report, say: Wording) -> Flowable:
    verdicts = [partner.guarantee.verdict for partner in report.partners if partner.guarantee.verdict != "untested"]
    held = say("tile.so_many_of", count=verdicts.count("held"), of=len(verdicts)) if verdicts else say("format.none")
    people = report.adoption.overall.people if report.adoption else None
    return layout.tiles(
        [
            use_tile(report.total, say),
            change_tile(report.total, report, say),
            (
                say("column.requests"),
                say.number(report.total.requests),
                say("tile.people", count=say.number(people)) if people else "",
            ),
            (say("tile.held"), held, say("tile.partners") if verdicts else ""),
        ]
    )


def _table(report: Report, say: Wording) -> Flowable:
    columns: dict[str, Callable[[Balance], str]] = {
        say("short.guaranteed"): lambda row: say.measure(row.guaranteed_gpu_hours),
        say("short.used"): lambda row: say.measure(row.occupied_gpu_hours),
        say("short.change"): lambda row: _change(row, say),
        say("short.borrowed"): lambda row: say.measure(row.borrowed_gpu_hours),
        say("short.lent"): lambda row: say.measure(row.lent_gpu_hours),
    }
    if report.total.gpu_hours or not report.total.token_costs:
        columns[say("short.priced")] = lambda row: say.measure(row.gpu_hours)
    if report.total.token_costs:
        columns[say("short.tokens")] = lambda row: say.amounts(row.token_costs) or say("format.none")
    if report.total.fluids_cost is not None:
        columns[say("column.energy_cost", name=report.fluids_currency)] = lambda row: say.amount(row.fluids_cost)
    rows: list[list[str | Marked]] = [
        [
            layout.shortened(one.name, _NAME_WIDTH, 8),
            say.share(one.share),
            *(cell(one) for cell in columns.values()),
            verdict(one, say),
        ]
        for one in report.partners
    ]
    if report.unallocated and report.unallocated.fluids_cost:
        rows.append([say("row.unallocated"), *[""] * len(columns), say.amount(report.unallocated.fluids_cost), ""])
    if total := len(rows) > 1:
        rows.append([say("row.total"), "", *(cell(report.total) for cell in columns.values()), ""])
    return layout.table([say("column.name"), say("column.share"), *columns, say("column.verdict")], rows, total=total)


def _bars(partners: list[Partner], say: Wording) -> Flowable:
    def series(name: str, colour: Color) -> charts.Series:
        return charts.Series(say(f"short.{name}"), colour, [getattr(one, f"{name}_gpu_hours") for one in partners])

    stacked = [series("in_share", BLUE), series("borrowed", ORANGE)]
    parts = [fraction(partner.occupied_gpu_hours, partner.guaranteed_gpu_hours) for partner in partners]
    remarks = ["" if part is None else say.percent(part) for part in parts]
    return charts.bars([partner.name for partner in partners], stacked, remarks, series("guaranteed", layout.GREY))
