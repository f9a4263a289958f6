import asyncio
import hashlib
import json
import random
import shutil
from contextlib import suppress

import aiohttp
import h11
import httpx
import pytest
import trio

from tests.support.gateways import read_until
from tests.support.lifetimes import until

GET = b"GET / HTTP/1.1\r\nHost: x\r\n"
POST = b"POST / HTTP/1.1\r\nHost: x\r\n"
CHUNKED = POST + b"Transfer-Encoding: chunked\r\n\r\n"
LAST = b"GET /last HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n"
BIG = random.Random(0).randbytes(3_000_000)

SOUND = {
    "query and escapes": b"GET /a%20b/%C3%A9?x=%2F&y=? HTTP/1.1\r\nHost: x\r\n\r\n",
    "repeated headers and spaces": GET + b"X-A: 1\r\nx-a:2 \t\r\nX-Empty:\r\n\r\n",
    "a body": POST + b"Content-Length: 5\r\n\r\nhello",
    "no body": POST + b"\r\n",
    "chunks": CHUNKED + b"2\r\nhe\r\n3;note=1\r\nllo\r\n0\r\n\r\n",
    "trailers": CHUNKED + b"1\r\na\r\n0\r\nX-Trailer: 1\r\n\r\n",
    "a streamed answer": b"GET /pieces HTTP/1.1\r\nHost: x\r\n\r\n",
    "an answer with no body": b"GET /empty HTTP/1.1\r\nHost: x\r\n\r\n",
    "HEAD": b"HEAD /pieces HTTP/1.1\r\nHost: x\r\n\r\n",
    "an unknown upgrade": POST + b"Connection: upgrade\r\nUpgrade: other\r\nContent-Length: 2\r\n\r\nhi",
}
AMBIGUOUS = {
    "length and chunks": POST + b"Content-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
    "two lengths": POST + b"Content-Length: 1\r\nContent-Length: 2\r\n\r\nab",
    "a signed length": POST + b"Content-Length: +2\r\n\r\nab",
    "a huge length": POST + b"Content-Length: 99999999999999999999999\r\n\r\n",
    "another coding": POST + b"Transfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n",
    "a coding that is not chunked": POST + b"Transfer-Encoding: identity\r\n\r\n",
    "two codings": POST + b"Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
    "chunks in HTTP/1.0": b"POST / HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
    "a bad chunk size": CHUNKED + b"0x2\r\nab\r\n0\r\n\r\n",
    "a chunk that runs over": CHUNKED + b"1\r\nab\r\n0\r\n\r\n",
    "a bare LF in chunks": CHUNKED + b"1\na\n0\n\n",
    "a space before the colon": POST + b"Content-Length : 2\r\n\r\nab",
    "a folded header": GET + b"X-A: 1\r\n 2\r\n\r\n",
    "a bare CR": GET + b"X-A: 1\rX-B: 2\r\n\r\n",
    "a NUL": GET + b"X-A: \0\r\n\r\n",
    "no host": b"GET / HTTP/1.1\r\n\r\n",
    "two hosts": GET + b"Host: y\r\n\r\n",
    "TLS": b"\x16\x03\x01\x02\x00\x01\x00\x01\xfc\x03\x03",
}


async def exchange(port, *pieces):
    """All that the server sends until it closes."""
    received = b""
    async with await trio.open_tcp_stream("127.0.0.1", port) as stream:
        with trio.fail_after(30), suppress(trio.BrokenResourceError):
            for piece in pieces:
                await stream.send_all(piece)
                await trio.sleep(0.001 * (len(pieces) > 1))
            async for data in stream:
                received += data
    return received


def answers(received, first_method="GET"):
    """Statuses and bodies, as h11 reads them."""
    reader, found = h11.Connection(h11.CLIENT), []
    reader.receive_data(received)
    reader.receive_data(b"")
    while reader.trailing_data[0]:
        reader.send(h11.Request(method="GET" if found else first_method, target="/", headers=[("host", "x")]))
        reader.send(h11.EndOfMessage())
        status, body = reader.next_event().status_code, b""
        while isinstance(event := reader.next_event(), h11.Data):
            body += event.data
        found.append((status, body))
        with suppress(h11.LocalProtocolError):
            reader.start_next_cycle()
    return found


@pytest.mark.parametrize("name", SOUND)
async def test_answers_as_hypercorn_does_however_the_bytes_are_cut(ours, oracle, name):
    sent = SOUND[name] + LAST
    method = sent.split()[0]
    expected = answers(await exchange(oracle.port, sent), method)
    assert expected[0][0] in (200, 204)
    assert answers(await exchange(ours.port, sent), method) == expected
    assert answers(await exchange(ours.port, *(bytes([byte]) for byte in sent)), method) == expected


@pytest.mark.parametrize("warm", [b"", GET + b"\r\n"], ids=["first", "second"])
@pytest.mark.parametrize("name", AMBIGUOUS)
async def test_refuses_ambiguous_framing_and_reads_nothing_after_it(ours, name, warm):
    statuses = [status for status, _ in answers(await exchange(ours.port, warm + AMBIGUOUS[name] + LAST))]
    assert statuses == [200] * bool(warm) + [400]


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (GET + b"X-A: " + b"a" * 70_000 + b"\r\n\r\n", 431),
        (GET + b"X-A: " + b"a" * 500_000, 431),
        (GET + b"X-A: 1\r\n" * 10_000 + b"\r\n", 431),
        (CHUNKED + b"0\r\nX-A: " + b"a" * 900_000, 431),
        (b"CONNECT example.org:443 HTTP/1.1\r\nHost: x\r\n\r\n", 405),
        (b"GET / HTTP/2.0\r\nHost: x\r\n\r\n", 505),
    ],
    ids=["long header", "endless header", "many headers", "endless trailer", "CONNECT", "version"],
)
async def test_refuses_what_it_does_not_serve(ours, sent, status):
    assert [status for status, _ in answers(await exchange(ours.port, sent))] == [status]


async def test_an_answer_in_http_1_0_ends_with_its_connection(ours):
    received = await exchange(ours.port, b"GET /pieces HTTP/1.0\r\nConnection: keep-alive\r\n\r\n")
    assert received.endswith(b"connection: close\r\n\r\none two three")


async def test_takes_an_absolute_target(ours):
    [(_, body)] = answers(await exchange(ours.port, LAST.replace(b"/last", b"http://x/last?a=1")))
    assert (json.loads(body)["path"], json.loads(body)["query"]) == ("/last", "a=1")


async def test_says_continue_only_when_the_body_is_wanted(ours):
    expecting = b" HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n"
    async with await trio.open_tcp_stream("127.0.0.1", ours.port) as stream:
        await stream.send_all(b"POST /" + expecting)
        assert await stream.receive_some() == b"HTTP/1.1 100 Continue\r\n\r\n"
        await stream.send_all(b"hi")
        await read_until(stream, hashlib.sha256(b"hi").hexdigest().encode())
    refused = await exchange(ours.port, b"PUT /" + expecting)
    assert refused.startswith(b"HTTP/1.1 405")
    assert b"connection: close" in refused


@pytest.mark.parametrize("path", [b"/crash", b"/split"])
async def test_a_faulty_app_gives_500_and_no_forged_header(ours, path):
    received = await exchange(ours.port, LAST.replace(b"/last", path))
    assert received.startswith(b"HTTP/1.1 500")
    assert b"set-cookie" not in received


@pytest.mark.parametrize("start", [b"GET /", POST + b"Content-Length: 999999\r\n\r\n"], ids=["head", "body"])
async def test_a_trickling_client_is_cut_off(start_ours, start):
    ours = await start_ours(head_timeout=0.3, body_timeout=0.3)
    assert (await exchange(ours.port, start, *[b"a"] * 600)).startswith(b"HTTP/1.1 408")


async def test_an_idle_connection_is_closed(start_ours):
    ours = await start_ours(idle_timeout=0.1)
    assert len(answers(await exchange(ours.port, GET + b"\r\n"))) == 1


async def test_the_app_is_cancelled_when_its_client_leaves(ours):
    async with await trio.open_tcp_stream("127.0.0.1", ours.port) as stream:
        await stream.send_all(b"GET /forever?1000 HTTP/1.1\r\nHost: x\r\n\r\n")
        await until(lambda: ours.endless)
    await until(lambda: not ours.endless)


async def test_the_app_ends_when_its_client_stops_reading(start_ours):
    ours = await start_ours(write_timeout=0.3)
    async with await trio.open_tcp_stream("127.0.0.1", ours.port) as stream:
        await stream.send_all(b"GET /forever?0 HTTP/1.1\r\nHost: x\r\n\r\n")
        await until(lambda: ours.endless)
        await until(lambda: not ours.endless)


async def test_draining_closes_the_idle_and_lets_the_busy_finish(ours):
    async with (
        await trio.open_tcp_stream("127.0.0.1", ours.port) as idle,
        await trio.open_tcp_stream("127.0.0.1", ours.port) as busy,
    ):
        await idle.send_all(GET + b"\r\n")
        await read_until(idle, b"}")
        await busy.send_all(b"GET /held HTTP/1.1\r\nHost: x\r\n\r\n")
        await until(lambda: ours.endless)
        ours.server.drain()
        assert await idle.receive_some() == b""
        assert not ours.served.is_set()
        ours.release.set()
        assert b"connection: close" in await read_until(busy, b"done")
    await ours.served.wait()


async def with_httpx(url, certificates, folder):
    async with httpx.AsyncClient(verify=certificates.client, trust_env=False) as client:
        return (await client.post(url, content=BIG)).content, (await client.get(f"{url}/large")).content


async def with_aiohttp(url, certificates, folder):
    async def call():
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=certificates.client)) as session:
            with (folder / "body").open("rb") as file:
                echo = await (await session.post(url, data=file, chunked=True, expect100=True)).read()
            return echo, await (await session.get(f"{url}/large")).read()

    return await trio.to_thread.run_sync(lambda: asyncio.run(call()))


async def with_curl(url, certificates, folder):
    if not shutil.which("curl"):
        pytest.skip("curl is not installed")
    curl = ["curl", "-qsf", "--noproxy", "*", "--http2", "--cacert", certificates.authority]
    calls = [[*curl, "--data-binary", f"@{folder}/body", url], [*curl, f"{url}/large"]]
    return [(await trio.run_process(call, capture_stdout=True)).stdout for call in calls]


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize("client", [with_httpx, with_aiohttp, with_curl])
async def test_real_clients_send_and_fetch_large_bodies(start_ours, certificates, tmp_path, client, scheme):
    ours = await start_ours(tls=certificates.server if scheme == "https" else None)
    (tmp_path / "body").write_bytes(BIG)
    echo, large = await client(f"{scheme}://127.0.0.1:{ours.port}", certificates, tmp_path)
    assert (json.loads(echo)["body"], json.loads(echo)["scheme"]) == (hashlib.sha256(BIG).hexdigest(), scheme)
    assert large == bytes(range(256)) * 40_000


async def test_plain_text_or_silence_on_a_tls_port_ends_only_that_connection(start_ours, certificates):
    ours = await start_ours(tls=certificates.server, head_timeout=0.2)
    assert b"200" not in await exchange(ours.port, LAST)
    assert await exchange(ours.port) == b""
    async with httpx.AsyncClient(verify=certificates.client, trust_env=False) as client:
        assert (await client.get(f"https://127.0.0.1:{ours.port}/pieces")).text == "one two three"
