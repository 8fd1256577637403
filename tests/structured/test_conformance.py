"""Every keyword that a grammar leaves out is checked in the finished reply."""

import json
import socket

import pytest

from dist_engine.engine.params import StructuredOutputsParams
from dist_engine.errors import InvalidRequest
from dist_engine.structured.conformance import find_violation
from dist_engine.structured.grammar_writer import GrammarJob, _reply_check

# The keyword, a schema, a value that follows it, and one that does not.
CASES = [
    ("uniqueItems", {"type": "array", "uniqueItems": True}, [1, 2], [1, 1]),
    ("contains", {"type": "array", "contains": {"const": 2}}, [1, 2], [1]),
    ("not", {"not": {"const": "a"}}, "b", "a"),
    ("required", {"if": {"required": ["a"]}, "then": {"required": ["b"]}}, {"a": 1, "b": 1}, {"a": 1}),
    ("dependentRequired", {"dependentRequired": {"a": ["b"]}}, {"b": 1}, {"a": 1}),
    ("dependencies", {"dependencies": {"a": ["b"]}}, {"b": 1}, {"a": 1}),
    ("unevaluatedProperties", {"properties": {"a": True}, "unevaluatedProperties": False}, {"a": 1}, {"b": 1}),
    ("maxLength", {"propertyNames": {"maxLength": 1}}, {"a": 1}, {"ab": 1}),
    ("oneOf", {"oneOf": [{"type": "string"}, {"type": "string", "maxLength": 2}]}, "abc", "a"),
    ("pattern", {"type": "string", "pattern": r"^(?!x)\p{L}+$"}, "é", "xa"),
    ("format", {"type": "string", "format": "regex"}, "a+", "("),
    ("uniqueItems", {"items": {"multipleOf": 0.01}, "uniqueItems": True}, [0.07], [0.07, 0.07]),
    ("uniqueItems", {"items": {"type": "string", "nullable": True}, "uniqueItems": True}, [None], ["a", "a"]),
    ("uniqueItems", {"items": {"pattern": "("}, "uniqueItems": True}, ["a"], ["a", "a"]),
    (
        "uniqueItems",
        {"$schema": "http://json-schema.org/draft-07/schema#", "items": [{"$ref": "#"}], "uniqueItems": True},
        [[1, 2]],
        [[1, 1]],
    ),
]


def check(schema, value):
    _reply_check(GrammarJob.of(StructuredOutputsParams(json=schema), None)).run(json.dumps(value))


@pytest.mark.parametrize(("keyword", "schema", "good", "bad"), CASES)
def test_a_broken_keyword_is_named(keyword, schema, good, bad):
    check(schema, good)
    with pytest.raises(InvalidRequest, match=f"breaks {keyword} at"):
        check(schema, bad)


def test_a_remote_reference_is_not_fetched():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        remote = {"$ref": f"http://127.0.0.1:{listener.getsockname()[1]}/schema"}
        with pytest.raises(InvalidRequest, match="cannot be used"):
            check({"not": remote}, 1)
        assert "$ref that leads out" in find_violation(1, {"not": remote})
        with pytest.raises(BlockingIOError):
            listener.accept()
