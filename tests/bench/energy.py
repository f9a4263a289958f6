"""Attributing a busy month's energy."""

import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path

import psycopg
from psycopg.rows import dict_row

from llmflow.config.settings import Settings
from llmflow.energy.reading import read_energy
from llmflow.store.embedded import EmbeddedServer
from llmflow.store.migrate import migrate

# 2,000 people in 500 projects, each at work in one quarter hour of four, on 5 models of 4 instances.
_BUSY_MONTH = """
INSERT INTO usage_series (fingerprint, org, team, project, person, key_id, model, pool, class, unit)
SELECT int4send(n), 'o' || n % 10, 't' || n % 100, 'p' || n % 500, 'u' || n, 'k', 'm' || n / 400, 'gpu', 'batch', 'EUR'
FROM generate_series(0, 1999) AS n;

CREATE TEMPORARY VIEW quarters AS
SELECT quarter, timestamptz '2027-03-01Z' + quarter * interval '15 minutes' AS bucket
FROM generate_series(0, 31 * 96 - 1) AS quarter;

INSERT INTO usage_rollups
SELECT bucket, 7, 0, 0, 7000 + id, 0, 700, 10^6, 10^8, 10^7, 0, 0, 0, 0, 0, id, false
FROM quarters, usage_series WHERE (quarter + id) % 4 = 0;

INSERT INTO energy_readings (bucket, active_mj, idle_mj, watched_ms, measured_ms, model, pool, instance)
SELECT bucket, 10^9 + quarter, 10^8, 900000, 900000, 'm' || n % 5, 'gpu', 'e' || n
FROM quarters, generate_series(0, 19) AS n;

INSERT INTO capacity_history
SELECT '2027-03-01Z', '2027-04-01Z', 'gpu', NULL, 64, 80, jsonb_object_agg('o' || n, 0.1), '{}'
FROM generate_series(0, 9) AS n;

ANALYZE
"""


def measure(connection):
    migrate(connection)
    connection.execute(_BUSY_MONTH)
    connection.commit()
    period = datetime(2027, 3, 1, tzinfo=UTC), datetime(2027, 4, 1, tzinfo=UTC)
    for group_by in ("org", "org,team,project", "user,model,day"):
        started_at = time.perf_counter()
        energy = read_energy(connection, Settings(), *period, UTC, group_by.split(","))
        assert sum(row.millijoules for row in energy.rows) == energy.total.millijoules
        yield {"grouped by": group_by, "rows": len(energy.rows), "ms": round((time.perf_counter() - started_at) * 1000)}


def run():
    with tempfile.TemporaryDirectory() as folder:
        server = EmbeddedServer(Path(folder))
        try:
            with psycopg.connect(server.open(), row_factory=dict_row) as connection:
                yield from measure(connection)
        finally:
            server.close()
