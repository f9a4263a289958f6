import errno
import os
from fractions import Fraction

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from llmflow.config.settings import Cost
from llmflow.dialects.dialect import Usage
from llmflow.ledger import ledger as ledger_module
from llmflow.ledger.ledger import Ledger
from llmflow.ledger.records import Prices
from llmflow.ledger.spool import Spool, decode_lines, encode_line
from tests.support.gateways import error_code
from tests.support.lifetimes import until
from tests.support.proxy import open_link
from tests.support.records import record
from tests.support.sites import site

COUNTS = "SELECT (SELECT count(*) FROM usage_records) AS records, sum(requests) AS rolled_up FROM usage_rollups"


async def stored(database):
    counts = await database.run(lambda connection: connection.execute(COUNTS).fetchone(), 30)
    assert counts["records"] == (counts["rolled_up"] or 0)
    return counts["records"]


@given(st.integers(0, 10**9), st.integers(0, 10**9), st.integers(0, 10**9))
def test_a_cost_is_exact_to_the_nearest_billionth(fresh, cached, completion):
    prices = Prices.from_settings(Cost(input_per_mtok=0.07, cached_per_mtok=0.0003, output_per_mtok=1.1))
    exact = (fresh * Fraction("0.07") + cached * Fraction("0.0003") + completion * Fraction("1.1")) * 1000
    assert abs(prices.cost(Usage(fresh + cached, cached, completion)) - exact) <= Fraction(1, 2)


def test_a_segment_that_was_cut_anywhere_keeps_its_whole_lines():
    data = encode_line(record()) + encode_line(record(person="Łukasz\n"))
    for length in range(len(data) + 1):
        contents = decode_lines(data[:length])
        assert (len(contents.payloads), contents.damaged_lines) == (data[:length].count(b"\n"), 0)


async def test_records_are_stored_once_however_often_they_are_shipped(database, tmp_path):
    ledger = Ledger(Spool(tmp_path), database, 1 << 30)
    records = [record(when) for when in ("2026-12-31T23:59:59", "2027-01-01T00:00") for _ in range(1500)]
    for _ in range(2):
        for one in records:
            ledger.write(one)
        await ledger.flush()
    assert (await stored(database), list(tmp_path.iterdir()), ledger.spooled, ledger.spooled_bytes) == (3000, [], 0, 0)


async def test_an_open_segment_is_left_to_its_writer_and_an_orphan_is_taken_over(database, tmp_path):
    writer, other = Spool(tmp_path), Ledger(Spool(tmp_path), database, 1 << 30)
    writer.append(encode_line(record()))
    await other.flush()
    assert await stored(database) == 0
    writer.seal()
    await other.flush()
    assert (await stored(database), other.replayed) == (1, 1)


async def test_damage_is_set_aside_and_the_rest_is_stored(database, tmp_path):
    lines = [encode_line(record()) for _ in range(3)]
    (tmp_path / "1.spool1").write_bytes(lines[0] + lines[1].replace(b"100", b"900") + lines[2])
    (tmp_path / "2.spool1").write_bytes(encode_line(record(status=1 << 40)))
    (tmp_path / "3.spool1").write_bytes(encode_line(record()))
    ledger = Ledger(Spool(tmp_path), database, 1 << 30)
    await ledger.flush()
    assert (await stored(database), ledger.damaged) == (3, 2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1.corrupt", "2.corrupt"]


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(ledger_module, "INTERVAL", 0.02)


@pytest.mark.parametrize("fault", ["down", "hung", "mute"])
async def test_every_answer_given_while_postgresql_fails_is_stored_once(
    quick, start_engine, start_gateway, lifetimes, dsn, database, monkeypatch, fault
):
    link = await lifetimes.enter(open_link(dsn))
    gateway = await start_gateway(site((await start_engine()).url), link.dsn)
    answers = [await gateway.chat()]
    with monkeypatch.context() as patch:
        patch.setattr(ledger_module, "SHIP_TIMEOUT", 0.3)
        link.state = fault
        with trio.fail_after(30):
            while gateway.core.ledger.store_reachable or len(answers) < 50:
                answers.append(await gateway.chat())
        assert (await gateway.client.get("/healthz")).status_code == 200
        link.state = "up"
    await until(lambda: gateway.core.ledger.store_reachable and not gateway.core.ledger.spooled)
    assert {answer.status_code for answer in answers} == {200}
    assert await stored(database) == len(answers)


async def test_a_full_spool_refuses_new_work_until_it_is_shipped(quick, start_engine, start_gateway, lifetimes, dsn):
    link = await lifetimes.enter(open_link(dsn))
    store = 'store {\ndsn_file = "dsn"\nspool_max_bytes = 4096\n}'
    gateway = await start_gateway(site((await start_engine()).url, extra=store), link.dsn)
    answers = [await gateway.chat()]
    link.state = "down"
    answers += [await gateway.chat() for _ in range(20)]
    assert error_code(answers[-1]) == (503, "accounting_unavailable")
    assert (await gateway.client.get("/healthz")).status_code == 503
    link.state = "up"
    await until(lambda: not gateway.core.ledger.full)
    answers.append(await gateway.chat())
    assert len(await gateway.records()) == sum(answer.status_code == 200 for answer in answers) > 5


async def test_a_full_disk_loses_nothing(quick, start_engine, start_gateway, monkeypatch):
    gateway = await start_gateway(site((await start_engine()).url))
    write = os.write

    def write_half(descriptor, data):
        if b'"series"' not in data:
            return write(descriptor, data)
        write(descriptor, data[:100])
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", write_half)
        assert (await gateway.chat()).status_code == 200
        assert error_code(await gateway.chat()) == (503, "accounting_unavailable")
        assert len(await gateway.records()) == 1
    await until(lambda: not gateway.core.ledger.full)
    await gateway.chat()
    assert (len(await gateway.records()), gateway.core.ledger.damaged) == (2, 0)
