"""What each share guaranteed, from the history of the capacity, and beside it what was used of that."""

from decimal import Decimal
from typing import NamedTuple

import pandas as pd

from llmflow.ledger.periods import Period
from llmflow.reports.frames import read_frame
from llmflow.reports.money import fraction, hours
from llmflow.store.database import Connection

NOBODY = ""  # holds the slots that the shares leave unreserved
ARENA_QUARTER = ["quarter", "pool", "arena"]

_SPANS = """
SELECT greatest(since, %(start)s) AS since, least(until, %(end)s) AS until, pool, coalesce(model, '') AS arena,
       capacity, gpus, shares,
       reserved || jsonb_build_object(
           '', capacity - (SELECT coalesce(sum(value::int), 0) FROM jsonb_each_text(reserved))
       ) AS reserved
FROM capacity_history WHERE until > %(start)s AND since < %(end)s AND until > since
"""
_RESERVED = f"""
WITH spans AS MATERIALIZED ({_SPANS})
SELECT (date_part('epoch', bucket) / 900)::bigint AS quarter, pool, arena, key AS org,
       coalesce(sum(seconds * value::int * gpus / nullif(capacity, 0)), 0) * 1e6 AS guaranteed_us,
       sum(seconds * value::int) * 1e6 AS reserved_slot_us
FROM spans,
     generate_series(date_bin('15 minutes', since, 'epoch'), until - interval '1 microsecond', '15 minutes') AS bucket,
     date_part('epoch', least(until, bucket + interval '15 minutes') - greatest(since, bucket)) AS seconds,
     jsonb_each_text(reserved)
GROUP BY bucket, pool, arena, key
"""
_USED = """
SELECT (date_part('epoch', bucket) / 900)::bigint AS quarter, pool, model, org,
       coalesce(sum(gpu_us) FILTER (WHERE NOT borrowed), 0) AS in_share_us,
       coalesce(sum(gpu_us) FILTER (WHERE borrowed), 0) AS borrowed_us,
       sum(slot_us) AS slot_us,
       coalesce(sum(delayed) FILTER (WHERE NOT borrowed), 0) AS delayed,
       count(*) FILTER (WHERE borrowed) AS borrowers
FROM usage_rollups JOIN usage_series ON id = series
WHERE bucket >= %(start)s AND bucket < %(end)s
GROUP BY bucket, pool, model, org
"""
_SHARES = f"""
WITH spans AS MATERIALIZED (
    SELECT *, date_part('epoch', until - since) AS seconds FROM ({_SPANS}) AS spans
), weighed AS (
    SELECT *, seconds * CASE WHEN bool_and(gpus IS NOT NULL) OVER () THEN gpus ELSE capacity END AS weight FROM spans
)
SELECT key AS org, sum(weight * value::float8) / nullif((SELECT sum(weight) FROM weighed), 0) AS share
FROM weighed, jsonb_each_text(shares) GROUP BY key
"""
_EXTENT = f"""
WITH spans AS MATERIALIZED ({_SPANS})
SELECT (SELECT sum(date_part('epoch', upper(span) - lower(span)))
        FROM unnest((SELECT range_agg(tstzrange(since, until)) FROM spans)) AS span) AS seconds_on_record,
       sum(date_part('epoch', until - since) * gpus) * 1e6 AS gpu_us,
       bool_or(gpus > 0) AS some_known, bool_or(gpus IS NULL) AS some_unknown
FROM spans
"""


class Capacity(NamedTuple):
    gpu_hours: Decimal | None
    partly_unknown: bool  # some instances do not state their GPUs
    on_record: float  # the part of the period in which a gateway ran
    shares: dict[str, float | None]  # averaged over time and pools


def read_capacity(period: Period, connection: Connection) -> Capacity:
    [extent] = connection.execute(_EXTENT.encode(), vars(period))
    known = extent["gpu_us"] is not None and (extent["some_known"] or not extent["some_unknown"])
    shares = connection.execute(_SHARES.encode(), vars(period))
    return Capacity(
        hours(extent["gpu_us"]) if known else None,
        bool(known and extent["some_unknown"]),
        fraction(extent["seconds_on_record"], (period.end - period.start).total_seconds()) or 0,
        {row["org"]: fraction(row["share"], 1) for row in shares},
    )


def read_quarters(period: Period, connection: Connection) -> pd.DataFrame:
    """A row for each quarter hour, arena and organisation. The arena is a model, or "" for a pool's own slots."""
    reserved = read_frame(connection, _RESERVED, vars(period))
    used = read_frame(connection, _USED, vars(period))
    own = used.set_index(["quarter", "pool", "model"]).index.isin(reserved.set_index(ARENA_QUARTER).index)
    used["arena"] = used.pop("model").where(own, "")
    keys = [*ARENA_QUARTER, "org"]
    both = pd.concat([used, reserved.reindex(columns=used.columns, fill_value=0)], ignore_index=True)
    return both.groupby(keys).sum().reset_index().merge(reserved, on=keys, how="left").fillna(0.0)
