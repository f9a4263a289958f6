"""Drops or anonymises old records, a batch at a time so that no transaction is long. The rollups stay."""

from datetime import datetime, timedelta

from llmflow.config.reporting import Retention
from llmflow.store.database import Connection

BATCH = timedelta(hours=6)

_OLDEST = "SELECT min(ended_at) AS oldest FROM usage_records WHERE ended_at < %s"
_OLDEST_NAMED = f"{_OLDEST} AND ended_at >= coalesce((SELECT until FROM anonymised_records), '-infinity')"
_FINGERPRINT = """sha256(convert_to(
    ROW(named.org, named.team, named.project, named.model, named.pool, named.class, named.unit)::text, 'UTF8'
))"""
_ADD_NAMELESS_SERIES = f"""
INSERT INTO usage_series (fingerprint, org, team, project, key_id, model, pool, class, unit)
SELECT DISTINCT {_FINGERPRINT}, org, team, project, '', model, pool, class, unit
FROM usage_series AS named
WHERE id IN (SELECT series FROM usage_records WHERE ended_at >= %(since)s AND ended_at < %(until)s)
  AND NOT EXISTS (SELECT FROM usage_series WHERE fingerprint = {_FINGERPRINT})
ON CONFLICT DO NOTHING
"""
_ANONYMISE = f"""
UPDATE usage_records SET series = nameless.id
FROM usage_series AS named JOIN usage_series AS nameless ON nameless.fingerprint = {_FINGERPRINT}
WHERE named.id = series AND ended_at >= %(since)s AND ended_at < %(until)s
"""
_NOTE_PROGRESS = """
INSERT INTO anonymised_records (until) VALUES (%(until)s) ON CONFLICT (only_row) DO UPDATE SET until = excluded.until
"""
_DROP = "DELETE FROM usage_records WHERE ended_at >= %(since)s AND ended_at < %(until)s"


def expire_oldest(retention: Retention, now: datetime, connection: Connection) -> bool:
    """Returns whether there were any, in which case there may be more."""
    cutoff, dropping = now - timedelta(seconds=retention.records), retention.action == "drop"
    [row] = connection.execute(_OLDEST if dropping else _OLDEST_NAMED, [cutoff])
    if row["oldest"] is None:
        return False
    batch = {"since": row["oldest"], "until": min(cutoff, row["oldest"] + BATCH)}
    for statement in [_DROP] if dropping else [_ADD_NAMELESS_SERIES, _ANONYMISE, _NOTE_PROGRESS]:
        connection.execute(statement.encode(), batch)
    return True
