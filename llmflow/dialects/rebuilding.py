"""Builds the engine's request from the client's, taking only the fields that are known to be harmless.

The top level is decoded and written again, so a repeated or escaped name cannot mean one thing here and
another to the engine. Large values stay as the bytes they came in.
"""

import functools
import re
from collections.abc import Mapping

import msgspec

from llmflow.dialects.dialect import Demand, Dialect, Fields, StrictField
from llmflow.dialects.media import scope_media
from llmflow.errors import Refusal, did_you_mean

RESERVED_FIELDS = frozenset(
    {
        # llmflow sets these.
        "cache_salt",
        "model",
        "priority",
        "stream_options",
        # These choose a replica, replace the prompt, or hide work from the usage.
        "ec_transfer_params",
        "kv_transfer_params",
        "mm_payload",
        "prompt_embeds",
        "request_id",
        "session_id",
        "stream_interval",
        "use_beam_search",
        "vllm_xargs",
    }
)
"""Never taken from a client, even when a model lists them in `extra_fields`."""

MAX_DROPPED_NAMES = 32
EXPECTED_OUTPUT = 1024  # tokens at most, since most answers stop far short of their max_tokens

_decode_top_level = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_encode = msgspec.json.Encoder().encode
_MODEL = StrictField("model", str, "a string")
_UNSAFE_IN_HEADER = re.compile(r"[^A-Za-z0-9_.-]")


class ModelRules(msgspec.Struct, frozen=True):
    name: str
    extra_fields: frozenset[str] = frozenset()
    media_domains: frozenset[str] = frozenset()
    max_width: int = 128


class Request(msgspec.Struct, gc=False):
    model: str  # its own name, whichever alias the client used
    demand: Demand
    width: int
    rest: bytes  # what follows `body_opening` in the body, starting with the prompt
    prompt_bytes: int
    prompt_estimate: int  # in tokens, for when the engine has not said
    kv_estimate: int  # the tokens it will hold in the engine's cache
    dropped: str


@functools.lru_cache(maxsize=4096)
def body_opening(upstream_model: str, priority: int, salt: bytes) -> bytes:
    """llmflow's own fields, which may differ from one attempt to the next."""
    fields = {"model": upstream_model, "priority": priority} | ({"cache_salt": salt.decode()} if salt else {})
    return _encode(fields)[:-1] + b","


def rebuild(dialect: Dialect, body: bytes | bytearray, models: Mapping[str, ModelRules], salt: bytes) -> Request:
    """`models` has an entry for each name and alias. Raises `Refusal`."""
    try:
        if not body.isascii():
            body.decode()  # msgspec does not check the values that it skips
        return _rebuild(dialect, _decode_top_level(body), models, salt)
    except UnicodeDecodeError as error:
        problem = f"The body is not UTF-8 (byte {error.start}). Encode it as UTF-8, uncompressed."
    except RecursionError:
        problem = "The body is nested too deeply. Flatten it."
    except msgspec.DecodeError as error:
        problem = f"The body must be one JSON object: {error}."
    raise Refusal(400, "invalid_json", problem)


def _rebuild(dialect: Dialect, sent: Fields, models: Mapping[str, ModelRules], salt: bytes) -> Request:
    name = _MODEL.read(sent)
    rules = models.get(name) or find_model(name, models)
    del sent["model"]
    kept: Fields = {}
    prompt_bytes = 0
    for name in dialect.prompt_fields:
        if name in sent:
            kept[name] = prompt = scope_media(sent.pop(name), salt, rules.media_domains)
            prompt_bytes += len(prompt)
    if not kept:
        name = dialect.prompt_fields[0]
        raise Refusal(400, "missing_field", f"{dialect.path} needs the field {name}.", name)
    dropped = "" if dialect.fields.issuperset(sent) else _drop(sent, dialect.fields | rules.extra_fields)
    kept |= sent
    demand = dialect.read_demand(kept)
    width = demand.prompts * demand.choices
    if width > rules.max_width:
        raise Refusal(
            400,
            "too_many_sequences",
            f"This request asks for {width} sequences (choices times prompts), and {rules.name} takes "
            f"{rules.max_width} at most. Split it into several requests.",
        )
    prompt_tokens, most = prompt_bytes // 4 + 1, demand.max_tokens
    kv_tokens = prompt_tokens + width * (EXPECTED_OUTPUT if most is None or most > EXPECTED_OUTPUT else most)
    return Request(rules.name, demand, width, _encode(kept)[1:], prompt_bytes, prompt_tokens, kv_tokens, dropped)


def find_model(name: str | None, models: Mapping[str, ModelRules]) -> ModelRules:
    if name is None:
        raise Refusal(400, "missing_field", "Name a model. GET /v1/models lists them.", "model")
    if name not in models:
        remedy = did_you_mean(name, models) or " GET /v1/models lists them."
        raise Refusal(404, "model_not_found", f'There is no model "{name[:256]}".{remedy}', "model")
    return models[name]


def _drop(sent: Fields, allowed: frozenset[str]) -> str:
    """Returns the names that it removed, fit for a header."""
    names = [name for name in sent if name not in allowed]
    for name in names:
        del sent[name]
    shown = [_UNSAFE_IN_HEADER.sub("?", name[:64]) or "?" for name in names[:MAX_DROPPED_NAMES]]
    return ", ".join(shown + ["..."] * (len(names) > MAX_DROPPED_NAMES))
