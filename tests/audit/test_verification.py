from functools import partial

import pytest
import trio
from psycopg.conninfo import conninfo_to_dict

from llmflow.audit import chain, checkpoints, keys
from llmflow.audit.verification import Verdict
from llmflow.errors import Refusal
from tests.support.audit_logs import anchored, cut_after, edit, rehash

SWAP = "UPDATE audit_entries SET seq = 99 WHERE seq = 2; UPDATE audit_entries SET seq = 2 WHERE seq = 3;"
SWAP += "UPDATE audit_entries SET seq = 3 WHERE seq = 99"
OTHER_SEED = "ab" * 32


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(chain, "BATCH_ENTRIES", 3)


async def write_ten(log):
    await log.write(5)
    await log.write(5)


async def test_an_intact_log_says_how_far_it_is_signed_and_anchored(log):
    await write_ten(log)
    await log.database.run(partial(chain.append, await log.entries()), 30)
    assert await log.audit.verify() == Verdict(
        first=1, last=20, entries=20, checkpoints=2, signed=10, unsigned=10, anchored=True, anchor_seq=10
    )


@pytest.mark.parametrize(
    ("tampering", "words"),
    [
        ([edit(4)], "Entry 4 was changed"),
        ([edit(7), rehash], "up to entry 10 is not what was signed"),
        ([SWAP], "Entry 2 was moved"),
        ([SWAP, rehash], "Entry 2 was moved"),
        (["DELETE FROM audit_entries WHERE seq IN (3, 4)"], "Entries 3 to 4 are missing"),
        (["DELETE FROM audit_entries WHERE seq > 8"], "ends at entry 8, but has a checkpoint at 10"),
        (["DELETE FROM audit_entries WHERE seq <= 5"], "Entries 1 to 5 are missing"),
        (["UPDATE audit_checkpoints SET time = '2020'"], "false signature"),
        (["UPDATE audit_checkpoints SET key = 'junk'"], "false signature"),
        (
            ["DELETE FROM audit_entries WHERE seq <= 5", "UPDATE audit_checkpoints SET pruned = true WHERE seq = 5"],
            "false signature",
        ),
        (
            [
                "ALTER TABLE audit_entries DROP CONSTRAINT audit_entries_seq_check",
                "INSERT INTO audit_entries SELECT 0, entry, hash FROM audit_entries WHERE seq = 1",
            ],
            "Entry 0 was inserted",
        ),
    ],
)
async def test_what_is_caught_with_no_anchor(open_log, tampering, words):
    log = open_log()
    await write_ten(log)
    log.tamper(*tampering)
    assert words in (await log.problems())[0]


@pytest.mark.parametrize(
    ("tampering", "words"),
    [
        ([cut_after(5)], "ends at entry 5, but entry 10 was anchored"),
        ([cut_after(0)], "ends at entry 0, but entry 10 was anchored"),
        ([edit(7), rehash, "DELETE FROM audit_checkpoints"], "up to entry 10 is not what was anchored"),
    ],
)
async def test_what_only_an_anchor_catches(log, tampering, words):
    await write_ten(log)
    log.tamper(*tampering)
    [problem] = await log.problems()
    assert words in problem
    log.configure("")
    assert await log.problems() == []


async def test_a_restored_backup_is_caught_even_after_the_log_has_outgrown_its_anchors(log, open_log, postgres, caplog):
    await log.write(5)
    log.database.close()
    backup = postgres.new_database(template=conninfo_to_dict(log.dsn)["dbname"])
    await open_log(anchored()).write(5)

    restored = open_log(anchored(), backup)
    assert "older backup was restored" in (await restored.problems())[0]
    await restored.write(9)
    verdict = await restored.audit.verify()
    assert verdict.anchor_seq == 14
    assert ["entry 10 is not what was anchored" in problem for problem in verdict.problems] == [True]
    assert restored.audit.anchoring.diverged
    assert "Was a backup restored?" in caplog.text


async def test_a_stolen_key_cannot_prune_its_way_past_the_anchors(log):
    await write_ten(log)
    start = checkpoints.sign(chain.Link(11, bytes(32)), keys.signing_key(log.settings), pruned=True)
    invented = b'{"seq":12,"kind":"admin","action":"nothing happened"}'
    row = [invented.decode(), chain.link_hash(bytes(32), invented)]
    log.tamper(
        cut_after(0),
        partial(checkpoints.store, start),
        lambda connection: connection.execute("INSERT INTO audit_entries VALUES (12, %s, %s)", row),
    )
    await log.write(1)
    assert await log.problems() == ["The log was pruned through entry 11, where there is no anchor."]


async def test_earlier_keys_count_only_while_they_are_trusted(open_log, tmp_path):
    log = open_log()
    await write_ten(log)
    earlier = keys.public_key(keys.signing_key(log.settings))
    (tmp_path / "seed").touch(0o600)
    (tmp_path / "seed").write_text(OTHER_SEED)
    log.configure('audit { signing_key_file = "seed" }')
    await log.write(1)
    assert await log.problems() == []
    (tmp_path / "state/audit.key").unlink()
    [problem] = await log.problems()
    assert f"unknown key, {earlier}" in problem
    log.configure(f'audit {{\nsigning_key_file = "seed"\ntrusted_keys = ["{earlier}"]\n}}')
    assert await log.problems() == []


async def test_the_list_of_problems_is_bounded(log):
    await log.write(50)
    log.tamper(edit("seq"))
    assert (await log.problems())[20:] == ["There are more problems."]


async def test_an_anchor_that_cannot_be_read_is_not_taken_for_agreement(log, tmp_path):
    await log.write(1)
    (tmp_path / "archive").rename(tmp_path / "unmounted")
    assert "could not be checked" in (await log.problems())[0]


async def test_one_verification_runs_at_a_time(log):
    await log.write(1)

    async def second():
        with pytest.raises(Refusal) as refused:
            await log.audit.verify()
        assert refused.value.status == 429

    async with trio.open_nursery() as nursery:
        nursery.start_soon(second)
        assert await log.problems() == []
