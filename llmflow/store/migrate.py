"""Applies the numbered files of `migrations/` that a database lacks, all or none."""

from importlib import resources

import psycopg

from llmflow.errors import OperatorError
from llmflow.store.database import Connection

_LOCK = int.from_bytes(b"llmflow")


def migrations() -> dict[int, str]:
    files = (resources.files("llmflow.store") / "migrations").iterdir()
    return {int(file.name[:4]): file.read_text() for file in files if file.name.endswith(".sql")}


def migrate(connection: Connection) -> None:
    """Processes that start together take turns, and the later ones find nothing to do."""
    known = migrations()
    connection.execute("SELECT pg_advisory_xact_lock(%s)", [_LOCK])
    try:
        connection.execute(
            "CREATE TABLE IF NOT EXISTS llmflow_migrations"
            " (version integer PRIMARY KEY, applied_at timestamptz NOT NULL DEFAULT now())"
        )
    except psycopg.errors.InsufficientPrivilege:
        raise OperatorError(
            f'The role "{connection.info.user}" may not create tables in "{connection.info.dbname}". '
            "Make it the owner of that database."
        ) from None
    applied = {row["version"] for row in connection.execute("SELECT version FROM llmflow_migrations")}
    if applied - known.keys():
        raise OperatorError(
            f"A newer llmflow has upgraded this database (to schema {max(applied)}; this one knows "
            f"{max(known)}). Run that release, or restore a backup from before the upgrade."
        )
    for version in sorted(known.keys() - applied):
        connection.execute(known[version].encode())
        connection.execute("INSERT INTO llmflow_migrations (version) VALUES (%s)", [version])
