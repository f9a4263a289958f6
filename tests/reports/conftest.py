import pytest

from tests.support.reporting import Books


@pytest.fixture
def books(dsn, tmp_path):
    with Books(dsn, tmp_path) as books:
        yield books
