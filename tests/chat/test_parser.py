import gc
import json
import statistics
import sys
import tracemalloc
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dist_engine.chat.events import Arguments
from dist_engine.chat.formats import REASONING_FORMATS, TOOL_FORMATS, words
from dist_engine.config.server import ReasoningParser, ToolCallParser
from tests.support.chat import (
    REPLIES,
    REST,
    TRIP,
    USER,
    Read,
    calls_in_reply,
    prepare,
    read,
    read_both_ways,
    special_tokens,
)

CALL = '{"name": "f", "arguments": {"a": "</tool_call>西"}}'
LLAMA = CALL.replace("arguments", "parameters")
MEANT = ("f", {"a": "</tool_call>西"})
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=5,
)
HERMES = f"<tool_call>{CALL}</tool_call>"
ANALYSIS, NEXT, FINAL = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>"


def test_the_flags_take_the_names_of_the_formats():
    assert set(get_args(ToolCallParser)) == set(TOOL_FORMATS)
    assert set(get_args(ReasoningParser)) == set(REASONING_FORMATS)
    assert {TOOL_FORMATS[name] for name in REPLIES} == set(TOOL_FORMATS.values())


@pytest.mark.parametrize("parser", REPLIES)
def test_each_format_gives_its_calls_with_the_types_of_the_schema(chat_model, parser):
    turn = prepare(chat_model(special=special_tokens(parser)), parser)
    before = f"<|channel|>commentary<|message|>Let me see.{NEXT}" if parser == "openai" else "Let me see.\n\n"
    result = read_both_ways(turn, before + REPLIES[parser][0])
    assert (result.text, result.calls) == ("Let me see.", calls_in_reply(parser))
    assert turn.keep_special_tokens and turn.grammar is None


@pytest.mark.parametrize("parser", REPLIES)
def test_arguments_stream_as_they_are_written(chat_model, parser):
    start, end = REPLIES[parser][0].split("12")
    reader = prepare(chat_model(), parser).parser()
    reader.feed(start + "a long ")
    for word in ("string ", "comes ", "in pieces"):
        assert reader.feed(word) == [Arguments(0, word)]
    assert reader.feed(end, last=True)[0].text.startswith('"')


@pytest.mark.parametrize(
    ("parser", "text", "content", "calls"),
    [
        ("hermes", f"See.\n<tool_call>\n{CALL}\n</tool_call>\n{HERMES}\n", "See.", [MEANT] * 2),
        ("hermes", f"<tool_call>{CALL}", "", [MEANT]),
        ("hermes", f"a {HERMES} b", "a b", [MEANT]),
        ("hermes", f"<tool_call>{HERMES}", "<tool_call>", [MEANT]),
        ("hermes", f"<tool_call>[{CALL}, {CALL}]</tool_call>", "", [MEANT] * 2),
        ("hermes", "a <tool_call>{broken}</tool_call> b", None, []),
        ("hermes", "1 <tool 2 ", None, []),
        ("hermes", '<tool_call>{"name": "rest"}</tool_call>', "", [REST]),
        ("hermes", '<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>', "", [("f", {"a": 1})]),
        ("hermes", '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}</tool_call>', "", [("f", {"a": 1})]),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": "1\n\t\\d"}}', "", [("f", {"a": "1\n\t\\d"})]),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": [1,]</tool_call>', "", [("f", {"a": [1]})]),
        ("hermes", "<tool_call>{'name': 'f', 'arguments': {'a': None}}</tool_call>", "", [("f", {"a": None})]),
        ("llama3_json", f"<|python_tag|>{LLAMA}; {LLAMA}", "", [MEANT] * 2),
        ("llama3_json", f"Call {LLAMA} now.", "Call now.", [MEANT]),
        ("llama3_json", '{"answer": 4} [1] {', None, []),
        ("llama3_json", '{"name": "Ann", "age": 4}', None, []),
        ("glm47", "Write <tool_call> and a name", None, []),
        ("mistral", f'[TOOL_CALLS] [{CALL[:-1]}, "id": "123456789"}}]', "", [MEANT]),
        ("mistral", "[TOOL_CALLS]rest[CALL_ID]123456789[ARGS]{}", "", [REST]),
        ("granite", f"<tool_call>[{CALL}]", "", [MEANT]),
        ("granite", f"[{CALL}]", "", [MEANT]),
        ("gemma4", '<|tool_call>call:f{1:{b c:<|"|>"\\,}<|"|>}}<tool_call|>', "", [("f", {"1": {"b c": '"\\,}'}})]),
        ("kimi_k2", "<|tool_call_begin|> functions.a.b:c:7 <|tool_call_argument_begin|> {}", "", [("a.b:c", {})]),
        (
            "qwen3_coder",
            "<tool_call><function=f><parameter=a>1</parameter></tool_call>",
            "",
            [("f", {"a": 1})],
        ),
        ("qwen3_coder", "<function=rest>\n</function>", "", [REST]),
        (
            "qwen3_coder",
            "<tool_call>\n<function=trip>\n<parameter=city>\nOslo\n<parameter=days>\n3\n</function>\n</tool_call>",
            "",
            [("trip", {"city": "Oslo", "days": 3})],
        ),
    ],
)
def test_every_call_that_can_be_read_is_a_call_and_other_text_is_kept(chat_model, parser, text, content, calls):
    result = read_both_ways(prepare(chat_model(), parser), text)
    assert (result.text, result.calls) == (text if content is None else content, calls)


@pytest.mark.parametrize(
    ("schema", "written", "wanted"),
    [
        ({"type": "number"}, "1.10", "1.10"),
        ({"type": "string"}, "1.10", '"1.10"'),
        ({"type": "string"}, "null", '"null"'),
        ({"type": "string"}, "", '""'),
        ({"type": "string"}, '\n  "a"\n', r'"\n  \"a\"\n"'),
        ({"type": "string"}, "a\n</parameter> b\n<parameter=c>", r'"a\n</parameter> b\n<parameter=c>"'),
        ({"type": "boolean"}, "True", "true"),
        ({"type": "integer"}, "many", '"many"'),
        ({"type": ["string", "null"]}, "None", "null"),
        ({"type": ["string", "null"]}, "nullify", '"nullify"'),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "7", '"7"'),
        ({"oneOf": [{"type": "string"}, {"type": "integer"}]}, "7", "7"),
        ({"allOf": [{"$ref": "#/$defs/code"}]}, "7", '"7"'),
        ({"$ref": "#/properties/a"}, "7", "7"),
        ({"type": "object"}, "{'b': [False]}", '{"b": [false]}'),
        ({}, "[1]", "[1]"),
        ({}, "[1] b", '"[1] b"'),
    ],
)
def test_a_bare_value_takes_its_type_from_the_schema_and_keeps_its_spelling(chat_model, schema, written, wanted):
    parameters = {"properties": {"a": schema}, "$defs": {"code": {"enum": ["7", "8"]}}}
    turn = prepare(chat_model(), "qwen3_coder", tools=[{"function": {"name": "f", "parameters": parameters}}])
    text = f"<tool_call>\n<function=f>\n<parameter=a>\n{written}\n</parameter>\n</function>\n</tool_call>"
    assert read_both_ways(turn, text) == Read(written=[["f", f'{{"a": {wanted}}}']])


@pytest.mark.parametrize("parser", REPLIES)
def test_a_call_that_is_cut_off_does_not_look_finished(chat_model, parser):
    ((name, arguments),) = read_both_ways(
        prepare(chat_model(), parser), REPLIES[parser][0].split("12")[0] + "Os"
    ).written
    assert (name, arguments.replace(" ", "")) == ("trip", '{"city":"Os')


@pytest.mark.parametrize("arguments", ['{"a": "say "hi" now"}', '{"a": 1 "b": 2}', '{"a": "x" <b> "y"}'])
def test_arguments_whose_meaning_is_not_plain_stay_broken(chat_model, arguments):
    result = read_both_ways(prepare(chat_model(), "mistral"), f"[TOOL_CALLS]f[ARGS]{arguments}")
    with pytest.raises(json.JSONDecodeError):
        json.loads(result.written[0][1])


@given(st.dictionaries(st.text(), JSON), st.sampled_from([None, 2]), st.booleans())
def test_valid_json_arguments_stay_as_they_are_written(chat_model, arguments, indent, ensure_ascii):
    written = json.dumps(arguments, indent=indent, ensure_ascii=ensure_ascii)
    text = f'<tool_call>{{"name": "f", "arguments": {written}}}</tool_call>'
    assert read_both_ways(prepare(chat_model(), "hermes"), text) == Read(written=[["f", written]])


def test_without_parallel_calls_only_the_first_counts(chat_model):
    turn = prepare(chat_model(), "hermes", parallel_tool_calls=False)
    assert read_both_ways(turn, REPLIES["hermes"][0]).calls == [TRIP]


@pytest.mark.parametrize(
    ("parser", "prompt", "text", "wanted"),
    [
        ("qwen3", "", "\n<think>a</think>b</think>", ("a", "b</think>")),
        ("qwen3", "<think>\n", "a</think>\n\n b", ("a", " b")),
        ("qwen3", "<think>\n", "<think>a</think>b", ("a", "b")),
        ("qwen3", "<think></think>", "<think>a", ("", "<think>a")),
        ("qwen3", "", " <thin", ("", " <thin")),
        ("qwen3", "", "<think>cut </th", ("cut </th", "")),
        ("deepseek_r1", "", " a</think>b", (" a", "b")),
        ("deepseek_r1", "", "<think>a</think>b", ("a", "b")),
        ("deepseek_v3", "", "a", ("", "a")),
        ("mistral", "", "[THINK]a[/THINK]b", ("a", "b")),
        ("gemma4", "", "<|channel>thought\na<channel|>b", ("a", "b")),
        ("gemma4", "<|channel>thought\n", "a<channel|>b", ("a", "b")),
        ("gemma4", "<|channel>thought\n<channel|>", "b", ("", "b")),
        ("granite", "", "Here's my thought process:a Here is my response:b", ("a ", "b")),
        ("granite", "", "Here is a list", ("", "Here is a list")),
        ("openai_gptoss", "", f"{ANALYSIS}a{NEXT}{ANALYSIS}b{NEXT}{FINAL}c<|return|>", ("a\nb", "c")),
        ("openai_gptoss", "", f"<|channel|>analysis to=python<|message|>a{NEXT}{FINAL}b", ("a", "b")),
        ("openai_gptoss", "", " plain", ("", " plain")),
    ],
)
def test_reasoning_is_split_from_content_from_where_the_prompt_ends(chat_model, parser, prompt, text, wanted):
    turn = prepare(chat_model("{{ messages }}" + prompt), None, parser)
    assert read_both_ways(turn, text) == Read(*wanted)


def test_a_call_in_reasoning_counts_unless_the_reasoning_is_closed_after_it(chat_model):
    turn = prepare(chat_model(), "hermes", "qwen3")
    made = read_both_ways(turn, f"<think>a{HERMES}")
    assert (made.reasoning, made.text, made.calls) == ("a", "", [MEANT])
    assert read_both_ways(turn, f"<think>a{HERMES}?</think>b") == Read(f"a{HERMES}?", "b")


@pytest.mark.parametrize(
    ("message", "text", "wanted"),
    [
        ({"content": "It is "}, "4.", Read(text="4.")),
        ({"content": "It is <"}, " 4.", Read(text=" 4.")),
        ({"content": "<think>a</think>It is"}, " 4.", Read(text=" 4.")),
        ({"content": "<think>Two and"}, " two</think>4.", Read(" two", "4.")),
        ({"content": "<think>Two</th"}, "ink>4.", Read(text="4.")),
        ({"reasoning": "Two and"}, " two</think>4.", Read(" two", "4.")),
        ({"content": HERMES}, "Done.", Read(text="Done.")),
        ({"content": "So: <tool_"}, 'call>{"name": "rest"}', Read(written=[["rest", "{}"]])),
        ({"content": '<tool_call>{"name": "f", "arguments": {"a'}, '": 1}}', Read(written=[["f", '{"a": 1}']])),
    ],
)
def test_a_continued_message_goes_on_where_it_stopped(chat_model, message, text, wanted):
    messages = [*USER, {"role": "assistant", **message}]
    turn = prepare(chat_model(), "hermes", "deepseek_r1", messages=messages, continue_final_message=True)
    assert turn.prompt.endswith("<|assistant|>" + message.get("content", "<think>Two and"))
    assert read_both_ways(turn, text) == wanted


def test_harmony_needs_no_flag(chat_model, byte_tokenizer):
    special = special_tokens("openai")
    turn = prepare(chat_model(special=special), tools=[{"function": {"name": "rest"}}])
    result = read_both_ways(turn, f"{ANALYSIS}a{NEXT} to=functions.rest<|channel|>commentary json<|message|>{{}}")
    assert (result.reasoning, result.text, result.calls) == ("a", "", [REST])
    assert turn.stop_token_ids == set(byte_tokenizer(*special).convert_tokens_to_ids(["<|call|>", "<|return|>"]))
    messages = [*USER, {"role": "assistant", "content": "It is"}]
    continued = prepare(chat_model(special=special), messages=messages, continue_final_message=True)
    assert read_both_ways(continued, " 4.") == Read(text=" 4.")


@pytest.mark.parametrize(
    ("parser", "special", "text", "count"),
    [
        ("qwen3", ("<think>", "</think>"), "<think>abc</think>defg", 4),
        ("qwen3", (), "<think>abc</think>defg", 10),
        ("qwen3", ("<think>", "</think>"), "<think>abc", 4),
        ("qwen3", ("<think>", "</think>"), "abc", 0),
        (None, special_tokens("openai"), f"{ANALYSIS}abc{NEXT}{FINAL}defg", 13),
    ],
)
def test_reasoning_tokens_are_counted_alike_streamed_and_not(chat_model, byte_tokenizer, parser, special, text, count):
    turn, tokenizer = prepare(chat_model(special=special), None, parser), byte_tokenizer(*special)
    whole, streamed, tokens = turn.parser(), turn.parser(), tokenizer.encode(text)
    whole.feed(text, tokens, last=True)
    for n, token in enumerate(tokens, 1):
        streamed.feed(tokenizer.decode([token]), [token], last=n == len(tokens))
    assert whole.reasoning_tokens == streamed.reasoning_tokens == count


def fragments(parser):
    """Pieces of a format's markup, and of JSON, that texts are made from."""
    markup = [*words(REPLIES[parser][0]), *special_tokens(parser), "<think>", "</think>", CALL, "to=", "analysis"]
    return sorted({*markup, *" \n{}[]\"'\\,:<a1", "\ud800", '"name"', '"arguments"', '"\\ud800"'})


@pytest.mark.parametrize("parser", REPLIES)
@settings(max_examples=80)
@given(data=st.data())
def test_no_text_crashes_a_parser_or_reads_otherwise_when_it_is_cut(chat_model, parser, data):
    reply, noise = REPLIES[parser][0], st.lists(st.sampled_from(fragments(parser)) | st.text(max_size=2), max_size=6)
    start, stop = sorted(data.draw(st.tuples(*[st.integers(0, len(reply))] * 2)))
    before, inside, after = ("".join(data.draw(noise)) for _ in range(3))
    text = before + reply[:start] + inside + reply[data.draw(st.sampled_from([start, stop, len(reply)])) :] + after
    reasoning = data.draw(st.sampled_from([None, "qwen3", "deepseek_r1"]))
    turn = prepare(chat_model(), parser, reasoning, structured=data.draw(st.booleans()))
    cuts = sorted(data.draw(st.sets(st.integers(0, len(text)))))
    pieces = [text[start:stop] for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]
    assert read(turn, pieces) == read_both_ways(turn, text)


def work(turn, before, piece):
    """The lines that run for more pieces after some text, and a usual piece's peak of memory, which shows copying."""
    parser, lines, peaks = turn.parser(), 0, []
    parser.feed(before)

    def trace(*_):
        nonlocal lines
        lines += 1
        return trace

    outer = sys.gettrace()
    gc.disable()  # it would close other parsers' generators, whose lines would count
    tracemalloc.start()
    sys.settrace(trace)
    try:
        for _ in range(5):
            tracemalloc.reset_peak()
            held = tracemalloc.get_traced_memory()[0]
            parser.feed(piece)
            peaks.append(tracemalloc.get_traced_memory()[1] - held)
    finally:
        sys.settrace(outer)
        tracemalloc.stop()
        gc.enable()
    return lines, statistics.median(peaks)


@pytest.mark.parametrize("parser", REPLIES)
@settings(max_examples=15)
@given(data=st.data())
def test_a_piece_costs_no_more_after_a_long_text_than_after_a_short_one(chat_model, parser, data):
    reply, turn = REPLIES[parser][0], prepare(chat_model(), parser, "qwen3")
    start = data.draw(st.sampled_from(["", "<think>"])) + reply[: data.draw(st.integers(0, len(reply)))]
    piece = "".join(data.draw(st.lists(st.sampled_from(fragments(parser)), min_size=1, max_size=3)))
    work(turn, start + piece * 8, piece)  # compiles the patterns
    short, long = (work(turn, start + piece * count, piece) for count in (8, 8 + 4000 // len(piece) // 2 * 2))
    assert long[0] <= short[0] * 1.5 and long[1] <= short[1] + 2000
