"""Engines that fail, hang or break off, and clients that leave or stop reading."""

import pytest
import trio

from llmflow.gateway import path, reply
from tests.support.captures import capture, events
from tests.support.gateways import error_code, read_until, tokens
from tests.support.lifetimes import until
from tests.support.processes import free_port
from tests.support.scripted import CLOSE, HANG, STREAM_HEAD, chunk, replay, whole
from tests.support.sites import site

STREAM = replay("chat_stream_continuous")
THREE_TOKENS = STREAM[:5]  # the head, the role, and three tokens
QUICK_HEALTH = 'health {\ninterval = "50ms"\ntimeout = "1s"\nstall_timeout = "200ms"\ncooldown = "200ms"\n}'


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "failure",
    [[CLOSE], [b"garbage\r\n"], [STREAM_HEAD, CLOSE], replay("error_queue_full"), replay("error_bad_key")],
    ids=["closed", "garbled", "cut after the head", "503", "401"],
)
async def test_a_failure_before_the_first_byte_is_retried_elsewhere_and_billed_once(
    start_engine, start_gateway, failure, stream
):
    name = "chat_stream_continuous" if stream else "chat"
    bad, good = await start_engine(failure), await start_engine(replay(name))
    gateway = await start_gateway(site(bad.url, good.url))
    response = await gateway.chat(stream=stream, stream_options={"include_usage": True, "continuous_usage_stats": True})
    assert (response.text, len(bad.seen)) == (capture(name).body, 1)
    [record] = await gateway.records()
    assert (tokens(record), record["instance"]) == (capture(name).usage, "e1")
    assert record["discarded_slot_us"] > 0


@pytest.mark.parametrize(
    ("failure", "expected"),
    [
        ([CLOSE], (502, "engine_disconnected")),
        (replay("error_bad_key"), (502, "engine_misconfigured")),
        (replay("error_engine_died_chat_plain"), (500, 500)),
        (None, (503, "model_unavailable")),
    ],
)
async def test_with_no_other_instance_the_client_is_told_and_not_billed(start_engine, start_gateway, failure, expected):
    url = (await start_engine(failure)).url if failure else f"http://127.0.0.1:{free_port()}"
    gateway = await start_gateway(site(url))
    assert error_code(await gateway.chat()) == expected
    [record] = await gateway.records()
    assert (record["status"], record["cost_nano"], record["slot_us"]) == (expected[0], 0, 0)
    assert not gateway.scheduler.running


@pytest.mark.parametrize(
    ("ending", "code"),
    [([CLOSE], "engine_disconnected"), ([chunk("")], "engine_disconnected"), ([HANG], "engine_timeout")],
)
async def test_a_broken_stream_ends_with_an_error_event_and_is_billed_what_was_delivered(
    start_engine, start_gateway, ending, code
):
    broken, other = await start_engine(THREE_TOKENS + ending), await start_engine()
    gateway = await start_gateway(site(broken.url, other.url, extra='limits { token_timeout = "500ms" }'))
    response = await gateway.chat(stream=True)
    assert events(response.text)[-1]["error"]["code"] == code
    assert response.text.endswith("data: [DONE]\n\n")
    [record] = await gateway.records()
    assert (tokens(record), record["estimated"], other.seen) == ((34, 0, 3), False, [])


async def test_an_engine_that_dies_in_a_stream_says_so_itself(start_engine, start_gateway):
    go, (head, *script) = trio.Event(), replay("error_engine_died_chat")
    gateway = await start_gateway(site((await start_engine([head + script[0], go, *script[1:]])).url))
    async with await gateway.open_chat(stream=True) as stream:
        await read_until(stream, b"assistant")
        go.set()
        assert b'data: {"error"' in await read_until(stream, b"[DONE]")
    [record] = await gateway.records()
    counted = events(capture("error_engine_died_chat").body)[-2]["usage"]
    assert (record["status"], record["completion_tokens"]) == (500, counted["completion_tokens"])


@pytest.mark.parametrize(
    ("limit", "stream", "code"),
    [("first_token_timeout", True, "engine_timeout"), ("max_request_duration", False, "request_too_long")],
)
async def test_deadlines_free_the_engine(start_engine, start_gateway, limit, stream, code):
    engine = await start_engine([HANG])
    gateway = await start_gateway(site(engine.url, extra=f'limits {{ {limit} = "300ms" }}'))
    assert error_code(await gateway.chat(stream=stream)) == (504, code)
    await until(lambda: engine.abandoned)


@pytest.mark.parametrize(
    "script", [[whole("x" * 900_000)], [STREAM_HEAD, chunk("x" * 900_000), HANG]], ids=["whole", "event"]
)
async def test_an_answer_over_the_limit_is_cut_off(start_engine, start_gateway, script):
    gateway = await start_gateway(
        site((await start_engine(script)).url, extra="limits { max_response_bytes = 500000 }")
    )
    assert "answer_too_large" in (await gateway.chat(stream=True)).text


async def test_a_slow_stream_gets_keep_alives_and_then_errors_as_events(start_engine, start_gateway, monkeypatch):
    for module in (path, reply):
        monkeypatch.setattr(module, "KEEP_ALIVE", 0.05)
    go = trio.Event()
    gateway = await start_gateway(site((await start_engine([go, *replay("error_max_tokens_too_large")])).url))
    async with await gateway.open_chat(stream=True) as stream:
        assert (await read_until(stream, b": keep-alive\n\n")).startswith(b"HTTP/1.1 200")
        go.set()
        assert b"data: " + capture("error_max_tokens_too_large").body.encode() in await read_until(stream, b"[DONE]")


async def test_a_pooled_connection_that_went_stale_is_replaced_unnoticed(start_engine, start_gateway):
    engine = await start_engine([*replay("chat"), CLOSE])
    gateway = await start_gateway(site(engine.url, extra="limits { retries = 0 }"))
    assert [(await gateway.chat()).status_code for _ in range(5)] == [200] * 5
    assert len(engine.seen) == len(await gateway.records()) == 5


async def test_an_instance_that_keeps_failing_cools_down(start_engine, start_gateway):
    bad, good = await start_engine(replay("error_queue_full")), await start_engine()
    gateway = await start_gateway(site(bad.url, good.url, extra='health { cooldown = "1h" }'))
    assert {(await gateway.chat()).status_code for _ in range(20)} == {200}
    assert len(bad.seen) == 3


async def test_an_unhealthy_instance_is_left_out_until_it_recovers(start_engine, start_gateway):
    sick, good = await start_engine(), await start_engine()
    sick.health = 503
    gateway = await start_gateway(site(sick.url, good.url, extra=QUICK_HEALTH))
    upstream = next(gateway.core.site.upstreams())
    await until(lambda: not upstream.available)
    for _ in range(4):
        await gateway.chat()
    assert not sick.seen
    sick.health = 200
    await until(lambda: upstream.available)
    await gateway.chat()
    assert sick.seen


@pytest.mark.parametrize("stream", [False, True])
async def test_an_instance_that_hangs_behind_a_healthy_front_loses_its_requests(start_simulator, start_gateway, stream):
    hung, good = await start_simulator(), await start_simulator()
    hung.hung = True
    gateway = await start_gateway(site(hung.url, good.url, extra=QUICK_HEALTH))
    response = await gateway.chat(stream=stream, max_tokens=5)
    assert (response.status_code, "error" in response.text) == (200, False)
    [record] = await gateway.records()
    upstream = next(gateway.core.site.upstreams())
    assert (record["instance"], record["completion_tokens"], upstream.available) == ("e1", 5, False)
    hung.hung = False
    await until(lambda: upstream.available)


async def test_a_long_answer_is_not_taken_for_a_hang(start_simulator, start_gateway):
    first, second = await start_simulator(slots=1), await start_simulator()
    gateway = await start_gateway(site(first.url, second.url, extra=QUICK_HEALTH))
    await gateway.chat(max_tokens=800)
    [record] = await gateway.records()
    assert (record["instance"], record["discarded_slot_us"]) == ("e0", 0)


async def test_a_client_that_leaves_a_stream_frees_the_engine_and_pays_for_what_ran(start_engine, start_gateway):
    engine = await start_engine([*THREE_TOKENS, HANG])
    gateway = await start_gateway(site(engine.url))
    third = events(capture("chat_stream_continuous").body)[3]["choices"][0]["delta"]["content"]
    async with await gateway.open_chat(stream=True) as stream:
        await read_until(stream, f'"{third}"'.encode())
    await until(lambda: engine.abandoned)
    [record] = await gateway.records()
    assert (record["status"], tokens(record), gateway.scheduler.running) == (499, (34, 0, 3), {})


async def test_a_client_that_leaves_a_whole_answer_is_billed_by_its_running_time(start_simulator, start_gateway):
    simulator = await start_simulator()
    gateway = await start_gateway(site(simulator.url))
    await gateway.chat(max_tokens=100)
    async with await gateway.open_chat(max_tokens=30_000):
        await until(lambda: simulator.engine.generation_tokens >= 200)
    await until(lambda: not simulator.engine.running)
    measured, cut = await gateway.records()
    assert (cut["status"], cut["estimated"]) == (499, True)
    assert cut["completion_tokens"] == pytest.approx(100 * cut["slot_us"] / measured["slot_us"], abs=1)


async def test_a_client_that_stops_reading_frees_its_slot_and_the_engine(start_engine, start_gateway):
    event = chunk('data: {"choices":[{"index":0,"delta":{"content":"%s"}}]}\n\n' % ("x" * 100_000))
    engine = await start_engine([STREAM_HEAD, *[event] * 5000])
    gateway = await start_gateway(site(engine.url, extra='limits { write_timeout = "300ms" }'))
    async with await gateway.open_chat(stream=True):
        await until(lambda: engine.seen)
        await until(lambda: not engine.answering)
        [record] = await gateway.records()
    assert (record["status"], gateway.scheduler.running) == (499, {})
    assert record["completion_tokens"] < 1000  # so the gateway did not buffer the rest


async def test_a_slow_reader_gets_the_whole_stream(start_engine, start_gateway):
    event = 'data: {"choices":[{"index":0,"delta":{"content":"%s"}}]}\n\n' % ("x" * 100_000)
    engine = await start_engine([STREAM_HEAD, *[chunk(event)] * 200, *STREAM[-2:]])
    gateway = await start_gateway(site(engine.url))
    async with await gateway.open_chat(stream=True) as stream:
        await until(lambda: any(one.meter for one in gateway.core.path.exchanges))
        await trio.sleep(0.3)
        letters = 0
        while b"[DONE]" not in (data := await stream.receive_some(1 << 20)):
            letters += data.count(b"x")
    assert letters + data.count(b"x") >= 200 * 100_000
    assert (await gateway.records())[0]["status"] == 200
