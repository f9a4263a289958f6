"""The rollups of a period, summed by PostgreSQL for each series and day, and by pandas from there.

A month is read and reduced at a time, so that a year takes little more memory.
"""

from datetime import date, timedelta
from decimal import Decimal
from typing import Any, NamedTuple

import pandas as pd

from llmflow.config.settings import GPU_HOURS
from llmflow.ledger.periods import Period
from llmflow.ledger.records import NANO
from llmflow.reports.frames import read_frame
from llmflow.reports.money import hours, ratio
from llmflow.store.database import Connection

_COUNTS = (
    "requests",
    "unserved_requests",
    "estimated_requests",
    "unpriced_requests",
    "unmeasured_requests",
    "prompt_tokens",
    "cached_tokens",
    "completion_tokens",
)
_SUMS = {
    **dict.fromkeys([*_COUNTS, "cost_nano", "gpu_us", "discarded_gpu_us", "delayed", "wait_us"], "sum"),
    "longest_wait_us": "max",
}
# People are only counted, so a number will do for each.
_SERIES = """
SELECT id AS series, org, team, project, coalesce(hashtextextended(person, 0), 0) AS person, model, unit
FROM usage_series WHERE id = ANY(%(ids)s::integer[])
"""
_BY_SERIES_AND_DAY = """
SELECT series, bucket::date - date '1970-01-01' AS day, borrowed::int AS borrowed,
       sum(requests) AS requests, sum(unserved) AS unserved_requests, sum(estimated) AS estimated_requests,
       coalesce(sum(requests) FILTER (WHERE cost_nano IS NULL), 0) AS unpriced_requests,
       coalesce(sum(requests) FILTER (WHERE gpu_us IS NULL), 0) AS unmeasured_requests,
       sum(prompt_tokens) AS prompt_tokens, sum(cached_tokens) AS cached_tokens,
       sum(completion_tokens) AS completion_tokens, coalesce(sum(cost_nano), 0) AS cost_nano,
       coalesce(sum(gpu_us), 0) AS gpu_us, coalesce(sum(discarded_gpu_us), 0) AS discarded_gpu_us,
       sum(delayed) AS delayed, sum(served_wait_us) AS wait_us, max(longest_served_wait_us) AS longest_wait_us
FROM usage_rollups WHERE bucket >= %(start)s AND bucket < %(end)s
GROUP BY series, 2, usage_rollups.borrowed
"""
_BY_ORG = """
WITH totals AS (
    SELECT series, sum(requests) AS requests, sum(gpu_us) AS gpu_us
    FROM usage_rollups WHERE bucket >= %(start)s AND bucket < %(end)s GROUP BY series
)
SELECT org, sum(requests) AS requests, sum(gpu_us) AS gpu_us
FROM totals JOIN usage_series ON id = series GROUP BY org
"""


class Usage(NamedTuple):
    accounts: pd.DataFrame  # the sums by month, org, team, project, model, unit and borrowed
    days: pd.DataFrame  # the sums by day, org and borrowed
    activity: pd.DataFrame  # requests by day, org, model and person, who is a number or else missing


def day_of(number: Any) -> date:
    return date(1970, 1, 1) + timedelta(days=int(number))


def read_usage(period: Period, connection: Connection) -> Usage:
    parts = []
    for month in period.months():
        sums = read_frame(connection, _BY_SERIES_AND_DAY, vars(month))
        series = read_frame(connection, _SERIES, {"ids": sums["series"].unique().tolist()})
        series["person"] = series["person"].where(series["person"] != 0)
        rows = sums.merge(series.astype(dict.fromkeys(["org", "team", "project", "model", "unit"], "category")))
        accounts = summed(rows, "org", "team", "project", "model", "unit", "borrowed")
        activity = rows[rows["requests"] > 0].groupby(["day", "org", "model", "person"], observed=True, dropna=False)
        parts.append(
            Usage(
                accounts.assign(month=f"{month.first_day:%Y-%m}"),
                summed(rows, "day", "org", "borrowed"),
                activity[["requests"]].sum().reset_index(),
            )
        )
    return Usage(*(pd.concat(frames, ignore_index=True) for frames in zip(*parts, strict=True)))


def summed(rows: pd.DataFrame, *by: str) -> pd.DataFrame:
    return rows.groupby(list(by), observed=True).agg(_SUMS).reset_index()


def read_totals(period: Period, connection: Connection) -> dict[str, tuple[int, Decimal | None]]:
    """Each organisation's requests and occupied GPU-hours."""
    return {
        row["org"]: (int(row["requests"]), None if row["gpu_us"] is None else hours(int(row["gpu_us"])))
        for row in connection.execute(_BY_ORG, vars(period))
    }


Rows = list[dict[str, Any]]


def grouped(rows: pd.DataFrame, *by: str) -> dict[tuple[Any, ...], Rows]:
    """Each group's sums, a row for each unit."""
    groups: dict[tuple[Any, ...], Rows] = {}
    for row in summed(rows, *by, "unit").to_dict("records"):
        groups.setdefault(tuple(row[name] for name in by), []).append(row)  # type: ignore[arg-type]
    return groups


def occupied(rows: Rows) -> Decimal | None:
    unknown = _all_are("unmeasured_requests", rows)
    return None if unknown else hours(sum(row["gpu_us"] for row in rows))


def use(rows: Rows) -> dict[str, Any]:
    """The fields of `figures.Use`, from one of the groups."""
    in_gpu_hours = [row for row in rows if row["unit"] == GPU_HOURS]
    unpriced = _all_are("unpriced_requests", in_gpu_hours)
    return {
        **{name: sum(row[name] for row in rows) for name in _COUNTS},
        "occupied_gpu_hours": occupied(rows),
        "gpu_hours": None if unpriced else ratio(sum(row["cost_nano"] for row in in_gpu_hours), NANO),
        "token_costs": {row["unit"]: ratio(row["cost_nano"], NANO) for row in rows if row["unit"] != GPU_HOURS},
    }


def _all_are(lacking: str, rows: Rows) -> bool:
    return bool(0 < sum(row[lacking] for row in rows) == sum(row["requests"] for row in rows))
