import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmflow.config import hcl


def value_of(text):
    document, problems = hcl.parse(f"a = {text}\n")
    assert not problems
    return document.attributes[0].value


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("26 / 32", 0.8125),
        ("0.1 + 0.2", 0.3),
        ("(1 + 2) * -3", -9),
        ("2 + 3 * 4", 14),
        ("2e-3", 0.002),
        ("32 * 1024 * 1024", 1 << 25),
        ('"  spaces  "', "  spaces  "),
        (r'"a\"b\\c\u00e9$${d}"', 'a"b\\cé${d}'),
        ('"1e5 # not a comment"', "1e5 # not a comment"),
        ("<<-END\n    one\n      two\n    END", "one\n  two\n"),
        ('["a", /* why */ "b",]', ["a", "b"]),
        ('{ a = 1, "b-c" = true }', {"a": 1, "b-c": True}),
    ],
)
def test_evaluates_constants(text, value):
    assert value_of(text) == value


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ('a = 1\nb = "open\nc = 2\n', 2, ""),
        ("a = 1\nblock {\n b = 2\n", 2, ""),
        ("a = 1\nb = 30s\nc = 2\n", 2, "double quotes"),
        ("a = 1\nb = 0,5\n", 2, "point"),
        ("a = 1 b = 2\n", 1, "line of its own"),
        ("a = auto\n", 1, "double quotes"),
        ('a = "${HOME}"\n', 1, "Variables"),
        ('a = file("x")\n', 1, "Function"),
        ("a = 1 / 0\n", 1, "zero"),
        ("a = 1e999999999\n", 1, "range"),
        (r'a = "C:\data"', 1, ""),
        ("a = { b = 1, b = 2 }\n", 1, "twice"),
        ('{ "a": 1 }', 1, "not JSON"),
        ("a = " + "[" * 5000 + "]" * 5000, 1, "nested"),
    ],
)
def test_says_where_a_mistake_is(text, line, words):
    problem = hcl.parse(text)[1][0]
    assert problem.at.line == line
    assert words in problem.message


@given(st.text(st.characters(exclude_categories=["Cs", "Cc"], exclude_characters="$%")))
def test_a_quoted_string_comes_back_as_it_was(text):
    assert value_of(json.dumps(text, ensure_ascii=False)) == text


@given(st.lists(st.sampled_from([*'a={}[]()"\n\\,.-+/#1é ', "<<E\n", "E\n", "${", "for", "?", ":", "!", "null"])))
def test_any_text_gives_a_document_or_problems(parts):
    document, problems = hcl.parse("".join(parts))
    assert document or problems
