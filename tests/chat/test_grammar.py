import random
from contextlib import suppress
from datetime import datetime
from functools import cache

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer

from dist_engine.engine.params import StructuredOutputsParams
from dist_engine.errors import InvalidRequest
from dist_engine.structured.lark import write_grammar
from tests.support.chat import REPLIES, SCHEMA, TOOLS, TRIP, Read, prepare, read_both_ways, special_tokens

ANSWER = StructuredOutputsParams(json={"type": "object", "properties": {"name": {"type": "string"}}})
NAMED = {"type": "function", "function": {"name": "trip"}}
THINK_TOKENS = ("<think>", "</think>")
ANALYSIS = "<|channel|>analysis<|message|>a<|end|><|start|>assistant"
RICH = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": r"^[a-c]{2}\d$"},
        "note": {"type": ["string", "null"], "minLength": 2, "maxLength": 3},
        "unit": {"anyOf": [{"enum": ["a", "a b"]}, {"type": "null"}]},
        "tree": {"$ref": "#/$defs/tree"},
        "when": {"type": "string", "format": "date-time"},
        "again": {"$ref": "#/properties/code"},
        "pair": {"type": "array", "prefixItems": [{"type": "boolean"}, {"const": 1.5}], "items": False},
    },
    "required": ["code", "tree"],
    "additionalProperties": False,
    "$defs": {
        "tree": {
            "type": "object",
            "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 1}},
            "additionalProperties": False,
        }
    },
}


@cache
def vocabulary(tokenizer):
    return LLTokenizer(tokenizer.backend_tokenizer.to_str(), eos_token=tokenizer.eos_token_id)


def matcher(tokenizer, turn):
    made = LLMatcher(vocabulary(tokenizer), write_grammar(ANSWER, turn.grammar), log_level=0)
    assert not made.is_error(), made.get_error()
    return made


def allows(tokenizer, turn, text):
    state = matcher(tokenizer, turn)
    tokens = tokenizer.encode(text)
    return all(state.compute_logit_bias()[x] and state.consume_token(x) for x in tokens) and state.is_accepting()


def random_reply(tokenizer, turn, seed):
    """What a model might write that knows nothing, but tends to finish what it begins."""
    state, draw, tokens = matcher(tokenizer, turn), random.Random(seed), []
    liked = set(tokenizer.encode('"}],</')) | set(tokenizer.added_tokens_decoder)
    while not (state.is_accepting() and draw.random() < 0.7) and not state.is_stopped():
        allowed = [n for n, bias in enumerate(state.compute_logit_bias()) if bias and n != tokenizer.eos_token_id]
        if not allowed:
            break
        tokens += draw.choices(allowed, [30 if token in liked else 1 for token in allowed])
        assert state.consume_token(tokens[-1]) and len(tokens) < 5000
    assert state.is_accepting()
    return tokenizer.decode(tokens)


@pytest.mark.parametrize("tags_are_tokens", [True, False])
@pytest.mark.parametrize("parser", REPLIES)
def test_a_forced_call_is_in_the_models_own_format(chat_model, byte_tokenizer, parser, tags_are_tokens):
    special = (*special_tokens(parser), *THINK_TOKENS) * tags_are_tokens
    model, tokenizer, reply = chat_model(special=special), byte_tokenizer(*special), REPLIES[parser][0]
    thought = ANALYSIS if parser == "openai" else "\n<think>a</think>\n\n"
    # A forced call wins over the structured output.
    turn = prepare(model, parser, "qwen3", tool_choice="required", structured=True)
    assert allows(tokenizer, turn, reply) and allows(tokenizer, turn, thought + reply)
    for wrong in ("Hi", "{}", "Hi" + reply, reply.replace("trip", "trap"), reply.replace("3", "0"), reply[:-1]):
        assert not allows(tokenizer, turn, wrong)
    for fields in ({"tool_choice": NAMED}, {"tool_choice": "required", "parallel_tool_calls": False}):
        assert allows(tokenizer, prepare(model, parser, **fields), reply) == (parser == "openai")


@pytest.mark.parametrize("parser", [*REPLIES, None])
def test_whatever_the_grammar_allows_reads_as_calls_that_follow_their_schemas(chat_model, byte_tokenizer, parser):
    special = special_tokens(parser) if parser else ()
    tools = [{"function": {"name": "f", "parameters": RICH, "strict": True}}, {"function": {"name": "f.2"}}]
    names = set()
    for seed in range(12):
        choice = ["required", {"function": {"name": "f"}}, {"function": {"name": "f.2"}}][seed % 3]
        turn = prepare(chat_model(special=special), parser, tools=tools, tool_choice=choice)
        result = read_both_ways(turn, random_reply(byte_tokenizer(*special), turn, seed))
        assert result.calls and not result.text
        for name, arguments in result.calls:
            jsonschema.validate(arguments, {"f": RICH, "f.2": {"maxProperties": 0}}[name])
            datetime.fromisoformat("2024" + arguments.get("when", "2024-01-01")[4:].upper().replace(":60", ":59"))
            names.add(name)
    assert names == {"f", "f.2"}


@pytest.mark.parametrize("parser", REPLIES)
def test_with_tools_and_structured_output_the_model_calls_or_answers(chat_model, byte_tokenizer, parser):
    special = (*special_tokens(parser), *THINK_TOKENS)
    turn, tokenizer = prepare(chat_model(special=special), parser, "qwen3", structured=True), byte_tokenizer(*special)
    thought, header = (ANALYSIS, "<|channel|>final<|message|>") if parser == "openai" else ("<think>a</think>\n", "")
    reply = REPLIES[parser][0].removeprefix("<|python_tag|>")
    assert allows(tokenizer, turn, reply) and allows(tokenizer, turn, thought + reply)
    assert read_both_ways(turn, thought + reply).calls[0] == TRIP
    for answer in ('{"a": 1}', '{"name": "Ann", "parameters": {}}'):
        assert allows(tokenizer, turn, header + answer) and allows(tokenizer, turn, thought + header + answer)
        assert read_both_ways(turn, thought + header + answer) == Read("a", answer)
    assert not allows(tokenizer, turn, header + "Hi")


def test_structured_output_follows_the_reasoning_that_the_prompt_leaves(chat_model, byte_tokenizer):
    def turn(ending):
        return prepare(chat_model("{{ messages }}" + ending), None, "qwen3", structured=True)

    assert allows(byte_tokenizer(), turn("<think>"), "a</think>\n\n{}")
    assert not allows(byte_tokenizer(), turn("<think>"), "{}")
    assert turn("<think></think>").grammar is None


@pytest.mark.parametrize("parser", ["qwen3_coder", "gemma4"])
def test_what_a_format_cannot_enforce_is_refused_under_strict(chat_model, parser):
    schema = SCHEMA | {"properties": {"city": {"type": "string", "pattern": "^(?!a)b$"}}}

    def force(strict):
        tools = [{"function": {"name": "trip", "parameters": schema, "strict": strict}}]
        return prepare(chat_model(), parser, tools=tools, tool_choice="required")

    assert force(False).grammar
    with pytest.raises(InvalidRequest, match="pattern of tool 'trip'"):
        force(True)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": TOOLS}, "--enable-auto-tool-choice"),
        ({"tool_choice": "required"}, "not in tools"),
        ({"tools": TOOLS[1:], "tool_choice": NAMED}, "not in tools"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice"),
        ({"tools": [{"function": {"name": "a<b"}}], "tool_parser": "glm47"}, "name 'a<b'"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
    ],
)
def test_a_wrong_choice_of_tools_is_refused_by_name(chat_model, fields, cause):
    with pytest.raises(InvalidRequest, match=cause):
        prepare(chat_model(), **fields)


KEYWORDS = "type properties required items prefixItems enum const anyOf allOf $ref $defs additionalProperties pattern"
KEYWORDS += " minLength maxItems format a"
ODD = st.recursive(
    st.sampled_from([None, True, False, -1, 2, 1.5, "", "a", "(", "string", "object", "array", "#", "#/properties/a"]),
    lambda x: st.lists(x, max_size=2) | st.dictionaries(st.sampled_from(KEYWORDS.split()), x, max_size=3),
    max_leaves=8,
)


@settings(max_examples=300)
@given(st.sampled_from(["qwen3_coder", "deepseek_v32", "gemma4", "llama3_json"]), ODD, ODD, st.booleans())
def test_no_schema_gives_an_error_but_a_refusal(chat_model, parser, root, city, forced):
    schema = {"properties": {"city": city, "a": root}} | (root if isinstance(root, dict) else {})
    fields = {"tools": [{"function": {"name": "trip", "parameters": schema}}], "structured": True}
    with suppress(InvalidRequest):
        turn = prepare(chat_model(), parser, tool_choice="required" if forced else "auto", **fields)
        assert read_both_ways(turn, REPLIES[parser][0]).calls[0][0] == "trip"
