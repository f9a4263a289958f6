"""A busy month's report, and a year's, as PDF and workbook, from the embedded PostgreSQL and a file of sacct's."""

import json
import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path

import psycopg
import trio
from psycopg.rows import dict_row

from llmflow.config.loading import load_settings
from llmflow.ledger.periods import parse_period
from llmflow.reports.orders import Order
from llmflow.store.embedded import EmbeddedServer
from llmflow.store.migrate import migrate

PARTNERS, PROJECTS, PEOPLE, MODELS, JOBS = 12, 500, 2000, 4, 1_000_000

_SERIES = f"""
INSERT INTO usage_series (fingerprint, org, team, project, person, key_id, model, pool, class, unit)
SELECT sha256(n::text::bytea), 'o' || n % {PROJECTS} % {PARTNERS}, 't' || n % {PROJECTS} % {PARTNERS * 5},
       'p' || n % {PROJECTS}, 'u' || n, 'k' || n, 'm' || n / {PEOPLE // MODELS}, 'gpu', 'interactive', 'gpu_hours'
FROM generate_series(0, {PEOPLE - 1}) AS n
"""
# Each person is at work in one quarter hour of `every`. With 4, a month has 1.5 million rows and 10 million requests.
_ROLLUPS = """
INSERT INTO usage_rollups
SELECT to_timestamp(quarter * 900), 7, 0, 0, 7000, 0, 700, 1000000, 100000000, 10000000, 0, 0, 0, 0, 0, id,
       (quarter + id) % 7 = 0
FROM generate_series({first}::bigint, {last} - 1) AS quarter, usage_series WHERE (quarter + id / 12) % {every} = 0
ORDER BY quarter
"""
# Three bad days, whose million records must all be searched. One in 19 waited three seconds.
_WAITS = f"""
SELECT add_usage_partition('2025-12-01');
INSERT INTO usage_records
SELECT timestamptz '2025-12-01Z' + n * interval '0.26 s', gen_random_uuid(), 1, 1, 1, 0, 0, (n % 19 = 0)::int * 3000000,
       9000000, 1, 0, 1, 1 + n * 7 % {PEOPLE}, 1, 0, 200, 0, false, false, false, '/v1/completions', 'e0'
FROM generate_series(0, 999999) AS n;
UPDATE usage_rollups SET delayed = 1 WHERE bucket >= '2025-12-01Z' AND bucket < '2025-12-04Z' AND series % 5 = 0
"""
_CAPACITY_AND_ENERGY = f"""
INSERT INTO capacity_history
SELECT day, day + interval '1 day', 'gpu', 'm' || model, 120, 12, shares, reserved
FROM generate_series(timestamptz '2025-01-01Z', '2025-12-31Z', '1 day') AS day, generate_series(0, {MODELS - 1}) model,
     (SELECT jsonb_object_agg('o' || n, 1.0 / {PARTNERS}) AS shares, jsonb_object_agg('o' || n, 10) AS reserved
      FROM generate_series(0, {PARTNERS - 1}) AS n) AS partners;
INSERT INTO energy_readings (bucket, active_mj, idle_mj, watched_ms, measured_ms, model, pool, instance)
SELECT bucket, 2000000000, 900000000, 900000, 900000, model, pool, 'e0'
FROM capacity_history, generate_series(since, until - interval '1 s', '15 minutes') AS bucket
"""


def configuration():
    orgs = "".join(f'org "o{n}" {{ share = 1 / {PARTNERS} }}\n' for n in range(PARTNERS))
    return f'state_dir = "state"\n{orgs}fluids {{\nprice_per_kwh = 0.18\ncurrency = "EUR"\n}}\n'


def fill(connection):
    migrate(connection)
    connection.execute("ALTER TABLE usage_rollups DROP CONSTRAINT usage_rollups_series_fkey")  # it only slows the load
    connection.execute(_SERIES)
    new_year, november, end = (
        int(datetime(*day, 1, tzinfo=UTC).timestamp()) // 900 for day in ((2025, 1), (2025, 11), (2026, 1))
    )
    connection.execute(_ROLLUPS.format(first=new_year, last=november, every=41))
    connection.execute(_ROLLUPS.format(first=november, last=end, every=4))
    connection.execute(_WAITS)
    connection.execute(_CAPACITY_AND_ENERGY)
    connection.commit()
    connection.autocommit = True
    connection.execute("VACUUM ANALYZE")


def write_jobs(path):
    """Half an hour on one GPU each, through December."""
    december = datetime(2025, 12, 1, tzinfo=UTC)
    with path.open("w") as file:
        file.write("JobIDRaw|User|Account|Partition|Start|End|NodeList|AllocTRES|ConsumedEnergyRaw\n")
        for job in range(JOBS):
            start, end = (
                f"{december + timedelta(seconds=int(job * 2.67) + more):%Y-%m-%dT%H:%M:%S}" for more in (0, 1800)
            )
            file.write(
                f"{job + 1}|u{job % PEOPLE}|o{job % PARTNERS}|gpu|{start}|{end}|node{job % 500}"
                "|billing=8,cpu=8,gres/gpu=1,mem=64G,node=1|900000\n"
            )


def make(folder, first_day):
    from llmflow.reports.producing import produce

    settings = load_settings(folder / "gateway.hcl")
    period = parse_period(first_day, "2026-01", datetime.now(UTC), settings.zone)
    order = Order("decision", period, ("pdf", "xlsx", "json"), "en", sacct=folder / "sacct.txt")
    total = json.loads(trio.run(produce, settings, order).files["json"])["total"]
    assert total["slurm_gpu_hours"] == JOBS / 2
    assert round(total["occupied_gpu_hours"] * 360 * 7) == total["requests"]
    return total["requests"], int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def run():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "gateway.hcl").write_text(configuration())
        write_jobs(folder / "sacct.txt")
        server = EmbeddedServer(folder / "state")
        try:
            with psycopg.connect(server.open(), row_factory=dict_row) as connection:
                fill(connection)
            for title, first_day in (("a month", "2025-12"), ("a year", "2025-01")):
                started_at = time.perf_counter()
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
                    requests, kilobytes = child.submit(make, folder, first_day).result()
                seconds = round(time.perf_counter() - started_at, 1)
                yield {
                    "period": title,
                    "requests": requests,
                    "Slurm jobs": JOBS,
                    "seconds": seconds,
                    "peak MB": kilobytes // 1000,
                }
        finally:
            server.close()
