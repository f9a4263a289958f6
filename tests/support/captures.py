"""Exchanges with real vLLM, and what their bodies say when read the slow and obvious way."""

import json
from pathlib import Path
from typing import Any, NamedTuple

CAPTURES = Path(__file__).parents[1] / "captures"


class Capture(NamedTuple):
    path: str
    request: Any
    status: int
    content_type: str
    body: str

    @property
    def usage(self):
        """The prompt, cached and completion tokens that vLLM reported last."""
        usage = (events(self.body)[-1] if self.request.get("stream") else json.loads(self.body))["usage"]
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        return usage["prompt_tokens"], cached, usage.get("completion_tokens") or 0


def capture(name):
    return Capture(**json.loads((CAPTURES / "vllm" / f"{name}.json").read_text()))


def events(stream):
    """The JSON events of a stream's text."""
    return [json.loads(line[6:]) for line in stream.split("\n\n") if line.startswith("data: {")]
