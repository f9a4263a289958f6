import gc
import gzip
import secrets
import tracemalloc
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
from botocore.exceptions import ClientError

from llmflow.audit.events import Event
from llmflow.config.loading import parse_settings
from llmflow.exports.exports import AlreadyExported, ExportError, Exports
from tests.support.audit_logs import Log, anchored, cut_after
from tests.support.export_contract import check_contract
from tests.support.services import RealMinio, private_file

pytestmark = pytest.mark.services

LOCKED = 'retention = "24h"'


def exports_for(block, folder):
    settings = parse_settings(block, folder / "g.hcl")
    return Exports(lambda: settings)


@pytest.mark.parametrize("locked", [True, False])
async def test_a_bucket_is_written_once(minio, tmp_path, locked):
    block = minio.block(minio.new_bucket(locked), 'prefix = "gateway-1/"', LOCKED * locked)
    await check_contract(exports_for(block, tmp_path))


async def test_a_locked_object_outlasts_an_administrator(minio, tmp_path):
    bucket = minio.new_bucket()
    exports, place = exports_for(minio.block(bucket, LOCKED), tmp_path), {"Bucket": bucket, "Key": "report"}
    await exports.put("archive", "report", b"true")
    stored = minio.root.head_object(**place)
    assert stored["ObjectLockMode"] == "COMPLIANCE"
    assert stored["ObjectLockRetainUntilDate"] > datetime.now(UTC) + timedelta(hours=23)
    with pytest.raises(ClientError, match="WORM"):
        minio.root.delete_object(**place, VersionId=stored["VersionId"], BypassGovernanceRetention=True)

    minio.root.put_object(**place, Body=b"false")
    minio.root.delete_object(**place)
    assert (await exports.keys("archive", ""), await exports.get("archive", "report")) == (["report"], b"true")
    with pytest.raises(AlreadyExported):
        await exports.put("archive", "report", b"false")


async def test_mistakes_name_their_remedy(minio, tmp_path):
    unlocked = minio.new_bucket(locked=False)
    for block, words in (
        (minio.block(unlocked, LOCKED), "needs Object Lock enabled"),
        (minio.block("absent"), "Create it"),
        (minio.block(unlocked, secret=private_file(tmp_path / "wrong", "wrong")), "Check secret_key_file"),
        (minio.block(unlocked).replace("ca_file", "# ca_file"), "SSLError.*ca_file"),
    ):
        with pytest.raises(ExportError, match=words):
            await exports_for(block, tmp_path).put("archive", "a", b"a")


async def test_with_every_secret_in_vault_a_cut_tail_is_caught_though_its_anchor_was_deleted(
    minio, vault, tmp_path, dsn
):
    vault.put("gateway", audit="ab" * 32, access=minio.user, secret=minio.password)
    bucket, secret = minio.new_bucket(), "vault:secret/gateway"
    export = minio.block(bucket, LOCKED, access=f"{secret}#access", secret=f"{secret}#secret")
    access = vault.block(tmp_path / "token", {"gateway": ["read"]})
    log = Log(tmp_path, dsn, access + anchored(f'signing_key_file = "{secret}#audit"', export=export))
    with closing(log.database):
        await log.write(3)
        await log.write(3)
        assert await log.problems() == []
        log.tamper(cut_after(3))
        minio.root.delete_object(Bucket=bucket, Key=(await log.exports.keys("archive", "audit/checkpoints/"))[-1])
        assert "entry 6 was anchored" in (await log.problems())[0]


async def test_an_outage_loses_nothing_and_holds_nothing_in_memory(tmp_path, certificates, dsn):
    (tmp_path / "minio").mkdir()
    minio = RealMinio(tmp_path / "minio", certificates)
    with minio.serving(), closing(minio.root):
        log = Log(tmp_path, dsn, anchored(export=minio.block(minio.new_bucket(), LOCKED)))
        await log.write(1)

    with closing(log.database):
        tracemalloc.start()
        for _ in range(20):  # 20 MB in all
            for _ in range(10):
                log.audit.note(Event("tool", "call", request=secrets.token_hex(50_000)))
            await log.audit.flush()
        gc.collect()
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert (log.exports.failed["archive"], held < 3_000_000) == (20, True)

        with minio.serving():
            await log.audit.flush()
            verdict, lines = await log.audit.verify(), 0
            for key in await log.exports.keys("archive", "audit/entries/"):
                lines += gzip.decompress(await log.exports.get("archive", key)).count(b"\n")
        assert (verdict.ok, verdict.anchor_seq, lines) == (True, 201, 201)
