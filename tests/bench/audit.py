"""The audit log on its embedded PostgreSQL: appending, and verifying a million entries."""

import json
import os
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import trio

from llmflow.audit import chain, checkpoints, keys
from llmflow.audit.events import Event
from llmflow.store.embedded import EmbeddedServer
from llmflow.store.migrate import migrate
from tests.support.audit_logs import Log, anchored
from tests.support.processes import LLMFLOW

ENTRIES, ENTRIES_A_CHECKPOINT, SINGLES = 1_000_000, 200, 500

_KEY = {"id": "k3f9a1c07d2e45b68", "team": "lab-nlp", "user": "alice", "name": "laptop", "models": ["m"], "rpm": 60}
EVENT = Event(
    "admin", "POST /admin/keys", "alice", ("team_admin",), "/admin/keys", 201, "10.0.0.7", "5" * 32, after=_KEY
)


def verify_command(folder, expected):
    """Its seconds, and the peak of its memory in MB."""
    (folder / "g.hcl").write_text(f'state_dir = "state"\nstore {{ dsn_file = "dsn" }}\n{anchored()}')
    started_at, command = time.perf_counter(), [*LLMFLOW, "audit", "verify", "--json", "-c", folder / "g.hcl"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        verdict, usage = json.load(process.stdout), os.wait4(process.pid, 0)[2]
    assert (verdict["ok"], verdict["entries"], verdict["anchor_seq"]) == (True, expected, expected), verdict
    return time.perf_counter() - started_at, usage.ru_maxrss / 1024


async def loop_delays_during(work):
    """In ms, sorted."""
    delays = []

    async def tick():
        while True:
            due = trio.current_time() + 0.002
            await trio.sleep_until(due)
            delays.append((trio.current_time() - due) * 1000)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(tick)
        await work()
        nursery.cancel_scope.cancel()
    return sorted(delays)


async def measure(log):
    key, rows = keys.signing_key(log.settings, generate=True), {}

    def segment(connection):
        chain.append([EVENT] * ENTRIES_A_CHECKPOINT, connection)
        checkpoints.sign_newest(key, connection)

    await log.database.run(migrate, 60)
    for before, size in ((0, ENTRIES // 10), (ENTRIES // 10, ENTRIES)):
        for _ in range((size - before) // ENTRIES_A_CHECKPOINT):
            await log.database.run(segment, 60)
        await log.audit.flush()
        rows[f"audit verify, {size:,} entries, s"], rows[f"its peak memory at {size:,}, MB"] = verify_command(
            log.folder, size
        )
    delays = await loop_delays_during(log.audit.verify)
    rows["delay of the event loop while a gateway verifies, median, ms"] = delays[len(delays) // 2]
    rows["and its 99th percentile, ms"] = delays[len(delays) * 99 // 100]

    started_at = time.perf_counter()
    for _ in range(SINGLES):
        await log.database.run(partial(chain.append, [EVENT]), 60)
    rows["a transaction with one entry, ms"] = (time.perf_counter() - started_at) / SINGLES * 1000
    query = "SELECT pg_total_relation_size('audit_entries') AS bytes"
    size = await log.database.run(lambda connection: connection.execute(query).fetchone()["bytes"], 60)
    return rows | {"bytes on disk for an entry": size / ENTRIES}


def run():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # short enough for a socket's path
        server = EmbeddedServer(Path(folder))
        server.open()
        try:
            log = Log(Path(folder), f"host={folder}/postgres port=5432 user=llmflow dbname=postgres", anchored())
            for title, value in trio.run(measure, log).items():
                yield {"measure": title, "value": f"{value:.1f}"}
        finally:
            server.close()
