"""What reaches the engine, what comes back, and what is recorded, for requests that go well or are refused."""

import json
import logging

import openai
import pytest
import trio

from llmflow.gateway.intake import INLINE_BYTES
from tests.support.captures import capture, events
from tests.support.gateways import HELLO, error_code, read_until, tokens
from tests.support.scripted import replay, whole
from tests.support.sites import site


@pytest.mark.parametrize(
    "name",
    [
        "chat",
        "chat_cached",
        "chat_n2",
        "chat_tool_call",
        "chat_stream_cached",
        "chat_n2_stream_continuous",
        "chat_tool_call_stream",
        "completions_list",
        "completions_list_stream_continuous",
        "embeddings_list_base64",
    ],
)
async def test_a_real_answer_arrives_unchanged_and_is_billed_as_reported(start_engine, start_gateway, name):
    answer = capture(name)
    gateway = await start_gateway(site((await start_engine(replay(name))).url))
    response = await gateway.post(answer.path, json=answer.request | {"model": "m"})
    assert (response.status_code, response.text) == (200, answer.body)
    [record] = await gateway.records()
    prompt, cached, completion = tokens(record)
    assert (prompt, cached, completion) == answer.usage
    assert record["cost_nano"] == 20 * (prompt - cached) + 2 * cached + 200 * completion
    assert (record["org"], record["team"], record["person"], record["route"]) == ("a", "a-nlp", "alice", answer.path)
    assert not record["estimated"]


@pytest.mark.parametrize(
    "name", ["error_max_tokens_too_large", "error_validation", "error_wrong_task", "error_in_stream"]
)
async def test_the_engines_own_errors_pass_unchanged_and_cost_nothing(start_engine, start_gateway, name):
    answer, engine = capture(name), await start_engine(replay(name))
    gateway = await start_gateway(site(engine.url, engine.url))
    response = await gateway.chat(stream=answer.request.get("stream", False))
    assert (response.status_code, response.text) == (answer.status, answer.body)
    [record] = await gateway.records()
    assert (record["cost_nano"], record["status"] // 100, len(engine.seen)) == (0, 4, 1)


@pytest.mark.filterwarnings("ignore:deprecated")  # the SDK says so of /v1/completions
async def test_the_openai_sdk_works_on_every_route(start_simulator, start_gateway):
    simulator = await start_simulator()
    gateway = await start_gateway(site(simulator.url, settings='aliases = ["default"]'))

    def use():
        with openai.OpenAI(base_url=f"{gateway.app.url}/v1", api_key=gateway.key, max_retries=0) as client:
            assert [model.id for model in client.models.list()] == ["m", "default"]
            text = client.chat.completions.create(model="default", messages=HELLO).choices[0].message.content
            stream = client.chat.completions.create(model="m", messages=HELLO, stream=True)
            assert "".join(chunk.choices[0].delta.content for chunk in stream) == text
            assert len(client.completions.create(model="m", prompt=["a", "b"], n=2).choices) == 4
            assert len(client.embeddings.create(model="m", input="a").data[0].embedding) == 8
            with pytest.raises(openai.NotFoundError, match="Did you mean"):
                client.chat.completions.create(model="defualt", messages=HELLO)

    await trio.to_thread.run_sync(use)
    records, engine = await gateway.records(), simulator.engine
    assert [(record["model"], record["width"]) for record in records] == [("m", 1), ("m", 1), ("m", 4), ("m", 1)]
    assert sum(record["completion_tokens"] for record in records) == engine.generation_tokens


async def test_nothing_that_a_client_sends_changes_its_priority_or_cache_scope(start_engine, start_gateway, tmp_path):
    (tmp_path / "engine.key").touch(0o600)
    (tmp_path / "engine.key").write_text("engine-key")
    engine = await start_engine()
    gateway = await start_gateway(
        site(f"{engine.url}/base", settings='upstream_model = "smol"\nkey_file = "engine.key"')
    )
    await gateway.chat()
    steering = ["X-Vllm-Priority", "X-Data-Parallel-Rank", "X-Request-Id", "Session-Id", "Cookie", "X-Forwarded-For"]
    response = await gateway.chat(headers=dict.fromkeys(steering, "-5"), priority=-5, cache_salt="theirs")
    plain, steered = engine.seen
    assert steered == plain
    assert plain.path == "/base/v1/chat/completions"
    assert plain.headers.keys() == {"host", "content-type", "content-length", "authorization", "x-vllm-priority"}
    assert (plain.headers["authorization"], plain.headers["x-vllm-priority"]) == ("Bearer engine-key", "0")
    assert (plain.body["model"], plain.body["priority"]) == ("smol", 0)
    assert response.headers["x-llmflow-dropped"] == "priority, cache_salt"
    assert response.headers["x-request-id"] != "-5"


@pytest.mark.parametrize(("isolation", "scopes"), [("org", 2), ("team", 3), ("key", 4), ("none", 0)])
async def test_the_cache_salt_follows_cache_isolation_and_survives_a_restart(
    start_engine, start_gateway, lifetimes, isolation, scopes
):
    engine = await start_engine()
    configuration = site(engine.url, extra=f'cache_isolation = "{isolation}"')
    gateway = await start_gateway(configuration)
    keys = [gateway.key, *[await gateway.new_key(team) for team in ("a-nlp", "a-vision", "b-chem")]]
    for key in keys:
        await gateway.chat(key)
    await lifetimes.close(gateway)
    await (await start_gateway(configuration)).chat(keys[0])
    salts = [seen.body.get("cache_salt") for seen in engine.seen]
    assert len(set(salts) - {None}) == scopes
    assert salts[-1] == salts[0]


async def test_occupied_gpu_time_is_slot_time_times_gpus_over_capacity(start_simulator, start_gateway):
    gateway = await start_gateway(site((await start_simulator()).url, upstream="gpus = 4\ncapacity = 16"))
    await gateway.chat(n=2, max_tokens=50)
    [record] = await gateway.records()
    assert 2 * 100_000 <= record["slot_us"] <= 2 * record["latency_us"]
    assert record["gpu_us"] == round(record["slot_us"] / 4)


async def test_an_answer_without_usage_is_billed_by_an_estimate(start_engine, start_gateway):
    gateway = await start_gateway(site((await start_engine([whole(json.dumps({"choices": ["word " * 100]}))])).url))
    await gateway.chat(max_tokens=20)
    [record] = await gateway.records()
    assert (record["estimated"], record["completion_tokens"]) == (True, 20)


async def test_a_stream_hides_the_usage_that_was_not_asked_for(start_engine, start_gateway):
    gateway = await start_gateway(site((await start_engine(replay("chat_stream_continuous"))).url))
    response = await gateway.chat(stream=True)
    assert response.text.endswith("data: [DONE]\n\n")
    assert all(event["choices"] and "usage" not in event for event in events(response.text))


async def test_large_bodies_and_answers_pass_whole(start_engine, start_gateway):
    answer = json.dumps({"data": ["é" * 3_000_000], "usage": {"prompt_tokens": 7}})
    engine = await start_engine([whole(answer)])
    gateway = await start_gateway(site(engine.url))
    for size in (INLINE_BYTES // 3, 4 * INLINE_BYTES):
        messages = [{"role": "user", "content": "é" * size}]
        assert (await gateway.chat(messages=messages)).text == answer
        assert engine.seen[-1].body["messages"] == messages
    assert [tokens(record) for record in await gateway.records()] == [(7, 0, 0)] * 2


async def test_bad_bodies_are_refused_in_the_apis_shape_before_the_engine(start_engine, start_gateway):
    engine = await start_engine()
    gateway = await start_gateway(site(engine.url, extra="limits { max_body_bytes = 2000000 }"))

    async def endless():
        for _ in range(40):
            yield b" " * 100_000

    for content, expected in [
        (b"{", (400, "invalid_json")),
        (b'{"model":"m","messages":["\xff"]}', (400, "invalid_json")),
        (b'{"model":"m","messages":' + b"[" * 1_500_000, (400, "invalid_json")),
        (b'{"model":"m","messages":[],"n":"2"}', (400, "invalid_type")),
        (b" " * 2_000_001, (413, "body_too_large")),
        (endless(), (413, "body_too_large")),
    ]:
        assert error_code(await gateway.post("/v1/chat/completions", content=content)) == expected
    assert (engine.seen, await gateway.records()) == ([], [])


async def test_a_declared_size_over_the_limit_is_refused_before_the_body_is_sent(start_engine, start_gateway):
    gateway = await start_gateway(site((await start_engine()).url))
    head = f"POST /v1/embeddings HTTP/1.1\r\nhost: x\r\nx-api-key: {gateway.key}\r\ncontent-length: {2**25 + 1}\r\n\r\n"
    async with await trio.open_tcp_stream("127.0.0.1", gateway.port) as stream:
        await stream.send_all(head.encode())
        assert (await read_until(stream, b"body_too_large")).startswith(b"HTTP/1.1 413")


async def test_only_the_routes_of_the_api_exist(start_engine, start_gateway):
    engine = await start_engine()
    gateway = await start_gateway(site(engine.url))
    for path in ("/invocations", "/metrics", "/v1/chat/completions/batch", "/v1/%2e%2e/pooling", "/admin/keys"):
        assert error_code(await gateway.post(path, json={})) == (404, "unknown_route")
    assert 'mean \\"/v1/chat/completions' in (await gateway.post("/chat/completions")).text
    wrong_method = await gateway.client.get("/v1/completions", headers={"x-api-key": gateway.key})
    assert (wrong_method.status_code, wrong_method.headers["allow"], engine.seen) == (405, "POST", [])


async def test_both_listeners_speak_tls(start_simulator, start_gateway, certificates):
    tls = f'tls {{\ncert_file = "{certificates.pem}"\nkey_file = "{certificates.pem}"\n}}'
    gateway = await start_gateway(site((await start_simulator()).url, extra=tls), verify=certificates.client)
    assert gateway.app.url[:6] == gateway.app.admin_url[:6] == "https:"
    assert (await gateway.chat(stream=True)).text.endswith("[DONE]\n\n")


async def test_no_key_or_prompt_reaches_the_log_or_the_disk(start_engine, start_gateway, caplog, tmp_path):
    caplog.set_level(logging.DEBUG, "llmflow")
    engine = await start_engine(replay("chat"), [b"garbage"])
    gateway = await start_gateway(site(engine.url))
    for _ in range(4):
        await gateway.chat(messages=[{"role": "user", "content": "confidential"}])
    kept = "".join(path.read_text() for path in (tmp_path / "state").rglob("*") if path.is_file())
    kept += caplog.text + repr(await gateway.records())
    assert "left out" in kept
    assert "confidential" not in kept
    assert gateway.key not in kept
