"""A `strict` tool under tool_choice "auto"."""

import re

import jsonschema
import pytest

from tests.chat.test_grammar import ANALYSIS, RICH, THINK_TOKENS, allows, matcher, random_reply
from tests.support.chat import REPLIES, SCHEMA, TOOLS, TRIP, USER, prepare, read_both_ways, special_tokens

STRICT = {"type": "function", "function": {"name": "trip", "parameters": SCHEMA, "strict": True}}
MIXED = [STRICT, TOOLS[1]]
PROSE = 'Is 1 < 2? {"name": "Ann", "parameters": {}} [1] <b>西</b>\n'
NEXT = "<|end|><|start|>assistant"


@pytest.mark.parametrize("tags_are_tokens", [True, False])
@pytest.mark.parametrize("parser", REPLIES)
def test_a_strict_call_is_constrained_after_free_text(chat_model, byte_tokenizer, parser, tags_are_tokens):
    special = (*special_tokens(parser), *THINK_TOKENS, "<b>") * tags_are_tokens
    turn = prepare(chat_model(special=special), parser, "qwen3", tools=MIXED)
    tokenizer = byte_tokenizer(*special)
    reply = REPLIES[parser][0]
    if parser == "openai":
        prose = PROSE.replace("<b>", "")
        thought = ANALYSIS
        preface = f"<|channel|>commentary<|message|>{prose}{NEXT}"
        answer = f"<|channel|>final<|message|>{prose}"
    else:
        thought = f"<think>{PROSE}</think>\n\n"
        preface = answer = PROSE
    for before in ("", thought, preface, thought + preface):
        assert allows(tokenizer, turn, before + answer)
        assert allows(tokenizer, turn, before + reply)
        assert TRIP in read_both_ways(turn, before + reply).calls
        for wrong in (reply.replace("3", "0"), reply.replace("days", "weeks"), reply.replace("西安", "Oslo")):
            assert not allows(tokenizer, turn, before + wrong)
    if parser != "openai":
        assert allows(tokenizer, turn, reply + "\nAnd then " + reply)
        assert not allows(tokenizer, turn, reply + "\nAnd then " + reply.replace("3", "0"))


@pytest.mark.parametrize("parser", REPLIES)
def test_a_tool_beside_a_strict_one_takes_any_arguments(chat_model, byte_tokenizer, parser):
    special = special_tokens(parser)
    tools = [TOOLS[0], {"function": {"name": "rest", "strict": True}}]
    turn = prepare(chat_model(special=special), parser, tools=tools)
    reply = REPLIES[parser][0].replace("3", "0").replace("days", "-n")
    assert allows(byte_tokenizer(*special), turn, reply)
    assert read_both_ways(turn, reply).calls[0] == ("trip", {"city": "12", "-n": 0, "stops": ["西安"]})


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        ("hermes", "<think>Quick." + REPLIES["hermes"][0]),
        ("qwen3_coder", REPLIES["qwen3_coder"][0].removeprefix("<tool_call>\n")),
        ("kimi_k2", REPLIES["kimi_k2"][0].removeprefix("<|tool_calls_section_begin|>")),
        ("deepseek_v32", REPLIES["deepseek_v32"][0].removeprefix("<｜DSML｜function_calls>\n")),
        ("llama3_json", 'So {"type": "function", "name": "trip", "parameters": {"city": "12", "days": 3}}'),
        ("granite", '[{"name": "trip", "arguments": {"city": "12", "days": 3}}]'),
        ("mistral", '[TOOL_CALLS][{"name": "trip", "arguments": {"city": "12", "days": 3}}]'),
    ],
)
def test_a_call_that_begins_otherwise_is_constrained_too(chat_model, byte_tokenizer, parser, text):
    special = (*special_tokens(parser), *THINK_TOKENS)
    turn = prepare(chat_model(special=special), parser, "qwen3", tools=MIXED)
    assert allows(byte_tokenizer(*special), turn, text)
    assert read_both_ways(turn, text).calls[0][1]["days"] == 3
    assert not allows(byte_tokenizer(*special), turn, text.replace("3", "0"))


def test_a_tag_that_is_spelled_with_ordinary_tokens_begins_a_call(chat_model, byte_tokenizer):
    special = special_tokens("hermes")
    tokenizer = byte_tokenizer(*special)
    state = matcher(tokenizer, prepare(chat_model(special=special), "hermes", tools=MIXED))
    assert state.consume_tokens(tokenizer.encode("So <tool_") + tokenizer.encode("call>"))
    assert not state.is_accepting()


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        ("llama3_json", '{"parameters": {"days": 0}, "name": "trip"}'),
        ("hermes", '{"name": "trip", "arguments": {"days": 0}}\n</tool_call>'),
        ("qwen3_coder", "<think>Like <function=trip>\n<parameter=days>\n0\n</parameter>\n</function>"),
        ("mistral", '[TOOL_CALLS]rest[ARGS]{} {"name": "trip", "arguments": {"days": 0}}'),
    ],
)
def test_what_the_grammar_leaves_free_is_not_read_as_a_strict_call(chat_model, byte_tokenizer, parser, text):
    special = (*special_tokens(parser), *THINK_TOKENS)
    turn = prepare(chat_model(special=special), parser, "qwen3", tools=MIXED)
    assert allows(byte_tokenizer(*special), turn, text)
    assert "trip" not in dict(read_both_ways(turn, text).written)


@pytest.mark.parametrize("parser", sorted(set(REPLIES) - {"openai"}))
def test_a_message_that_ends_with_a_calls_tag_goes_on_within_the_schema(chat_model, byte_tokenizer, parser):
    special = special_tokens(parser)
    tag = re.match(r".*?[>\]]", REPLIES[parser][0])[0]
    messages = [*USER, {"role": "assistant", "content": "So " + tag}]
    tools = [{"function": {"name": "f", "parameters": RICH, "strict": True}}]
    turn = prepare(chat_model(special=special), parser, tools=tools, messages=messages, continue_final_message=True)
    calls = []
    for seed in range(3):
        calls += read_both_ways(turn, random_reply(byte_tokenizer(*special), turn, seed)).calls[:1]
    assert calls
    for _, arguments in calls:
        jsonschema.validate(arguments, RICH)


def test_only_a_strict_tool_costs_a_grammar(chat_model):
    assert prepare(chat_model(), "hermes").grammar is None
    assert prepare(chat_model(), "hermes", tools=MIXED, tool_choice="none").grammar is None
    assert prepare(chat_model(), "hermes", tools=MIXED).grammar
