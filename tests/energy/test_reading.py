from collections import Counter
from datetime import UTC, date, datetime, timedelta
from fractions import Fraction
from pathlib import Path
from zoneinfo import ZoneInfo

import msgspec
import psycopg
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from psycopg.rows import dict_row

from llmflow.config.loading import ConfigError, parse_settings
from llmflow.energy.meter import Cell, Instance
from llmflow.energy.metering import store_cells
from llmflow.energy.reading import DIMENSIONS, Measured, read_energy
from llmflow.energy.tariffs import kwh, tariff
from llmflow.errors import Refusal
from llmflow.ledger.storing import store_records
from tests.support.records import record
from tests.support.sites import ACCOUNTS, site

JANUARY, FEBRUARY, MARCH = (datetime(2027, month, 1, tzinfo=UTC) for month in (1, 2, 3))
PARIS = ZoneInfo("Europe/Paris")


@pytest.fixture
def connection(dsn):
    with psycopg.connect(dsn, row_factory=dict_row) as connection:
        yield connection


def configured(fluids="", accounts=ACCOUNTS):
    text = site("http://127.0.0.1:1", extra=f"fluids {{\n{fluids}\n}}", accounts=accounts)
    return parse_settings(text, Path("gateway.hcl"))


def cell(when="2027-01-15T12:00", active=0, idle=0, model="m", job=None, measured=900_000):
    bucket = int(datetime.fromisoformat(when).replace(tzinfo=UTC).timestamp())
    instance = Instance(model, "gpu", f"job-{job}" if job else "e0", job)
    return Cell(bucket, instance, active_mj=active, idle_mj=idle, watched_ms=900_000, measured_ms=measured)


def by(connection, name, fluids="", zone=UTC, **options):
    rows = read_energy(connection, configured(fluids, **options), JANUARY, FEBRUARY, zone, [name]).rows
    return {getattr(row, name): (row.active_mj, row.idle_mj) for row in rows}


def test_active_energy_follows_the_weighted_tokens_of_its_quarter_hour(connection):
    store_cells([cell(active=6000), cell("2027-01-15T12:15", active=500)], connection)
    cached = record(prompt_tokens=1000, cached_tokens=900, completion_tokens=0)
    generating = record(person="bob", prompt_tokens=0, completion_tokens=100)
    store_records([cached, generating, record("2027-01-15T12:29", person="carol")], connection)
    assert by(connection, "user") == {"alice": (3000, 0), "bob": (3000, 0), "carol": (500, 0)}
    assert by(connection, "user", "w_decode = 5") == {"alice": (1000, 0), "bob": (5000, 0), "carol": (500, 0)}


def test_a_long_request_pays_for_the_quarter_hours_that_it_ran_through(connection):
    times = ["09:00", "12:00", "12:15", "12:30", "12:45"]
    store_cells([cell(f"2027-01-15T{time}", active=1600) for time in times], connection)
    store_records([record("2027-01-15T12:31"), record("2027-01-15T12:46", person="bob")], connection)
    users = by(connection, "user")
    assert (users["alice"][0], users["bob"][0], sum(idle for _, idle in users.values())) == (4800, 1600, 1600)


def test_idle_energy_goes_by_share_or_by_usage_and_then_by_active_energy(connection):
    store_cells([cell(active=4000), cell("2027-01-20T03:00", idle=1600)], connection)
    store_records([record(), record(), record(), record(team="a-vision")], connection)
    assert by(connection, "team") == {"a-nlp": (3000, 975), "a-vision": (1000, 325), None: (0, 300)}
    assert by(connection, "org") == {"a": (4000, 1300), "b": (0, 300)}
    assert by(connection, "org", 'idle_energy = "by_usage"') == {"a": (4000, 1600)}
    assert by(connection, "org", accounts='org "a" {}') == {"a": (4000, 0), None: (0, 1600)}


def test_idle_energy_goes_by_the_shares_of_its_day(connection):
    store_cells([cell(idle=1600), cell("2027-01-20T03:00", idle=1000)], connection)
    connection.execute(
        "INSERT INTO capacity_history VALUES ('2027-01-19Z', '2027-01-25Z', 'gpu', NULL, 8, 1, %s, '{}')",
        ['{"a": 0.1, "gone": 0.4}'],
    )
    assert by(connection, "org") == {"a": (0, 1300 + 200), "b": (0, 300), "gone": (0, 800)}


def test_days_and_months_are_the_zones(connection):
    store_cells([cell("2027-01-31T22:45", idle=16), cell("2027-01-31T23:00", idle=32)], connection)
    rows = read_energy(connection, configured(), JANUARY, FEBRUARY, PARIS, ["day"]).rows
    assert [(row.month, row.day, row.idle_mj) for row in rows] == [
        ("2027-01", date(2027, 1, 31), 16),
        ("2027-02", date(2027, 2, 1), 32),
    ]


def test_what_was_not_measured_is_unknown(connection):
    store_cells([cell(idle=70, job=7, measured=450_000), cell(job=8, measured=0)], connection)
    connection.execute("INSERT INTO instance_history VALUES ('2026-12-01Z', '2027-01-01T01:00Z', 'n', 'e0', 'gpu')")
    energy = read_energy(connection, configured(), JANUARY, FEBRUARY, UTC, [])
    assert energy.jobs == {7: Measured(70, 450_000, 900_000), 8: Measured(None, 0, 900_000)}
    assert energy.models["n"] == Measured(None, 0, 3_600_000)
    assert (energy.total.millijoules, energy.total.coverage) == (70, Fraction(1, 12))
    nothing = read_energy(connection, configured(), FEBRUARY, MARCH, UTC, ["org"])
    assert (nothing.rows, nothing.total.millijoules, nothing.total.coverage) == ([], None, None)


def test_neither_a_repeated_write_nor_a_second_gateway_counts_twice(connection):
    ours, theirs = cell(idle=1600), cell(idle=800, measured=450_000)
    earlier = msgspec.structs.replace(ours, idle_mj=16, measured_ms=9000)
    store_cells([earlier], connection)
    for written in (ours, ours, earlier, theirs):
        store_cells([written], connection)
        assert by(connection, "model") == {"m": (0, 1600)}


def test_an_unknown_dimension_is_refused(connection):
    with pytest.raises(Refusal, match='cannot be grouped by "key"'):
        by(connection, "key")


moments = st.builds(
    lambda day, quarter: JANUARY + timedelta(days=day, minutes=15 * quarter),
    st.sampled_from([0, 29, 30, 31]),
    st.integers(90, 94),
)
models = st.sampled_from("mn")
amounts = st.one_of(st.integers(0, 5), st.integers(0, 10**13))
requests = st.tuples(moments, models, st.sampled_from("abc"), st.sampled_from([None, "x", "y"]), st.integers(0, 10**9))


@settings(max_examples=40)
@given(
    st.lists(st.tuples(moments, models, amounts, amounts), min_size=1, unique_by=lambda one: one[:2]),
    st.lists(requests, min_size=5, max_size=30),
    st.sets(st.sampled_from(DIMENSIONS)),
    st.sampled_from(["", 'idle_energy = "by_usage"\nw_prefill = 0.3']),
)
def test_energy_is_conserved_in_every_grouping_and_every_part_of_a_month(connection, drawn, requests, names, fluids):
    connection.rollback()
    store_cells([cell(when.isoformat(), active, idle, model) for when, model, active, idle in drawn], connection)
    records = []
    for when, model, org, person, tokens in requests:
        records.append(record(when.isoformat(), org, f"{org}{tokens % 2}", person, prompt_tokens=tokens))
        records[-1].series = msgspec.structs.replace(records[-1].series, model=model)
    store_records(records, connection)

    def read(group_by, start=JANUARY, end=MARCH):
        energy, sums = read_energy(connection, configured(fluids), start, end, PARIS, group_by), Counter()
        assert sum(row.millijoules for row in energy.rows) == (energy.total.millijoules or 0)
        for row in energy.rows:
            assert min(row.active_mj, row.idle_mj) >= 0
            group = tuple(getattr(row, name) for name in sorted(names))
            sums.update({(group, "active"): row.active_mj, (group, "idle"): row.idle_mj})
        return +sums

    midnight, whole = datetime(2027, 1, 31, tzinfo=PARIS), read(names)
    assert whole.total() == sum(active + idle for _, _, active, idle in drawn)
    assert whole == read(DIMENSIONS) == read(names, end=midnight) + read(names, start=midnight)
    odd = midnight + timedelta(minutes=15)
    assert (read(names, end=odd) + read(names, start=odd)).total() == whole.total()


def test_prices_are_exact_and_by_month():
    own = 'period "2027-02" {\nprice_per_kwh = 0\npue = 1.1\n}'
    fluids = configured(f'pue = 1.4\nprice_per_kwh = 0.18\ncurrency = "EUR"\nco2_g_per_kwh = 56\n{own}').fluids
    january, february, ten_kwh = tariff(fluids, "2027-01"), tariff(fluids, "2027-02"), 36 * 10**9
    assert (kwh(ten_kwh), january.cost(ten_kwh), january.co2_kg(ten_kwh)) == (10, Fraction("2.52"), Fraction("0.784"))
    assert (february.facility_kwh(ten_kwh), february.cost(ten_kwh)) == (11, 0)
    unpriced = tariff(configured().fluids, "2027-01")
    assert (unpriced.facility_kwh(ten_kwh), unpriced.cost(ten_kwh), unpriced.co2_kg(ten_kwh)) == (10, None, None)


@pytest.mark.parametrize(
    ("fluids", "cause"),
    [
        ('period "2027-01" { price_per_kwh = 1 }', "fluids has a price, so it needs a currency"),
        ('period "2027-13" {}', 'must be a month, such as "2027-01"'),
        ("w_prefill = 0\nw_decode = 0", "to be above 0"),
        ('interval = "1h"', 'interval must be "5m" at most'),
    ],
)
def test_settings_that_cannot_work_are_refused(fluids, cause):
    with pytest.raises(ConfigError, match=cause):
        configured(fluids)
