"""The official SDK, through llmflow, to real vLLM. `scripts/lab test` runs these."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import openai
import pytest

from tests.support.processes import GatewayProcess, real_vllm, wait_until
from tests.support.sites import model, site

pytestmark = [pytest.mark.vllm, pytest.mark.filterwarnings("ignore:deprecated")]

COLOURS = [{"role": "user", "content": "Name three colours."}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
WEATHER = {
    "messages": [{"role": "user", "content": "What is the weather in Paris?"}],
    "tools": [
        {
            "type": "function",
            "function": {"name": "get_weather", "strict": True, "parameters": CITY | {"additionalProperties": False}},
        }
    ],
    "tool_choice": {"type": "function", "function": {"name": "get_weather"}},
    "max_tokens": 60,
    "temperature": 0,
}


class Lab:
    def __init__(self, gateway, engines):
        self.gateway = gateway
        self.engines = engines

    def client(self, team="a-nlp"):
        return openai.OpenAI(base_url=f"{self.gateway.url}/v1", api_key=self.gateway.new_key(team), max_retries=0)

    def metric(self, name, served="m"):
        text = httpx.get(f"{self.engines[served]}/metrics", trust_env=False, timeout=60).text
        return float(re.search(rf"(?m)^vllm:{name}{{.*}} (\S+)", text)[1])

    def totals(self, served):
        """Prompt and generated tokens by vLLM's counters and then by the ledger, once the engine is idle."""
        wait_until(lambda: not self.metric("num_requests_running", served))
        rows = [row for row in self.gateway.spend("model") if row["model"] == served]
        return [
            *(self.metric(name, served) for name in ("prompt_tokens_total", "generation_tokens_total")),
            *(sum(row[name] for row in rows) for name in ("prompt_tokens", "completion_tokens")),
        ]

    @contextmanager
    def counting(self, served="m", slack=0):
        """Checks that the ledger grew as vLLM's counters did. `slack` is for tokens generated and never sent."""
        before = self.totals(served)
        yield
        prompt, generated, billed_prompt, billed = (a - b for a, b in zip(self.totals(served), before, strict=True))
        print(f"vLLM counted {prompt:g} + {generated:g} tokens, and llmflow {billed_prompt:g} + {billed:g}")
        assert billed_prompt == prompt > 0
        assert 0 <= generated - billed <= slack


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    (folder / "vllm.key").touch(0o600)
    (folder / "vllm.key").write_text("lab-key")
    embedder = ("sentence-transformers/all-MiniLM-L6-v2", "--served-model-name", "e", "--runner", "pooling")
    with real_vllm(folder) as chat, real_vllm(folder, *embedder) as embed:
        key = 'key_file = "vllm.key"'
        configuration = site(
            chat, capacity=4, settings=key, extra=model("e", embed, settings=key, upstream="capacity = 8")
        )
        with GatewayProcess(folder, configuration) as gateway:
            yield Lab(gateway, {"m": chat, "e": embed})


def test_chat_streamed_or_not(lab):
    request = {"model": "m", "messages": COLOURS, "max_tokens": 12, "temperature": 0}
    with lab.client() as client, lab.counting():
        whole = client.chat.completions.create(**request)
        chunks = list(client.chat.completions.create(**request, stream=True))
        *_, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
    assert not any(chunk.usage for chunk in chunks)
    assert last.usage.total_tokens == whole.usage.total_tokens


def test_a_tool_call_streamed_or_not(lab):
    with lab.client() as client, lab.counting():
        [call] = client.chat.completions.create(model="m", **WEATHER).choices[0].message.tool_calls
        with client.chat.completions.stream(model="m", **WEATHER) as stream:
            [streamed] = stream.get_final_completion().choices[0].message.tool_calls
    assert call.function.name == streamed.function.name == "get_weather"
    assert json.loads(call.function.arguments) == json.loads(streamed.function.arguments) == {"city": "Paris"}


@pytest.mark.parametrize("stream", [False, True])
def test_completions_of_several_prompts(lab, stream):
    with lab.client() as client, lab.counting():
        answer = client.completions.create(model="m", prompt=["One, two,", "Roses are"], max_tokens=5, stream=stream)
        assert {choice.index for part in (answer if stream else [answer]) for choice in part.choices} == {0, 1}


def test_embeddings(lab):
    with lab.client() as client, lab.counting("e"):
        vectors = client.embeddings.create(model="e", input=["Hello world", "A second, longer input"]).data
    assert [len(vector.embedding) for vector in vectors] == [384, 384]


@pytest.mark.parametrize("wanted", [1, 7, 20])
def test_an_aborted_stream_stops_the_engine_and_is_billed_its_count(lab, wanted):
    # The step that is running when the connection closes may finish. Its token reaches nobody.
    with lab.client() as client, lab.counting(slack=1):
        hiding = {"ignore_eos": True, "stream_interval": 50}
        with client.chat.completions.create(
            model="m", messages=COLOURS, max_tokens=900, stream=True, extra_body=hiding
        ) as stream:
            assert len([chunk for _, chunk in zip(range(wanted + 1), stream, strict=False)]) == wanted + 1


def test_fields_that_would_hide_work_change_nothing(lab):
    hiding = {"use_beam_search": True, "kv_transfer_params": {"prompt_token_ids": [1, 2]}, "padding": "max_length"}
    with lab.client() as client, lab.counting():
        plain, steered = (
            client.chat.completions.create(model="m", messages=COLOURS, max_tokens=4, temperature=0, extra_body=extra)
            for extra in ({}, hiding)
        )
    assert (steered.usage, steered.choices) == (plain.usage, plain.choices)


def test_an_institution_cannot_reach_anothers_prefix_cache(lab):
    def cached(team):
        with lab.client(team) as client:
            messages = [{"role": "user", "content": "A long and private prompt. " * 50}]
            answer = client.chat.completions.create(
                model="m", messages=messages, max_tokens=1, extra_body={"cache_salt": "x"}
            )
            return answer.usage.prompt_tokens_details.cached_tokens

    assert [cached(team) for team in ("a-nlp", "a-vision", "b-chem")] == [0, 256, 0]
    assert sum(row["cached_tokens"] for row in lab.gateway.spend()) >= 256


def test_vllms_errors_reach_the_sdk(lab):
    with lab.client() as client:
        with pytest.raises(openai.BadRequestError, match="max_model_len"):
            client.chat.completions.create(model="m", messages=COLOURS, max_tokens=5000)
        with pytest.raises(openai.APIError, match="logit_bias"):
            list(client.chat.completions.create(model="m", messages=COLOURS, stream=True, logit_bias={"999999": 1}))


def test_an_owner_is_answered_while_long_borrowers_fill_the_engine(lab):
    def borrow():
        return borrower.completions.create(model="m", prompt="One,", max_tokens=150, extra_body={"ignore_eos": True})

    with lab.client("b-chem") as borrower, lab.client() as owner, ThreadPoolExecutor(4) as threads:
        borrowed = [threads.submit(borrow) for _ in range(4)]
        wait_until(lambda: lab.metric("num_requests_running") == 4)
        owner.chat.completions.create(model="m", messages=COLOURS, max_tokens=1)
        assert not any(call.done() for call in borrowed)
        assert [call.result().usage.completion_tokens for call in borrowed] == [150] * 4
