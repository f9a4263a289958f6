from contextlib import closing

import pytest

from tests.support.services import RealMinio, RealVault


@pytest.fixture(scope="session")
def vault(tmp_path_factory):
    with RealVault(tmp_path_factory.mktemp("vault")).serving() as server:
        yield server


@pytest.fixture(scope="session")
def minio(tmp_path_factory, certificates):
    server = RealMinio(tmp_path_factory.mktemp("minio"), certificates)
    with server.serving(), closing(server.root):
        yield server
