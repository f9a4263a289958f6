"""Fair share's decayed usage, worked out again from the ledger when the gateway starts."""

from datetime import datetime
from typing import Any

from llmflow.store.database import Connection

# A bucket counts from its middle. What is older than eight half-lives weighs under 0.4 %, and is left out.
_PAST_USAGE = """
WITH decayed AS (
    SELECT series,
           sum(slot_us * 0.5::float8 ^ least(64, greatest(0, age - 450) / %(half_life)s)) / 1e6 AS slot_seconds
    FROM usage_rollups, date_part('epoch', %(now)s - bucket) AS age
    WHERE bucket > %(now)s - make_interval(secs => 8 * %(half_life)s + 900)
    GROUP BY series
)
SELECT org, team, project, person, key_id, model, slot_seconds
FROM decayed JOIN usage_series ON usage_series.id = decayed.series
"""


def read_past_usage(half_life: float, now: datetime, connection: Connection) -> list[dict[str, Any]]:
    return connection.execute(_PAST_USAGE, {"half_life": float(half_life), "now": now}).fetchall()
