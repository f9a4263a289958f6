"""Fair share through the running gateway. The engines here finish only when a test lets them."""

from contextlib import AsyncExitStack

import pytest
import trio

from tests.support.gateways import error_code, read_until
from tests.support.lifetimes import until
from tests.support.scripted import HANG, replay
from tests.support.sites import ACCOUNTS, site

ENDLESS = 30_000


async def test_an_owner_is_served_in_a_flood_and_every_borrower_gets_one_answer_and_one_bill(
    start_simulator, start_gateway
):
    simulator = await start_simulator(slots=16)
    gateway = await start_gateway(site(simulator.url, capacity=16, upstream="gpus = 1"))
    owner, answers = await gateway.new_key("b-chem"), []

    async def borrow():
        answers.append(await gateway.chat(max_tokens=100))

    simulator.hung = True
    async with trio.open_nursery() as nursery:
        for _ in range(40):
            nursery.start_soon(borrow)
        await until(lambda: len(gateway.scheduler.waiting) == 24 and len(simulator.engine.waiting) == 16)
        async with await gateway.open_chat(owner, stream=True, max_tokens=1) as stream:
            await until(lambda: len(gateway.scheduler.waiting) == 25)
            await until(lambda: sorted(one.max_tokens for one in simulator.engine.waiting) == [1] + [100] * 15)
            simulator.hung = False
            first = await read_until(stream, b"[DONE]")
    assert b"x-llmflow-borrowed: false\r\nx-llmflow-wait-ms: 0\r\n" in first
    assert [answer.json()["usage"]["completion_tokens"] for answer in answers] == [100] * 40
    assert {answer.headers["x-llmflow-borrowed"] for answer in answers} == {"true", "false"}
    borrowers = [record for record in await gateway.records() if record["org"] == "a"]
    assert [record["completion_tokens"] for record in borrowers] == [100] * 40
    [reclaimed] = [record for record in borrowers if record["reclaims"]]
    assert min(reclaimed[name] for name in ("discarded_slot_us", "discarded_gpu_us", "wait_us")) > 0
    assert reclaimed["slot_us"] + reclaimed["discarded_slot_us"] + reclaimed["wait_us"] <= reclaimed["latency_us"]


async def test_a_delivering_stream_is_never_cut_and_the_owner_uses_the_headroom(start_simulator, start_gateway):
    simulator = await start_simulator(slots=8, step=0.01)
    gateway = await start_gateway(site(simulator.url, capacity=8))
    async with AsyncExitStack() as stack:
        for _ in range(12):
            await stack.enter_async_context(await gateway.open_chat(stream=True, max_tokens=ENDLESS))
        scheduler = gateway.scheduler
        await until(lambda: len(scheduler.waiting) == 5 and all(one.committed for one in scheduler.running))
        flood = set(simulator.engine.running)
        response = await gateway.chat(await gateway.new_key("b-chem"), stream=True, max_tokens=2)
        assert response.headers["x-llmflow-wait-ms"] == "0"
        assert set(simulator.engine.running) == flood


async def test_a_stream_that_has_only_its_head_is_reclaimed_unnoticed(start_engine, start_gateway):
    stream = replay("chat_stream_continuous")
    engine = await start_engine([stream[0], HANG], replay("chat"), stream)
    gateway = await start_gateway(site(engine.url, capacity=1))
    async with await gateway.open_chat(await gateway.new_key("b-chem"), stream=True) as borrower:
        await read_until(borrower, b"200 OK")
        assert (await gateway.chat()).status_code == 200
        rest = await read_until(borrower, b"[DONE]")
    assert (rest.count(b"assistant"), b"HTTP/1.1" in rest, b"error" in rest, engine.abandoned) == (1, False, False, 1)
    assert [record["reclaims"] for record in await gateway.records()] == [0, 1]


async def test_a_waiter_that_leaves_is_removed_and_not_billed(start_engine, start_gateway):
    engine = await start_engine([HANG])
    gateway = await start_gateway(site(engine.url, capacity=1))
    async with await gateway.open_chat():
        await until(lambda: engine.seen)
        async with await gateway.open_chat():
            await until(lambda: gateway.scheduler.waiting)
        await until(lambda: not gateway.scheduler.waiting)
    waiter, _ = await gateway.records()
    assert (waiter["status"], waiter["instance"], waiter["cost_nano"], len(engine.seen)) == (499, None, 0, 1)
    assert waiter["wait_us"] > 0


@pytest.mark.parametrize(("limit", "asked"), [("interactive_wait", "interactive"), ("batch_wait", "batch")])
async def test_each_class_has_its_own_time_in_the_queue(start_engine, start_gateway, limit, asked):
    engine = await start_engine([HANG])
    gateway = await start_gateway(site(engine.url, capacity=1, extra=f'fairshare {{ {limit} = "100ms" }}'))
    async with await gateway.open_chat():
        await until(lambda: engine.seen)
        response = await gateway.chat(headers={"x-llmflow-class": asked})
    assert (error_code(response), response.headers["retry-after"]) == ((429, "queue_timeout"), "30")


@pytest.mark.parametrize(
    ("model_class", "key_class", "asked", "expected"),
    [
        ("interactive", "interactive", "interactive", "interactive"),
        ("interactive", "interactive", "Batch", "batch"),
        ("interactive", "batch", "interactive", "batch"),
        ("batch", "interactive", "interactive", "batch"),
    ],
)
async def test_a_client_may_lower_its_class_and_never_raise_it(
    start_engine, start_gateway, model_class, key_class, asked, expected
):
    engine = await start_engine()
    gateway = await start_gateway(site(engine.url, settings=f'class = "{model_class}"'))
    key = await gateway.new_key("a-nlp", **{"class": key_class})
    await gateway.chat(key, {"x-llmflow-class": asked})
    assert error_code(await gateway.chat(key, {"x-llmflow-class": "urgent"})) == (400, "invalid_class")
    [record] = await gateway.records()
    assert (record["class"], engine.seen[0].body["priority"]) == (expected, int(expected == "batch"))


async def test_a_pool_may_have_shares_of_its_own_and_shut_out_the_rest(start_engine, start_gateway):
    pool = '{\ncapacity = 8\nshares = { b = 1 }\nborrow = "shareholders"\n}'
    gateway = await start_gateway(site((await start_engine()).url).replace("{ capacity = 64 }", pool))
    assert error_code(await gateway.chat()) == (403, "no_share")
    assert (await gateway.chat(await gateway.new_key("b-chem"))).headers["x-llmflow-borrowed"] == "false"


async def test_auto_capacity_moves_the_queue_from_the_engine_to_the_gateway(start_simulator, start_gateway):
    simulator = await start_simulator(slots=4)
    gateway = await start_gateway(site(simulator.url, capacity='"auto"', extra='health { interval = "20ms" }'))
    async with AsyncExitStack() as stack:
        for _ in range(12):
            await stack.enter_async_context(await gateway.open_chat(max_tokens=ENDLESS))
        await until(lambda: gateway.scheduler.capacity == 4)
        await stack.enter_async_context(await gateway.open_chat(max_tokens=ENDLESS))
        await until(lambda: gateway.scheduler.waiting)
        assert (await gateway.chat(await gateway.new_key("b-chem"), max_tokens=1)).status_code == 200


async def test_a_conversation_stays_on_the_instance_that_has_it_cached(start_simulator, start_gateway):
    gateway = await start_gateway(site(*[(await start_simulator()).url for _ in range(4)]))
    conversations = [[{"role": "system", "content": f"Paper {number}. " * 200}] for number in range(3)]
    for _ in range(4):
        for messages in conversations:
            messages.append({"role": "user", "content": "And then? " * 30})
            await gateway.chat(messages=messages, max_tokens=1)
    records = await gateway.records()
    assert [record["instance"] for record in records] == ["e0", "e1", "e2"] * 4
    assert all(record["cached_tokens"] > 0.7 * record["prompt_tokens"] for record in records[3:])


async def test_decayed_usage_survives_a_restart_and_a_reload(start_simulator, start_gateway, lifetimes):
    async def usage(gateway):
        [pool] = (await gateway.admin("GET", "/admin/fairshare")).json()["pools"]
        return {(row["account"], row["user"]): row["usage"] for row in pool["accounts"] if row["usage"]}

    configuration = site((await start_simulator()).url)
    gateway = await start_gateway(configuration)
    await gateway.chat(max_tokens=50)
    before = await usage(gateway)
    assert before.keys() == {("a", None), ("a-nlp", None), ("a-nlp", "alice")}
    gateway.reload(configuration)
    assert await usage(gateway) == pytest.approx(before, rel=0.01)
    await lifetimes.close(gateway)
    assert await usage(await start_gateway(configuration)) == pytest.approx(before, rel=0.01)


async def test_a_reload_keeps_running_and_waiting_requests_and_applies_to_them(start_engine, start_gateway):
    go = trio.Event()
    old, new = await start_engine([go, *replay("chat")]), await start_engine()
    gateway = await start_gateway(site(old.url, capacity=1))
    async with await gateway.open_chat() as running:
        await until(lambda: old.seen)
        async with await gateway.open_chat() as waiting:
            await until(lambda: gateway.scheduler.waiting)
            gateway.reload(site(new.url, capacity=2))
            await read_until(waiting, b"choices")
        go.set()
        await read_until(running, b"choices")
    assert [record["status"] for record in await gateway.records()] == [200, 200]
    assert (len(old.seen), len(new.seen), gateway.scheduler.running) == (1, 1, {})


async def test_a_reload_may_remove_a_model_or_an_account_that_is_in_use(start_engine, start_gateway):
    go = trio.Event()
    engine = await start_engine([go, *replay("chat")])
    gateway = await start_gateway(site(engine.url, capacity=1))
    async with await gateway.open_chat() as running, await gateway.open_chat() as waiting:
        await until(lambda: gateway.scheduler.waiting)
        gateway.reload(site(engine.url, name="other", accounts=ACCOUNTS.replace("a-nlp", "a-renamed")))
        go.set()
        for stream in (running, waiting):
            await read_until(stream, b"choices")
    assert error_code(await gateway.chat(model="other")) == (403, "account_removed")
    assert [record["team"] for record in await gateway.records()] == ["a-nlp"] * 2


async def test_draining_lets_requests_finish_and_then_turns_the_rest_away(start_engine, start_gateway, nursery):
    go = trio.Event()
    engine = await start_engine([go, *replay("chat")], [HANG])
    gateway = await start_gateway(site(engine.url, capacity=1))
    async with await gateway.open_chat() as first:
        await until(lambda: engine.seen)
        async with await gateway.open_chat() as second, await gateway.open_chat() as third:
            await until(lambda: len(gateway.scheduler.waiting) == 2)
            nursery.start_soon(gateway.app.drain, 3600)
            go.set()
            await read_until(first, b"choices")
            assert (await gateway.admin("GET", "/healthz")).json() == {"status": "draining"}
            nursery.start_soon(gateway.app.drain, 0)
            for stream in (second, third):
                assert (await read_until(stream, b"shutting_down")).startswith(b"HTTP/1.1 503")
    records = await gateway.records()
    assert [(record["status"], record["cost_nano"] > 0) for record in records] == [(200, True), *[(503, False)] * 2]


async def test_an_owner_finds_a_connection_open_while_its_slots_are_lent(start_engine, start_gateway, monkeypatch):
    engine = await start_engine([HANG], replay("chat"))
    gateway = await start_gateway(site(engine.url, capacity=1))
    [upstream], borrower = gateway.core.site.upstreams(), await gateway.new_key("b-chem")
    async with await gateway.open_chat(borrower), await gateway.open_chat(borrower):
        await until(lambda: engine.seen and upstream.connections._idle)
        monkeypatch.setattr("llmflow.gateway.relay._connect", lambda *_: trio.sleep_forever())
        assert (await gateway.chat()).status_code == 200


async def test_an_owners_time_in_a_full_engines_queue_is_waiting_and_not_use(start_simulator, start_gateway):
    simulator = await start_simulator(slots=1, step=0.01)
    gateway = await start_gateway(site(simulator.url, capacity=1, extra='health { interval = "20ms" }'))
    borrower = await gateway.open_chat(await gateway.new_key("b-chem"), stream=True, max_tokens=ENDLESS)
    await read_until(borrower, b"content")
    await until(lambda: all(ticket.committed for ticket in gateway.scheduler.running))
    async with await gateway.open_chat(max_tokens=1) as owner:
        await until(lambda: any(ticket.waited > 0.3 for ticket in gateway.scheduler.running))
        await borrower.aclose()
        await read_until(owner, b"choices")
    [record] = [record for record in await gateway.records() if record["org"] == "a"]
    assert 300_000 < record["wait_us"] <= record["latency_us"] - record["slot_us"] + 2
