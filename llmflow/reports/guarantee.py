"""Whether the guarantee held.

A long wait within share is usually no breach: the request stood behind its own organisation's work, and counts as
within share only because it took over one of those slots. It was kept waiting only if it waited over a second
while another organisation borrowed, and what ended the wait was neither a request of its own organisation
ending nor the capacity changing. The rollups rule out most quarter hours, and the records decide the rest.
"""

from collections import Counter
from typing import NamedTuple

import pandas as pd

from llmflow.reports.capacity import ARENA_QUARTER
from llmflow.reports.figures import Verdict
from llmflow.store.database import Connection

FULL = 0.9  # of a reservation, on average over a quarter hour
TOLERANCE = 0.001  # of the requests within share

# The planner cannot guess how many requests waited. OFFSET 0 holds it to one search of the index for each quarter hour.
_KEPT_WAITING = """
WITH suspects AS (
    SELECT to_timestamp(quarter * 900) AS bucket, array_agg(ARRAY[org, pool, arena]::text) AS places
    FROM unnest(%(quarter)s::bigint[], %(pool)s::text[], %(arena)s::text[], %(org)s::text[])
        AS suspect (quarter, pool, arena, org)
    GROUP BY quarter
), delayed AS MATERIALIZED (
    SELECT org, pool, arena, id, reclaims, ended_at - (latency_us - wait_us) * interval '1 microsecond' AS started
    FROM suspects, LATERAL (
        SELECT * FROM usage_records
        WHERE ended_at >= bucket AND ended_at < bucket + interval '15 minutes'
          AND wait_us > 1000000 AND NOT borrowed AND instance IS NOT NULL
        OFFSET 0
    ) AS record, LATERAL (
        SELECT org, pool, arena FROM usage_series, unnest(ARRAY[model, '']) AS arena
        WHERE usage_series.id = record.series AND ARRAY[org, pool, arena]::text = ANY(places)
        LIMIT 1
    ) AS place
)
SELECT org, count(*) AS checked, count(*) FILTER (
    WHERE reclaims = 0  -- one that was reclaimed had been borrowing, or gave way to a colleague
    AND NOT EXISTS (
        SELECT FROM usage_records AS own JOIN usage_series AS its ON its.id = own.series
        WHERE ended_at BETWEEN started - interval '0.1 s' AND started + interval '0.1 s' AND own.id <> delayed.id
          AND its.org = delayed.org AND its.pool = delayed.pool AND arena IN ('', its.model)
    )
    AND NOT EXISTS (
        SELECT FROM capacity_history AS span
        WHERE since BETWEEN started - interval '1 s' AND started + interval '2 s' AND span.pool = delayed.pool
    )
) AS kept_waiting
FROM delayed GROUP BY org
"""


class Findings(NamedTuple):
    kept_waiting: Counter[str]
    unchecked: Counter[str]  # doubtful requests whose records are no longer kept


def examine(quarters: pd.DataFrame, connection: Connection) -> Findings:
    """`quarters` is from `read_quarters`."""
    others_borrowed = quarters.groupby(ARENA_QUARTER)["borrowers"].transform("sum") > quarters["borrowers"]
    had_room = quarters["slot_us"] < FULL * quarters["reserved_slot_us"]
    suspects = quarters[(quarters["delayed"] > 0) & others_borrowed & had_room]
    if suspects.empty:
        return Findings(Counter(), Counter())
    rows = connection.execute(
        _KEPT_WAITING, {name: suspects[name].tolist() for name in [*ARENA_QUARTER, "org"]}
    ).fetchall()
    doubtful = Counter({str(org): int(count) for org, count in suspects.groupby("org")["delayed"].sum().items()})
    kept_waiting, checked = (Counter({row["org"]: row[name] for row in rows}) for name in ("kept_waiting", "checked"))
    return Findings(kept_waiting, doubtful - checked)


def verdict(in_share: int, kept_waiting: int, unchecked: int) -> Verdict:
    allowed = TOLERANCE * in_share
    if not in_share:
        return "untested"
    return "missed" if kept_waiting > allowed else "unknown" if kept_waiting + unchecked > allowed else "held"
