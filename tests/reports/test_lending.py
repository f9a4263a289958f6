import pytest

from tests.support.reporting import PARTNERS, at, used


def figures(partners, name):
    return {org: getattr(partner, name) for org, partner in partners.items()}


def matrix(report):
    return {(loan.lender, loan.borrower): loan.occupied_gpu_hours for loan in report.lending}


def test_the_guarantee_follows_the_capacity_and_stops_at_the_months_edges(books):
    books.capacity("2026-02-28T14:00", hours=20)
    books.capacity("2026-03-20T00:07", hours=1, gpus=16, shares={"a": 0.25, "b": 0.75})
    report = books.report()
    assert [(one.name, one.guaranteed_gpu_hours) for one in report.partners] == [("a", 44), ("b", 32), ("c", 20)]
    assert report.partners[0].share == pytest.approx(44 / 96)
    assert {day.day.day: day.guaranteed_gpu_hours for day in report.partners[0].days if day.guaranteed_gpu_hours} == {
        1: 40,
        20: 4,
    }
    assert [(note.code, note.values) for note in report.notes] == [("partial_history", {"percent": 1})]


def test_borrowed_time_is_lent_by_the_others_as_they_were_idle(books):
    books.capacity()  # a quarter hour guarantees a 1 GPU-hour, and b and c a half each
    books.store(used("a", 0.25), used("b", 0.25), used("c", 0.125), used("c", 0.4, borrowed=True))
    report = books.report()
    assert {pair: float(amount) for pair, amount in matrix(report).items()} == {("a", "c"): 0.3, ("b", "c"): 0.1}
    assert [float(one.net_gpu_hours) for one in report.partners] == [0.3, 0.1, -0.4]
    assert float(report.partners[2].in_share_gpu_hours) == 0.125


def test_only_the_holders_of_the_same_slots_at_the_same_time_lend(books):
    books.capacity(model="m", shares={"a": 0.5, "c": 0.5})
    books.capacity(shares={"b": 0.5, "c": 0.5})
    books.capacity("2026-03-11", model="m", shares={"b": 1})
    books.store(used("c", 1, borrowed=True), used("c", 2, borrowed=True, model="other"))
    assert matrix(books.report()) == {("a", "c"): 1, ("b", "c"): 2}


def test_slots_that_are_nobodys_are_borrowed_from_no_one(books):
    books.capacity(shares={"a": 0.25, "c": 0.25})
    books.store(used("c", 0.75, borrowed=True), used("c", 1, "2026-03-25T00:00", borrowed=True))
    c = books.partners()["c"]
    assert (c.borrowed_gpu_hours, c.borrowed_from_others_gpu_hours, c.unattributed_gpu_hours) == (1.75, 0.25, 1.5)


def test_without_gpus_or_prices_the_figures_are_unknown_and_not_zero(books):
    books.capacity(gpus=None)
    books.store(used("a", gpu_us=None, cost_nano=None, borrowed=True))
    report = books.report()
    a, b, _ = report.partners
    assert (a.requests, a.share, b.occupied_gpu_hours, b.gpu_hours) == (1, 0.5, 0, 0)
    names = ["guaranteed", "occupied", "borrowed", "lent", "net", "slurm"]
    for row in (a, report.total):
        assert [getattr(row, f"{name}_gpu_hours") for name in names] == [None] * 6
        assert (row.gpu_hours, row.kwh, row.fluids_cost, row.change) == (None,) * 4
    assert {"gpus_unknown", "unpriced"} <= {note.code for note in report.notes}


def test_the_change_is_from_last_month_or_from_as_much_of_it(books):
    books.store(used("a", 2, "2026-02-03T00:00"), used("a", 2, "2026-02-20T00:00"), used("a", 5), used("b", 1))
    assert figures(books.partners(), "change") == {"a": 0.25, "b": None, "c": None}
    assert books.report().total.change == 0.5
    assert books.partners(now=at("2026-03-11"))["a"].change == 1.5


def test_months_and_days_are_those_of_the_time_zone(books):
    books.configure(f'timezone = "Europe/Paris"\n{PARTNERS}')
    books.capacity("2026-02-01", hours=24 * 70)
    times = {"02-28T22:59": 1, "02-28T23:00": 2, "03-31T21:59": 4, "03-31T22:00": 8}
    books.store(*(used("a", hours, f"2026-{when}") for when, hours in times.items()))
    a = books.partners()["a"]
    assert {day.day.day: day.in_share_gpu_hours for day in a.days if day.in_share_gpu_hours} == {1: 2, 31: 4}
    assert (a.guaranteed_gpu_hours, a.days[28].guaranteed_gpu_hours) == (4 * 743, 4 * 23)  # the clocks went forward
