import os
import signal
import stat

import psycopg
import pytest
import trio

from llmflow.errors import OperatorError
from llmflow.store import opening
from llmflow.store.binaries import find_binaries
from llmflow.store.database import CONNECTIONS, Database, StoreUnavailable
from llmflow.store.migrate import migrations
from llmflow.store.opening import open_store
from tests.support.lifetimes import until
from tests.support.proxy import open_link


async def one(database, query, timeout=30):
    return await database.run(lambda connection: connection.execute(query).fetchone().popitem()[1], timeout)


async def test_processes_that_start_together_migrate_once(postgres, tmp_path):
    dsn, applied = postgres.new_database("template0"), []

    async def start():
        async with open_store(dsn, tmp_path) as database:
            applied.append(await one(database, "SELECT count(*) FROM llmflow_migrations"))

    async with trio.open_nursery() as nursery:
        for _ in range(6):
            nursery.start_soon(start)
    assert applied == [len(migrations())] * 6


async def test_a_database_from_a_newer_release_is_refused(dsn, tmp_path):
    with psycopg.connect(dsn) as connection:
        connection.execute("INSERT INTO llmflow_migrations VALUES (9999)")
    with pytest.raises(OperatorError, match="newer llmflow"):
        async with open_store(dsn, tmp_path):
            pass


def test_a_bad_connection_string_is_not_quoted():
    with pytest.raises(OperatorError) as raised:
        Database("s3cret")
    assert "s3cret" not in str(raised.value)


async def test_a_server_that_hangs_uses_up_no_thread_or_connection(dsn, lifetimes):
    link = await lifetimes.enter(open_link(dsn))
    database = Database(link.dsn)
    for _ in range(CONNECTIONS + 1):
        link.state = "up"
        assert await one(database, "SELECT 1") == 1
        link.state = "hung"
        with pytest.raises(StoreUnavailable, match="no answer"):
            await one(database, "SELECT 1", 0.05)
    link.state = "up"
    others = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
    with trio.fail_after(30):
        while await one(database, others):
            await trio.sleep(0.01)
    database.close()


async def test_a_connection_that_died_while_idle_is_replaced(dsn, postgres):
    database = Database(dsn)
    first = await one(database, "SELECT pg_backend_pid()")
    postgres.run(f"SELECT pg_terminate_backend({first}, 10000)")
    assert await one(database, "SELECT pg_backend_pid()") != first
    database.close()


async def test_the_embedded_server_is_private_shared_revived_and_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(opening, "CHECK_INTERVAL", 0.05)
    state_dir = tmp_path / ("a long name with spaces " * 6)
    pid_file = state_dir / "postgres/data/postmaster.pid"

    def pid():
        return int(pid_file.read_text().split()[0])

    async with open_store(None, state_dir) as database:
        assert await one(database, "SHOW listen_addresses") == ""
        assert stat.S_IMODE((state_dir / "postgres").stat().st_mode) == 0o700
        first = pid()
        async with open_store(None, state_dir) as second:
            await one(second, "INSERT INTO api_keys VALUES ('k', sha256(''), '', '', '', 'batch') RETURNING id")
        assert pid() == first
        os.kill(first, signal.SIGKILL)
        with trio.fail_after(60):
            while True:
                try:
                    if pid() != first and await one(database, "SELECT id FROM api_keys") == "k":
                        break
                except (StoreUnavailable, FileNotFoundError, IndexError):
                    pass
                await trio.sleep(0.05)
    await until(lambda: not pid_file.exists())


def test_a_data_directory_needs_the_major_version_that_made_it():
    with pytest.raises(OperatorError, match="made by PostgreSQL 99"):
        find_binaries(99)
