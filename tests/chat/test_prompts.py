"""Prompts that a model's template alone would get wrong."""

import copy
import os
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dist_engine.chat.model import ChatModel
from dist_engine.chat.request import ChatRequest
from tests.chat.test_fitting import TEMPLATES, call, check_round_trip, check_that_nothing_is_lost, render
from tests.support.chat import TOOLS, USER, special_tokens


def result(call_id, content):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def step(call_id, **fields):
    return {"role": "assistant", "tool_calls": [call(call_id, '{"city": "Oslo"}')], **fields}


LOOP = [{"role": "system", "content": "Rules"}, *USER, step("a", reasoning="Thought"), result("a", "Sunny")]
REMINDER = {"role": "system", "content": "Hurry"}
LATER_SYSTEM = {
    "refused, and a user ends the reasoning": """{% for m in messages %}
        {%- if m.role == 'system' and not loop.first %}{{ raise_exception('System first') }}{% endif -%}
        <{{ m.role }}>{% if 'user' not in messages[loop.index:] | map(attribute='role') %}{{ m.reasoning_content }}
        {%- endif %}{{ m.content }}{{ m.tool_calls | default('') | tojson }}{% endfor %}<assistant>""",
    "moved to the top": """{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}
        {%- for m in messages if m.role != 'system' %}<{{ m.role }}>{{ m.content }}
        {{- m.tool_calls | default('') | tojson }}{% endfor %}<assistant>""",
}


def check_that_a_system_message_stays_in_place(model):
    without = render(model, LOOP, tools=TOOLS, reasoning_effort="high")
    prompt = render(model, [*LOOP, REMINDER], tools=TOOLS, reasoning_effort="high")
    before, _, after = without.partition("Sunny")
    assert prompt.startswith(before + "Sunny")
    assert "Hurry" in prompt[len(before) :]
    assert prompt.endswith(after[-9:])
    longer = render(model, [*LOOP, REMINDER, step("b"), result("b", "Wet")], tools=TOOLS, reasoning_effort="high")
    assert longer.index("Sunny") < longer.index("Hurry") < longer.index("Wet")


@pytest.mark.parametrize("template", LATER_SYSTEM)
def test_a_system_message_after_a_result_stays_in_place(chat_model, template):
    check_that_a_system_message_stays_in_place(chat_model(LATER_SYSTEM[template]))


def test_a_system_message_after_a_result_stays_in_place_in_a_published_template(chat_model, published):
    if "tool_calls" not in published:
        pytest.skip("this template has no place for results")
    check_that_a_system_message_stays_in_place(chat_model(published))


def test_deepseek_v32_needs_no_flag(byte_tokenizer):
    model = ChatModel(byte_tokenizer(), None, "auto", "DeepseekV32ForCausalLM")
    assert render(model, USER) == "<｜begin▁of▁sentence｜><｜User｜>Hi<｜Assistant｜></think>"
    check_that_a_system_message_stays_in_place(model)
    shipped = copy.deepcopy(byte_tokenizer())
    shipped.chat_template = TEMPLATES["any role, no calls"]
    assert render(ChatModel(shipped, None, "auto", "DeepseekV32ForCausalLM"), USER) == "<user>Hi<assistant>"


def test_deepseek_v4_needs_no_flag_and_thinks_hard_by_default(byte_tokenizer):
    model = ChatModel(byte_tokenizer(), None, "auto", "DeepseekV4ForCausalLM")
    assert render(model, USER).startswith("<｜begin▁of▁sentence｜>Reasoning Effort: Absolute maximum")
    assert render(model, USER, reasoning_effort="max").startswith("<｜begin▁of▁sentence｜>Reasoning Effort: Beyond")
    assert render(model, USER, reasoning_effort="none") == "<｜begin▁of▁sentence｜><｜User｜>Hi<｜Assistant｜></think>"
    check_that_a_system_message_stays_in_place(model)


# Like Gemma 4's: results stand in the model's turn, and text comes after them and closes it.
GEMMA_4 = """{% for m in messages if m.role != 'tool' %}
    {%- if not (m.role == 'assistant' and loop.previtem and loop.previtem.role == 'assistant') %}<|turn>{{ m.role }}
    {%- endif %}{{ m.reasoning }}
    {%- for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}
    {%- for c in m.tool_calls %}{% for r in messages if r.tool_call_id == c.id -%}
    <|tool_response>{{ c.function.name }}={{ r.content }}{% endfor %}{% endfor %}{{ m.content }}
    {%- if m.content or not m.tool_calls %}<turn|>{% endif %}{% endfor %}
    {%- if messages[-1].role != 'tool' %}<|turn>assistant{% endif %}"""


@pytest.mark.parametrize(
    "steps", [[step("a", content="Checking.")], [{"role": "assistant", "content": "Checking."}, step("a")]]
)
def test_gemma_4s_turn_stays_open_after_text_and_a_call(chat_model, steps):
    assert render(chat_model(GEMMA_4), [*USER, *steps, result("a", "Sunny")]) == (
        '<|turn>userHi<turn|><|turn>assistantChecking.<|tool_call>call:trip{"city": "Oslo"}<|tool_response>trip=Sunny'
    )


def test_every_conversation_reaches_gemma_4_whole(chat_model):
    check_that_nothing_is_lost(chat_model(GEMMA_4))


def test_results_keep_to_their_calls_when_a_client_repeats_an_id(chat_model):
    calls = [call("call_0", "{}", "f"), call("call_0", "{}", "g")]
    messages = [*USER, {"role": "assistant", "tool_calls": calls}, result("call_0", "1"), result("call_0", "2")]
    prompt = render(chat_model(GEMMA_4), [*messages, step("call_0"), result("call_0", "3")])
    assert re.findall(r"\w+=\d", prompt) == ["f=1", "g=2", "trip=3"]


@pytest.mark.parametrize(
    "rule",
    [
        "m.tool_calls and m.tool_calls[0].id | length < 9",
        "m.role == 'tool' and not (m.tool_call_id | length == 9 and m.tool_call_id.isalnum())",
        "m.role == 'tool' and m.name is undefined",
    ],
)
def test_a_templates_rule_for_ids_and_names_is_met(chat_model, rule):
    model = chat_model(
        "{% for m in messages %}{% if "
        + rule
        + " %}{{ raise_exception('No') }}{% endif %}<{{ m.role }}>{{ m.content }}"
        "{% for c in m.tool_calls %}{{ c.id }}{{ c.function | tojson }}{% endfor %}{{ m.tool_call_id }}{% endfor %}"
    )
    assert re.search(r">(\w+)\{.*<tool>Sunny\1$", render(model, LOOP))


STOP = {"type": "object", "properties": {"town": {"type": "string", "description": "Its name."}}, "required": ["town"]}
ROUTE = {
    "name": "route",
    "description": "Plans a route.\nSlowly.",
    "parameters": {
        "type": "object",
        "properties": {
            "stops": {"type": "array", "items": STOP, "minItems": 1},
            "mode": {"type": "string", "enum": ["bus", "foot"], "default": "bus"},
            "days": {"type": ["integer", "null"]},
        },
        "required": ["stops"],
    },
}
ROUTE_TOOLS = [{"type": "function", "function": ROUTE}]
KIMI = "{{ tools_ts_str or tools | tojson }}{% for m in messages %}|{{ m.content }}{% endfor %}"
KIMI_TOOLS = """# Tools

## functions
namespace functions {
// Plans a route.
// Slowly.
type route = (_: {
  // minItems: 1
  stops: Array<{
    // Its name.
    town: string
  }>,
  days?: number | null,
  // Default: "bus"
  mode?: "bus" | "foot"
}) => any;
interface stop "Xi'an" | "西安"
// Plans a trip.
type trip = (_: {
  city: string,
  // maximum: 9, minimum: 1
  days: number,
  // maxItems: 2
  stops?: Array<stop>,
  [k: string]: never
}) => any;
type rest = (_: {}) => any;
}
"""


def test_kimi_k25_gets_its_tools_in_typescript(chat_model):
    assert render(chat_model(KIMI), USER, tools=ROUTE_TOOLS + TOOLS) == KIMI_TOOLS + "|Hi"


def test_kimi_k25_gets_json_for_a_schema_that_its_typescript_cannot_express(chat_model):
    tools = [{"function": {"name": "f", "parameters": {"properties": {"a": {"oneOf": [{"type": "string"}]}}}}}]
    assert '"oneOf"' in render(chat_model(KIMI), USER, tools=tools)


HARMONY_CHAT = [
    {"role": "system", "content": "Rules"},
    *USER,
    {"role": "assistant", "content": "Hello", "reasoning": "Over"},
    {"role": "user", "content": "Go"},
    {"role": "assistant", "content": "So", "reasoning": "Hm", "tool_calls": [call("a", '{"stops":[]}', "route")]},
    result("a", '{"way": "north"}\nDone'),
    REMINDER,
]
# As openai-harmony 0.0.8 renders it.
HARMONY_PROMPT = """<|start|>system<|message|>You are ChatGPT, a large language model trained by OpenAI.
Knowledge cutoff: 2024-06
Current date: TODAY

Reasoning: high

# Valid channels: analysis, commentary, final. Channel must be included for every message.
Calls to these tools must go to the commentary channel: 'functions'.<|end|><|start|>developer<|message|># Instructions

Rules

# Tools

## functions

namespace functions {

// Plans a route.
// Slowly.
type route = (_: {
stops: {
    // Its name.
    town: string,
    }[],
mode?: "bus" | "foot", // default: bus
days?: number | null,
}) => any;

} // namespace functions<|end|><|start|>user<|message|>Hi<|end|>\
<|start|>assistant<|channel|>final<|message|>Hello<|end|><|start|>user<|message|>Go<|end|>\
<|start|>assistant<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>commentary<|message|>So<|end|>\
<|start|>assistant to=functions.route<|channel|>commentary json<|message|>{"stops":[]}<|call|>\
<|start|>functions.route to=assistant<|channel|>commentary<|message|>{"way": "north"}
Done<|end|><|start|>developer<|message|># Instructions

Hurry<|end|><|start|>assistant"""


@pytest.fixture(scope="module")
def gpt_oss_tokenizer(byte_tokenizer):
    tokenizer = copy.deepcopy(byte_tokenizer(*special_tokens("openai")))
    tokenizer.chat_template = (
        "# Valid channels: analysis, commentary, final. Channel must be included for every message."
        "{% for m in messages %}{{ m.content | tojson }}{% endfor %}"
    )
    return tokenizer


@pytest.fixture(scope="module")
def gpt_oss(gpt_oss_tokenizer):
    return ChatModel(gpt_oss_tokenizer)


def test_gpt_oss_gets_harmonys_own_rendering(gpt_oss):
    prompt = render(gpt_oss, HARMONY_CHAT, tools=ROUTE_TOOLS, reasoning_effort="high")
    assert re.sub(r"\d{4}-\d\d-\d\d", "TODAY", prompt) == HARMONY_PROMPT


def test_every_conversation_reaches_gpt_oss_whole(gpt_oss):
    check_that_nothing_is_lost(gpt_oss)
    check_round_trip(gpt_oss, "openai")
    continued = render(gpt_oss, [*USER, {"role": "assistant", "content": "It is"}], continue_final_message=True)
    assert continued.endswith("<|start|>assistant<|channel|>final<|message|>It is")


def test_gpt_oss_gets_a_template_when_one_is_asked_for(gpt_oss_tokenizer):
    template = gpt_oss_tokenizer.chat_template
    for model in (ChatModel(gpt_oss_tokenizer, template), ChatModel(gpt_oss_tokenizer, None, "hf")):
        assert model.render(ChatRequest(messages=USER)).endswith('"Hi"')


@pytest.fixture(scope="module")
def harmony():
    if not os.environ.get("TIKTOKEN_ENCODINGS_BASE"):
        pytest.skip("TIKTOKEN_ENCODINGS_BASE must name a folder with o200k_base.tiktoken")
    return pytest.importorskip("openai_harmony")


@pytest.fixture(scope="module")
def encoding(harmony):
    return harmony.load_harmony_encoding("HarmonyGptOss")


def test_the_recorded_prompt_is_what_openai_harmony_renders(harmony, encoding):
    def message(role, content, channel=None):
        made = harmony.Message.from_role_and_content(harmony.Role(role), content)
        return made.with_channel(channel) if channel else made

    system = harmony.SystemContent.new().with_conversation_start_date("TODAY")
    developer = harmony.DeveloperContent.new().with_instructions("Rules")
    function = harmony.Author.new(harmony.Role.TOOL, "functions.route")
    answer = harmony.Message.from_author_and_content(function, '{"way": "north"}\nDone')
    messages = [
        message("system", system.with_reasoning_effort(harmony.ReasoningEffort.HIGH)),
        message("developer", developer.with_function_tools([harmony.ToolDescription.new(**ROUTE)])),
        message("user", "Hi"),
        message("assistant", "Hello", "final"),
        message("user", "Go"),
        message("assistant", "Hm", "analysis"),
        message("assistant", "So", "commentary"),
        message("assistant", '{"stops":[]}', "commentary").with_recipient("functions.route").with_content_type("json"),
        answer.with_channel("commentary").with_recipient("assistant"),
        message("developer", harmony.DeveloperContent.new().with_instructions("Hurry")),
    ]
    conversation = harmony.Conversation.from_messages(messages)
    tokens = encoding.render_conversation_for_completion(conversation, harmony.Role.ASSISTANT)
    assert encoding.decode(tokens) == HARMONY_PROMPT


def schemas(inner):
    keywords = {
        "type": st.sampled_from(["string", "integer", "boolean", "null", "array", "object", ["integer", "null"]]),
        "description": st.sampled_from(["", "One", "Two\nlines"]),
        "title": st.just("Title"),
        "default": st.sampled_from(["a", 1.5, None, {"b": [1, "é"]}]),
        "enum": st.sampled_from([["a", "b"], [1]]),
        "nullable": st.booleans(),
        "examples": st.sampled_from([[], ["a", 1]]),
        "required": st.just(["a"]),
        "items": inner,
        "oneOf": st.lists(inner, max_size=2),
        "properties": st.dictionaries(st.sampled_from("ba"), inner),
    }
    return st.fixed_dictionaries({}, optional=keywords)


@given(st.recursive(schemas(st.just(True)), schemas, max_leaves=4))
def test_any_schema_is_declared_as_openai_harmony_declares_it(gpt_oss, harmony, encoding, schema):
    function = {"name": "f", "description": "", "parameters": {"type": "object", "properties": {"a": schema}}}
    developer = harmony.DeveloperContent.new().with_function_tools([harmony.ToolDescription.new(**function)])
    wanted = encoding.decode(encoding.render(harmony.Message.from_role_and_content(harmony.Role.DEVELOPER, developer)))
    assert wanted in render(gpt_oss, USER, tools=[{"function": function}])
