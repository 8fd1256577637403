"""A continued message, which is parsed once for all choices."""

import json
import pickle
import sys

import pytest

from dist_engine.chat.model import ChatModel
from dist_engine.chat.request import ChatRequest
from dist_engine.errors import InvalidRequest
from tests.support.chat import REPLIES, TRIP, USER, calls_in_reply, prepare, read, read_both_ways, special_tokens

# Harmony's continued message is the answer, and holds no call.
PARSERS = sorted(set(REPLIES) - {"openai"})


def continued(model, parser, content, reasoning_parser=None, **fields):
    messages = [*USER, {"role": "assistant", "content": content}]
    return prepare(model, parser, reasoning_parser, messages=messages, continue_final_message=True, **fields)


def lines_run(function):
    lines = 0

    def trace(*_):
        nonlocal lines
        lines += 1
        return trace

    outer = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(outer)
    return lines


def long_reply(parser, length):
    """The sample reply with a long first call, and that call's arguments."""
    arguments = TRIP[1] | {"city": "a few words " * length, "stops": ["西安"] * length}
    stops = REPLIES[parser][0].partition("[" + ('<|"|>' if parser == "gemma4" else '"') + "西安")
    item = stops[1][1:] + stops[2].partition("]")[0]
    reply = REPLIES[parser][0].replace("12", arguments["city"]).replace(item, ",".join([item] * length))
    return reply, arguments


@pytest.mark.parametrize("parser", PARSERS)
def test_a_choice_costs_no_more_after_a_long_open_call_than_after_a_short_one(chat_model, parser):
    costs = []
    for length in (10, 1000):
        reply, arguments = long_reply(parser, length)
        cut = reply.rindex("西安")
        turn = continued(chat_model(), parser, REPLIES[parser][0] * (length // 5) + " So " + reply[:cut])
        assert read(turn, [reply[cut:]]).calls == [("trip", arguments), ("rest", {})]
        costs.append(lines_run(turn.parser))
    assert costs[1] <= costs[0] * 1.2


@pytest.mark.parametrize("parser", PARSERS)
def test_a_message_can_be_continued_at_any_character(chat_model, parser):
    reply, arguments = long_reply(parser, 3)
    text = f"Some words before the calls: {reply}"
    calls = [("trip", arguments), ("rest", {})]
    for cut in range(1, len(text)):
        turn = continued(chat_model("{% for m in messages %}{{ m.content }}{% endfor %}"), parser, text[:cut])
        result = read(turn, [text[cut:]])
        assert result.calls in (calls, calls[1:], [])
        assert result.calls == calls or cut > text.rindex("西安")
        assert result.calls or cut > text.rindex("rest")
        assert result.text.strip() == text[cut:29].strip()


def test_an_open_call_with_many_parameters_keeps_them_all(chat_model):
    arguments = {f"key{n}": n for n in range(500)}
    parameters = "".join(f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>" for key, value in arguments.items())
    turn = continued(chat_model(), "glm47", f"<tool_call>trip{parameters}<arg_key>city</arg_key><arg_value>Os")
    assert read_both_ways(turn, "lo</arg_value></tool_call>").calls == [("trip", arguments | {"city": "Oslo"})]


def test_a_call_far_back_in_open_reasoning_is_a_thought(chat_model):
    turn = continued(chat_model(), "hermes", '<think><tool_call>{"name": "f", "arguments": [' + "1," * 5000, "qwen3")
    result = read_both_ways(turn, "2]</think>Done.")
    assert (result.reasoning, result.text, result.calls) == ("2]", "Done.", [])


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        ('{"arguments": ' + json.dumps(list(range(2000))), "undecided"),
        ('{"name": "f", "arguments": {"a": ' + "[" * 5000, "undecided"),
    ],
    ids=["no name yet", "deep"],
)
def test_a_prefill_that_each_choice_would_have_to_parse_is_refused(chat_model, start, cause):
    with pytest.raises(InvalidRequest, match=cause):
        continued(chat_model(), "hermes", "<tool_call>" + start)


@pytest.mark.parametrize("parser", REPLIES)
def test_a_turn_can_go_to_another_process(chat_model, parser):
    turn = prepare(chat_model(special=special_tokens(parser)), parser, "qwen3", tool_choice="required")
    data = pickle.dumps(turn)
    assert b"tokenizer" not in data.lower()
    assert read_both_ways(pickle.loads(data), REPLIES[parser][0]).calls == calls_in_reply(parser)


def test_a_chat_model_goes_to_another_process_without_its_templates_file(byte_tokenizer, tmp_path):
    file = tmp_path / "template.jinja"
    file.write_text("{% for m in messages %}[{{ m.content }}]{% endfor %}")
    model = ChatModel(byte_tokenizer(), str(file))
    file.unlink()
    assert pickle.loads(pickle.dumps(model)).render(ChatRequest(messages=USER)) == "[Hi]"
