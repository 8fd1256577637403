import enum
import json
import pathlib
from decimal import Decimal
from typing import Annotated, Literal

import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer

from dist_engine.chat.grammars.builder import Grammar, ToolSchema
from dist_engine.errors import InvalidRequest
from dist_engine.sampling_params import StructuredOutputsParams
from dist_engine.structured.lark import write_grammar

BYTES = LLTokenizer("byte")


class Color(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


def from_pydantic(kind):
    return pydantic.create_model("Model", value=kind).model_json_schema()


def holding(schema):
    return {"type": "object", "properties": {"value": schema}, "required": ["value"], "additionalProperties": False}


def accepts(grammar, text):
    matcher = LLMatcher(BYTES, grammar, log_level=0)
    assert not matcher.is_error()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def for_tool(schema, strict):
    return write_grammar(None, Grammar("start: @schema0", {"schema0": ToolSchema(schema, "paint", strict)}, False))


STRING, INTEGER = {"type": "string"}, {"type": "integer"}
# The keyword that cannot be enforced, if any, a schema, a value that follows it and one that is still kept out.
# The literal schemas have the shapes that zod gives for a record, an e-mail address and a number.
CASES = [
    ("uniqueItems", from_pydantic(set[str]), ["a", "b"], [1]),
    (None, from_pydantic(dict[Color, int]), {"blue": 1}, {"green": 1}),
    ("path", from_pydantic(pathlib.Path), "/a/b", 1),
    ("uuid4", from_pydantic(pydantic.UUID4), "6f1c0a52-3b7e-4d1a-9c2f-5e8b7a6d4c3b", 1),
    ("binary", from_pydantic(bytes), "abc", 1),
    ("pattern", holding({"anyOf": [INTEGER, STRING | {"pattern": r"^(?!^[-+.]*$)\d*$"}]}), "15", []),
    (
        "pattern",
        from_pydantic(list[Annotated[Decimal, pydantic.WithJsonSchema(STRING | {"pattern": "(?=1)"})]]),
        ["1"],
        [1],
    ),
    (None, from_pydantic(Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]), {"kind": "dog"}, {"kind": "ox"}),
    ("oneOf", holding({"oneOf": [STRING, STRING | {"maxLength": 2}]}), "abc", 1),
    (None, from_pydantic(tuple[int, str]), [1, "a"], [1, 2]),
    (None, holding({"type": "object", "propertyNames": STRING, "additionalProperties": INTEGER}), {"a": 1}, {"a": ""}),
    ("pattern", holding(STRING | {"format": "email", "pattern": r"^(?!\.)[\w.]+@\w+\.\w+$"}), "a@b.cd", "a"),
    ("maximum", holding({"type": "number", "minimum": 0, "maximum": 1.7976931348623157e308}), 2.5, -1),
    ("not", holding(STRING | {"not": {"const": "a"}}), "b", 1),
    (
        "patternProperties",
        holding({"type": "object", "patternProperties": {"a": INTEGER, "ab": INTEGER}, "additionalProperties": False}),
        {"ab": 1},
        [],
    ),
]


@pytest.mark.parametrize(("keyword", "schema", "good", "bad"), CASES)
def test_a_generated_schema_is_accepted_and_refused_only_if_strict(keyword, schema, good, bad):
    before, grammar = json.dumps(schema), for_tool(schema, strict=False)
    assert accepts(grammar, json.dumps({"value": good})) and not accepts(grammar, json.dumps({"value": bad}))
    assert json.dumps(schema) == before
    if keyword is None:
        assert for_tool(schema, strict=True) == grammar
    else:
        with pytest.raises(InvalidRequest, match=f"'paint'.*{keyword}"):
            for_tool(schema, strict=True)


def test_a_pattern_that_can_be_enforced_stays_beside_one_that_cannot():
    items = [STRING | {"pattern": "^(?!x)"}, STRING | {"pattern": "^a$"}]
    grammar = write_grammar(StructuredOutputsParams(json={"type": "array", "prefixItems": items}))
    assert accepts(grammar, '["q","a"]') and not accepts(grammar, '["q","b"]')


@pytest.mark.parametrize("schema", [{"type": "nothing"}, {"$ref": "#/$defs/missing"}, "[]", "{", {"pattern": 5}])
def test_a_wrong_schema_is_still_refused(schema):
    with pytest.raises(InvalidRequest, match="schema of structured_outputs"):
        write_grammar(StructuredOutputsParams(json=schema))


def test_the_options_for_json_are_obeyed():
    def accepted(**options):
        grammar = write_grammar(StructuredOutputsParams(json={"properties": {"a": INTEGER}}, **options))
        return [accepts(grammar, text) for text in ('{"a":1}', '{"a": 1}', '{"a":\t1}', '{"b":1}')]

    assert accepted() == [True, True, True, True]
    assert accepted(disable_any_whitespace=True) == [True, False, False, True]
    assert accepted(whitespace_pattern=" ") == [True, True, False, True]
    assert accepted(disable_additional_properties=True) == [True, True, True, False]
