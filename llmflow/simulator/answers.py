"""The bodies that vLLM 0.32 sends, field for field."""

import base64
import random
import secrets
import struct
import time
import zlib
from typing import Any

from llmflow.simulator.engine import Engine, Generation

Json = dict[str, Any]

FINGERPRINT = "llmflow-simulator"
_SENTENCE = "This is the llmflow simulator, not a language model: it only counts tokens."


def tokenize(text: str) -> list[int]:
    """One token for every four bytes."""
    data = text.encode(errors="replace")
    return [int.from_bytes(data[start : start + 4]) for start in range(0, len(data), 4)] or [0]


def text(start: int, end: int) -> str:
    words = _SENTENCE.split()
    return "".join(f"{' ' if place else ''}{words[place % len(words)]}" for place in range(start, end))


def error(status: int, kind: str, message: str, param: str | None) -> Json:
    return {"error": {"message": message, "type": kind, "param": param, "code": status}}


class Completion:
    """A chat or completions answer for `generations`, which are ordered prompt by prompt."""

    def __init__(self, model: str, chat: bool, generations: list[Generation], choices: int) -> None:
        self._chat = chat
        self._generations = generations
        self._prompts = generations[::choices]
        self._id = f"{'chatcmpl' if chat else 'cmpl'}-{secrets.token_hex(8)}"
        self._created = int(time.time())
        self._model = model

    def whole(self) -> Json:
        details = {"cached_tokens": self._cached, "created_cache_tokens": 0 if self._chat else None}
        usage = self._totals() | {"prompt_tokens_details": details | {"multimodal_tokens": None}}
        return {
            **self._head("chat.completion", [self._choice(*pair) for pair in enumerate(self._generations)]),
            "service_tier": None,
            "system_fingerprint": FINGERPRINT,
            "usage": usage | {"completion_tokens_details": None},
            **_nulls("prompt_logprobs prompt_token_ids prompt_text" if self._chat else ""),
            **_nulls("kv_transfer_params ec_transfer_params metrics"),
        }

    def opening_chunks(self, running_usage: bool) -> list[Json]:
        chunks = []
        for index, generation in enumerate(self._generations if self._chat else ()):
            choice = {
                "index": index,
                "delta": {"role": "assistant", "content": ""},
                **_nulls("logprobs finish_reason"),
            }
            chunks.append(self._chunk(choice, generation, 0, running_usage) | _nulls("prompt_token_ids prompt_text"))
        return chunks

    def token_chunk(self, index: int, count: int, running_usage: bool) -> Json:
        generation, word = self._generations[index], text(count - 1, count)
        last = count >= generation.max_tokens
        choice = {
            "index": index,
            **({"delta": {"content": word}} if self._chat else {"text": word}),
            "logprobs": None,
            "finish_reason": "length" if last else None,
            **_nulls("stop_reason" if last or not self._chat else ""),
            **_nulls("token_ids" if self._chat else "prompt_token_ids token_ids"),
        }
        return self._chunk(choice, generation, count, running_usage)

    def usage_chunk(self) -> Json:
        details = {"cached_tokens": self._cached} | ({"created_cache_tokens": 0} if self._chat else {})
        usage = self._totals() | {"prompt_tokens_details": details}
        return {**self._head("chat.completion.chunk", []), "usage": usage, "system_fingerprint": FINGERPRINT}

    @property
    def _cached(self) -> int:
        """For a list of prompts, vLLM reports one prompt's hits and not their sum."""
        return self._prompts[-1].cached_tokens

    def _totals(self) -> Json:
        prompt_tokens = sum(len(generation.prompt) for generation in self._prompts)
        return _counts(prompt_tokens, sum(generation.generated for generation in self._generations))

    def _head(self, chat_object: str, choices: list[Json]) -> Json:
        kind = chat_object if self._chat else "text_completion"
        return {
            "id": self._id,
            "object": kind,
            "created": self._created,
            "model": self._model,
            "choices": choices,
        }

    def _chunk(self, choice: Json, generation: Generation, count: int, running_usage: bool) -> Json:
        chunk = self._head("chat.completion.chunk", [choice])
        if running_usage:
            chunk["usage"] = _counts(len(generation.prompt), count)
            chunk["usage"] |= _nulls("completion_tokens_details" if self._chat else "")
        return chunk

    def _choice(self, index: int, generation: Generation) -> Json:
        content = text(0, generation.generated)
        message = {
            "role": "assistant",
            "content": content,
            **_nulls("refusal annotations audio function_call reasoning"),
        }
        return {
            "index": index,
            **({"message": message} if self._chat else {"text": content}),
            "logprobs": None,
            "finish_reason": "length",
            **_nulls("stop_reason token_ids"),
            **_nulls("routed_experts" if self._chat else "prompt_logprobs prompt_token_ids routed_experts"),
        }


def embeddings(model: str, prompts: list[list[int]], dimensions: int, as_base64: bool) -> Json:
    data = []
    for index, prompt in enumerate(prompts):
        seeded = random.Random(zlib.crc32(repr(prompt).encode()))
        vector = [seeded.gauss(0, dimensions**-0.5) for _ in range(dimensions)]
        packed = base64.b64encode(struct.pack(f"<{dimensions}f", *vector)).decode()
        data.append({"index": index, "object": "embedding", "embedding": packed if as_base64 else vector})
    usage = _counts(sum(map(len, prompts)), 0) | _nulls("prompt_tokens_details completion_tokens_details")
    head = {"id": f"embd-{secrets.token_hex(8)}", "object": "list", "created": int(time.time())}
    return {**head, "model": model, "data": data, "usage": usage}


def models(model: str, max_model_len: int) -> Json:
    card = {
        "id": model,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "vllm",
        "root": FINGERPRINT,
    }
    return {
        "object": "list",
        "data": [card | {"parent": None, "max_model_len": max_model_len, "permission": []}],
    }


def metrics(model: str, engine: Engine) -> str:
    samples = {
        "num_requests_running": len(engine.running),
        "num_requests_waiting": len(engine.waiting),
        "kv_cache_usage_perc": engine.used_blocks / engine.kv_blocks,
        "prefix_cache_queries_total": engine.prompt_tokens,
        "prefix_cache_hits_total": engine.cached_tokens,
        "num_preemptions_total": engine.preemptions,
        "prompt_tokens_total": engine.prompt_tokens,
        "generation_tokens_total": engine.generation_tokens,
    }
    lines = [f'vllm:{name}{{engine="0",model_name="{model}"}} {float(value)}' for name, value in samples.items()]
    size = engine.kv_blocks * engine.block_size
    cache = f'block_size="{engine.block_size}",engine="0",kv_cache_size_tokens="{size}"'
    return "\n".join([*lines, f"vllm:cache_config_info{{{cache}}} 1.0", ""])


def _counts(prompt: int, completion: int) -> Json:
    return {"prompt_tokens": prompt, "total_tokens": prompt + completion, "completion_tokens": completion}


def _nulls(names: str) -> Json:
    return dict.fromkeys(names.split())
