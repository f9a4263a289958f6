import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmflow.dialects.media import MAX_MEDIA_PARTS
from llmflow.dialects.openai import CHAT, COMPLETIONS, DIALECTS, EMBEDDINGS
from llmflow.dialects.rebuilding import RESERVED_FIELDS, ModelRules, body_opening, rebuild
from llmflow.errors import Refusal

HELLO = [{"role": "user", "content": "Hello"}]
RULES = ModelRules("m", frozenset({"lora"}), frozenset({"images.example.org"}), max_width=8)
MODELS = {"m": RULES, "alias": RULES}
PROMPTS = {CHAT.path: {"messages": HELLO}, COMPLETIONS.path: {"prompt": "a"}, EMBEDDINGS.path: {"input": "a"}}


def build(dialect=CHAT, salt=b"salt", **fields):
    return rebuild(dialect, json.dumps({"model": "m", **PROMPTS[dialect.path], **fields}).encode(), MODELS, salt)


def forwarded(request):
    def unique(pairs):
        assert len(dict(pairs)) == len(pairs)
        return dict(pairs)

    return json.loads(body_opening("served", 10, b"salt") + request.rest, object_pairs_hook=unique)


def refusal(call, *arguments, **fields):
    with pytest.raises(Refusal) as raised:
        call(*arguments, **fields)
    return raised.value


def with_part(part, **options):
    return build(messages=[{"role": "user", "content": [part]}], **options)


def test_passes_known_and_extra_fields_and_names_the_rest():
    request = build(model="alias", temperature=0.5, lora={"a": 1}, best_of=9, **{"x\r\ny: é": 1})
    own = {"model": "served", "priority": 10, "cache_salt": "salt"}
    assert forwarded(request) == {**own, "messages": HELLO, "temperature": 0.5, "lora": {"a": 1}}
    assert (request.model, request.dropped) == ("m", "best_of, x??y???")


@pytest.mark.parametrize("dialect", DIALECTS, ids=lambda dialect: dialect.path)
@pytest.mark.parametrize("name", [*sorted(RESERVED_FIELDS - {"model", "stream_options"}), "padding", "chat_template"])
def test_a_field_that_steers_the_engine_never_reaches_it(dialect, name):
    request = build(dialect, **{name: -1})
    assert forwarded(request) == forwarded(build(dialect))
    assert request.dropped == name


def test_a_repeated_or_escaped_name_means_the_same_to_both_sides():
    body = rb'{"model":"m","messages":[],"n":1,"\u006e":3,"pr\u0069ority":-5,"cache_s\u0061lt":"theirs"}'
    request = rebuild(CHAT, body, MODELS, b"salt")
    assert request.width == 3
    assert forwarded(request) == {"model": "served", "priority": 10, "cache_salt": "salt", "messages": [], "n": 3}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("n", value) for value in ("3", " 2 ", 2.0, "1_0", True, 0, -1)),
        *(("stream", value) for value in ("true", "yes", 1)),
        *((name, value) for name in ("max_tokens", "max_completion_tokens") for value in ("2", 2.5, -1, 10**30)),
        ("model", ["m"]),
    ],
)
def test_what_vllm_would_coerce_is_refused(name, value):
    refused = refusal(build, **{name: value})
    assert (refused.status, refused.param) == (400, name)


def test_null_is_the_same_as_absent():
    assert build(n=None, stream=None, max_tokens=None, max_completion_tokens=None).demand == build().demand


@pytest.mark.parametrize("options", [None, {}, {"include_usage": False, "continuous_usage_stats": False}])
def test_a_stream_always_carries_running_usage(options):
    request = build(stream=True, stream_options=options)
    assert forwarded(request)["stream_options"] == {"include_usage": True, "continuous_usage_stats": True}
    assert not request.demand.wants_usage
    assert "stream_options" not in forwarded(build(stream_options=options))


@pytest.mark.parametrize(
    ("dialect", "fields", "width", "max_tokens"),
    [
        (CHAT, {}, 1, None),
        (CHAT, {"n": 3, "max_tokens": 5, "max_completion_tokens": 9}, 3, 9),
        (COMPLETIONS, {"max_completion_tokens": 9}, 1, 16),
        (COMPLETIONS, {"prompt": [1, 2, 3], "max_tokens": None}, 1, None),
        (COMPLETIONS, {"prompt": ["a", "b"], "n": 4}, 8, 16),
        (COMPLETIONS, {"prompt": [[1], [2], [3]]}, 3, 16),
        (EMBEDDINGS, {"input": ["a"] * 1000}, 1, 0),
    ],
)
def test_counts_sequences_and_output_as_vllm_does(dialect, fields, width, max_tokens):
    request = build(dialect, **fields)
    assert (request.width, request.demand.max_tokens) == (width, max_tokens)


def test_refusals_say_what_to_do():
    assert "Split it" in refusal(build, COMPLETIONS, prompt=["a"] * 3, n=3).message
    assert 'Did you mean "alias"?' in refusal(build, model="Alias").message
    assert refusal(build, model=None).code == "missing_field"
    assert refusal(rebuild, CHAT, b'{"model":"m"}', MODELS, b"").param == "messages"
    assert refusal(build, EMBEDDINGS, encoding_format="bytes").param == "encoding_format"


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b'{"model":"m","messages":[]} x',
        b'{"model":"m","messages":[],"temperature":NaN}',
        b'{"model":"m","messages":["\xff"]}',
        '{"model":"m","messages":[]}'.encode("utf-16"),
        b'{"model":"m","messages":' + b"[" * 100_000 + b"]" * 100_000 + b"}",
        b'{"model":"m","messages":[],"x":' + b'{"a":' * 100_000,
    ],
    ids=lambda body: repr(body[:40]),
)
def test_bad_json_is_refused(body):
    assert refusal(rebuild, CHAT, body, MODELS, b"").code == "invalid_json"


@pytest.mark.parametrize("key", ["image_url", "audio_url", "video_url"])
@pytest.mark.parametrize(
    "url",
    [
        "http://elsewhere.example/a.png",
        "file:///a.png",
        " data:image/png;base64,AA",
        "https://images.example.org.elsewhere.example/",
        "https://images.example.org@elsewhere.example/",
        "https://images.example.org\\@elsewhere.example/",
        ["https://images.example.org/"],
    ],
)
def test_media_is_not_fetched_from_unlisted_hosts(key, url):
    for part in ({"type": key, key: {"url": url}}, {key: url}, {"type": "text", "text": "", "uuid": "1", key: url}):
        assert refusal(with_part, part).code == "media_url_not_allowed"
        assert refusal(build, EMBEDDINGS, messages=[[{"content": [part]}]]).code == "media_url_not_allowed"


@pytest.mark.parametrize("url", ["data:image/png;base64,AA", "https://Images.example.org:8443/a.png"])
def test_allowed_media_passes_unchanged(url):
    part = {"type": "image_url", "image_url": {"url": url}}
    assert forwarded(with_part(part))["messages"][0]["content"] == [part]


def test_a_media_id_is_stable_within_a_scope_and_differs_between_scopes():
    def uuid(salt):
        return forwarded(with_part({"image_url": None, "uuid": "cat"}, salt=salt))["messages"][0]["content"][0]["uuid"]

    assert uuid(b"a") == uuid(b"a")
    assert len({uuid(b"a"), uuid(b"b"), "cat"}) == 3
    assert refusal(build, messages=[{"content": [{"uuid": "a"}] * (MAX_MEDIA_PARTS + 1)}]).code == "too_much_media"


NAMES = st.sampled_from(["messages", "content", "n", "stream", "stream_options", "prompt", "uuid", "image_url", "url"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=12,
)


@given(st.sampled_from(DIALECTS), st.dictionaries(NAMES | st.sampled_from(sorted(RESERVED_FIELDS)), VALUES))
def test_any_body_is_refused_or_keeps_llmflows_own_fields(dialect, fields):
    try:
        sent = forwarded(build(dialect, **fields))
    except Refusal as refused:
        status, body = refused.status, dialect.error_body(refused)
        assert 400 <= status < 500
        assert json.loads(body)["error"]["message"]
    else:
        assert (sent["model"], sent["priority"], sent["cache_salt"]) == ("served", 10, "salt")
