"""Sums of usage over a period, read from the rollups."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal, NamedTuple

from psycopg import sql

from llmflow.config.settings import GPU_HOURS
from llmflow.errors import Refusal, did_you_mean
from llmflow.fairshare.accounts import Account
from llmflow.ledger.periods import Period, use_zone
from llmflow.ledger.records import NANO
from llmflow.store.database import Connection
from llmflow.tables import as_csv, as_json, as_parsable2

Format = Literal["json", "csv", "parsable2"]

MAX_ROWS = 100_000
TIMEOUT = 60

DIMENSIONS = {
    "org": "org",
    "lab": "lab",
    "team": "team",
    "project": "project",
    "user": "person",
    "key": "key_id",
    "model": "model",
    "pool": "pool",
    "class": "class",
    "day": "day",
    "job": "job_id",
    "tag": "tag",
}
COUNTS = ("requests", "prompt_tokens", "cached_tokens", "completion_tokens")
MEASURES = (
    *COUNTS,
    "gpu_hours",
    "estimated_requests",
    "cost",
    "unit",
    "occupied_gpu_hours",
    "slot_hours",
    "borrowed_slot_hours",
    "discarded_slot_hours",
    "wait_seconds",
    "unserved_requests",
)

_HOUR_US = 3600 * 10**6
_SPEND = """
WITH totals AS (
    SELECT series, {day} AS day, sum(requests) AS requests, sum(unserved) AS unserved,
           sum(estimated) AS estimated, sum(prompt_tokens) AS prompt_tokens,
           sum(cached_tokens) AS cached_tokens, sum(completion_tokens) AS completion_tokens,
           sum(cost_nano) AS cost_nano, sum(gpu_us) AS gpu_us, sum(slot_us) AS slot_us,
           sum(slot_us) FILTER (WHERE borrowed) AS borrowed_us, sum(discarded_slot_us) AS discarded_us,
           sum(wait_us) AS wait_us
    FROM usage_rollups
    WHERE bucket >= %(start)s AND bucket < %(end)s
    GROUP BY 1, 2
)
SELECT {groups}, sum(requests) AS requests, sum(unserved) AS unserved, sum(estimated) AS estimated,
       sum(prompt_tokens) AS prompt_tokens, sum(cached_tokens) AS cached_tokens,
       sum(completion_tokens) AS completion_tokens, sum(cost_nano) AS cost_nano, sum(gpu_us) AS gpu_us,
       sum(slot_us) AS slot_us, coalesce(sum(borrowed_us), 0) AS borrowed_us,
       sum(discarded_us) AS discarded_us, sum(wait_us) AS wait_us
FROM totals JOIN usage_series ON usage_series.id = totals.series
LEFT JOIN (SELECT id AS key_id, job_id FROM api_keys) AS keys USING (key_id)
LEFT JOIN unnest({tags}) AS tag ON true
WHERE %(everything)s OR person = %(person)s OR org = ANY(%(orgs)s)
   OR team = ANY(%(teams)s) OR (team || '/' || project || '/') ^@ ANY(%(projects)s)
GROUP BY {groups}
ORDER BY {groups}
LIMIT %(limit)s
"""


class Reader(NamedTuple):
    """Someone who sees their own usage, and that of some accounts with all below them."""

    person: str | None
    orgs: list[str]
    teams: list[str]
    projects: list[str]

    @classmethod
    def of(cls, person: str | None, accounts: list[Account]) -> "Reader":
        orgs = [one.org for one in accounts if not one.team]
        teams = [one.team for one in accounts if one.team and not one.project]
        return cls(person, orgs, teams, [f"{one.team}/{one.project}/" for one in accounts if one.project])


@dataclass(frozen=True)
class SpendQuery:
    period: Period
    group_by: tuple[str, ...]
    max_rows: int = MAX_ROWS
    reader: Reader | None = None  # None sees everything

    @property
    def columns(self) -> tuple[str, ...]:
        return (*self.group_by, *MEASURES)


def parse_query(period: Period, group_by: str, max_rows: int = MAX_ROWS) -> SpendQuery:
    names = tuple(dict.fromkeys(group_by.lower().replace(",", " ").split()))
    for name in names:
        if name not in DIMENSIONS:
            remedy = did_you_mean(name, DIMENSIONS) or f" Choose among {', '.join(DIMENSIONS)}."
            raise Refusal(400, "invalid_group", f'Usage cannot be grouped by "{name[:64]}".{remedy}')
    return SpendQuery(period, names, max_rows)


def read_spend(query: SpendQuery, connection: Connection) -> list[dict[str, Any]]:
    """One row for each group and unit, with `query.columns`. Fractions are `Decimal`."""
    groups = sql.SQL(", ").join(map(sql.Identifier, [*(DIMENSIONS[name] for name in query.group_by), "unit"]))
    day = sql.SQL("bucket::date" if "day" in query.group_by else "NULL::date")
    tags = sql.SQL("tags" if "tag" in query.group_by else "'{}'::text[]")  # a request counts under each of its tags
    reader = (query.reader or Reader.of(None, []))._asdict() | {"everything": query.reader is None}
    use_zone(connection, query.period.zone)
    found = connection.execute(
        sql.SQL(_SPEND).format(groups=groups, day=day, tags=tags),
        {"start": query.period.start, "end": query.period.end, "limit": query.max_rows + 1, **reader},
    ).fetchall()
    if len(found) > query.max_rows:
        message = f"The report has more than {query.max_rows} rows. Group by less, or shorten the period."
        raise Refusal(413, "too_many_rows", message)
    return [_row(query, sums) for sums in found]


def render_spend(query: SpendQuery, output: Format, connection: Connection) -> str:
    rows = read_spend(query, connection)
    if output != "json":
        return (as_csv if output == "csv" else as_parsable2)(query.columns, rows)
    units = {row["unit"] for row in rows} or {GPU_HOURS}
    unit = units.pop() if len(units) == 1 else "per_row"
    start, end = (instant.astimezone(query.period.zone) for instant in (query.period.start, query.period.end))
    return as_json(
        {
            "from": start,
            "to": end,
            "timezone": query.period.zone.key,
            "group_by": query.group_by,
            "unit": unit,
            "rows": rows,
        }
    )


def _row(query: SpendQuery, sums: dict[str, Any]) -> dict[str, Any]:
    cost = _divided(sums["cost_nano"], NANO)
    return {
        **{name: sums[DIMENSIONS[name]] for name in query.group_by},
        **{name: int(sums[name]) for name in COUNTS},
        "gpu_hours": cost if sums["unit"] == GPU_HOURS else Decimal(0),
        "estimated_requests": int(sums["estimated"]),
        "cost": cost,
        "unit": sums["unit"],
        "occupied_gpu_hours": _divided(sums["gpu_us"], _HOUR_US),
        "slot_hours": _divided(sums["slot_us"], _HOUR_US),
        "borrowed_slot_hours": _divided(sums["borrowed_us"], _HOUR_US),
        "discarded_slot_hours": _divided(sums["discarded_us"], _HOUR_US),
        "wait_seconds": _divided(sums["wait_us"], 10**6),
        "unserved_requests": int(sums["unserved"]),
    }


def _divided(total: Decimal | None, unit: int) -> Decimal | None:
    return None if total is None else Decimal(f"{round(total / unit, 9).normalize():f}")
