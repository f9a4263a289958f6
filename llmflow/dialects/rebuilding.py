"""Builds the engine's request from the client's, taking only the fields that are known to be harmless.

The top level is decoded and written again, so a repeated or escaped name cannot mean one thing here and
another to the engine. Large values stay as the bytes they came in.
"""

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
    payload: bytes  # a JSON object that starts with the prompt and lacks llmflow's own fields
    prompt_bytes: int
    dropped: str

    @property
    def prompt_estimate(self) -> int:
        """In tokens, for when the engine has not said."""
        return self.prompt_bytes // 4 + 1

    def body(self, upstream_model: bytes, priority: int, salt: str | None) -> list[bytes | memoryview]:
        """The pieces of the body for one attempt. `upstream_model` is in JSON."""
        opening = b'{"model":%b,"priority":%d,' % (upstream_model, priority)
        if salt:
            opening += b'"cache_salt":"%b",' % salt.encode()
        return [opening, memoryview(self.payload)[1:]]


def rebuild(dialect: Dialect, body: bytes, models: Mapping[str, ModelRules], salt: str | None) -> Request:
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


def _rebuild(dialect: Dialect, sent: Fields, models: Mapping[str, ModelRules], salt: str | None) -> Request:
    rules = find_model(_MODEL.read(sent), models)
    kept: Fields = {}
    prompt_bytes = 0
    for name in dialect.prompt_fields:
        if name in sent:
            kept[name] = scope_media(sent[name], salt, rules.media_domains)
            prompt_bytes += len(kept[name])
    if not kept:
        name = dialect.prompt_fields[0]
        raise Refusal(400, "missing_field", f"{dialect.path} needs the field {name}.", name)
    dropped = []
    for name, value in sent.items():
        if name in dialect.fields or name in rules.extra_fields:
            kept.setdefault(name, value)
        elif name != "model" and name not in kept:
            dropped.append(name)
    demand = dialect.read_demand(kept)
    width = demand.prompts * demand.choices
    if width > rules.max_width:
        raise Refusal(
            400,
            "too_many_sequences",
            f"This request asks for {width} sequences (choices times prompts), and {rules.name} takes "
            f"{rules.max_width} at most. Split it into several requests.",
        )
    return Request(rules.name, demand, width, _encode(kept), prompt_bytes, _list(dropped) if dropped else "")


def find_model(name: str | None, models: Mapping[str, ModelRules]) -> ModelRules:
    if name is None:
        raise Refusal(400, "missing_field", "Name a model. GET /v1/models lists them.", "model")
    if name not in models:
        remedy = did_you_mean(name, models) or " GET /v1/models lists them."
        raise Refusal(404, "model_not_found", f'There is no model "{name[:256]}".{remedy}', "model")
    return models[name]


def _list(names: list[str]) -> str:
    shown = [_UNSAFE_IN_HEADER.sub("?", name[:64]) or "?" for name in names[:MAX_DROPPED_NAMES]]
    return ", ".join(shown + ["..."] * (len(names) > MAX_DROPPED_NAMES))
