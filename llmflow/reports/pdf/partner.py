"""A partner's own page."""

import math
from collections.abc import Sequence

from reportlab.platypus import Flowable, KeepInFrame

from llmflow.reports.figures import Partner, Report, Use
from llmflow.reports.money import known_sum
from llmflow.reports.pdf import layout
from llmflow.reports.pdf.decision import change_tile, daily_chart, use_tile
from llmflow.reports.pdf.layout import CHAPTER, NOTE, SECTION, text
from llmflow.reports.wording import Wording

MOST_PROJECTS, MOST_MODELS = 6, 4


def partner_page(partner: Partner, report: Report, say: Wording) -> list[Flowable]:
    about = [say("partner.share", share=say.share(partner.share))]
    if partner.cost_center:
        about.append(say("partner.cost_center", code=partner.cost_center))
    if people := partner.adoption.overall.people:
        about.append(say("partner.people", count=say.number(people)))
    story = [text(" ".join(about), layout.SUBTITLE), *_headlines(partner, report, say)]
    if partner.occupied_gpu_hours:
        story += [text(say("section.daily"), SECTION), daily_chart([partner], say)]
    story += [text(say("section.guarantee"), SECTION), *_waits(partner, say)]
    if partner.requests:
        projects = [("/".join(filter(None, [one.team, one.project])), one) for one in partner.projects]
        story += [
            text(say("section.projects"), SECTION),
            _uses(say("short.project"), projects, MOST_PROJECTS, say),
            _uses(say("column.model"), [(one.model, one) for one in partner.models], MOST_MODELS, say),
        ]
    return [text(partner.name, CHAPTER), KeepInFrame(layout.WIDTH, layout.HEIGHT, story, mode="shrink")]


def _headlines(partner: Partner, report: Report, say: Wording) -> list[Flowable]:
    lent, borrowed = say.measure(partner.lent_gpu_hours), say.measure(partner.borrowed_from_others_gpu_hours)
    balance = say.measure(partner.net_gpu_hours, signed=True), say("tile.lent", lent=lent, borrowed=borrowed)
    tokens = say.amounts(partner.token_costs).splitlines()
    priced = say.measure(partner.gpu_hours), say("tile.also", amounts=say.names(tokens)) if tokens else ""
    if tokens and not partner.gpu_hours:
        priced = tokens[0], say("tile.also", amounts=say.names(tokens[1:])) if tokens[1:] else ""
    cost = {} if partner.fluids_cost is None else {report.fluids_currency or "": partner.fluids_cost}
    energy = say.measure(partner.kwh), say.amounts(cost)
    drawn = [] if partner.slurm_kwh is None else [say("tile.batch_kwh", kwh=say.measure(partner.slurm_kwh))]
    batch = (
        say.measure(partner.slurm_gpu_hours),
        " ".join(drawn + [say("tile.inflated")] * bool(partner.slurm_shared_kwh)),
    )
    return [
        layout.tiles([use_tile(partner, say), change_tile(partner, report, say), (say("tile.net"), *balance)]),
        layout.tiles([(say("column.gpu_hours"), *priced), (say("column.kwh"), *energy), (say("tile.batch"), *batch)]),
    ]


def _waits(partner: Partner, say: Wording) -> list[Flowable]:
    found = partner.guarantee
    counts = {"count": say.number(found.kept_waiting), "of": say.number(found.in_share.requests)}
    story: list[Flowable] = [text(say(f"partner.{found.verdict}", **counts))]
    rows = [
        [
            say(f"short.{name}"),
            say.number(waits.requests),
            say.percent(math.floor((waits.prompt or 0) * 1000) / 1000),  # 100 % is kept for all
            *map(say.seconds, (waits.mean_seconds, waits.longest_seconds)),
        ]
        for name, waits in (("in_share", found.in_share), ("borrowing", found.borrowing))
        if waits.requests
    ]
    if rows:
        headings = ["", say("column.requests"), *(say(f"short.{name}") for name in ("prompt", "mean", "longest"))]
        story += [
            layout.table(headings, rows),
            text(say("caption.waits", count=say.number(partner.unserved_requests)), NOTE),
        ]
    return story


def _uses(heading: str, named: Sequence[tuple[str, Use]], most: int, say: Wording) -> Flowable:
    """The busiest, and the rest in one row."""

    def row(name: str, uses: list[Use]) -> list[str]:
        counts = [
            sum(getattr(use, count) for use in uses) for count in ("requests", "prompt_tokens", "completion_tokens")
        ]
        amounts = [known_sum(getattr(use, amount) for use in uses) for amount in ("occupied_gpu_hours", "gpu_hours")]
        return [name or say("row.no_team"), *map(say.number, counts), *map(say.measure, amounts)]

    named = [(name, use) for name, use in named if use.requests]
    shown = most if len(named) > most + 1 else len(named)
    rows = [row(name, [use]) for name, use in named[:shown]]
    if rest := named[shown:]:
        rows.append(row(say("format.others", count=len(rest)), [use for _, use in rest]))
    headings = [say(f"column.{name}") for name in ("requests", "prompt_tokens", "completion_tokens")]
    return layout.table([heading, *headings, say("short.used"), say("short.priced")], rows)
