import itertools
import ssl
import tempfile
from pathlib import Path
from types import SimpleNamespace

import hypothesis
import psycopg
import pytest
import trustme
from psycopg.rows import dict_row

from llmflow.simulator.server import SimulatorOptions, open_simulator
from llmflow.store.embedded import EmbeddedServer
from llmflow.store.migrate import migrate
from tests.support.gateways import open_gateway
from tests.support.lifetimes import Lifetimes
from tests.support.scripted import open_scripted_engine

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")


class Postgres:
    def __init__(self, folder):
        self.folder = folder
        self._numbers = itertools.count()
        self.run("ALTER SYSTEM SET fsync = off", "SELECT pg_reload_conf()", "CREATE DATABASE migrated")
        with psycopg.connect(self.dsn("migrated"), row_factory=dict_row) as connection:
            migrate(connection)

    def dsn(self, name):
        return f"host={self.folder}/postgres port=5432 user=llmflow dbname={name}"

    def run(self, *statements):
        with psycopg.connect(self.dsn("postgres"), autocommit=True) as connection:
            for statement in statements:
                connection.execute(statement)

    def new_database(self, template="migrated"):
        name = f"test{next(self._numbers)}"
        self.run(f"CREATE DATABASE {name} TEMPLATE {template}")
        return self.dsn(name)


@pytest.fixture(scope="session")
def postgres():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # short enough for a socket's path
        server = EmbeddedServer(Path(folder))
        server.open()
        try:
            yield Postgres(folder)
        finally:
            server.close()


@pytest.fixture
def dsn(postgres):
    return postgres.new_database()


@pytest.fixture
async def lifetimes(nursery):
    lifetimes = Lifetimes(nursery)
    yield lifetimes
    await lifetimes.close()


@pytest.fixture
def start_gateway(lifetimes, tmp_path, dsn):
    return lambda configuration, dsn=dsn, **more: lifetimes.enter(open_gateway(tmp_path, dsn, configuration, **more))


@pytest.fixture
def start_simulator(lifetimes):
    return lambda **options: lifetimes.enter(
        open_simulator(SimulatorOptions(**{"model": "m", "step": 0.002} | options))
    )


@pytest.fixture
def start_engine(lifetimes):
    return lambda *scripts, **options: lifetimes.enter(open_scripted_engine(*scripts, **options))


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    """For 127.0.0.1: `pem` holds the chain and the key, `authority` the root, and the others are contexts."""
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    (folder / "server.pem").touch(0o600)
    issued.private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    authority.cert_pem.write_to_path(folder / "authority.pem")
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    issued.configure_cert(server)
    client = ssl.create_default_context(cafile=folder / "authority.pem")
    return SimpleNamespace(pem=folder / "server.pem", authority=folder / "authority.pem", server=server, client=client)
