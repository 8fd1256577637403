import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dist_engine.chat.request import ChatRequest
from dist_engine.config.server import ApiSettings
from dist_engine.errors import InvalidRequest
from tests.support.chat import REPLIES, TOOLS, USER, prepare, read_both_ways

NEXT = "<|end|><|start|>assistant"
# Each is as choosy as some published template.
TEMPLATES = {
    "any role, no calls": "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>",
    "turns, no system": """{% for m in messages %}
        {%- if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('Take turns') }}{% endif -%}
        <{{ m.role }}>{{ m.content }}{% endfor %}<assistant>""",
    "short ids, one call": """{{ tools | tojson }}{% for m in messages %}
        {%- if m.tool_calls %}{% set call = m.tool_calls[0] %}
            {%- if call.id | length != 9 %}{{ raise_exception('Nine characters') }}{% endif -%}
            <call {{ call.id }}>{{ call.function | tojson }}
        {%- elif m.role == 'tool' %}<result {{ m.tool_call_id }}>{{ m.content }}
        {%- elif m.role != 'system' or loop.first %}<{{ m.role }}>{{ m.content }}{% endif %}{% endfor %}<assistant>""",
    "text arguments, null content": """{% for m in messages %}<{{ m.role }}>
        {%- if m.content is none %}{% for x in m.tool_calls %}{{ x.function.name + x.function.arguments }}{% endfor %}
        {%- else %}{{ m.content }}{% endif %}{% endfor %}<assistant>""",
    "descriptions, thinking": """{% for x in tools or [] %}{{ x.function.name + x.function.description }}{% endfor %}
        {%- for m in messages %}<{{ m.role }}>{{ m.thinking }}{{ m.content }}
        {%- for x in m.tool_calls %}{{ x.function.arguments | items | list }}{% endfor %}{% endfor %}<assistant>""",
}


def call(call_id, arguments, name="trip"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def render(model, messages, **fields):
    return model.render(ChatRequest(messages=messages, **fields))


@st.composite
def conversations(draw):
    """Any that OpenAI accepts, and the texts that have to reach the model."""
    messages, parts = [], []

    def part():
        parts.append(f"text{len(parts)}x")
        return parts[-1]

    for role in draw(st.lists(st.sampled_from(["system", "developer", "user", "assistant", "calls"]), min_size=1)):
        if role != "calls":
            content = draw(st.sampled_from([part, part, str, lambda: [{"type": "text", "text": part()}]]))()
            messages.append({"role": role, "content": content})
            continue
        spellings = draw(st.lists(st.sampled_from(['{{"city": "{}"}}', '{{"city": "{}']), min_size=1, max_size=3))
        calls = [call(f"call_{len(parts)}_long", spelling.format(part())) for spelling in spellings]
        content = draw(st.sampled_from([part, str, lambda: None]))()
        messages.append({"role": "assistant", "content": content, "tool_calls": calls})
        if draw(st.booleans()):
            messages[-1]["reasoning"] = f"thought{len(parts)}x"
        messages += [{"role": "tool", "tool_call_id": x["id"], "content": part()} for x in draw(st.permutations(calls))]
    return messages, parts


def check_that_nothing_is_lost(model, removes_reasoning=False):
    @settings(max_examples=60)
    @given(conversations(), st.booleans())
    def check(conversation, with_tools):
        messages, parts = conversation
        prompt = render(model, messages, tools=TOOLS if with_tools else None)
        assert [part for part in parts + ["Plans a trip.", "rest"] * with_tools if part not in prompt] == []

    check()
    messages = [*USER]
    for n in "12":
        messages.append({"role": "assistant", "reasoning": f"Thought{n}", "content": "So", "tool_calls": [call(n, "")]})
        messages.append({"role": "tool", "tool_call_id": n, "content": "Done"})
    prompt = render(model, messages, tools=TOOLS, reasoning_effort="high")
    assert removes_reasoning or ("Thought1" in prompt and "Thought2" in prompt)


@pytest.mark.parametrize("template", TEMPLATES)
def test_every_conversation_reaches_the_model_whole(chat_model, template):
    check_that_nothing_is_lost(chat_model(TEMPLATES[template]))


def test_every_conversation_reaches_the_model_whole_through_a_published_template(chat_model, published):
    removes_reasoning = "split('</think>'" in published and "reasoning_content" not in published
    check_that_nothing_is_lost(chat_model(published), removes_reasoning)


@pytest.mark.parametrize("mode", ["deepseek_v32", "deepseek_v4"])
def test_every_conversation_reaches_deepseeks_built_in_prompts_whole(chat_model, mode):
    check_that_nothing_is_lost(chat_model(None, mode=mode))


def test_a_plain_conversation_gets_the_prompt_that_transformers_gives(chat_model, byte_tokenizer, published):
    messages = [*USER, {"role": "assistant", "content": "Hello"}, *USER]
    wanted = byte_tokenizer().apply_chat_template(
        messages, chat_template=published, tokenize=False, add_generation_prompt=True
    )
    assert render(chat_model(published), messages) == wanted


# By what a template writes for a call, the parsers that read it. The first mark that is found counts.
PARSERS = {
    "<|channel|>commentary": ["openai"],
    "<|tool_call>call:": ["gemma4"],
    "<function=trip>": ["qwen3_coder", "qwen3_xml"],
    "<arg_key>city": ["glm45", "glm47"],
    "<minimax:tool_call>": ["minimax_m2"],
    "<｜DSML｜function_calls>": ["deepseek_v32"],
    "function<｜tool▁sep｜>": ["deepseek_v3"],
    "<｜tool▁sep｜>": ["deepseek_v31"],
    "<|tool_call_begin|>": ["kimi_k2"],
    "[TOOL_CALLS]": ["mistral"],
    '{"name": "trip", "parameters"': ["llama3_json"],
}
ARGUMENTS = {"city": '1.10\n "西" </a> \\n', "days": 3, "stops": ["Xi'an"], "more": {"a": [True, 1.5], "b": "}"}}


def check_round_trip(model, parser):
    calls = [call("a", json.dumps(ARGUMENTS)), call("b", "{}", "rest")]
    results = [{"role": "tool", "tool_call_id": x["id"], "content": "Done"} for x in calls]
    messages = [{"role": "user", "content": "Question"}, {"role": "assistant", "tool_calls": calls}, *results]
    written = prepare(model, parser, messages=messages).prompt.rpartition("Question")[2]
    if parser == "openai":
        written = written[written.index("<|start|>assistant") :]
        written = re.sub(r"<\|start\|>functions.*?<\|end\|>", "", written)
    assert read_both_ways(prepare(model, parser), written).calls == [("trip", ARGUMENTS), ("rest", {})]


def test_a_call_that_a_published_template_writes_parses_back(chat_model, published):
    messages = [*USER, {"role": "assistant", "tool_calls": [call("a", '{"city": "Oslo"}')]}]
    prompt = render(chat_model(published), messages, tools=TOOLS)
    parsers = next((names for mark, names in PARSERS.items() if mark in prompt), ["hermes"])
    if "tool_calls" not in published:
        pytest.skip("this template writes no calls")
    assert parsers != ["hermes"] or "<tool_call>" in published, "the call was written for the template, not by it"
    for parser in parsers:
        check_round_trip(chat_model(published), parser)


@pytest.mark.parametrize("parser", sorted(set(REPLIES) - {"openai"}))
def test_a_template_without_calls_gets_them_in_the_models_format(chat_model, parser):
    check_round_trip(chat_model(), parser)


def test_results_keep_to_their_calls_when_ids_are_shortened_and_calls_are_parted(chat_model):
    calls = [call("call_first_of_two", "{}", "f"), call("call_second_of_two", "{}", "g")]
    results = [{"role": "tool", "tool_call_id": x["id"], "content": x["function"]["name"]} for x in reversed(calls)]
    model = chat_model(TEMPLATES["short ids, one call"])
    prompt = render(model, [*USER, {"role": "assistant", "tool_calls": calls}, *results])
    pairs = re.findall(r'<call (\w{9})>{"name": "(.)".*?<result \1>\2', prompt)
    assert [name for _, name in pairs] == ["f", "g"] and pairs[0][0] != pairs[1][0]


def test_a_template_that_takes_too_long_is_ended(chat_model, monkeypatch):
    model = chat_model("{% for m in messages %}{{ m.content }}{% for x in messages if x.a %}{% endfor %}{% endfor %}")
    monkeypatch.setattr("dist_engine.chat.prompt.template.MAX_RENDER_SECONDS", 0.2)
    with pytest.raises(InvalidRequest, match=r"more than 0\.2 s for 3000 messages"):
        render(model, USER * 3000)
    assert render(model, USER * 2) == "HiHi"


def test_a_template_that_calls_nothing_is_ended_too_in_any_thread(chat_model, monkeypatch):
    loops = "{% for a in messages %}{% for b in messages %}{% for c in messages %}{% endfor %}{% endfor %}{% endfor %}"
    model = chat_model("{% for m in messages %}{{ m.content }}{% endfor %}" + loops)
    monkeypatch.setattr("dist_engine.chat.prompt.template.MAX_RENDER_SECONDS", 0.2)
    with ThreadPoolExecutor(1) as thread:
        with pytest.raises(InvalidRequest, match=r"more than 0\.2 s for 1000 messages"):
            thread.submit(render, model, USER * 1000).result()
        assert thread.submit(render, model, USER * 2).result() == "HiHi"


def test_a_long_conversation_is_rendered_untraced_and_leaves_no_thread(chat_model, monkeypatch):
    monkeypatch.delattr("sys.settrace")
    model = chat_model("{% for m in messages %}{{ m.content }}{% endfor %}")
    assert render(model, USER * 1000) == "Hi" * 1000
    assert "deadline" not in [thread.name for thread in threading.enumerate()]


def test_a_developer_message_is_a_system_message(chat_model):
    assert render(chat_model(), [{"role": "developer", "content": "a"}]) == "<|system|>a\n<|assistant|>"


def test_documents_reach_a_template_that_does_not_know_them(chat_model):
    assert "The text" in render(chat_model(), USER, documents=[{"text": "The text"}])


def test_a_role_that_the_template_would_drop_is_refused(chat_model):
    model = chat_model("{% for m in messages if m.role in ('user', 'assistant', 'own') %}{{ m.content }}{% endfor %}")
    assert render(model, [{"role": "own", "content": "a"}]) == "a"
    with pytest.raises(InvalidRequest, match="role 'other'"):
        render(model, [{"role": "other", "content": "a"}])


@pytest.mark.parametrize(
    ("ending", "parser", "wanted"),
    [
        ("{% if enable_thinking is false %}OFF{% endif %}", "qwen3", "OFF"),
        ("{{ '<think>' if thinking else '</think>' }}", "deepseek_v3", "</think>"),
        ("<think>", None, "<think></think>"),
        ("", "kimi_k2", "<think></think>"),
        ("{{ reasoning_effort }}" + NEXT, "openai_gptoss", f"low{NEXT}<|channel|>analysis<|message|>{NEXT}"),
    ],
)
def test_no_reasoning_effort_turns_thinking_off(chat_model, ending, parser, wanted):
    model = chat_model("{% for m in messages %}{{ m.content }}{% endfor %}" + ending)
    assert prepare(model, None, parser, reasoning_effort="none").prompt == "Hi" + wanted


def test_an_effort_that_the_template_rejects_becomes_the_nearest_that_it_takes(chat_model):
    model = chat_model(
        "{% if reasoning_effort | default('low') not in ('low', 'xhigh') %}{{ raise_exception('No') }}{% endif %}"
        "{% for m in messages %}{{ m.content }}{% endfor %} {{ reasoning_effort }}"
    )
    assert [render(model, USER, reasoning_effort=effort) for effort in ("medium", "high")] == ["Hi low", "Hi xhigh"]
    assert render(model, USER, reasoning_effort="high", chat_template_kwargs={"reasoning_effort": "low"}) == "Hi low"


def test_a_requests_variables_replace_its_effort_which_replaces_the_servers(chat_model):
    model = chat_model("{% for m in messages %}{{ m.content }}{% endfor %} {{ enable_thinking }} {{ thinking }}")
    server = ApiSettings(default_chat_template_kwargs={"thinking": False})
    for fields, wanted in [
        ({}, False),
        ({"reasoning_effort": "low"}, True),
        ({"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}}, False),
    ]:
        assert model.render(ChatRequest(messages=USER, **fields), server) == f"Hi {wanted} {wanted}"


def test_tools_that_may_not_be_called_can_be_left_out(chat_model):
    request = ChatRequest(messages=USER, tools=TOOLS, tool_choice="none")
    assert "trip" in chat_model().render(request)
    assert "trip" not in chat_model().render(request, ApiSettings(exclude_tools_when_tool_choice_none=True))
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}
    prompt = prepare(chat_model(), "hermes", tool_choice=choice).prompt
    assert "rest" in prompt and "trip" not in prompt


def test_deepseek_v32_keeps_the_reasoning_since_the_user_last_spoke(chat_model):
    messages = [
        {"role": "system", "content": "S"},
        {"role": "user", "content": "U1"},
        {"role": "assistant", "content": "A1", "reasoning": "R1"},
        {"role": "user", "content": "U2"},
        {"role": "assistant", "reasoning": "R2", "tool_calls": [call("a", '{"days": 3}')]},
        {"role": "tool", "tool_call_id": "a", "content": "T"},
    ]
    model = chat_model(None, mode="deepseek_v32")
    assert render(model, messages, chat_template_kwargs={"thinking": True}) == (
        "<｜begin▁of▁sentence｜>S<｜User｜>U1<｜Assistant｜></think>A1<｜end▁of▁sentence｜><｜User｜>U2<｜Assistant｜>"
        '<think>R2</think>\n\n<｜DSML｜function_calls>\n<｜DSML｜invoke name="trip">\n'
        '<｜DSML｜parameter name="days" string="false">3</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
        "</｜DSML｜function_calls><｜end▁of▁sentence｜>\n\n"
        "<function_results>\n<result>T</result>\n</function_results>\n\n<think>"
    )
    assert render(model, USER).endswith("Hi<｜Assistant｜></think>")
    check_round_trip(model, "deepseek_v32")


def test_deepseek_v4_has_results_in_the_users_turn_and_with_tools_keeps_all_reasoning(chat_model):
    """The expected texts are those of DeepSeek's own encoder."""
    messages = [
        {"role": "system", "content": "S"},
        {"role": "user", "content": "U1"},
        {"role": "assistant", "content": "A1", "reasoning": "R1"},
        {"role": "user", "content": "U2"},
        {"role": "assistant", "reasoning": "R2", "tool_calls": [call("a", '{"days": 3}'), call("b", "{}", "rest")]},
        {"role": "tool", "tool_call_id": "b", "content": "TB"},
        {"role": "tool", "tool_call_id": "a", "content": "TA"},
        {"role": "user", "content": "U3"},
    ]
    model = chat_model(None, mode="deepseek_v4")
    prompt = prepare(model, "deepseek_v4", messages=messages, reasoning_effort="low").prompt
    assert prompt.startswith("<｜begin▁of▁sentence｜>S\n\n## Tools\n\nYou have access")
    assert prompt.endswith(
        "schemas to invoke tool calls.\n<｜User｜>U1<｜Assistant｜><think>R1</think>A1<｜end▁of▁sentence｜>"
        '<｜User｜>U2<｜Assistant｜><think>R2</think>\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name="trip">\n'
        '<｜DSML｜parameter name="days" string="false">3</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
        '<｜DSML｜invoke name="rest">\n\n</｜DSML｜invoke>\n</｜DSML｜tool_calls><｜end▁of▁sentence｜>'
        "<｜User｜><tool_result>TA</tool_result>\n\n<tool_result>TB</tool_result>\n\nU3<｜Assistant｜><think>"
    )
    assert render(model, messages[1:4], reasoning_effort="low") == (
        "<｜begin▁of▁sentence｜><｜User｜>U1<｜Assistant｜></think>A1<｜end▁of▁sentence｜><｜User｜>U2<｜Assistant｜><think>"
    )
    check_round_trip(model, "deepseek_v4")
