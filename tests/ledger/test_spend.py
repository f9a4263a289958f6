import json
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial
from zoneinfo import ZoneInfo

import pytest

from llmflow.errors import Refusal
from llmflow.ledger.past_usage import read_past_usage
from llmflow.ledger.periods import parse_period
from llmflow.ledger.spend import parse_query, read_spend, render_spend
from llmflow.ledger.storing import store_records
from tests.support.records import record

NOW = datetime(2027, 1, 20, tzinfo=UTC)
HOUR = 3600 * 10**6


def query_of(start, end, group_by, now, **limits):
    return parse_query(parse_period(start, end, now, ZoneInfo("UTC")), group_by, **limits)


async def spend(database, records, group_by="org", start=None, end=None, **limits):
    await database.run(partial(store_records, records), 30)
    return await database.run(partial(read_spend, query_of(start, end, group_by, NOW, **limits)), 30)


async def test_sums_each_measure(database):
    [row] = await spend(
        database,
        [
            record(cached_tokens=64, slot_us=HOUR, gpu_us=HOUR // 4, wait_us=1_500_000),
            record(slot_us=2 * HOUR, gpu_us=HOUR // 2, borrowed=True, estimated=True, discarded_slot_us=HOUR // 10),
            record(instance=None, status=429, prompt_tokens=0, completion_tokens=0, cost_nano=0),
        ],
    )
    assert row == {
        "org": "a",
        "requests": 2,
        "prompt_tokens": 200,
        "cached_tokens": 64,
        "completion_tokens": 20,
        "gpu_hours": Decimal("0.000008"),
        "estimated_requests": 1,
        "cost": Decimal("0.000008"),
        "unit": "gpu_hours",
        "occupied_gpu_hours": Decimal("0.75"),
        "slot_hours": 3,
        "borrowed_slot_hours": 2,
        "discarded_slot_hours": Decimal("0.1"),
        "wait_seconds": Decimal("1.5"),
        "unserved_requests": 1,
    }


async def test_units_are_never_added_and_unknown_is_not_zero(database):
    rows = await spend(database, [record(), record(unit="EUR"), record(org="b", cost_nano=None)])
    assert [(row["org"], row["unit"], row["cost"] and 1, row["gpu_hours"] and 1) for row in rows] == [
        ("a", "EUR", 1, 0),
        ("a", "gpu_hours", 1, 1),
        ("b", "gpu_hours", None, None),
    ]
    assert rows[0]["occupied_gpu_hours"] is None


@pytest.mark.parametrize(
    ("start", "end", "days"),
    [
        (None, None, ["2027-01-01", "2027-01-31"]),
        (None, "2027-01", ["2026-12-31"]),
        ("2027-01-31", "2027-02-02", ["2027-01-31", "2027-02-01"]),
        ("2027-01-01T00:00+05:45", "2027-01-01T01:00 01:00", ["2026-12-31"]),
    ],
)
async def test_a_period_includes_its_start_and_not_its_end(database, start, end, days):
    times = ["2026-12-31T23:59:59", "2027-01-01T00:00", "2027-01-31T23:59:59", "2027-02-01T00:00"]
    assert [str(row["day"]) for row in await spend(database, list(map(record, times)), "Day", start, end)] == days


@pytest.mark.parametrize(
    ("start", "end", "group_by", "words"),
    [
        ("01/02/2027", None, "org", "such as 2027-01-31"),
        ("2027-01-01T00:07", None, "org", "quarter hours"),
        ("2027-02-01", "2027-01-01", "org", "before"),
        ("2020-01-01", None, "org", "366 days"),
        (None, None, "teams", 'Did you mean "team"'),
        (None, None, "org; DROP TABLE x", "cannot be grouped"),
    ],
)
def test_a_bad_query_says_why(start, end, group_by, words):
    with pytest.raises(Refusal, match=words):
        query_of(start, end, group_by, NOW)


async def test_too_many_rows_are_refused_rather_than_cut(database):
    with pytest.raises(Refusal, match="more than 1 rows"):
        await spend(database, [record(), record(org="b")], max_rows=1)


async def test_names_stay_text_in_every_format(database):
    await spend(database, [record(person="=1+1|x", cost_nano=1)])
    query = query_of(None, None, "user", NOW)
    texts = [await database.run(partial(render_spend, query, style), 30) for style in ("csv", "parsable2", "json")]
    assert texts[0].splitlines()[1].startswith("'=1+1|x,1,100,0,10,0.000000001,")
    assert texts[1].splitlines()[1].startswith("=1+1¦x|1|")
    assert json.loads(texts[2])["rows"][0]["user"] == "=1+1|x"


async def test_past_usage_is_halved_for_each_half_life(database):
    await spend(database, [record("2027-01-18T00:00", slot_us=HOUR), record("2027-01-19T00:00", slot_us=HOUR)])
    [row] = await database.run(partial(read_past_usage, 86400, NOW), 30)
    assert row["slot_seconds"] == pytest.approx(900 + 1800, rel=0.01)
