"""Reads the stored energy, with the usage and the shares that divide it."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from typing import Any

from psycopg.rows import tuple_row

from llmflow.config.settings import Settings
from llmflow.config.sharing import Arena, account_tree, policy
from llmflow.energy.attribution import Consumer, Month, Stretch, claimable
from llmflow.store.database import Connection

_SHARE_UNITS = 10**9
_CLAIM_UNITS = 1024  # to a millijoule, so that rounding a claim up moves nothing

# Two gateways on one store measure the same GPUs. Whatever their rows claim beyond a quarter hour is that overlap.
_READINGS = """
WITH sums AS (
    SELECT bucket, model, pool, instance, job_id, sum(active_mj) AS active_mj, sum(idle_mj) AS idle_mj,
           sum(measured_ms) AS measured_ms, sum(watched_ms) AS watched_ms,
           greatest(900000, max(measured_ms), max(watched_ms)) AS most_ms
    FROM energy_readings
    WHERE bucket >= %(start)s AND bucket < %(end)s
    GROUP BY bucket, model, pool, instance, job_id
), readings AS (
    SELECT bucket, model, pool, instance, job_id,
           div(active_mj * most_ms, greatest(measured_ms, most_ms)) AS active_mj,
           div(idle_mj * most_ms, greatest(measured_ms, most_ms)) AS idle_mj,
           least(measured_ms, most_ms) AS measured_ms, least(watched_ms, most_ms) AS watched_ms
    FROM sums
)
"""
_DRAWN = f"""{_READINGS}
SELECT bucket, model, pool, sum(active_mj)::bigint, sum(idle_mj)::bigint
FROM readings GROUP BY 1, 2, 3 ORDER BY 1, 2, 3
"""
_INSTANCES = f"""{_READINGS}
SELECT model, job_id, (CASE WHEN sum(measured_ms) > 0 OR sum(mj) > 0 THEN sum(mj) END)::bigint,
       sum(measured_ms)::bigint, greatest(sum(measured_ms), sum(watched_ms), sum(serving_ms))::bigint
FROM (
    SELECT model, instance, job_id, active_mj + idle_mj AS mj, measured_ms, watched_ms, 0 AS serving_ms FROM readings
    UNION ALL
    SELECT model, instance, job_id, 0, 0, 0,
           1000 * extract(epoch FROM least(until, %(end)s) - greatest(since, %(start)s))
    FROM instance_history WHERE since < %(end)s AND until > %(start)s
) AS both_kinds
GROUP BY model, instance, job_id
"""
_WORK = """
SELECT bucket, model, sum(prompt_tokens - cached_tokens)::float8 * %(prefill)s + sum(completion_tokens) * %(decode)s
FROM usage_rollups JOIN usage_series ON usage_series.id = series
WHERE bucket >= %(start)s AND bucket < %(end)s
GROUP BY 1, 2
"""
# Each claim is a whole number before it is added, so the sums do not depend on the order of the rows.
_CLAIMS = """
SELECT stretch, series,
       sum(ceil(
           rate * ((prompt_tokens - cached_tokens) * %(prefill)s + completion_tokens * %(decode)s)
       )::bigint)::bigint
FROM usage_rollups JOIN usage_series ON usage_series.id = series
JOIN unnest(%(buckets)s::timestamptz[], %(models)s::text[], %(stretches)s::integer[], %(rates)s::float8[])
    AS rates (bucket, model, stretch, rate) USING (bucket, model)
WHERE bucket >= %(start)s AND bucket < %(end)s
GROUP BY 1, 2
"""
_CONSUMERS = "SELECT id, org, team, project, person FROM usage_series WHERE id = ANY(%(ids)s)"
_SHARES = """
SELECT place - 1, pool, key, sum(value::numeric * extract(epoch FROM least(until, ends) - greatest(since, starts)))
FROM unnest(%(starts)s::timestamptz[], %(ends)s::timestamptz[]) WITH ORDINALITY AS cuts (starts, ends, place)
JOIN capacity_history ON since < ends AND until > starts AND until > since, jsonb_each_text(shares)
GROUP BY 1, 2, 3
"""


def read_instances(connection: Connection, start: datetime, end: datetime) -> list[tuple[Any, ...]]:
    """For each instance: its model, its job, its millijoules, and its measured and expected milliseconds."""
    return _rows(connection, _INSTANCES, start=start, end=end)


def read_months(
    connection: Connection, settings: Settings, start: datetime, end: datetime, zone: tzinfo
) -> Iterator[Month]:
    """The whole of each month that the period touches, so that the parts of a month add up to it."""

    def midnight(day: date) -> datetime:
        return datetime.combine(day, time(), zone).astimezone(UTC)

    start, end = start.astimezone(UTC), end.astimezone(UTC)
    first = start.astimezone(zone).date().replace(day=1)
    while midnight(first) < end:
        following = (first + timedelta(days=31)).replace(day=1)
        days = {midnight(first + timedelta(days=number)) for number in range((following - first).days + 1)}
        cuts = sorted(days | {edge for edge in (start, end) if min(days) < edge < max(days)})
        yield Month(f"{first:%Y-%m}", *_read_stretches(connection, settings, cuts, start, end, zone))
        first = following


def _read_stretches(
    connection: Connection, settings: Settings, cuts: list[datetime], start: datetime, end: datetime, zone: tzinfo
) -> tuple[list[Consumer], list[Stretch]]:
    drawn = defaultdict[tuple[int, str, str], list[tuple[datetime, int, int]]](list)
    for bucket, model, pool, active_mj, idle_mj in _rows(connection, _DRAWN, start=cuts[0], end=cuts[-1]):
        drawn[bisect_right(cuts, bucket) - 1, model, pool].append((bucket.astimezone(UTC), active_mj, idle_mj))
    if not any(start <= cuts[place] < end for place, _, _ in drawn):
        return [], []
    weights = {"prefill": float(settings.fluids.w_prefill), "decode": float(settings.fluids.w_decode)}
    scope = {"start": cuts[0], "end": cuts[-1], **weights}
    work = {(bucket.astimezone(UTC), model): amount for bucket, model, amount in _rows(connection, _WORK, **scope)}
    shares = _read_shares(connection, settings, cuts, {pool for _, _, pool in drawn})

    stretches: list[Stretch] = []
    rates: list[tuple[datetime, str, int, float]] = []
    for (place, model, pool), buckets in drawn.items():
        stretch = Stretch(
            cuts[place].astimezone(zone).date(), model, pool, start <= cuts[place] < end, shares[place, pool]
        )
        for bucket, paid_mj in claimable((bucket, mj, work.get((bucket, model), 0)) for bucket, mj, _ in buckets):
            stretch.active_mj += paid_mj
            rates.append((bucket, model, len(stretches), _CLAIM_UNITS * paid_mj / work[bucket, model]))
        stretch.idle_mj = sum(active_mj + idle_mj for _, active_mj, idle_mj in buckets) - stretch.active_mj
        stretches.append(stretch)
    if not rates:
        return [], stretches

    columns = dict(zip(("buckets", "models", "stretches", "rates"), map(list, zip(*rates, strict=True)), strict=True))
    claims = _rows(connection, _CLAIMS, **scope, **columns)
    ids = list({series for _, series, _ in claims})
    by_series = {series: Consumer(*names) for series, *names in _rows(connection, _CONSUMERS, ids=ids)}
    consumers = sorted(set(by_series.values()), key=lambda one: [(name is None, name) for name in one])
    places = {consumer: place for place, consumer in enumerate(consumers)}
    for number, series, claim in claims:
        stretches[number].claims[places[by_series[series]]] += claim
    return consumers, stretches


def _read_shares(
    connection: Connection, settings: Settings, cuts: list[datetime], pools: set[str]
) -> dict[tuple[int, str], dict[str, int]]:
    """Each pool's between two cuts, as they were then. Where nothing is on record, as they are configured."""
    recorded = defaultdict[tuple[int, str], dict[str, int]](dict)
    for place, pool, org, weight in _rows(connection, _SHARES, starts=cuts[:-1], ends=cuts[1:]):
        recorded[place, pool][org] = round(weight * _SHARE_UNITS)
    tree = account_tree(settings)
    for pool in pools:
        fractions = policy(settings, Arena(pool, "any"), tree).shares if pool in settings.pool else {}
        for place in range(len(cuts)):
            recorded.setdefault((place, pool), {org: round(part * _SHARE_UNITS) for org, part in fractions.items()})
    return recorded


def _rows(connection: Connection, statement: str, **values: object) -> list[tuple[Any, ...]]:
    # A prepared statement's plan would know nothing of the period's size.
    return connection.cursor(row_factory=tuple_row).execute(statement.encode(), values, prepare=False).fetchall()
