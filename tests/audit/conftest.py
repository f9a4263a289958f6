import pytest

from tests.support.audit_logs import Log, anchored


@pytest.fixture
def open_log(tmp_path, dsn):
    logs = []

    def open_one(configuration="", dsn=dsn, folder=tmp_path):
        logs.append(Log(folder, dsn, configuration))
        return logs[-1]

    yield open_one
    for log in logs:
        log.database.close()


@pytest.fixture
def log(open_log):
    return open_log(anchored())
