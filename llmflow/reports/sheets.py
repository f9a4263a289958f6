"""The report as flat tables, for the workbook and for CSV.

A column is named as its figure is in JSON. One that exists for each currency or partner is `figure:NAME`.
"""

from collections.abc import Iterable, Iterator, Sequence
from datetime import date
from decimal import Decimal
from typing import Any, NamedTuple

from msgspec.structs import asdict

from llmflow.reports.figures import Adoption, Charge, Partner, Reconciled, Report, SuggestedPrice, Use

_TOKENS = ["requests", "prompt_tokens", "cached_tokens", "completion_tokens"]
_LENDING = [
    "guaranteed_gpu_hours",
    "occupied_gpu_hours",
    "in_share_gpu_hours",
    "borrowed_gpu_hours",
    "borrowed_from_others_gpu_hours",
    "unattributed_gpu_hours",
    "lent_gpu_hours",
    "net_gpu_hours",
]
_WAITS = [
    f"{side}_{figure}"
    for side in ("in_share", "borrowing")
    for figure in ("requests", "prompt", "mean_seconds", "longest_seconds")
]
_GUARANTEE = ["verdict", "kept_waiting", *_WAITS]


class Sheet(NamedTuple):
    name: str
    columns: Sequence[str]
    rows: list[dict[str, Any]]


def _costs(report: Report) -> list[str]:
    return ["gpu_hours", *(f"token_cost:{unit}" for unit in sorted(report.total.token_costs))]


def _flat(use: Use, report: Report) -> dict[str, Any]:
    return asdict(use) | {f"token_cost:{unit}": use.token_costs.get(unit, 0) for unit in report.total.token_costs}


def _partner(partner: Partner, report: Report) -> dict[str, Any]:
    waits = {
        f"{side}_{figure}": value
        for side in ("in_share", "borrowing")
        for figure, value in asdict(getattr(partner.guarantee, side)).items()
    }
    return _flat(partner, report) | asdict(partner.guarantee) | waits | {"fluids_currency": report.fluids_currency}


def partners(report: Report) -> Sheet:
    columns = [
        *("name", "share", "cost_center", *_LENDING, "previous_occupied_gpu_hours", "change", *_costs(report)),
        *("kwh", "facility_kwh", "co2_kg", "fluids_cost", "fluids_currency"),
        *("slurm_gpu_hours", "slurm_kwh", "slurm_shared_kwh", *_TOKENS, "unserved_requests", *_GUARANTEE),
    ]
    return Sheet("partners", columns, [_partner(partner, report) for partner in report.partners])


def lending(report: Report) -> Sheet:
    return Sheet("lending", ["name", "share", *_LENDING, *_GUARANTEE], partners(report).rows)


def matrix(report: Report) -> Iterator[Sheet]:
    if report.lending is not None:
        names = [partner.name for partner in report.partners]
        lent = {(loan.lender, loan.borrower): loan.occupied_gpu_hours for loan in report.lending}
        rows = [
            {"lender": lender.name}
            | {
                f"to:{name}": None if lender.lent_gpu_hours is None else lent.get((lender.name, name), Decimal(0))
                for name in names
            }
            for lender in report.partners
        ]
        yield Sheet("matrix", ["lender", *(f"to:{name}" for name in names)], rows)


def chargeback(report: Report) -> Sheet:
    """Its columns are always the same, for the program that books it."""
    return Sheet("chargeback", Charge.__struct_fields__, [asdict(charge) for charge in report.chargeback])


def chargeback_by_unit(report: Report) -> Sheet:
    """Each column has one unit, so that any of them can be summed."""
    amounts = {"fluids_cost": "fluids_currency", "provider_cost": "provider_currency"}
    rows: dict[tuple[str | None, ...], dict[str, Any]] = {}
    money = set()
    for charge in map(asdict, report.chargeback):
        row = rows.setdefault((charge["month"], charge["org"], charge["cost_center"]), charge)
        for (amount, currency), title in zip(amounts.items(), ("energy_cost", "token_cost"), strict=True):
            if charge[currency]:
                money.add(column := f"{title}:{charge[currency]}")
                row[column] = charge[amount]
    nothing = {column: 0 if column.startswith("token") else None for column in money}
    columns = ["month", "org", "cost_center", "occupied_gpu_hours", "gpu_hours", "kwh", *sorted(money)]
    return Sheet("chargeback", columns, [nothing | row for row in rows.values()])


def adoption(report: Report) -> Sheet:
    """Rows with no partner are for all of them together."""
    scopes = [(None, report.adoption), *((partner.name, partner.adoption) for partner in report.partners)]
    rows = [{"org": org} | row for org, counts in scopes if counts for row in _cells(counts)]
    return Sheet("adoption", ["org", "per", "day", "model", "people", "requests", "suppressed"], rows)


def _cells(counts: Adoption) -> Iterator[dict[str, Any]]:
    for per, cells in (
        ("period", [counts.overall]),
        ("model", counts.models),
        ("week", counts.weeks),
        ("day", counts.days),
    ):
        for cell in cells:
            day = date.fromisoformat(cell.name) if per in ("week", "day") else None
            yield asdict(cell) | {"per": per, "day": day, "model": cell.name if per == "model" else None}


def _details(report: Report) -> Iterator[Sheet]:
    figures = ["occupied_gpu_hours", *_costs(report), "kwh", *_TOKENS]
    for name, labels in (("projects", ["team", "project", "cost_center"]), ("models", ["model"])):
        rows = [{"org": one.name} | _flat(use, report) for one in report.partners for use in getattr(one, name)]
        yield Sheet(name, ["org", *labels, *figures], rows)
    days = [{"org": partner.name} | asdict(day) for partner in report.partners for day in partner.days]
    yield Sheet("days", ["org", "day", "guaranteed_gpu_hours", "in_share_gpu_hours", "borrowed_gpu_hours"], days)


def _reconciliation(report: Report) -> Iterator[Sheet]:
    if found := report.reconciliation:
        by_model = any(row.slurm_gpu_hours is not None for row in found.models)
        rows = list(map(asdict, found.models if by_model else [found.total]))
        yield Sheet("reconciliation", Reconciled.__struct_fields__, rows)
        yield Sheet("prices", SuggestedPrice.__struct_fields__, list(map(asdict, found.suggested_prices)))


def workbook_sheets(report: Report, kind: str) -> Iterable[Sheet]:
    if kind == "lending":
        return [lending(report), *matrix(report)]
    if kind != "decision":
        return [chargeback_by_unit(report) if kind == "chargeback" else adoption(report)]
    first = [partners(report), chargeback_by_unit(report), *matrix(report)]
    return [*first, *_details(report), *_reconciliation(report), adoption(report)]
