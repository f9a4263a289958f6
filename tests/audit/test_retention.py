from datetime import UTC, datetime, timedelta
from functools import partial

import pytest
import trio

from llmflow.audit import chain, verification
from llmflow.audit.events import Event, encode_event
from tests.support.audit_logs import ARCHIVE, anchored, cut_after, edit
from tests.support.lifetimes import until

RETENTION = 'retention = { admin = "30d", auth = "2d", system = "30d" }'


@pytest.fixture
def log(open_log):
    return open_log(anchored(RETENTION))


def in_days(days):
    return datetime.now(UTC) + timedelta(days=days)


async def numbers(log):
    return [entry.seq for entry in await log.entries()]


async def test_whole_segments_go_once_every_kind_in_them_has_expired(log, open_log):
    await log.write(2, "auth")
    log.audit.note(Event("auth", "login"))
    await log.write(1, "admin")
    await log.write(1, "tool")
    await log.write(1, "auth")

    await log.audit.prune(in_days(1))
    assert await numbers(log) == [1, 2, 3, 4, 5, 6]
    await log.audit.prune(in_days(3))
    assert await numbers(log) == [3, 4, 5, 6, 7]
    assert (await log.entries())[-1].after == {"through": 2, "entries": 2}
    await log.audit.prune(in_days(9999))  # tool has no retention
    assert await numbers(log) == [5, 6, 7, 8]

    restarted = open_log(anchored(RETENTION))
    await restarted.write(1)
    verdict = await restarted.audit.verify()
    assert (verdict.problems, verdict.anchor_seq, restarted.audit.anchoring.diverged) == ([], 9, False)


async def test_a_log_that_expires_whole_carries_on_from_its_last_hash(log):
    await log.write(3)
    await log.audit.prune(in_days(31))
    await log.write(1)
    assert (await numbers(log), await log.problems()) == ([4, 5], [])

    log.configure(anchored(export=ARCHIVE.replace("}", 'prefix = "second"\n}')))
    await log.write(1)
    assert await log.problems() == []
    log.tamper(cut_after(3))
    assert "Every entry is missing" in (await log.problems())[0]


async def test_what_the_anchor_lacks_is_kept(log, open_log):
    await log.write(2)
    await open_log().write(2)
    await log.audit.prune(in_days(31))
    assert await numbers(log) == [3, 4, 5]


async def test_a_log_that_does_not_verify_is_kept(log):
    await log.write(3)
    log.tamper(edit(2))
    await log.audit.prune(in_days(31))
    await log.audit.flush()
    assert [entry.action for entry in await log.entries()] == ["key.created"] * 3 + ["audit.prune_refused"]
    assert log.audit.prunes_refused == 1


async def test_replicas_prune_once(log, open_log):
    await log.write(3)
    async with trio.open_nursery() as nursery:
        for replica in (log, open_log(anchored(RETENTION))):
            nursery.start_soon(replica.audit.prune, in_days(31))
    assert (await numbers(log), await log.problems()) == ([4], [])


async def test_a_prune_during_a_verification_is_no_alarm(log, open_log, monkeypatch):
    await log.write(3)
    pruner, step = open_log(anchored(RETENTION)), verification._Walk.step

    def prune_first(walk, connection):
        monkeypatch.setattr(verification._Walk, "step", step)
        trio.from_thread.run(pruner.audit.prune, in_days(31))
        return step(walk, connection)

    monkeypatch.setattr(verification._Walk, "step", prune_first)
    verdict = await log.audit.verify()
    assert (verdict.problems, verdict.first) == ([], 4)


async def test_a_running_gateway_prunes_by_itself(open_log, nursery):
    log = open_log(anchored(RETENTION, 'prune_interval = "10ms"', 'checkpoint_interval = "10ms"'))
    await log.database.run(partial(chain.append_encoded, [encode_event(Event("auth", "login"), in_days(-3))]), 30)
    await nursery.start(log.audit.run)
    await until(lambda: log.audit.anchoring and log.audit.anchoring.newest and log.audit.anchoring.newest.seq == 2)
    assert [entry.action for entry in await log.entries()] == ["audit.pruned"]
