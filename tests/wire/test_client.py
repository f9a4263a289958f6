import math
import ssl

import pytest
import trio

from llmflow.wire.client import MAX_IDLE, ConnectionPool, Stale
from llmflow.wire.watch import Watch
from tests.support.lifetimes import until
from tests.support.scripted import CLOSE, HANG, STREAM_HEAD, chunk, whole


@pytest.fixture
async def connect(nursery, start_engine, certificates):
    watch, opened = Watch(), []
    nursery.start_soon(watch.run)

    async def connect(*scripts, tls=False):
        engine = await start_engine(*scripts, tls=certificates.server if tls else None)
        pool = ConnectionPool(engine.url, watch, certificates.client)
        opened.append(await pool.connect(30))
        return engine, pool, opened[-1]

    connect.watch = watch
    yield connect
    for connection in opened:
        connection.close()


async def post(connection, body=b"{}"):
    connection.send(b"POST / HTTP/1.1\r\ncontent-length: %d\r\n\r\n" % len(body), body)
    await connection.flush(30)


async def by_reading(connection, deadline=math.inf):
    body = b""
    while not connection.complete:
        body += await connection.read(deadline)
    return body


async def by_pumping(connection, deadline=math.inf):
    pieces = []
    await connection.pump(lambda data, now: pieces.append(data) or not connection.complete, deadline)
    return b"".join(pieces)


both_ways = pytest.mark.parametrize("read", [by_reading, by_pumping])


@both_ways
@pytest.mark.parametrize("tls", [False, True])
@pytest.mark.parametrize(
    ("script", "reusable"),
    [
        ([whole("ab" * 500_000)], True),
        ([STREAM_HEAD, *[chunk("ab" * 500)] * 1000, chunk("")], True),
        ([b"HTTP/1.1 100 Continue\r\n\r\n", whole("ab" * 500_000)], True),
        ([b"HTTP/1.1 200 OK\r\n\r\n", b"ab" * 500_000, CLOSE], False),
    ],
    ids=["sized", "chunked", "after 100", "until closed"],
)
async def test_reads_each_framing(connect, read, tls, script, reusable):
    engine, _, connection = await connect(script, tls=tls)
    await post(connection, b"x" * 2_000_000)
    assert await read(connection) == b"ab" * 500_000
    assert (connection.status, connection.reusable, len(engine.seen[0].raw)) == (200, reusable, 2_000_000)


@both_ways
@pytest.mark.parametrize("start", [b"", whole("abc")[:-1], STREAM_HEAD + chunk("a"), b"SSH-2.0\r\n"])
async def test_a_cut_or_garbled_answer_is_an_error(connect, read, start):
    _, _, connection = await connect([start, CLOSE])
    await post(connection)
    with pytest.raises(ConnectionError) as raised:
        await read(connection)
    assert not isinstance(raised.value, Stale)


@both_ways
async def test_a_read_that_timed_out_can_be_tried_again(connect, read):
    go = trio.Event()
    _, _, connection = await connect([go, whole("late")])
    await post(connection)
    with pytest.raises(TimeoutError):
        await read(connection, trio.current_time())
    go.set()
    assert await read(connection) == b"late"


@both_ways
async def test_another_task_can_close_it_and_the_server_notices(connect, nursery, read):
    engine, _, connection = await connect([HANG])
    await post(connection)

    async def close():
        await until(lambda: engine.answering)
        connection.close()

    nursery.start_soon(close)
    with pytest.raises(ConnectionAbortedError):
        await read(connection)
    await until(lambda: engine.abandoned)


async def test_a_reused_connection_that_the_server_closed_is_stale(connect):
    _, pool, connection = await connect([whole("a"), CLOSE])
    await post(connection)
    await by_reading(connection)
    pool.give_back(connection, 0)
    assert pool.reuse(MAX_IDLE) is None
    assert pool.reuse(MAX_IDLE - 0.1) is connection
    with pytest.raises(Stale):  # noqa: PT012
        await post(connection)
        await by_reading(connection)


async def test_an_untrusted_certificate_is_refused(connect):
    engine, _, _ = await connect(tls=True)
    with pytest.raises(ssl.SSLCertVerificationError):
        await ConnectionPool(engine.url, connect.watch).connect(30)
