"""The chapters that follow the partners' pages. One that a limited report has no figures for is left out."""

from collections.abc import Iterator
from datetime import date
from decimal import Decimal

from reportlab.lib.colors import linearlyInterpolatedColor, white
from reportlab.platypus import Flowable, KeepTogether

from llmflow.reports import sheets
from llmflow.reports.figures import OTHER_MODELS, Balance, Cell, Reconciled, Report
from llmflow.reports.money import fraction, known_sum
from llmflow.reports.pdf import charts
from llmflow.reports.pdf.charts import Series
from llmflow.reports.pdf.layout import BLUE, CHAPTER, GREY, INK, NOTE, ORANGE, SECTION, TEAL, Marked, table, text
from llmflow.reports.wording import Wording

Story = Iterator[Flowable]

MOST_IN_MATRIX = 14
MOST_CHARGES = 600
_METHOD = ("time", "lending", "guarantee", "energy", "slurm", "money", "privacy")


def chapters(report: Report, say: Wording) -> Story:
    parts = {
        "lending": _lending,
        "energy": _energy,
        "batch": _batch,
        "reconciliation": _reconciliation,
        "adoption": _adoption,
        "chargeback": _chargeback,
        "method": _method,
    }
    for name, part in parts.items():
        if story := list(part(report, say)):
            yield KeepTogether([text(say(f"chapter.{name}"), CHAPTER), *story])


def _section(name: str, say: Wording) -> Flowable:
    return text(say(f"section.{name}"), SECTION)


def _balances(report: Report, say: Wording, figures: dict[str, str], unallocated: bool = False) -> Flowable:
    """A row for each partner. `figures` gives each column's field by its heading."""
    named: list[tuple[str, Balance]] = [(partner.name, partner) for partner in report.partners]
    if unallocated and report.unallocated:
        named.append((say("row.unallocated"), report.unallocated))
    if total := len(named) > 1:
        named.append((say("row.total"), report.total))

    def cell(field: str, value: Decimal | None) -> str:
        return say.amount(value) if field == "fluids_cost" else say.measure(value, signed=field == "net_gpu_hours")

    rows = [[name, *(cell(field, getattr(one, field)) for field in figures.values())] for name, one in named]
    return table([say("column.name"), *figures], rows, total=total)


def _lending(report: Report, say: Wording) -> Story:
    if (report.total.borrowed_gpu_hours == 0 and not report.total.lent_gpu_hours) or not report.partners:
        yield text(say("body.no_lending"))
        return
    yield text(say("body.lending"))
    names = ("guaranteed", "in_share", "borrowed_from_others", "unattributed", "lent", "net")
    yield _balances(report, say, {say(f"short.{name}"): f"{name}_gpu_hours" for name in names})
    if not report.lending:
        return
    yield _section("matrix", say)
    if len(report.partners) > MOST_IN_MATRIX:
        largest = sorted(report.lending, key=lambda loan: -loan.occupied_gpu_hours)[:30]
        loans = [[loan.lender, loan.borrower, say.measure(loan.occupied_gpu_hours)] for loan in largest]
        yield table([say("column.lender"), say("short.borrower"), say("short.lent")], loans, names=2)
        yield text(say("caption.largest_loans"), NOTE)
        return
    [matrix] = sheets.matrix(report)
    most = float(max(loan.occupied_gpu_hours for loan in report.lending)) or 1
    numbered = sum(len(partner.name) for partner in report.partners) > 60

    def shaded(amount: Decimal | None) -> Marked:
        shade = linearlyInterpolatedColor(white, TEAL, 0, most, float(amount or 0))
        return Marked("·" if amount == 0 else say.measure(amount), INK, shade)

    rows: list[list[str | Marked]] = [
        [f"{number}. " * numbered + row["lender"], *(shaded(row[name]) for name in matrix.columns[1:])]
        for number, row in enumerate(matrix.rows, 1)
    ]
    borrowers = [str(number) if numbered else one.name for number, one in enumerate(report.partners, 1)]
    yield from (table([say("column.lender"), *borrowers], rows), text(say("caption.matrix"), NOTE))


def _energy(report: Report, say: Wording) -> Story:
    if report.total.kwh is None:
        yield text(say("body.no_energy"))
        return
    pue = " / ".join(map(say.amount, sorted(set(report.pue.values()))))
    prices = " / ".join(map(say.amount, sorted({one for one in report.price_per_kwh.values() if one is not None})))
    priced = f" {say('body.energy_price', price=prices, currency=report.fluids_currency)}" if prices else ""
    yield text(say("body.energy", pue=pue) + priced)
    names = ["kwh_active", "kwh_idle", "kwh", "facility_kwh", *["co2_kg"] * (report.total.co2_kg is not None)]
    cost = {say("column.energy_cost", name=report.fluids_currency): "fluids_cost"} if prices else {}
    yield _balances(report, say, {say(f"column.{name}"): name for name in names} | cost, unallocated=True)


def _batch(report: Report, say: Wording) -> Story:
    if report.total.slurm_gpu_hours is None and report.total.slurm_kwh is None:
        yield text(say("body.no_slurm"))
        return
    names = ["occupied_gpu_hours", "slurm_gpu_hours", "kwh", "slurm_kwh", "slurm_shared_kwh"]
    yield text(say("body.batch"))
    yield _balances(report, say, {say(f"batch.{name}"): name for name in names})
    yield text(say("caption.batch"), NOTE)


def _reconciliation(report: Report, say: Wording) -> Story:
    if not (found := report.reconciliation):
        return
    named = [(row.model or say("row.no_model"), row) for row in found.models]
    every: list[tuple[str, Reconciled]] = [*named, (say("row.total"), found.total)]
    parts = {"occupied": BLUE, "reclaimed": ORANGE, "idle": TEAL, "starting": GREY}
    yield text(say("body.reconciliation"))
    rows = [
        [name, *(say.measure(getattr(row, f"{part}_gpu_hours")) for part in ("slurm", *parts))] for name, row in every
    ]
    yield table([say("column.model"), *(say(f"jobs.{part}") for part in ("slurm", *parts))], rows, total=True)
    stacked = [
        Series(say(f"jobs.{part}"), colour, [max(0, getattr(row, f"{part}_gpu_hours") or 0) for _, row in named])
        for part, colour in parts.items()
    ]
    busy = [fraction(row.occupied_gpu_hours, row.slurm_gpu_hours) for _, row in named]
    if any(stacked[0].values) and len(named) <= 30:
        yield charts.bars(
            [name for name, _ in named], stacked, ["" if one is None else say.percent(one) for one in busy]
        )
    if found.total.jobs_compared:
        yield _section("energy_check", say)
        rows = [
            [
                name,
                say.number(row.jobs_compared),
                say.measure(row.slurm_kwh),
                say.measure(row.dcgm_kwh),
                say.percent(row.kwh_difference, signed=True),
            ]
            for name, row in every
            if row.jobs_compared
        ]
        headings = (
            "column.model",
            "column.jobs_compared",
            "column.slurm_kwh",
            "column.dcgm_kwh",
            "column.kwh_difference",
        )
        yield from (table(list(map(say, headings)), rows, total=True), text(say("caption.energy_check"), NOTE))
    if found.suggested_prices:
        yield _section("prices", say)
        rates = ("input_per_mtok", "cached_per_mtok", "output_per_mtok")
        rows = [
            [
                one.model,
                say.measure(one.gpu_hours),
                say.measure(one.to_recover_gpu_hours),
                *(say.amount(getattr(one, rate)) for rate in rates),
            ]
            for one in found.suggested_prices
        ]
        columns = ("model", "gpu_hours", "to_recover_gpu_hours", *rates)
        yield from (table(list(map(say.heading, columns)), rows), text(say("caption.prices"), NOTE))


def _adoption(report: Report, say: Wording) -> Story:
    if not report.total.requests:
        yield text(say("finding.empty"))
        return

    def counts(heading: str, named: list[tuple[str, Cell]]) -> Flowable:
        hidden = say("row.fewer", count=report.adoption_min_users)
        rows = [
            [name, hidden if one.suppressed else say.number(one.people), say.number(one.requests)]
            for name, one in named
        ]
        return table([heading, say("column.people"), say("column.requests")], rows)

    yield text(say("body.adoption", count=report.adoption_min_users))
    whole = report.adoption or (report.partners[0].adoption if len(report.partners) == 1 else None)
    if whole:
        per, cells = ("day", whole.days) if len(whole.days) <= 93 else ("week", whole.weeks)
        if any(cell.people for cell in cells):
            people = Series(say(f"short.people_per_{per}"), BLUE, [cell.people for cell in cells])
            yield charts.columns([date.fromisoformat(cell.name) for cell in cells], [people], say)
        models = [(say("row.other_models") if cell.name == OTHER_MODELS else cell.name, cell) for cell in whole.models]
        yield counts(say("column.model"), models)
    yield counts(say("column.name"), [(partner.name, partner.adoption.overall) for partner in report.partners])


def _chargeback(report: Report, say: Wording) -> Story:
    sheet = sheets.chargeback_by_unit(report)
    if not sheet.rows:
        yield text(say("body.no_charges"))
        return
    labels = ["month"] * (not report.month) + ["org", "cost_center"]
    amounts = sheet.columns[3:]

    def cell(name: str, value: Decimal | None) -> str:
        if ":" not in name:
            return say.measure(value)
        return say.amount(value) if value is None or isinstance(value, Decimal) else say("format.none")

    rows = [[*(row[name] or "" for name in labels), *(cell(name, row[name]) for name in amounts)] for row in sheet.rows]
    sums = [cell(name, known_sum(row[name] for row in sheet.rows)) for name in amounts]
    shown = [*rows[: MOST_CHARGES * (len(rows) <= MOST_CHARGES)], [say("row.total"), *[""] * (len(labels) - 1), *sums]]
    yield text(say("body.chargeback") if len(shown) > 1 else say("body.many_charges", count=say.number(len(rows))))
    yield table(list(map(say.heading, [*labels, *amounts])), shown, names=len(labels), total=True)


def _method(report: Report, say: Wording) -> Story:
    for name in _METHOD:
        yield from (text(say(f"method.{name}_title"), SECTION), text(say(f"method.{name}")))
