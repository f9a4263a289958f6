"""What the request path needs to know of an API."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Protocol

import msgspec

from llmflow.errors import Refusal

Fields = dict[str, Any]
"""A body's top level. Values stay `msgspec.Raw`, undecoded, unless llmflow replaces them."""

TokenCount = Annotated[int, msgspec.Meta(ge=0, le=1 << 31)]


class Usage(msgspec.Struct, gc=False):
    prompt_tokens: int = 0  # the cached ones included
    cached_tokens: int = 0
    completion_tokens: int = 0
    estimated: bool = False


class Demand(msgspec.Struct, gc=False):
    """What a request asks of an engine."""

    prompts: int = 1
    choices: int = 1  # for each prompt
    max_tokens: int | None = 0  # for each choice; None when only the context length bounds it
    stream: bool = False
    wants_usage: bool = False
    wants_running_usage: bool = False


class Meter(Protocol):
    """Follows one streamed answer."""

    ended: bool
    """Whether the closing event has come. It is held back until the request is recorded."""
    error_status: int
    """The status of an error event from the engine, or 0."""

    def feed(self, events: list[bytes]) -> bytes:
        """Take whole events from the engine, and return what the client should get of them."""

    def usage(self, prompt_estimate: int) -> Usage:
        """What has been used so far."""


@dataclass(frozen=True)
class Dialect:
    path: str
    fields: frozenset[str]
    """The top-level fields that reach the engine as the client wrote them."""
    prompt_fields: tuple[str, ...]
    """Where the prompt may be. One of them is required."""
    read_demand: Callable[[Fields], Demand]
    """Checks the types of the fields that bear on cost, and sets those that accounting needs."""
    read_usage: Callable[[list[bytes]], Usage | None]
    """Finds the usage in the pieces of an answer that was not streamed."""
    meter: Callable[[Demand], Meter]
    error_body: Callable[[Refusal], bytes]
    error_event: Callable[[bytes], bytes]
    """Ends a stream with an error body, llmflow's or the engine's."""
    closing_event: bytes
    keep_alive_event: bytes
    smallest_request: Mapping[str, Any]
    """Enough to make an engine do one step of work."""


class StrictField:
    """Reads one field with no coercion. vLLM would take "1_0" for ten, and "yes" for true."""

    def __init__(self, name: str, kind: Any, expected: str) -> None:
        self._name = name
        self._decode = msgspec.json.Decoder(kind | None).decode
        self._expected = expected

    def read(self, fields: Fields) -> Any:
        raw = fields.get(self._name)
        try:
            return None if raw is None else self._decode(raw)
        except msgspec.ValidationError:
            raise Refusal(400, "invalid_type", f"{self._name} must be {self._expected}.", self._name) from None
