"""Token counts in OpenAI-style answers, found by a byte search so that no token is decoded as JSON.

Generated text cannot pass for the counts: inside a JSON string every quote has a backslash before it.
"""

import re

import msgspec

from llmflow.dialects.dialect import Demand, TokenCount, Usage

_USAGE_KEY = b'"usage":'
_USAGE = re.compile(rb'"usage": ?\{(?:[^{}]++|\{(?:[^{}]++|\{[^{}]*+\})*+\})*+\}')
_CHOICES = re.compile(rb'"choices": ?\[(?:\]|\{"index": ?([0-9]{1,9}))')
_ERROR_CODE = re.compile(rb'"code": ?([45][0-9][0-9])\b')
DONE = b"data: [DONE]"


class _PromptDetails(msgspec.Struct, gc=False):
    cached_tokens: TokenCount | None = None


class _Reported(msgspec.Struct, gc=False):
    prompt_tokens: TokenCount
    completion_tokens: TokenCount | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Answer(msgspec.Struct, gc=False):
    usage: _Reported


_decode_answer = msgspec.json.Decoder(_Answer).decode


def _usage_of(answer: bytes) -> Usage | None:
    try:
        reported = _decode_answer(answer).usage
    except (msgspec.DecodeError, RecursionError):
        return None
    details = reported.prompt_tokens_details
    cached = min(details.cached_tokens or 0, reported.prompt_tokens) if details else 0
    return Usage(reported.prompt_tokens, cached, reported.completion_tokens or 0)


def read_usage(pieces: list[bytes]) -> Usage | None:
    if len(pieces) > 2:  # the usage comes late, so the end alone usually spares reading many megabytes
        _, key, end = b"".join(pieces[-2:]).rpartition(_USAGE_KEY)
        if usage := _usage_of(b"{" + key + end):
            return usage
    return _usage_of(b"".join(pieces))


class ChunkMeter:
    """Follows a chat or completions stream, which llmflow always asks to carry running counts.

    The running counts are for one choice each, and have no cached tokens. The totals come in a last chunk
    with no choices. The client gets either only if it asked.
    """

    def __init__(self, demand: Demand) -> None:
        self.ended = False
        self.error_status = 0
        self._demand = demand
        self._totals = b""
        self._running: dict[bytes, bytes] = {}  # the latest counts of each choice
        self._uncounted_chunks = 0

    def feed(self, events: list[bytes]) -> bytes:
        passed = []
        for event in events:
            at = event.rfind(_USAGE_KEY)
            found = _USAGE.match(event, at) if at >= 0 else None
            if found is None:
                if event == DONE:
                    self.ended = True
                    continue
                self._note(event)
            elif (choice := _CHOICES.search(event)) and choice[1] is None:
                self._totals = found[0]
                if not self._demand.wants_usage:
                    continue
            else:
                self._running[choice[1] if choice else b"0"] = found[0]
                if not self._demand.wants_running_usage:
                    before = event[:at].rstrip()
                    cut = before[:-1] if before.endswith(b",") else before + b'"usage":null'
                    event = cut + event[found.end() :]
            passed.append(event)
        passed.append(b"")
        return b"\n\n".join(passed)

    def _note(self, event: bytes) -> None:
        if event.startswith(b'data: {"error"'):
            code = _ERROR_CODE.search(event)
            self.error_status = int(code[1]) if code else 500
        elif event.startswith(b"data:"):
            self._uncounted_chunks += 1

    def usage(self, prompt_estimate: int) -> Usage:
        if self._totals and (totals := _usage_of(b"{%b}" % self._totals)):
            return totals
        # Choices are numbered prompt by prompt, and each repeats its prompt's count.
        prompts, completion_tokens = {}, 0
        for index, counts in self._running.items():
            if running := _usage_of(b"{%b}" % counts):
                prompts[int(index) // self._demand.choices] = running.prompt_tokens
                completion_tokens += running.completion_tokens
        if prompts or not self._uncounted_chunks:
            return Usage(sum(prompts.values()), 0, completion_tokens)
        return Usage(prompt_estimate, 0, self._uncounted_chunks, estimated=True)
