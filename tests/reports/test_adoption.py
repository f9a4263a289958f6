from msgspec.structs import astuple

from tests.support.reporting import PARTNERS, used


def test_small_counts_are_hidden_and_small_models_merged(books):
    books.configure(f"adoption_min_users = 3\n{PARTNERS}")
    books.store(
        *(used("a", when="2026-03-01T12:00", person=name) for name in ("ann", "ann", "bea", "cy", None)),
        used("a", when="2026-03-02T12:00", person="ann", model="rare"),
        used("b", when="2026-03-02T12:00", person="dee", model="rarer"),
        used("b", when="2026-03-03T12:00", person=None),
        used("b", when="2026-03-04T12:00", person="turned-away", instance=None),
    )
    report = books.report()
    days, weeks, models = (list(map(astuple, getattr(report.adoption, per))) for per in ("days", "weeks", "models"))
    assert days[:4] == [
        ("2026-03-01", 3, 5, False),
        ("2026-03-02", None, None, True),
        ("2026-03-03", 0, 1, False),
        ("2026-03-04", 0, 0, False),
    ]
    assert weeks[:2] == [("2026-02-23", 3, 5, False), ("2026-03-02", None, None, True)]
    assert models == [("m", 3, 6, False), ("(other models)", None, 2, True)]
    assert [one.adoption.overall.people for one in (report, *report.partners)] == [4, 3, None, 0]
