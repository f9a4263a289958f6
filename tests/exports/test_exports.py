import importlib.util
import socket
import threading

import pytest
import trio
import trio.testing

from llmflow.config.loading import parse_settings
from llmflow.errors import OperatorError
from llmflow.exports import exports as exporting
from llmflow.exports.directory import Directory
from llmflow.exports.exports import ExportError, Exports
from tests.support.export_contract import check_contract

FILE = 'kind = "file"\npath = "."\nprefix = "gateway-1/"'
S3 = 'kind = "s3"\nbucket = "audit"\naccess_key_file = "key"\nsecret_key_file = "key"\npath_style = true\n'
LOCAL_S3 = S3 + 'endpoint = "http://127.0.0.1:{}"'


@pytest.fixture
def open_exports(tmp_path):
    (tmp_path / "key").touch(0o600)
    (tmp_path / "key").write_text("s3cret")

    def open_them(attributes):
        settings = parse_settings(f'export "archive" {{\n{attributes}\n}}', tmp_path / "g.hcl")
        return Exports(lambda: settings)

    return open_them


async def test_a_directory_is_written_once(open_exports, tmp_path):
    await check_contract(open_exports(FILE))
    assert sorted(path.name for path in (tmp_path / "gateway-1").iterdir()) == ["a", "contested", "z"]


@pytest.mark.parametrize("key", ["../x", "a/../../x", "/x", "", "a//b", "a/", "a\0", "."])
async def test_a_key_cannot_leave_its_export(open_exports, key):
    with pytest.raises(ExportError, match="not a key"):
        await open_exports(FILE).put("archive", key, b"")


async def test_an_unknown_export_is_named(open_exports):
    with pytest.raises(ExportError, match='Did you mean "archive"'):
        await open_exports(FILE).get("archiv", "a")


async def test_a_bucket_that_is_down_says_so_without_its_secret(open_exports):
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        with pytest.raises(ExportError, match="Cannot reach the bucket") as raised:
            await open_exports(LOCAL_S3.format(unanswered.getsockname()[1])).put("archive", "a", b"")
    assert "s3cret" not in str(raised.value)


async def test_a_target_that_hangs_holds_few_writes_and_fewer_threads(open_exports, monkeypatch, mock_clock):
    exports, released, entered, errors = open_exports(f"{FILE}\nqueue_size = 6"), threading.Event(), [], []
    monkeypatch.setattr(Directory, "create", lambda _, key, data: entered.append(key) or released.wait())

    async def put():
        with pytest.raises(ExportError) as raised:
            await exports.put("archive", "a", b"")
        errors.append(str(raised.value))

    try:
        for _ in range(2):
            async with trio.open_nursery() as nursery:
                for _ in range(50):
                    nursery.start_soon(put)
                await trio.testing.wait_all_tasks_blocked()
                mock_clock.jump(exporting.TIMEOUT)
        assert len(entered) <= exporting.THREADS
    finally:
        released.set()
    assert (exports.refused["archive"], exports.failed["archive"]) == (88, 12)
    assert sum("did not answer" in error for error in errors) == 12


@pytest.mark.parametrize(
    ("attributes", "words"),
    [
        ('kind = "file"', "needs path"),
        ('kind = "gcs"', '"file" or "s3"'),
        (S3, "needs endpoint"),
        (f'{FILE}\nretention = "1d"', "retention means nothing"),
        ('kind = "file"\npath = "."\nprefix = "../up"', "prefix must be"),
        (S3 + 'endpoint = "http://s3.example.org"', "must use https"),
        (S3 + 'endpoint = "https://me:s3cret@s3.example.org"', "no credentials"),
        (LOCAL_S3.format(1) + '\nlock_mode = "GOVERNANCE"', "needs its length"),
        (FILE + '\n}\naudit {\nanchor = "archiv"', 'Did you mean "archive"'),
        (FILE + '\n}\naudit {\nretention = { admin = "1h" }', '"24h" at least'),
        (FILE + '\n}\naudit {\nretention = { admn = "48h" }', 'Did you mean "admin"'),
        (FILE + '\n}\naudit {\nsigning_key_file = "key"', "audit keygen"),
    ],
)
def test_explains_one_mistake_once(open_exports, attributes, words):
    with pytest.raises(OperatorError) as raised:
        open_exports(attributes)
    [problem] = str(raised.value).splitlines()
    assert words in problem
    assert "s3cret" not in problem


def test_the_missing_extra_is_named(open_exports, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(OperatorError, match=r"llmflow\[s3\]"):
        open_exports(LOCAL_S3.format(1))
