"""A report as data. As JSON it is what `--format json` prints, and what a closed month keeps.

A figure that is unknown is None. A field that is added needs a default, or older closed months cannot be read.
`gpu_hours` is a price, as in `llmflow export`. Every other figure in GPU-hours is time.
"""

from collections.abc import Sequence
from datetime import date, datetime
from decimal import Decimal
from typing import Any, Literal

import msgspec
from msgspec import Struct

from llmflow.reports.money import by_unit, change, known_sum

UNMAPPED, UNALLOCATED, OTHER_MODELS = "UNMAPPED", "UNALLOCATED", "(other models)"

Figure = Decimal | None
Verdict = Literal["held", "missed", "untested", "unknown"]


class Use(Struct, kw_only=True):
    requests: int = 0
    unserved_requests: int = 0
    estimated_requests: int = 0
    unpriced_requests: int = 0  # which `gpu_hours` leaves out
    unmeasured_requests: int = 0  # which `occupied_gpu_hours` leaves out
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    occupied_gpu_hours: Figure = None
    gpu_hours: Figure = None
    token_costs: dict[str, Decimal] = {}  # by currency
    kwh: Figure = None  # before PUE
    kwh_active: Figure = None
    kwh_idle: Figure = None
    facility_kwh: Figure = None
    co2_kg: Figure = None


class ProjectUse(Use):
    team: str | None
    project: str | None
    cost_center: str


class ModelUse(Use):
    model: str


class Balance(Use, kw_only=True):
    """The figures that add up over partners. Its money is the sum of rows of the chargeback."""

    guaranteed_gpu_hours: Figure = None
    in_share_gpu_hours: Figure = None
    borrowed_gpu_hours: Figure = None
    borrowed_from_others_gpu_hours: Figure = None
    unattributed_gpu_hours: Figure = None  # borrowed from no partner
    lent_gpu_hours: Figure = None
    net_gpu_hours: Figure = None
    previous_requests: int = 0
    previous_occupied_gpu_hours: Figure = None
    change: float | None = None  # of the occupied GPU-hours
    fluids_cost: Figure = None
    slurm_gpu_hours: Figure = None
    slurm_kwh: Figure = None
    slurm_shared_kwh: Figure = None  # the part that shared nodes inflate


class Waits(Struct):
    requests: int = 0
    prompt: float | None = None  # the part that started within a second
    mean_seconds: float | None = None
    longest_seconds: float | None = None


class Guarantee(Struct):
    verdict: Verdict
    kept_waiting: int | None
    in_share: Waits
    borrowing: Waits


class Day(Struct):
    day: date
    guaranteed_gpu_hours: Figure
    in_share_gpu_hours: Figure
    borrowed_gpu_hours: Figure


class Cell(Struct):
    name: str
    people: int | None
    requests: int | None
    suppressed: bool = False


class Adoption(Struct):
    overall: Cell
    days: list[Cell]
    weeks: list[Cell]  # by their Mondays
    models: list[Cell]


class Partner(Balance):
    name: str
    share: float | None
    cost_center: str | None
    guarantee: Guarantee
    days: list[Day]
    projects: list[ProjectUse]
    models: list[ModelUse]
    adoption: Adoption


class Loan(Struct):
    lender: str
    borrower: str
    occupied_gpu_hours: Decimal


class Charge(Struct):
    """A row to book. Tokens that are priced in a currency have a row of their own for each."""

    month: str
    org: str | None
    cost_center: str
    gpu_hours: Figure = None
    occupied_gpu_hours: Figure = None
    kwh: Figure = None
    fluids_cost: Figure = None
    fluids_cost_minor: int | None = None
    fluids_currency: str | None = None
    provider_cost: Figure = None
    provider_cost_minor: int | None = None
    provider_currency: str | None = None


class Reconciled(Struct):
    """The Slurm jobs that served a model. What Slurm charged is the sum of the four figures after it."""

    model: str | None  # None for the jobs that served none, and for the total
    slurm_gpu_hours: Figure = None
    occupied_gpu_hours: Figure = None
    reclaimed_gpu_hours: Figure = None
    idle_gpu_hours: Figure = None
    starting_gpu_hours: Figure = None
    jobs_compared: int = 0  # whose energy both Slurm and DCGM measured
    slurm_kwh: Figure = None
    dcgm_kwh: Figure = None
    kwh_difference: float | None = None  # DCGM's against Slurm's


class SuggestedPrice(Struct):
    """In GPU-hours for a million tokens."""

    model: str
    gpu_hours: Figure  # what the present prices brought in
    to_recover_gpu_hours: Decimal
    input_per_mtok: Decimal
    cached_per_mtok: Decimal
    output_per_mtok: Decimal


class Reconciliation(Struct):
    total: Reconciled
    models: list[Reconciled]
    suggested_prices: list[SuggestedPrice]


class Note(Struct):
    """Something that qualifies the figures. `words/` has a sentence for each code."""

    code: str
    values: dict[str, str | int] = {}


class Closing(Struct):
    closed_at: datetime
    sha256: str


class Report(Struct, kw_only=True):
    start: datetime = msgspec.field(name="from")
    end: datetime = msgspec.field(name="to")
    month: str | None
    timezone: str
    generated_at: datetime
    closed: Closing | None = None
    sample: bool = False
    limited: bool = False  # to some partners
    partners: list[Partner]
    total: Balance
    unallocated: Balance | None = None  # energy that is no partner's
    fluids_currency: str | None = None
    pue: dict[str, Decimal] = {}  # by month
    price_per_kwh: dict[str, Figure] = {}
    lending: list[Loan] | None = None
    reconciliation: Reconciliation | None = None
    adoption: Adoption | None = None
    adoption_min_users: int
    chargeback: list[Charge]
    notes: list[Note]

    def only(self, orgs: frozenset[str]) -> "Report":
        """Nothing is left of the others, or of the whole from which theirs could be worked out."""
        partners = [partner for partner in self.partners if partner.name in orgs]
        return msgspec.structs.replace(
            self,
            limited=True,
            partners=partners,
            total=added(partners),
            unallocated=None,
            lending=None,
            reconciliation=None,
            adoption=None,
            chargeback=[charge for charge in self.chargeback if charge.org in orgs],
            notes=[note for note in self.notes if note.values.keys() <= {"percent", "zone", "program"}],
        )


def added(parts: Sequence[Balance], unallocated: Balance | None = None) -> Balance:
    sums: dict[str, Any] = {}
    for field in msgspec.structs.fields(Balance):
        values = [getattr(part, field.name) for part in parts]
        if field.type is int:
            sums[field.name] = sum(values)
        elif field.type == Figure:
            nobodys = getattr(unallocated, field.name, None)
            sums[field.name] = known_sum(values if nobodys is None else [*values, nobodys]) if parts else nobodys
    costs = by_unit(cost for part in parts for cost in part.token_costs.items())
    total = Balance(**sums, token_costs=costs)
    total.change = change(total.occupied_gpu_hours, total.previous_occupied_gpu_hours)
    return total
