"""A store that a test fills as a gateway would, and the reports that come of it."""

from datetime import UTC, datetime, timedelta

import msgspec
import psycopg
import trio
from psycopg.rows import dict_row
from psycopg.types.json import Jsonb

from llmflow.fairshare.apportion import reservations
from llmflow.ledger.storing import store_records
from llmflow.reports.orders import Order, choose_period
from llmflow.reports.producing import read_report
from llmflow.store.database import Database
from tests.support.gateways import settings_for
from tests.support.records import record

HOUR = 3600 * 10**6
KWH = 3_600_000_000
NOW = datetime(2026, 6, 10, tzinfo=UTC)
PARTNERS = """
org "a" {
  share       = 0.5
  cost_center = "GL-A"
  team "a-nlp" {
    project "parsing" {
      cost_center = "GL-PARSING"
      project "deep" {}
    }
  }
  team "a-vision" { cost_center = "GL-VISION" }
}
org "b" {
  share = 0.25
  team "b-chem" {}
}
org "c" { share = 0.25 }
"""
FLUIDS = 'fluids {\npue = 1.5\nprice_per_kwh = 0.1\ncurrency = "EUR"\nco2_g_per_kwh = 100\n}\n'


def at(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


def used(org, hours=0, when="2026-03-10T12:05", team=None, project=None, model="m", **fields):
    """A request that occupied so many GPU-hours, on an instance with two slots for each GPU."""
    time = {"gpu_us": round(hours * HOUR), "slot_us": round(2 * hours * HOUR)}
    one = record(when, org, team, **time | fields)
    one.series = msgspec.structs.replace(one.series, project=project, model=model)
    return one


class Books:
    def __init__(self, dsn, folder):
        self.dsn, self.folder = dsn, folder
        self.connection = psycopg.connect(dsn, row_factory=dict_row, autocommit=True)
        self.configure(PARTNERS)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.connection.close()

    def configure(self, configuration):
        self.settings = settings_for(self.folder, self.dsn, configuration)
        (self.folder / "gateway.hcl").write_text(f'state_dir = "state"\nstore {{ dsn_file = "dsn" }}\n{configuration}')

    def empty(self):
        self.connection.execute(
            "DELETE FROM usage_records; DELETE FROM usage_rollups;"
            " DELETE FROM capacity_history; DELETE FROM energy_readings"
        )

    def store(self, *records):
        with self.connection.transaction():
            store_records([msgspec.structs.replace(one) for one in records], self.connection)

    def capacity(self, since="2026-03-10", hours=24, gpus=8, shares=None, model=None, slots=16):
        shares = shares or {name: org.share for name, org in self.settings.org.items()}
        span = at(since), at(since) + timedelta(hours=hours)
        self.connection.execute(
            "INSERT INTO capacity_history VALUES (%s, %s, 'gpu', %s, %s, %s, %s, %s)",
            [*span, model, slots, gpus, Jsonb(shares), Jsonb(reservations(slots, shares))],
        )

    def instance(self, job, hours, since="2026-03-10", gpus=8, model="m"):
        self.connection.execute(
            "INSERT INTO instance_history VALUES (%s, %s, %s, %s, 'gpu', 16, %s, %s)",
            [at(since), at(since) + timedelta(hours=hours), model, f"job-{job}" if job else "e0", gpus, job],
        )

    def energy(self, active, idle=0, when="2026-03-10T12:00", model="m", job=None):
        self.connection.execute(
            "INSERT INTO energy_readings"
            " (bucket, active_mj, idle_mj, watched_ms, measured_ms, job_id, model, pool, instance)"
            " VALUES (%s, %s, %s, 900000, 900000, %s, %s, 'gpu', 'e0')",
            [at(when), active, idle, job, model],
        )

    def audited(self, action):
        entries = self.connection.execute("SELECT entry::json FROM audit_entries ORDER BY seq")
        return [row["entry"]["after"] for row in entries if row["entry"]["action"] == action]

    def order(self, month="2026-03", start=None, end=None, formats=("json",), kind="decision", language="en", **more):
        period = choose_period(None if start else month, start, end, NOW, self.settings.zone)
        return Order(kind, period, formats, language, **more)

    def report(self, *arguments, now=NOW, **more):
        database = Database(self.dsn)
        try:
            return trio.run(read_report, database, self.settings, self.order(*arguments, **more), now)
        finally:
            database.close()

    def partners(self, *arguments, **more):
        return {partner.name: partner for partner in self.report(*arguments, **more).partners}
