"""Noting, signing and anchoring, through outages of the store and of the export."""

import gzip
import hashlib
import json

import pytest
import trio

from llmflow.audit import backlog, chain, service
from llmflow.audit.events import Event
from llmflow.audit.metrics import AuditCollector
from tests.support.audit_logs import ARCHIVE, anchored, cut_after
from tests.support.lifetimes import until
from tests.support.proxy import open_link


def metrics(log):
    samples = (sample for family in AuditCollector(log.audit).collect() for sample in family.samples)
    return {" ".join([one.name.removeprefix("llmflow_"), *one.labels.values()]): one.value for one in samples}


def exported_entries(folder):
    """Checks them as the manual tells an outsider to."""
    previous, entries = bytes(32), []
    for path in sorted(folder.glob("audit/entries/*.jsonl.gz")):
        for line in gzip.decompress(path.read_bytes()).splitlines():
            previous = hashlib.sha256(b"\0" + previous + line[83:-1]).digest()
            assert json.loads(line)["hash"] == previous.hex()
            entries.append(json.loads(line)["entry"]["seq"])
    return entries


@pytest.fixture
async def link(lifetimes, dsn):
    return await lifetimes.enter(open_link(dsn))


async def test_with_no_audit_block_events_are_stored_and_signed_with_a_private_key(open_log, nursery, tmp_path):
    log = open_log()
    await nursery.start(log.audit.run)
    log.audit.note(Event("system", "started"))
    await until(lambda: not len(log.audit.backlog))
    assert (await log.audit.verify()).unsigned == 1
    await log.audit.flush()
    assert (await log.audit.verify()).signed == 1
    assert (tmp_path / "state/audit.key").stat().st_mode & 0o777 == 0o600


async def test_a_noted_event_is_recorded_as_it_was_then(log):
    state = {"slots": 1}
    log.audit.note(Event("system", "capacity", after=state))
    state["slots"] = 2
    await log.audit.flush()
    assert (await log.entries())[0].after == {"slots": 1}


async def test_events_outlast_a_store_outage_up_to_a_bound_and_the_loss_is_recorded(
    open_log, link, nursery, monkeypatch, caplog
):
    monkeypatch.setattr(backlog, "MAX_BYTES", 1000)
    monkeypatch.setattr(service, "STORE_RETRY", 0.01)
    log, link.state = open_log(dsn=link.dsn), "down"
    await nursery.start(log.audit.run)
    for number in range(30):
        log.audit.note(Event("auth", "login", f"user{number:02}"))
    await until(lambda: log.audit.failures["store"] >= 2)
    kept, dropped = metrics(log)["audit_waiting"], metrics(log)["audit_dropped_total"]
    assert (kept + dropped, caplog.text.count("Cannot store"), caplog.text.count("being dropped")) == (30, 1, 1)

    link.state = "up"
    await until(lambda: not len(log.audit.backlog))
    *entries, report = await log.entries()
    assert [entry.actor for entry in entries] == [f"user{number:02}" for number in range(kept)]
    assert (report.action, report.after) == ("audit.dropped", {"events": dropped})


async def test_a_commit_whose_answer_is_lost_is_not_repeated(open_log, link):
    log, observer = open_log(dsn=link.dsn), open_log()
    link.state = "mute"
    async with trio.open_nursery() as nursery:
        nursery.start_soon(log.write, 2)
        while not await observer.entries():
            await trio.sleep(0.005)
        nursery.cancel_scope.cancel()
    link.state = "up"
    await log.write(1, action="later")
    assert [entry.action for entry in await log.entries()] == ["key.created", "key.created", "later"]


async def test_an_export_that_was_down_gets_everything_even_from_a_later_process(log, open_log, tmp_path, monkeypatch):
    monkeypatch.setattr(chain, "BATCH_ENTRIES", 4)
    await log.write(3)
    (tmp_path / "archive").rename(tmp_path / "unmounted")
    for _ in range(3):
        await log.write(9)
    assert (metrics(log)["export_failed_total archive"], metrics(log)["audit_waiting"]) == (3, 0)

    (tmp_path / "unmounted").rename(tmp_path / "archive")
    await open_log(anchored()).audit.flush()
    await log.write(1)  # it finds its work done
    assert exported_entries(tmp_path / "archive") == list(range(1, 32))
    assert len(list(tmp_path.glob("archive/audit/checkpoints/*"))) == 5
    assert (metrics(log)["export_failed_total archive"], metrics(log)["audit_anchor_diverged"]) == (3, 0)


@pytest.mark.parametrize(("alter", "anchors"), [(lambda lines: lines, 1), (lambda lines: lines[:-5], 0)])
async def test_entries_that_are_already_there_count_only_if_they_are_the_same(log, open_log, tmp_path, alter, anchors):
    await log.write(3)
    [checkpoint], [entries] = (tmp_path.glob(f"archive/audit/{name}/*") for name in ("checkpoints", "entries"))
    repacked = gzip.compress(alter(gzip.decompress(entries.read_bytes())), compresslevel=1)
    checkpoint.unlink()
    entries.unlink()
    entries.write_bytes(repacked)
    await open_log(anchored()).audit.flush()
    assert checkpoint.exists() == anchors


async def test_a_new_place_for_the_anchor_gets_the_whole_log(log, tmp_path):
    await log.write(3)
    log.configure(anchored(export=ARCHIVE.replace("}", 'prefix = "second/"\n}')))
    await log.write(1)
    assert exported_entries(tmp_path / "archive/second") == [1, 2, 3, 4]


async def test_a_running_gateway_notices_that_the_log_went_back(log):
    await log.write(2)
    await log.write(2)
    log.tamper(cut_after(2))
    await log.write(1)
    assert metrics(log)["audit_anchor_diverged"] == 1


async def test_the_timers_sign_raise_one_alarm_for_a_lagging_anchor_and_recover(open_log, nursery, tmp_path, caplog):
    log = open_log(anchored('checkpoint_interval = "10ms"'))
    (tmp_path / "archive").rmdir()
    await nursery.start(log.audit.run)
    await until(lambda: "anchor_max_lag" in caplog.text)
    failures = log.audit.failures["anchor"]
    await until(lambda: log.audit.failures["anchor"] > failures + 2)
    assert (metrics(log)["audit_anchor_lagging"], caplog.text.count("anchor_max_lag")) == (1, 1)

    (tmp_path / "archive").mkdir()
    await until(lambda: log.audit.anchoring.newest and not log.audit.anchor_lags)
    assert [entry.action for entry in await log.entries()] == ["audit.anchor_lag"]
    assert metrics(log)["audit_anchor_age_seconds"] >= 0


async def test_an_idle_log_asks_the_store_one_thing_in_each_interval(open_log, nursery, autojump_clock):
    log, calls = open_log(), []

    async def count(work, timeout):
        calls.append(trio.current_time())

    log.database.run = count
    await nursery.start(log.audit.run)
    await trio.sleep(901)
    assert calls == [300, 600, 900]
