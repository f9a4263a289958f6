from decimal import Decimal

import hypothesis.strategies as st
import pytest
from hypothesis import given, settings

from llmflow.reports.fluids import read_fluids
from tests.support.reporting import FLUIDS, HOUR, KWH, PARTNERS, Books, used

BILLIONTHS = Decimal("1e-7")  # each row of a grouping is rounded to one


def booked(report, *fields):
    return [tuple(getattr(row, name) for name in ("cost_center", *fields)) for row in report.chargeback]


def test_the_nearest_cost_centre_is_charged(books):
    books.store(
        used("a", 1, team="a-nlp"),
        used("a", 2, team="a-nlp", project="parsing/deep"),
        used("a", 4, team="a-vision"),
        used("a", 8, team="dissolved", project="parsing"),
        used("b", 16, team="b-chem"),
        used("gone", 32),
    )
    assert booked(books.report(), "org", "occupied_gpu_hours") == [
        ("GL-A", "a", 9),
        ("GL-PARSING", "a", 2),
        ("GL-VISION", "a", 4),
        ("UNMAPPED", "b", 16),
        ("UNMAPPED", "gone", 32),
    ]


@pytest.mark.parametrize(
    ("unit", "nanos", "text", "minor"),
    [
        ("USD", [125_000_000], "0.12", 12),
        ("USD", [135_000_000], "0.14", 14),
        ("USD", [4_000_000] * 3, "0.01", 1),
        ("USD", [2_675_000_000], "2.68", 268),
        ("JPY", [2_500_000_000], "2", 2),
    ],
)
def test_an_amount_is_rounded_once_half_to_even_on_a_row_of_its_own(books, unit, nanos, text, minor):
    books.configure(f"currency_decimals = {{ JPY = 0 }}\n{PARTNERS}")
    books.store(used("a", cost_nano=10**9), *(used("a", unit=unit, cost_nano=amount) for amount in nanos))
    report = books.report()
    assert booked(report, "gpu_hours", "provider_currency", "provider_cost_minor") == [
        ("GL-A", 1, None, None),
        ("GL-A", None, unit, minor),
    ]
    assert (report.total.gpu_hours, str(report.total.token_costs[unit])) == (1, text)


def test_energy_is_priced_at_each_months_rate(books):
    books.configure(PARTNERS + FLUIDS.replace("}", 'period "2026-04" { price_per_kwh = 0.3 }\n}'))
    for when in ("2026-03-10T12:00", "2026-04-10T12:00"):
        books.store(used("a", 1, when))
        books.capacity(when)
        books.energy(10 * KWH, 4 * KWH, when)
    report = books.report(start="2026-03", end="2026-05")
    a = report.partners[0]
    assert (a.kwh_active, a.kwh_idle, a.facility_kwh, a.co2_kg, str(a.fluids_cost)) == (
        20,
        4,
        36,
        Decimal("3.6"),
        "7.20",
    )
    assert [(row.month, row.fluids_cost_minor) for row in report.chargeback if row.org == "a"] == [
        ("2026-03", 180),
        ("2026-04", 540),
    ]


def test_energy_that_is_no_partners_is_still_booked(books):
    books.configure(PARTNERS + FLUIDS.replace("}", 'idle_energy = "by_usage"\n}'))
    books.energy(0, 10 * KWH)
    report = books.report()
    assert booked(report, "org", "kwh", "fluids_cost") == [("UNALLOCATED", None, 10, 1.5)]
    assert (report.total.kwh, report.total.fluids_cost, report.partners[0].kwh) == (10, 1.5, 0)


WHEN = st.sampled_from(["2026-03-10T12:00", "2026-03-10T12:15", "2026-03-31T23:45", "2026-04-01T00:00"])
REQUESTS = st.builds(
    lambda account, microseconds, **fields: used(
        account[0], microseconds / HOUR, team=account[1], project=account[2], **fields
    ),
    st.sampled_from(
        [
            ("a", "a-nlp", None),
            ("a", "a-nlp", "parsing"),
            ("a", "a-vision", None),
            ("b", "b-chem", None),
            ("c", None, None),
        ]
    ),
    st.integers(0, HOUR),
    when=WHEN,
    model=st.sampled_from("mn"),
    unit=st.sampled_from(["gpu_hours", "gpu_hours", "EUR", "USD"]),
    borrowed=st.booleans(),
    cost_nano=st.integers(0, 10**11),
)
READINGS = st.dictionaries(
    st.tuples(WHEN, st.sampled_from("mn")), st.tuples(*[st.integers(0, 99 * KWH)] * 2), min_size=1
)


@pytest.fixture(scope="module")
def shared_books(postgres, tmp_path_factory):
    with Books(postgres.new_database(), tmp_path_factory.mktemp("books")) as books:
        books.configure(PARTNERS + FLUIDS)
        yield books


def total(rows, name):
    return sum(getattr(row, name) or 0 for row in rows)


@settings(max_examples=15)
@given(st.lists(REQUESTS, min_size=4, max_size=25), READINGS, st.sampled_from([None, {"a": 0.3, "b": 0.3}]))
def test_everything_adds_up(shared_books, requests, readings, shares):
    books = shared_books
    books.empty()
    books.store(*requests)
    books.capacity("2026-03-10T12:07", hours=24 * 30, shares=shares)
    for (when, model), drawn in readings.items():
        books.energy(*drawn, when, model)
    report = books.report(start="2026-03", end="2026-05")
    partners, rows = report.partners, report.chargeback

    expected = {
        "occupied_gpu_hours": Decimal(sum(one.gpu_us for one in requests)) / HOUR,
        "gpu_hours": Decimal(sum(one.cost_nano for one in requests if one.series.unit == "gpu_hours")) / 10**9,
        "kwh": Decimal(sum(map(sum, readings.values()))) / KWH,
    }
    projects, models, days = (
        [row for one in partners for row in getattr(one, by)] for by in ("projects", "models", "days")
    )
    for name, amount in expected.items():
        for grouping in ([report.total], partners, projects, models, rows):
            assert abs(total(grouping, name) - amount) < BILLIONTHS, name
    for name in ("guaranteed_gpu_hours", "in_share_gpu_hours", "borrowed_gpu_hours"):
        assert abs(total(days, name) - getattr(report.total, name)) < BILLIONTHS
    assert total(partners, "requests") == total(projects, "requests") == total(models, "requests") == len(requests)

    assert total(partners, "net_gpu_hours") == report.total.net_gpu_hours == 0
    assert all(loan.lender != loan.borrower for loan in report.lending)
    for one in partners:
        assert one.in_share_gpu_hours + one.borrowed_gpu_hours == one.occupied_gpu_hours
        assert (
            abs(one.borrowed_from_others_gpu_hours + one.unattributed_gpu_hours - one.borrowed_gpu_hours) < BILLIONTHS
        )
        own = [row for row in rows if row.org == one.name]
        assert total(own, "gpu_hours") == one.gpu_hours
        assert total(own, "fluids_cost_minor") == (one.fluids_cost or 0) * 100
        for unit, amount in one.token_costs.items():
            assert total([row for row in own if row.provider_currency == unit], "provider_cost_minor") == amount * 100
    assert abs(total(rows, "fluids_cost") - expected["kwh"] * Decimal("0.15")) <= Decimal("0.005") * len(rows)

    period = books.order(start="2026-03", end="2026-05").period
    for group_by in ((), ("org", "user"), ("day", "model"), ("month", "project")):
        with books.connection.transaction():
            fluids = read_fluids(books.settings, period, group_by, None, books.connection)
        for name in ("kwh", "gpu_hours"):
            assert abs(sum(row[name] or 0 for row in fluids) - expected[name]) < BILLIONTHS
