import json
import re

import httpx
import pytest

from llmflow.gateway.engine_metrics import parse_engine_metrics
from llmflow.simulator.engine import Engine, Generation
from tests.support.captures import capture, events


def shape(value):
    """The names, in order, at every depth. vLLM may stop where the simulator runs on, so text is left out."""
    if isinstance(value, dict):
        return [(name, shape(inner)) for name, inner in value.items()]
    return [shape(value[0])] if isinstance(value, list) and value else None


@pytest.fixture
async def call(start_simulator, lifetimes):
    simulator = await start_simulator(model="smol", max_model_len=1024, key="lab-key")
    headers = {"authorization": "Bearer lab-key"}
    return await lifetimes.enter(httpx.AsyncClient(base_url=simulator.url, headers=headers, trust_env=False))


@pytest.mark.parametrize(
    "name",
    [
        "chat",
        "chat_n2",
        "completions_list",
        "completions_token_ids",
        "error_unknown_model",
        "error_max_tokens_too_large",
    ],
)
async def test_a_whole_answer_has_vllms_shape(call, name):
    real = capture(name)
    response = await call.post(real.path, json=real.request)
    assert (response.status_code, shape(response.json())) == (real.status, shape(json.loads(real.body)))


@pytest.mark.parametrize("name", ["embeddings", "embeddings_list_base64"])
async def test_embeddings_have_vllms_shape(call, name):
    real = capture(name)
    assert shape((await call.post(real.path, json=real.request | {"model": "smol"})).json()) == shape(
        json.loads(real.body)
    )


@pytest.mark.parametrize(
    "name",
    [
        "chat_stream",
        "chat_stream_usage",
        "chat_stream_continuous",
        "chat_n2_stream_continuous",
        "completions_list_stream_continuous",
        "coerced_n_and_stream",
    ],
)
async def test_a_stream_has_vllms_kinds_of_chunk(call, name):
    real = capture(name)
    response = await call.post(real.path, json=real.request)
    assert (response.headers["content-type"], response.text[-14:]) == (real.content_type, real.body[-14:])
    # The real model sometimes ends by itself, with an empty delta. The simulator always runs to its limit.
    vllms = events(real.body.replace('"delta":{}', '"delta":{"content":""}'))
    assert {repr(shape(event)) for event in events(response.text)} == {repr(shape(event)) for event in vllms}


async def test_its_key_and_metrics_are_vllms(call):
    assert (await call.get("/v1/models", headers={"authorization": ""})).json() == json.loads(
        capture("error_bad_key").body
    )
    ours, real = (await call.get("/metrics")).text, capture("metrics_excerpt").body
    assert set(re.findall(r"(?m)^vllm:\w+", ours)) <= set(re.findall(r"(?m)^vllm:\w+", real))
    assert parse_engine_metrics(ours).load[:4] == (0, 0, 0, 1 << 20)
    assert parse_engine_metrics(real).load.kv_tokens == int(re.search(r'kv_cache_size_tokens="(\d+)', real)[1])
    assert parse_engine_metrics("<html>") is None


def add(engine, prompt_tokens, max_tokens, first=0, **fields):
    engine.add(generation := Generation(range(first, first + prompt_tokens), max_tokens, lambda _: None, **fields))
    return generation


def steps_until(engine, condition):
    return next(step for step in range(1, 10_000) if engine.step() or condition())


def test_priority_orders_the_queue_and_displaces_nobody():
    engine = Engine(slots=1, kv_blocks=100)
    add(engine, 5, 50, priority=10)
    engine.step()
    later, owner = add(engine, 5, 1, priority=10), add(engine, 5, 1)
    assert (steps_until(engine, lambda: owner.generated), later.generated, engine.preemptions) == (50, 0, 0)


def test_a_sequence_that_cannot_grow_preempts_the_lowest_priority():
    engine = Engine(slots=4, kv_blocks=6)
    borrower, owner = add(engine, 20, 60, priority=10), add(engine, 20, 60, first=100)
    steps_until(engine, lambda: engine.preemptions)
    assert (engine.running, engine.waiting) == ([owner], [borrower])
    steps_until(engine, lambda: borrower.finished)
    assert (engine.prompt_tokens, engine.generation_tokens, engine.used_blocks) == (40, 120, 0)


def test_whole_blocks_are_cached_under_their_salt():
    engine, cached = Engine(slots=4, kv_blocks=100, block_size=128), []
    for salt in ("a", "a", "b"):
        generation = add(engine, 331, 1, salt=salt)
        engine.step()
        cached.append(generation.cached_tokens)
    assert cached == [0, 256, 0]
