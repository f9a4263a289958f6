from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from llmflow.errors import Refusal
from llmflow.ledger.periods import last_month, parse_month, parse_period

NOW = datetime(2026, 12, 31, 20, tzinfo=UTC)
PARIS, KATHMANDU = ZoneInfo("Europe/Paris"), ZoneInfo("Asia/Kathmandu")


def ends(period):
    return f"{period.start:%Y-%m-%dT%H:%M}", f"{period.end:%Y-%m-%dT%H:%M}"


def test_last_month_depends_on_the_zone():
    assert last_month(NOW, PARIS).month == "2026-11"
    assert ends(last_month(NOW, KATHMANDU)) == ("2026-11-30T18:15", "2026-12-31T18:15")


def test_a_date_is_in_the_zone_unless_it_has_an_offset():
    assert ends(parse_period("2026-03", "2026-04-01", NOW, PARIS)) == ("2026-02-28T23:00", "2026-03-31T22:00")
    assert ends(parse_period("2026-12-02T00:00Z", None, NOW, PARIS)) == ("2026-12-02T00:00", "2026-12-31T23:00")


def test_a_period_splits_into_months_and_has_one_before_it():
    period = parse_period("2026-02-10", "2026-04-02", NOW, PARIS)
    assert [part.month for part in period.months()] == [None, "2026-03", None]
    assert period.previous().end - period.previous().start == period.end - period.start
    assert parse_period("2026-01", "2026-04", NOW, PARIS).previous() == parse_period("2025-10", "2026-01", NOW, PARIS)


def test_366_days_are_allowed_though_the_clocks_add_an_hour():
    assert len(parse_period("2025-10-25", "2026-10-26", NOW, PARIS).days()) == 366
    with pytest.raises(Refusal, match="366 days"):
        parse_period("2025-10-25", "2026-10-27", NOW, PARIS)


@pytest.mark.parametrize("text", ["2026-13", "2026-3", "2026-03-01", "March", "0000-01"])
def test_a_bad_month_says_how_to_write_one(text):
    with pytest.raises(Refusal, match="such as 2027-01"):
        parse_month(text, PARIS)
