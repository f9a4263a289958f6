"""OpenAI's chat, completions and embeddings APIs, as vLLM serves them."""

from dataclasses import replace
from typing import Annotated, Literal

import msgspec

from llmflow.dialects.dialect import Demand, Dialect, Fields, StrictField, TokenCount
from llmflow.dialects.openai_usage import DONE, ChunkMeter, read_usage
from llmflow.errors import Refusal

COMPLETIONS_DEFAULT_MAX_TOKENS = 16

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}

_GENERATION_FIELDS = frozenset(
    """
    add_special_tokens allowed_token_ids bad_words echo frequency_penalty ignore_eos
    include_stop_str_in_output logit_bias logprob_token_ids logprobs max_tokens min_p min_tokens n
    presence_penalty prompt_logprobs repetition_detection repetition_penalty response_format
    return_token_ids return_tokens_as_token_ids seed skip_special_tokens spaces_between_special_tokens stop
    stop_token_ids stream stream_options structured_outputs temperature thinking_token_budget top_k top_p
    truncate_prompt_tokens truncation_side user
    """.split()  # noqa: SIM905
)
_TEMPLATE_FIELDS = frozenset({"add_generation_prompt", "chat_template_kwargs", "continue_final_message"})
_CHAT_FIELDS = frozenset(
    """
    documents include_reasoning max_completion_tokens parallel_tool_calls reasoning_effort tool_choice tools
    top_logprobs
    """.split()  # noqa: SIM905
)
_EMBEDDING_FIELDS = frozenset(
    """
    add_special_tokens dimensions embed_dtype encoding_format endianness truncate_prompt_tokens
    truncation_side use_activation user
    """.split()  # noqa: SIM905
)


class _StreamOptions(msgspec.Struct, gc=False):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


_STREAM = StrictField("stream", bool, "true or false")
_STREAM_OPTIONS = StrictField("stream_options", _StreamOptions, "an object whose options are true or false")
_N = StrictField("n", Annotated[int, msgspec.Meta(ge=1)], "an integer, 1 or more")
_MAX_TOKENS = StrictField("max_tokens", TokenCount, "an integer, 0 or more")
_MAX_COMPLETION_TOKENS = StrictField("max_completion_tokens", TokenCount, "an integer, 0 or more")
_PROMPT = StrictField("prompt", str | list[str | int | list[int]], "a string, a list of token ids, or a list of either")
# vLLM's "bytes" formats would move the usage out of the body.
_ENCODING_FORMAT = StrictField("encoding_format", Literal["float", "base64"], '"float" or "base64"')
_RUNNING_USAGE = msgspec.Raw(b'{"include_usage":true,"continuous_usage_stats":true}')


def _generation_demand(fields: Fields) -> Demand:
    demand = Demand(1, ("n" in fields and _N.read(fields)) or 1, _MAX_TOKENS.read(fields))
    if "stream" in fields and _STREAM.read(fields):
        demand.stream = True
        if (options := _STREAM_OPTIONS.read(fields)) and options.include_usage:
            demand.wants_usage = True
            demand.wants_running_usage = bool(options.continuous_usage_stats)
        fields["stream_options"] = _RUNNING_USAGE
    elif "stream_options" in fields:
        del fields["stream_options"]
    return demand


def _chat_demand(fields: Fields) -> Demand:
    demand = _generation_demand(fields)
    if "max_completion_tokens" in fields and (preferred := _MAX_COMPLETION_TOKENS.read(fields)) is not None:
        demand.max_tokens = preferred
    return demand


def _completions_demand(fields: Fields) -> Demand:
    demand = _generation_demand(fields)
    if "max_tokens" not in fields:
        demand.max_tokens = COMPLETIONS_DEFAULT_MAX_TOKENS
    prompt = _PROMPT.read(fields)
    # A flat list of integers is one prompt.
    if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
        demand.prompts = len(prompt)
    return demand


def _embeddings_demand(fields: Fields) -> Demand:
    _ENCODING_FORMAT.read(fields)
    return Demand()


def error_body(refusal: Refusal) -> bytes:
    usual = "server_error" if refusal.status >= 500 else "invalid_request_error"
    error = {
        "message": refusal.message,
        "type": _ERROR_TYPES.get(refusal.status, usual),
        "param": refusal.param,
        "code": refusal.code,
    }
    return msgspec.json.encode({"error": error})


def _error_event(body: bytes) -> bytes:
    if not body.startswith(b'{"error"') or b"\n" in body:  # SDKs would not take it for an error
        body = error_body(Refusal(502, "engine_error", body[:1000].decode(errors="replace")))
    return b"data: %b\n\n%b\n\n" % (body, DONE)


CHAT = Dialect(
    path="/v1/chat/completions",
    fields=_GENERATION_FIELDS | _TEMPLATE_FIELDS | _CHAT_FIELDS,
    prompt_fields=("messages",),
    read_demand=_chat_demand,
    read_usage=read_usage,
    meter=ChunkMeter,
    error_body=error_body,
    error_event=_error_event,
    closing_event=DONE + b"\n\n",
    keep_alive_event=b": keep-alive\n\n",
    smallest_request={"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1},
)
COMPLETIONS = replace(
    CHAT,
    path="/v1/completions",
    fields=_GENERATION_FIELDS | {"suffix"},
    prompt_fields=("prompt",),
    read_demand=_completions_demand,
    smallest_request={"prompt": "Hello", "max_tokens": 1},
)
EMBEDDINGS = replace(
    CHAT,
    path="/v1/embeddings",
    fields=_EMBEDDING_FIELDS | _TEMPLATE_FIELDS,
    prompt_fields=("input", "messages"),
    read_demand=_embeddings_demand,
    smallest_request={"input": "Hello"},
)
DIALECTS = (CHAT, COMPLETIONS, EMBEDDINGS)
