import pytest

from llmflow.store.database import Database


@pytest.fixture
def database(dsn):
    database = Database(dsn)
    yield database
    database.close()
