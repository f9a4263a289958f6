import hashlib

import pytest

from llmflow.errors import OperatorError, Refusal
from tests.support.reporting import FLUIDS, KWH, PARTNERS, at, used


def test_a_closed_month_never_changes_and_late_records_go_to_the_next_open_one(books):
    books.configure(PARTNERS + FLUIDS)
    books.store(on_time := used("a", 1))
    books.energy(10 * KWH)
    closed = books.report(close=True)
    books.report("2026-04", close=True)
    books.configure((PARTNERS + FLUIDS).replace("GL-A", "GL-NEW").replace("0.1", "0.9"))
    late = used("a", 2)
    for _ in range(2):
        books.store(on_time, late, used("b", 2, "2026-02-28T23:59"))
    assert books.report() == books.report(close=True) == closed
    months = [books.report(f"2026-0{month}").total.occupied_gpu_hours for month in (2, 3, 4, 5)]
    assert months == [4, 1, 0, 2]
    rows = books.report(start="2026-03", end="2026-06").chargeback
    assert [(row.month, row.cost_center, row.fluids_cost) for row in rows] == [
        ("2026-03", "GL-A", 1.5),
        ("2026-05", "GL-NEW", None),
    ]


def test_figures_that_were_altered_are_refused(books):
    books.store(used("a", 1))
    checksum = books.report(close=True).closed.sha256
    [stored] = books.connection.execute("SELECT figures FROM closed_months")
    assert hashlib.sha256(stored["figures"]).hexdigest() == checksum
    assert books.audited("report.closed") == [{"sha256": checksum}]
    books.connection.execute("UPDATE closed_months SET figures = %s", [stored["figures"].replace(b"GL-A", b"GL-B")])
    with pytest.raises(OperatorError, match="checksum"):
        books.report()


def test_a_month_that_cannot_be_closed_stays_open(books):
    with pytest.raises(OperatorError, match="has not ended"):
        books.report(close=True, now=at("2026-03-31T23:59"))
    with pytest.raises(OperatorError, match="in an hour"):
        books.report(close=True, now=at("2026-04-01T00:01"))
    with pytest.raises(Refusal, match="whole month"):
        books.report(start="2026-03-02", end="2026-04", close=True)
    books.configure(PARTNERS + 'slurm {\nsacct_file = "missing"\nsreport_file = "missing"\n}')
    with pytest.raises(OperatorError, match=r"stays open.*--force"):
        books.report(close=True)
    assert not books.connection.execute("SELECT FROM closed_months").rowcount
    assert books.report(close=True, force=True).closed
    with pytest.raises(Refusal, match="booked whole"):
        books.report(start="2026-03-02", end="2026-04", kind="chargeback")
    with pytest.raises(Refusal, match="is closed"):
        books.report(sacct=b"")


def test_a_month_that_overlaps_one_closed_in_another_zone_is_refused(books):
    books.report(close=True)
    books.configure(f'timezone = "Europe/Paris"\n{PARTNERS}')
    for close in (False, True):
        with pytest.raises(OperatorError, match="another time zone"):
            books.report("2026-04", close=close)
