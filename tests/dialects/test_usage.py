import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmflow.dialects.dialect import Demand, Usage
from llmflow.dialects.events import EventSplitter
from llmflow.dialects.openai_usage import ChunkMeter, read_usage
from tests.support.captures import capture, events

WHOLE = "chat chat_cached chat_cached_no_details chat_n2 chat_tool_call completions_list completions_list_cached"
STREAMS = [
    "chat_stream_continuous",
    "chat_stream_cached",
    "chat_stream_token_ids",
    "chat_n2_stream_continuous",
    "chat_tool_call_stream",
    "completions_list_stream_continuous",
]


def follow(pieces, **demand):
    meter, splitter = ChunkMeter(Demand(stream=True, **demand)), EventSplitter()
    return meter, b"".join(meter.feed(splitter.feed(piece)) for piece in pieces).decode()


def cut(data, places):
    edges = [0, *sorted(place % len(data) for place in places), len(data)]
    return [data[start:end] for start, end in itertools.pairwise(edges)]


@pytest.mark.parametrize("name", [*WHOLE.split(), "embeddings", "embeddings_list_base64"])
@given(places=st.lists(st.integers(0, 10_000), max_size=6))
def test_finds_the_usage_of_a_whole_answer(name, places):
    answer = capture(name)
    assert read_usage(cut(answer.body.encode(), places)) == Usage(*answer.usage)


@pytest.mark.parametrize("body", [b"", b"{}", b'{"usage":null}', b'{"usage":{"prompt_tokens":-1}}', b"[" * 100_000])
def test_an_answer_without_sound_usage_has_none(body):
    assert read_usage([body]) is None


@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_cut_at_any_byte_is_billed_and_relayed_alike(name):
    answer = capture(name)
    body = answer.body.encode()
    expected = [{key: event[key] for key in event if key != "usage"} for event in events(answer.body)[:-1]]
    for pieces in [*(cut(body, [place]) for place in range(0, len(body), 7)), cut(body, range(len(body)))]:
        meter, relayed = follow(pieces)
        assert (meter.usage(0), meter.ended) == (Usage(*answer.usage), True)
        assert events(relayed) == expected


@pytest.mark.parametrize("name", STREAMS)
def test_the_client_gets_the_usage_it_asked_for(name):
    answer = capture(name)
    _, relayed = follow([answer.body.encode()], wants_usage=True, wants_running_usage=True)
    assert relayed + "data: [DONE]\n\n" == answer.body
    *chunks, last = events(follow([answer.body.encode()], wants_usage=True)[1])
    assert not any("usage" in chunk for chunk in chunks)
    assert last == events(answer.body)[-1]


@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_that_is_cut_short_is_billed_from_its_running_counts(name):
    answer = capture(name)
    sent, choices = answer.body.encode().split(b"\n\n")[:-3], answer.request.get("n", 1)
    billed = [follow([b"\n\n".join(sent[:n]) + b"\n\n"], choices=choices)[0].usage(0) for n in range(1, len(sent) + 1)]
    assert [usage.completion_tokens for usage in billed] == sorted(usage.completion_tokens for usage in billed)
    assert billed[-1] == Usage(answer.usage[0], 0, answer.usage[2])


def test_an_engine_that_counts_nothing_is_billed_by_an_estimate():
    answer = capture("chat_stream")
    assert follow([answer.body.encode()])[0].usage(30) == Usage(30, 0, len(events(answer.body)), estimated=True)


@given(
    st.lists(st.sampled_from(['"usage":', '{"prompt_tokens":0}', '"choices":[]', "}", "\n\n", "data: [DONE]", "\\"]))
)
def test_generated_text_cannot_pass_for_the_counts(parts):
    text = "".join(parts)
    answer = capture("chat_stream_continuous")
    meter, relayed = follow([answer.body.replace('"content":"H"', f'"content":{json.dumps(text)}').encode()])
    assert meter.usage(0) == Usage(*answer.usage)
    assert events(relayed)[1]["choices"][0]["delta"]["content"] == text


@pytest.mark.parametrize(
    ("name", "status"),
    [("error_in_stream", 400), ("error_in_stream_completions", 400), ("error_engine_died_chat", 500)],
)
def test_an_error_event_passes_and_gives_its_status(name, status):
    meter, relayed = follow([capture(name).body.encode()])
    assert meter.error_status == status
    assert events(relayed)[-1] == events(capture(name).body)[-1]
