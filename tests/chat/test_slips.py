"""Replies that are not quite in their model's format, and have one plain meaning."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.chat import REPLIES, REST, TRIP, Read, prepare, read, read_both_ways

OSLO = ("trip", {"city": "Oslo", "days": 3})
JSON = '{"city": "Oslo", "days": 3}'
NEXT = "<|end|><|start|>assistant"


def calls_in(chat_model, parser, text):
    result = read_both_ways(prepare(chat_model(), parser), text)
    assert result.text == ""
    return result.calls


@pytest.mark.parametrize("parser", ["glm45", "glm47"])
@pytest.mark.parametrize("missing", range(8))
def test_glm_can_leave_out_any_one_tag(chat_model, parser, missing):
    line = "\n" if parser == "glm45" else ""
    tags = ["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"] * 2
    tags[missing] = ""
    template = "<tool_call>trip\n{}city{}_{}Oslo{}_{}days{}_{}3{}_</tool_call>".replace("_{", line + "{")
    assert calls_in(chat_model, parser, template.replace("_<", line + "<").format(*tags)) == [OSLO]


def gemma(arguments, opener="call:trip"):
    return f"<|tool_call>{opener}{arguments}<tool_call|>".replace("~", '<|"|>')


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("{city:Oslo~}", {"city": "Oslo"}),
        ("{city:Oslo}", {"city": "Oslo"}),
        ("{city:Oslo,days:3}", OSLO[1]),
        ("{city:Paris, France~,days:3}", {"city": "Paris, France", "days": 3}),
        ("{city:3 {odd} towns~}", {"city": "3 {odd} towns"}),
        ("{city:~Oslo}", {"city": "Oslo"}),
        ("{stops:[a~,b~]}", {"stops": ["a", "b"]}),
        ("{city:~Oslo~days:3}", OSLO[1]),
        ("{city:~Oslo~\n days:3}", OSLO[1]),
        ("{days:3 city:~Oslo~}", OSLO[1]),
        ("{days:3city:~Oslo~}", OSLO[1]),
        ("{stops:[~a~~b~ ~c~]days:3}", {"stops": ["a", "b", "c"], "days": 3}),
        ("{city:~the ~Big~ Apple~,days:3}", {"city": 'the <|"|>Big<|"|> Apple', "days": 3}),
        ("{city:~say ~hi~, twice~}", {"city": 'say <|"|>hi<|"|>, twice'}),
        ("{city:~a~~}", {"city": 'a<|"|>'}),
        ("{city:~a,days:~,days:3}", {"city": "a,days:", "days": 3}),
        ("{city:~f{}<tool_call|> ends it~}", {"city": "f{}<tool_call|> ends it"}),
        ("{city:10115}", {"city": "10115"}),
        ("{city:true,stops:[1.10],days:~3~}", {"city": "true", "stops": ["1.10"], "days": 3}),
        ("{city:null,more:{a:1,b:[true,None]}}", {"city": None, "more": {"a": 1, "b": [True, None]}}),
        ("{\"city\": 'Oslo', ~days~: 3,}", OSLO[1]),
        ("(city=~Oslo~, days=3)", OSLO[1]),
        ("{days:3,city:~Oslo~", OSLO[1]),
    ],
)
def test_gemma_4s_arguments_get_their_plain_meaning(chat_model, written, meant):
    assert calls_in(chat_model, "gemma4", gemma(written)) == [("trip", meant)]


@pytest.mark.parametrize("written", ["{city:~Oslo,days:3}", "{city:~Oslo,days:~3~}", "{city}"])
def test_gemma_4s_arguments_stay_broken_where_a_repair_could_be_wrong(chat_model, written):
    ((_, arguments),) = read_both_ways(prepare(chat_model(), "gemma4"), gemma(written)).written
    with pytest.raises(json.JSONDecodeError):
        json.loads(arguments)


KEYS = st.text("ab -1=)", min_size=1).map(str.strip).filter(bool)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text('a1 ,:{}[]"\\\n<'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=100)
@given(st.dictionaries(KEYS | st.just("city"), VALUES, max_size=3), st.text("a ,:}"))
def test_no_repair_changes_what_gemma_4_writes_correctly(chat_model, arguments, city):
    def spell(value):
        if isinstance(value, dict):
            return "{" + ",".join(f"{key}:{spell(member)}" for key, member in value.items()) + "}"
        if isinstance(value, list):
            return "[" + ",".join(map(spell, value)) + "]"
        return f"~{value}~" if isinstance(value, str) else json.dumps(value)

    arguments["city"] = city
    assert calls_in(chat_model, "gemma4", gemma(spell(arguments))) == [("trip", arguments)]


def test_a_gemma_4_thought_with_no_opening_tag_is_reasoning(chat_model):
    turn = prepare(chat_model(), "gemma4", "gemma4")
    assert read(turn, ["Hm.<channel|>Yes."]) == Read("Hm.", "Yes.")
    assert read(turn, ["Hm.", "<channel|>", "Yes."]) == Read("", "Hm.Yes.")
    assert read_both_ways(turn, "thought\nHm.<channel|>Yes.") == Read("Hm.", "Yes.")
    assert read_both_ways(turn, gemma("{}", "call:rest") + "<channel|>") == Read(written=[["rest", "{}"]])


def test_gemma_4_can_think_after_the_prompt_has_closed_its_thought(chat_model):
    turn = prepare(chat_model("{{ messages }}<|channel>thought\n<channel|>"), None, "gemma4")
    assert read_both_ways(turn, "So<|channel>thought\nHm.<channel|> yes.") == Read("Hm.", "So yes.")


def dsml(*parameters):
    lines = [
        f'<｜DSML｜parameter name="{key}" string="{flag}">{value}</｜DSML｜parameter>\n'
        for key, flag, value in parameters
    ]
    call = '<｜DSML｜invoke name="trip">\n' + "".join(lines) + "</｜DSML｜invoke>"
    return f"<｜DSML｜function_calls>\n{call}\n</｜DSML｜function_calls>"


@pytest.mark.parametrize("wrapper", [("arguments", "false"), ("arguments", "true"), ("input", "false")])
def test_arguments_that_are_wrapped_in_one_parameter_are_unwrapped(chat_model, wrapper):
    assert calls_in(chat_model, "deepseek_v32", dsml((*wrapper, JSON))) == [OSLO]


def test_a_parameter_named_arguments_stays_if_it_is_no_wrapper(chat_model):
    beside = dsml(("arguments", "false", JSON), ("days", "false", 1))
    assert calls_in(chat_model, "deepseek_v32", beside) == [("trip", {"arguments": OSLO[1], "days": 1})]
    assert calls_in(chat_model, "deepseek_v32", dsml(("arguments", "true", "-l"))) == [("trip", {"arguments": "-l"})]
    tools = [{"function": {"name": "trip", "parameters": {"properties": {"arguments": {"type": "object"}}}}}]
    declared = read_both_ways(prepare(chat_model(), "deepseek_v32", tools=tools), dsml(("arguments", "false", JSON)))
    assert declared.calls == [("trip", {"arguments": OSLO[1]})]


@pytest.mark.parametrize(
    "written", ["functions_trip_1", "functionstrip15", "functions.trip5", "trip:0", "trip", "call00003", "0", "call_a1"]
)
def test_a_kimi_id_in_any_spelling_finds_its_tool(chat_model, written):
    assert calls_in(chat_model, "kimi_k2", REPLIES["kimi_k2"][0].replace("functions.trip:0", written)) == [TRIP, REST]


@pytest.mark.parametrize(
    ("parser", "right", "slip"),
    [
        ("gemma4", "call:", ":"),
        ("gemma4", "call:", ""),
        ("gemma4", "call:", "- "),
        ("gemma4", "call:", "call:default_api:"),
        ("gemma4", "<tool_call|>", ""),
        ("hermes", "<tool_call>\n", ""),
        ("hermes", '"trip"', '"functions.trip"'),
        ("qwen3_coder", "<function=trip>", '<function name="trip">'),
        ("qwen3_coder", "<function=trip>", 'function=trip">'),
        ("qwen3_coder", "<parameter=days>", '<parameter name="days">'),
        ("minimax_m2", '"', "'"),
        ("minimax_m2", 'name="days"', "name=days"),
        ("minimax_m2", '<invoke name="rest">\n</invoke>', '<invoke name="rest"/>'),
        ("minimax_m2", "12</parameter>", "12"),
        ("deepseek_v32", "function_calls", "tool_calls"),
        ("deepseek_v32", 'name="city" string="true"', "name=“city”"),
        ("deepseek_v32", '"rest">\n', '"rest">\n{}\n'),
        ("deepseek_v3", "```json", "```"),
        ("deepseek_v3", "\n```<", "<"),
        ("kimi_k2", "calls_section", "call_section"),
        ("glm47", "rest", "rest{}"),
    ],
)
def test_a_slip_in_an_opener_or_a_tag_loses_no_call(chat_model, parser, right, slip):
    assert right in REPLIES[parser][0]
    text = REPLIES[parser][0].replace(right, slip).replace("['西安']", '["西安"]')
    assert calls_in(chat_model, parser, text) == [TRIP, REST]


def test_a_call_in_double_braces_is_a_call(chat_model):
    assert calls_in(chat_model, "hermes", f'<tool_call>{{{{"name": "trip", "arguments": {JSON}}}}}</tool_call>') == [
        OSLO
    ]


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        ("hermes", f'Send {{"name": "trip", "arguments": {JSON}}} to it.'),
        ("gemma4", "It starts with <|tool_call> and {a name}."),
        ("minimax_m2", "<invoked> <invoke it>"),
    ],
)
def test_text_that_only_resembles_a_call_stays_text(chat_model, parser, text):
    assert read_both_ways(prepare(chat_model(), parser), text) == Read(text=text)


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("<|channel|>commentary to=functions.rest json{}", Read(written=[["rest", "{}"]])),
        ("<|channel|>commentary to=functions.restjson<|message|>{}", Read(written=[["rest", "{}"]])),
        ("<|channel|>commentary to=functions/rest?<|message|>{}", Read(written=[["rest", "{}"]])),
        ("<|channel|>final It is 4.", Read(text="It is 4.")),
        ("<|channel|>final to=user<|message|>4.", Read(text="4.")),
        (f"<|channel|>analysis Hm.{NEXT}<|channel|>final<|message|>4.", Read("Hm.", "4.")),
    ],
)
def test_a_slip_in_a_harmony_header_loses_no_message(chat_model, text, wanted):
    assert read_both_ways(prepare(chat_model(), "openai"), text) == wanted
