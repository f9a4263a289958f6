"""An audit log on a real PostgreSQL, and the means of someone who can write to its tables."""

from functools import partial

import psycopg
from psycopg.rows import dict_row

from llmflow.audit import chain
from llmflow.audit.events import Event
from llmflow.audit.service import AuditLog
from llmflow.exports.exports import Exports
from llmflow.store.database import Database
from tests.support.gateways import settings_for

ARCHIVE = 'export "archive" {\nkind = "file"\npath = "archive"\n}'


def anchored(*attributes, export=ARCHIVE):
    return "\n".join(["audit {", 'anchor = "archive"', *attributes, "}", export])


class Log:
    def __init__(self, folder, dsn, configuration=""):
        self.folder, self.dsn = folder, dsn
        for name in ("state", "archive"):
            (folder / name).mkdir(mode=0o700, parents=True, exist_ok=True)
        self.configure(configuration)
        self.database = Database(dsn)
        self.exports = Exports(lambda: self.settings)
        self.audit = AuditLog(self.database, lambda: self.settings, self.exports)

    def configure(self, configuration):
        self.settings = settings_for(self.folder, self.dsn, configuration)

    async def write(self, count, kind="admin", action="key.created"):
        """That many entries, and a checkpoint."""
        for number in range(count):
            self.audit.note(Event(kind, action, "alice", target=f"k{number}"))
        await self.audit.flush()

    async def entries(self):
        return await self.database.run(partial(chain.read_entries, 1, 100_000), 30)

    async def problems(self):
        verdict = await self.audit.verify()
        assert verdict.ok == (not verdict.problems)
        return verdict.problems

    def tamper(self, *statements):
        """Each is SQL, or a function of the connection."""
        with psycopg.connect(self.dsn, row_factory=dict_row) as connection:
            connection.execute("SET session_replication_role = replica")  # no trigger fires
            for statement in statements:
                statement(connection) if callable(statement) else connection.execute(statement)


def cut_after(seq):
    return f"DELETE FROM audit_entries WHERE seq > {seq}; DELETE FROM audit_checkpoints WHERE seq > {seq}"


def edit(seq):
    return f"UPDATE audit_entries SET entry = replace(entry::text, 'alice', 'mallory')::json WHERE seq = {seq}"


def rehash(connection):
    previous = chain.ORIGIN.hash
    for row in connection.execute("SELECT seq, entry::text FROM audit_entries ORDER BY seq"):
        previous = chain.link_hash(previous, row["entry"].encode())
        connection.execute("UPDATE audit_entries SET hash = %s WHERE seq = %s", [previous, row["seq"]])
