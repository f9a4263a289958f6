"""The ledger on its embedded PostgreSQL: storing records, and summing a busy month."""

import tempfile
import time
from pathlib import Path
from zoneinfo import ZoneInfo

import psycopg
from psycopg.rows import dict_row

from llmflow.ledger.periods import parse_month
from llmflow.ledger.spend import parse_query, read_spend
from llmflow.ledger.storing import store_records
from llmflow.store.embedded import EmbeddedServer
from llmflow.store.migrate import migrate
from tests.support.records import record

PEOPLE, BATCH, BATCHES = 2000, 1000, 200

# Reports read only the rollups. Here each person is at work in one quarter hour of four, with 68 requests.
_BUSY_MONTH = """
INSERT INTO usage_rollups
SELECT timestamptz '2027-03-01Z' + quarter * interval '15 minutes', 68, 0, 0, 68000, 0, 6800, 10^6, 10^8, 10^7, 0, 0,
       0, 0, 0, id, false
FROM generate_series(0, 31 * 96 - 1) AS quarter, usage_series WHERE (quarter + id) % 4 = 0
"""


def measure(connection):
    migrate(connection)
    spent = 0
    for batch in range(BATCHES):
        numbers = [(batch * BATCH + number) // 10 % PEOPLE for number in range(BATCH)]
        records = [record(org=f"o{one % 10}", team=f"t{one % 200}", person=f"p{one}") for one in numbers]
        started_at = time.perf_counter()
        store_records(records, connection)
        connection.commit()
        spent += time.perf_counter() - started_at
    yield "records stored a second", BATCH * BATCHES / spent
    size = connection.execute("SELECT pg_total_relation_size('usage_records_2027_01') AS bytes").fetchone()["bytes"]
    yield "bytes on disk for a record", size / BATCH / BATCHES

    connection.execute(_BUSY_MONTH)
    connection.execute("ANALYZE")
    connection.commit()
    for group_by in ("org,team", "user,day"):
        started_at = time.perf_counter()
        rows = read_spend(parse_query(parse_month("2027-03", ZoneInfo("UTC")), group_by), connection)
        requests = sum(row["requests"] for row in rows)
        yield f"a month of {requests:,} requests by {group_by}, ms", (time.perf_counter() - started_at) * 1000


def run():
    with tempfile.TemporaryDirectory() as folder:
        server = EmbeddedServer(Path(folder))
        try:
            with psycopg.connect(server.open(), row_factory=dict_row) as connection:
                yield from ({"measure": title, "value": round(value)} for title, value in measure(connection))
        finally:
            server.close()
