import json
import re
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial

import psycopg
import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from llmflow.audit import chain
from llmflow.audit.events import MAX_VALUE_BYTES, Event, escaped


async def append(log, *events):
    await log.database.run(partial(chain.append, events), 30)


async def test_an_entry_reads_back_as_it_was_written(log):
    fields = {"actor": "zoë", "roles": ("org_admin",), "target": "/admin/keys", "status": 201, "address": "::1"}
    fields |= {"request_id": "r1", "before": [], "after": {"rpm": 0, "path": "a\\b\n"}, "request": False}
    await append(log, Event("admin", "POST /admin/keys", **fields))
    [entry] = await log.entries()
    assert {name: getattr(entry, name) for name in fields} == fields
    assert entry.seq == 1
    assert entry.time <= datetime.now(UTC)


async def test_a_change_that_fails_leaves_no_entry_and_no_gap(log):
    def change(connection):
        chain.append([Event("admin", "undone")], connection)
        raise LookupError

    with pytest.raises(LookupError):
        await log.database.run(change, 30)
    await append(log, Event("admin", "done"))
    assert [(entry.seq, entry.action) for entry in await log.entries()] == [(1, "done")]


async def test_replicas_write_one_chain(open_log):
    replicas = [open_log(), open_log()]
    async with trio.open_nursery() as nursery:
        for replica in replicas * 20:
            nursery.start_soon(append, replica, Event("admin", "a"), Event("admin", "b"))
    await replicas[0].audit.flush()
    assert [entry.action for entry in await replicas[1].entries()] == ["a", "b"] * 40
    assert await replicas[1].problems() == []


async def test_anything_can_be_stored_and_found(log):
    text, deep = "nul\0 half\ud800 \\u0000", []
    for _ in range(5000):
        deep = [deep]
    odd = {text: [text, float("nan"), 10**5000, Decimal("1.5"), b"\xff", datetime(2027, 1, 1, tzinfo=UTC)], 7: object()}
    await append(log, Event("auth", text, text, (text,), "x" * 10**6, before=odd, after=deep, request="y" * 10**6))
    await log.audit.flush()
    [entry] = await log.database.run(partial(chain.read_entries, 1, 5, matching={"actor": text}), 30)
    assert entry.actor == r"nul\u0000 half\ud800 \u005cu0000"
    assert entry.before[entry.actor][3:] == ["1.5", "/w==", "2027-01-01T00:00:00Z"]
    assert (entry.request["cut"], entry.request["bytes"], entry.target[-2:]) == (True, 10**6 + 2, "x…")
    assert len(json.dumps(entry.after)) < 100
    assert await log.problems() == []


@given(st.lists(st.sampled_from(["\\", "u", "0000", "005c", "\0", "\udfff", "é"])).map("".join))
def test_escaping_can_be_undone(text):
    assert re.sub(r"\\u([0-9a-f]{4})", lambda found: chr(int(found[1], 16)), escaped(text)) == text


async def test_a_batch_of_large_entries_is_bounded_in_bytes(log):
    await append(log, *[Event("tool", "call", request="x" * (MAX_VALUE_BYTES - 2))] * 40)
    rows = await log.database.run(partial(chain.read_batch, 0, 40), 30)
    assert len(rows) == chain.BATCH_BYTES // MAX_VALUE_BYTES


@pytest.mark.parametrize("table", ["audit_entries", "audit_checkpoints"])
@pytest.mark.parametrize("statement", ["UPDATE {} SET seq = 1", "DELETE FROM {}", "TRUNCATE {}"])
def test_the_tables_refuse_changes(dsn, table, statement):
    with psycopg.connect(dsn) as connection, pytest.raises(psycopg.Error, match="append-only"):
        connection.execute(statement.format(table))


async def test_a_damaged_entry_does_not_hide_the_others(log):
    await log.write(2)
    log.tamper("UPDATE audit_entries SET entry = '[]' WHERE seq = 1")
    assert [entry.action for entry in await log.entries()] == ["audit.unreadable", "key.created"]
