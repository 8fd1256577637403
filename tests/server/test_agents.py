"""The three chat APIs, through their real clients, in front of a model that follows a script."""

import ast
import asyncio
import json
import os
import re
import signal
from contextlib import closing

import agents
import anthropic
import openai
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.responses import Response, ResponseStreamEvent

from dist_engine.server.bodies import Chat, Completion
from dist_engine.server.messages import Messages
from dist_engine.server.responses import Responses
from tests.support.processes import ROOT, pids_of
from tests.support.scripted import ANSWER, ARGUMENTS, FLAGS, PREFACE, THOUGHT, save_scripted
from tests.support.servers import Server

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "number"}}}
CHAT_TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
RESPONSES_TOOLS = [{"type": "function", "name": "weather", "parameters": SCHEMA, "strict": False}]
MESSAGES_TOOLS = [{"name": "weather", "input_schema": SCHEMA}]
YES = {"type": "object", "properties": {"ok": {"const": True}}, "required": ["ok"], "additionalProperties": False}
HI = [{"role": "user", "content": "Hi"}]
# What the model must see on its second turn, through whichever API.
SECOND_PROMPT = (
    f"<|function|>{json.dumps(CHAT_TOOLS[0]['function'])}\n<|system|>Be brief.;<|user|>Hi;"
    '<|assistant|>(Need data.)Checking.[weather {"city": "Oslo", "days": 1.1}];<|tool|>sun;<|assistant|><answer>'
)
TOKENS, THOUGHT_TOKENS = 11, 3
SMALLEST = {
    "/v1/chat/completions": {"messages": HI},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": HI, "max_tokens": 50},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_scripted(tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="module")
def server(model):
    flags = (*FLAGS, "--api-key", "secret", "--enable-log-requests")
    with Server(model, *flags, key="secret", env={"VLLM_SERVER_DEV_MODE": "1"}) as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture(scope="module")
def claude(server):
    return anthropic.Anthropic(base_url=server.url, api_key="secret", max_retries=0).messages


def prompt_of(server, reply_id):
    return ast.literal_eval(re.search(rf"Request '{reply_id}': (.*), SamplingParams\(", server.log)[1])


def read_events(response):
    events = []
    for name, data in re.findall(r"event: (.*)\ndata: (.*)\n\n", response):
        events.append(json.loads(data))
        assert events[-1]["type"] == name
    return events


# Tool loops.


def test_the_openai_client_runs_a_streamed_tool_loop_on_chat_completions(server):
    def turn(messages):
        options = {"tools": CHAT_TOOLS, "stream_options": {"include_usage": True}}
        with server.client.chat.completions.stream(model="m", messages=messages, **options) as stream:
            pieces = [event.arguments_delta for event in stream if event.type == "tool_calls.function.arguments.delta"]
            return stream.get_final_completion(), list(filter(None, pieces))

    messages = [{"role": "developer", "content": "Be brief."}, *HI]
    # The arguments come in pieces, though not in every turn, since a busy server joins tokens that arrive together.
    assert any(len(turn(messages)[1]) > 1 for _ in range(20))
    (streamed, _), plain = turn(messages), server.chat(messages, tools=CHAT_TOOLS)
    for reply in (plain, streamed):
        message, (call,) = reply.choices[0].message, reply.choices[0].message.tool_calls
        assert (message.reasoning, message.content, reply.choices[0].finish_reason) == (THOUGHT, PREFACE, "tool_calls")
        assert (call.function.name, call.function.arguments) == ("weather", ARGUMENTS)
        assert reply.usage.completion_tokens_details.reasoning_tokens == THOUGHT_TOKENS
    last, _ = turn([*messages, message.to_dict(), {"role": "tool", "tool_call_id": call.id, "content": "sun"}])
    assert (last.choices[0].message.content, last.choices[0].finish_reason) == (ANSWER, "stop")
    assert prompt_of(server, last.id) == SECOND_PROMPT


def test_the_openai_client_runs_a_streamed_tool_loop_on_responses(server):
    options = {"model": "m", "instructions": "Be brief.", "tools": RESPONSES_TOOLS}

    def turn(items):
        with server.client.responses.stream(input=items, **options) as stream:
            return stream.get_final_response()

    for reply in (server.client.responses.create(input="Hi", **options), turn(HI)):
        thought, _, call = reply.output
        assert (reply.status, thought.content[0].text, reply.output_text) == ("completed", THOUGHT, PREFACE)
        assert (call.name, call.arguments) == ("weather", ARGUMENTS)
        assert (reply.usage.output_tokens, reply.usage.output_tokens_details.reasoning_tokens) == (
            TOKENS,
            THOUGHT_TOKENS,
        )
    last = turn([*HI, *reply.output, {"type": "function_call_output", "call_id": call.call_id, "output": "sun"}])
    assert (last.output_text, prompt_of(server, last.id)) == (ANSWER, SECOND_PROMPT)


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_the_anthropic_client_runs_a_streamed_tool_loop(server, claude, display):
    system = [{"type": "text", "text": "x-anthropic-billing-header: 1"}, {"type": "text", "text": "Be brief."}]
    options = {"model": "m", "system": system, "tools": MESSAGES_TOOLS}
    options["thinking"] = {"type": "adaptive", "display": display}

    def turn(messages):
        with claude.stream(messages=messages, max_tokens=9000, **options) as stream:
            return stream.get_final_message()

    for reply in (claude.create(messages=HI, max_tokens=50, **options), turn(HI)):
        thought, text, call = reply.content
        assert (thought.thinking, text.text) == ("" if display == "omitted" else THOUGHT, PREFACE)
        assert (call.name, call.input, reply.stop_reason) == ("weather", json.loads(ARGUMENTS), "tool_use")
        assert (reply.usage.output_tokens, reply.usage.output_tokens_details.thinking_tokens) == (
            TOKENS,
            THOUGHT_TOKENS,
        )
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "sun"}]}
    messages = [*HI, {"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]
    last = turn(messages)
    assert ([block.text for block in last.content], last.stop_reason) == ([ANSWER], "end_turn")
    assert prompt_of(server, last.id) == SECOND_PROMPT
    count = server.call("/tokenize", {"prompt": SECOND_PROMPT})[1]["count"]
    assert claude.count_tokens(messages=messages, **options).input_tokens == count
    assert last.usage.input_tokens + last.usage.cache_read_input_tokens == count > last.usage.input_tokens


@pytest.mark.parametrize("api", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
def test_openai_agents_runs_a_streamed_tool_loop(server, api):
    agents.set_tracing_disabled(True)
    calls = []

    @agents.function_tool
    def weather(city: str, days: float) -> str:
        calls.append((city, days))
        return "sun"

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="secret", max_retries=0) as client:
            agent = agents.Agent("forecaster", instructions="Be brief.", tools=[weather], model=api("m", client))
            result = agents.Runner.run_streamed(agent, "Hi")
            events = [event.data async for event in result.stream_events() if event.type == "raw_response_event"]
        return result.final_output, [event.delta for event in events if event.type == "response.output_text.delta"]

    answer, pieces = asyncio.run(run())
    assert (calls, answer, "".join(pieces)) == ([("Oslo", 1.1)], ANSWER, PREFACE + ANSWER)


def test_the_examples_in_the_docs_run(server, capsys):
    page = (ROOT / "docs/agents.md").read_text().replace("http://127.0.0.1:8000", server.url)
    for example in re.findall(r"```python\n(.*?)```", page.replace('"qwen"', '"m"').replace("KEY", "secret"), re.S):
        exec(example, {"__name__": "example"})
    assert capsys.readouterr().out.splitlines() == [ANSWER] * 3


# The replies' shapes, by the clients' own types.


@pytest.mark.parametrize(("most", "status"), [(50, "completed"), (8, "incomplete")])
def test_responses_events_follow_the_spec(server, most, status):
    body = {"input": "Hi", "tools": RESPONSES_TOOLS, "max_output_tokens": most, "metadata": {"a": "b"}}
    events = read_events(server.call("/v1/responses", body | {"stream": True})[1])
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert re.fullmatch(
        r"created in_progress (output_item.added content_part.added (\w+_text.delta )+\w+_text.done content_part.done "
        r"output_item.done ){2}output_item.added (function_call_arguments.delta )+function_call_arguments.done "
        rf"output_item.done {status}",
        " ".join(event["type"].removeprefix("response.") for event in events),
    )
    arguments = ARGUMENTS if status == "completed" else '{"city": "Os'
    deltas = [event for event in events if "delta" in event]
    for reply in map(Response.model_validate, (events[-1]["response"], server.call("/v1/responses", body)[1])):
        assert (reply.status, reply.output[2].status, reply.output[2].arguments) == (status, status, arguments)
        assert reply.metadata == {"a": "b"}
        assert status == "completed" or reply.incomplete_details.reason == "max_output_tokens"
    items = events[-1]["response"]["output"]
    texts = ["".join(event["delta"] for event in deltas if event["item_id"] == item["id"]) for item in items]
    assert texts == [THOUGHT, PREFACE, arguments]


def test_messages_events_follow_the_spec(server):
    body = SMALLEST["/v1/messages"] | {"tools": MESSAGES_TOOLS}
    events = read_events(server.call("/v1/messages", body | {"stream": True})[1])
    pydantic.TypeAdapter(list[anthropic.types.RawMessageStreamEvent]).validate_python(events)
    assert re.fullmatch(
        r"message_start (content_block_start (content_block_delta )+content_block_stop ){3}message_delta message_stop",
        " ".join(event["type"] for event in events),
    )
    assert events[0]["message"]["content"] == []
    anthropic.types.Message.model_validate(server.call("/v1/messages", body)[1])


def test_messages_says_why_it_stopped(claude):
    def stop(text="Hi", max_tokens=50, **options):
        messages = [{"role": "user", "content": text}]
        reply = claude.create(model="m", messages=messages, max_tokens=max_tokens, tools=MESSAGES_TOOLS, **options)
        return reply.stop_reason, reply.stop_sequence, reply.content[-1].type if reply.content else None

    assert stop(stop_sequences=["king"]) == ("stop_sequence", "king", "text")
    assert stop(max_tokens=8) == ("max_tokens", None, "tool_use")
    assert stop(max_tokens=0) == ("max_tokens", None, None)
    room = 4096 - claude.count_tokens(model="m", messages=HI, tools=MESSAGES_TOOLS).input_tokens
    assert stop("a" * room) == ("model_context_window_exceeded", None, "thinking")


def test_a_long_plain_reply_is_parsed_like_a_short_one(server):
    reply = server.chat(tools=CHAT_TOOLS, n=128)
    assert reply.usage.completion_tokens_details.reasoning_tokens == 128 * THOUGHT_TOKENS
    assert [choice.message.tool_calls[0].function.arguments for choice in reply.choices] == [ARGUMENTS] * 128


# Features, alone and together.


def test_each_api_turns_thinking_off(server, claude):
    message = server.chat(reasoning_effort="none", max_tokens=1).choices[0].message
    assert (message.reasoning, message.content) == (None, PREFACE)
    message = server.chat(chat_template_kwargs={"enable_thinking": False}, max_tokens=1).choices[0].message
    assert (message.reasoning, message.content) == (None, PREFACE)
    reply = server.client.responses.create(model="m", input="Hi", reasoning={"effort": "none"}, max_output_tokens=1)
    assert (len(reply.output), reply.output_text) == (1, PREFACE)
    reply = claude.create(model="m", messages=HI, thinking={"type": "disabled"}, max_tokens=1)
    assert [block.text for block in reply.content] == [PREFACE]


def test_each_api_closes_the_thinking_at_its_budget(server, claude):
    options = {"model": "m", "messages": HI, "max_tokens": 50, "tools": MESSAGES_TOOLS}
    options["thinking"] = {"type": "enabled", "budget_tokens": 1}
    with claude.stream(**options) as stream:
        streamed = stream.get_final_message()
    for reply in (claude.create(**options), streamed):
        thought, text, call = reply.content
        assert (thought.thinking, text.text, call.name) == ("Need", PREFACE, "weather")
    budget = {"thinking_token_budget": 1}
    assert server.chat(**budget).choices[0].message.reasoning == "Need"
    assert server.client.responses.create(model="m", input="Hi", extra_body=budget).output[0].content[0].text == "Need"


def test_each_api_holds_a_strict_tool_to_its_schema_when_the_model_chooses(server, claude):
    """The script's own arguments do not fit the schema."""
    function = {"name": "weather", "parameters": YES, "strict": True}
    options = {"parallel_tool_calls": False}
    message = server.chat(tools=[{"type": "function", "function": function}], **options).choices[0].message
    assert json.loads(message.tool_calls[0].function.arguments) == {"ok": True}
    reply = server.client.responses.create(model="m", input="Hi", tools=[{"type": "function", **function}], **options)
    assert json.loads(reply.output[2].arguments) == {"ok": True}
    tools = [{"name": "weather", "input_schema": YES, "strict": True}]
    assert claude.create(model="m", messages=HI, max_tokens=999, tools=tools).content[2].input == {"ok": True}


def test_each_api_gives_structured_output_after_the_reasoning(server, claude):
    wanted = {"name": "yes", "schema": YES, "strict": True}
    message = server.chat(response_format={"type": "json_schema", "json_schema": wanted}).choices[0].message
    assert (message.reasoning, json.loads(message.content)) == (THOUGHT, {"ok": True})
    message = server.chat(structured_outputs={"choice": ["yes"]}).choices[0].message
    assert (message.reasoning, message.content) == (THOUGHT, "yes")
    reply = server.client.responses.create(model="m", input="Hi", text={"format": {"type": "json_schema", **wanted}})
    assert (reply.output[0].content[0].text, json.loads(reply.output_text)) == (THOUGHT, {"ok": True})
    config = {"format": {"type": "json_schema", "schema": YES}}
    thought, text = claude.create(model="m", messages=HI, max_tokens=999, output_config=config).content
    assert (thought.thinking, json.loads(text.text)) == (THOUGHT, {"ok": True})


def test_each_api_forces_or_forbids_a_call(server, claude):
    def responses(choice):
        tools = [*RESPONSES_TOOLS, {"type": "function", "name": "agree", "parameters": YES}]
        options = {"tools": tools, "tool_choice": choice, "parallel_tool_calls": False}
        output = server.client.responses.create(model="m", input="Hi", **options).output
        return [(item.name, json.loads(item.arguments)) for item in output if item.type == "function_call"]

    def messages(choice, tools):
        content = claude.create(model="m", messages=HI, max_tokens=999, tools=tools, tool_choice=choice).content
        return [(block.name, block.input) for block in content if block.type == "tool_use"]

    agreed, named = [("agree", {"ok": True})], {"type": "function", "name": "agree"}
    assert responses(named) == responses({"type": "allowed_tools", "mode": "required", "tools": [named]}) == agreed
    tools = [{"name": "agree", "input_schema": YES}, *MESSAGES_TOOLS]
    assert messages({"type": "tool", "name": "agree"}, tools) == agreed
    assert messages({"type": "any", "disable_parallel_tool_use": True}, tools[:1]) == agreed
    assert responses("none") == messages({"type": "none"}, tools) == []
    assert server.chat(tools=CHAT_TOOLS, tool_choice="none").choices[0].message.tool_calls is None


def test_tools_work_beside_a_response_format(server):
    fields = {"tools": CHAT_TOOLS, "response_format": {"type": "json_schema", "json_schema": {"schema": YES}}}
    fields |= {"max_tokens": 400, "parallel_tool_calls": False}
    eager = {str(server.call("/tokenize", {"prompt": "<tool_call>"})[1]["tokens"][0]): 30}
    for wish in ({"logit_bias": eager}, {"tool_choice": "required"}):
        (call,) = server.chat(**fields, **wish).choices[0].message.tool_calls
        assert call.function.name == "weather"


def test_a_call_inside_an_unclosed_thought_is_a_call(server):
    message = server.chat("Hurry", tools=CHAT_TOOLS).choices[0].message
    assert (message.reasoning, message.tool_calls[0].function.arguments) == ("Quick.", ARGUMENTS)


def test_a_continued_message_goes_on_as_content_with_its_space(server, claude):
    begun = [*HI, {"role": "assistant", "content": "Hi 😀😀"}]
    message = server.chat(begun, continue_final_message=True).choices[0].message
    assert (message.reasoning, message.content) == (None, f" {ANSWER}")
    assert [block.text for block in claude.create(model="m", messages=begun, max_tokens=9).content] == [f" {ANSWER}"]
    assert server.complete("Hi 😀😀", 3).choices[0].text == f" {ANSWER}"


def test_a_history_with_cut_off_arguments_reaches_the_model(server):
    call = {"type": "function_call", "call_id": "1", "name": "weather", "arguments": '{"city": "Os'}
    items = [*HI, call, {"type": "function_call_output", "call_id": "1", "output": "bad JSON"}]
    assert "Os" in prompt_of(server, server.client.responses.create(model="m", input=items).id)


def test_messages_in_a_row_are_one_turn_and_a_failed_tool_says_so(server, claude):
    calls = [{"type": "tool_use", "id": name, "name": name, "input": {}} for name in "ab"]
    results = [{"type": "tool_result", "tool_use_id": name, "content": name, "is_error": name == "b"} for name in "ab"]
    messages = [*HI, *HI, *({"role": "assistant", "content": [call]} for call in calls)]
    messages.append({"role": "user", "content": [*results, {"type": "text", "text": "Go"}]})
    prompt = prompt_of(server, claude.create(model="m", messages=messages, max_tokens=1).id)
    assert prompt == "<|user|>Hi\nHi;<|assistant|>[a {}][b {}];<|tool|>a;<|tool|>Error: b;<|user|>Go;<|assistant|>"


# Refusals and guards.


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id is not supported"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"background": True}, "background"),
        ({"max_output_tokens": -1}, "max_output_tokens"),
        ({"truncation": "auto"}, "truncation"),
        ({"tools": [{"type": "local_shell"}]}, r"tools\[0\] has type .{1,2}local_shell"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "hosted tool web_search"),
        ({"tool_choice": {"type": "file_search"}}, "hosted tool file_search"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "item_reference"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
        ({"input": [{"type": "function_call", "name": "f"}]}, r"input\[0\].*call_id"),
        ({"input": "a" * 5000}, "maximum context length is 4096"),
        ({"extra_body": {"n": 2}}, "one answer"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_responses_refuses_by_name(server, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        server.client.responses.create(**{"model": "m", "input": "Hi", "stream": True} | fields)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "image"),
        ({"messages": []}, "at least one"),
        ({"container": "1"}, "container"),
        ({"max_tokens": None}, "max_tokens is required"),
        ({"tool_choice": {"type": "tool"}}, "needs a name"),
        ({"stop_sequences": ["a"] * 65}, "limit is 64"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_messages_refuses_by_name(claude, fields, cause):
    with pytest.raises(anthropic.BadRequestError, match=cause):
        claude.create(**{"model": "m", "messages": HI, "max_tokens": 9, "stream": True} | fields)


def test_a_route_that_is_missing_is_named(server):
    with pytest.raises(openai.NotFoundError, match="stores no responses"):
        server.client.responses.retrieve("resp_1")
    with pytest.raises(openai.NotFoundError, match=r"no route POST .{1,2}/v1/embeddings"):
        server.client.embeddings.create(model="m", input="Hi")


def test_every_request_field_of_vllm_is_read_or_refused_or_said_to_change_nothing(server):
    pages = (ROOT / "docs/api.md").read_text() + (ROOT / "docs/agent-apis.md").read_text()
    rows = re.findall(r"\| Accepted, and change nothing \|.*", pages)
    harmless = set(re.findall(r"`(\w+)`", " ".join(rows)))
    sections = (ROOT / "tests/server/vllm_fields.txt").read_text().split("\n\n")[1:]
    for section, kind in zip(sections, (Completion, Chat, Responses, Messages), strict=True):
        path, *names = section.split()
        for name in set(names) - set(kind.__struct_fields__):
            status, reply = server.call(path, SMALLEST.get(path, {"prompt": "Hi"}) | {name: 1})
            assert name in harmless if status == 200 else reply["error"]["message"] == f"{name} is not supported."


@pytest.mark.parametrize("path", ["/v1/responses", "/v1/messages", "/v1/messages/count_tokens"])
def test_the_guards_hold_and_answer_in_each_apis_own_body(server, path):
    body = SMALLEST[path.removesuffix("/count_tokens")]
    assert server.call(path, body, {"Authorization": "", "x-api-key": "secret"})[0] == 200
    for status, kind, sent, headers in [
        (401, "authentication_error", body, {"Authorization": "", "x-api-key": "secre"}),
        (404, "not_found_error", body | {"model": "other"}, {}),
        (413, "request_too_large", b"", {"Content-Length": str(17 << 20)}),
        (400, "invalid_request_error", b"[" * 100, {}),
    ]:
        seen, reply = server.call(path, sent, headers | {"X-Request-Id": "mine"})
        assert seen == status
        if "messages" in path:
            assert (reply["type"], reply["error"]["type"], reply["request_id"]) == ("error", kind, "mine")
        else:
            assert reply["error"].keys() == {"message", "type", "param", "code"}


WORDS = "type role content text name id input call_id arguments output summary thinking signature schema format"
WORDS += (
    " user assistant system message function function_call function_call_output reasoning tool tool_use tool_result"
)
WORDS += " tool_use_id input_schema parameters json_schema enabled budget_tokens allowed_tools mode tools auto effort"
NAMES = st.sampled_from(WORDS.split())
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 9) | st.just("") | NAMES,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=5,
)
RICH_RESULT = [
    {"type": "tool_reference", "tool_name": "weather"},
    {"type": "document", "title": "a", "source": {"type": "content", "content": [{"type": "image"}]}},
]
RICH = {
    "/v1/responses": {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "a"}]},
            {"type": "function_call", "call_id": "1", "name": "weather", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "a"},
            {"type": "custom_tool_call", "call_id": "2", "namespace": "a", "name": "b", "input": "c"},
            {"type": "custom_tool_call_output", "call_id": "2", "output": [{"type": "input_image"}]},
            {"type": "tool_search_call", "call_id": "3", "arguments": {}},
            {"type": "tool_search_output", "call_id": "3", "tools": RESPONSES_TOOLS},
        ],
        "tools": [
            {"type": "namespace", "name": "a", "tools": [{"type": "custom", "name": "b", "format": {"type": "text"}}]},
            {"type": "tool_search", "execution": "client"},
            {"type": "web_search"},
        ],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": RESPONSES_TOOLS},
        "text": {"format": {"type": "text", "schema": YES}},
        "reasoning": {"effort": "low"},
        "max_output_tokens": 2,
    },
    "/v1/messages": {
        "system": [{"type": "text", "text": "a"}],
        "messages": [
            *HI,
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "", "signature": "dist-engine:YQ=="}]},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "weather", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": RICH_RESULT}]},
            {"role": "system", "content": [{"type": "tool_addition", "tool": {"type": "tool_reference", "name": "a"}}]},
        ],
        "context_management": {"edits": [{"type": "clear_tool_uses_20250919", "keep": {"value": 0}}]},
        "tools": MESSAGES_TOOLS,
        "tool_choice": {"type": "auto"},
        "thinking": {"type": "adaptive"},
        "max_tokens": 2,
    },
}


@st.composite
def damaged(draw, value):
    """The value with one of its parts replaced."""
    if not (value and isinstance(value, dict | list)):
        return draw(VALUES)
    key, copy = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value)))), value.copy()
    copy[key] = draw(damaged(value[key]) if draw(st.integers(0, 4)) else VALUES)
    return copy


@pytest.mark.parametrize("path", RICH)
def test_no_damaged_body_gives_a_500(server, path):
    @settings(max_examples=250)
    @given(damaged(RICH[path]))
    def answered(body):
        assert server.call(path, body)[0] in (200, 400)

    assert server.call(path, RICH[path])[0] == 200
    answered()


# For operators.


@pytest.mark.parametrize(("path", "prefix"), list(zip(SMALLEST, ["chatcmpl-", "resp_", "msg_"], strict=True)))
def test_the_request_id_names_the_reply_and_comes_back_as_a_header(server, path, prefix):
    def ids(fields, headers):
        with closing(server.open(path, SMALLEST[path] | fields, headers)) as connection:
            response = connection.getresponse()
            return response.headers["X-Request-Id"], json.load(response)["id"].removeprefix(prefix)

    (header, reply), (other, _) = ids({}, {}), ids({}, {})
    assert other != header == reply
    assert ids({"request_id": "body"}, {"X-Request-Id": "header"}) == ("header", "header")
    assert ids({"request_id": "a\r\nSet-Cookie: é"}, {}) == ("a%0D%0ASet-Cookie:%20%C3%A9", "a\r\nSet-Cookie: é")
    assert "\nSet-Cookie" not in server.log


def test_each_refusal_is_logged_with_its_reason_on_one_line(server):
    server.call("/v1/responses", {"input": "Hi", "background": True}, {"X-Request-Id": "r1"})
    server.call("/v1/completions", {"prompt": "a", "structured_outputs": {"x\nforged\x1b": 1}}, {"X-Request-Id": "r2"})
    server.call("/a%0Aforged", None, {"X-Request-Id": "r3", "Authorization": ""})
    assert "400 for '/v1/responses', request 'r1': 'background is not supported.'" in server.log
    assert r"request 'r2': 'structured_outputs.x\nforged\x1b is not supported.'" in server.log
    assert r"401 for '/a\nforged', request 'r3'" in server.log
    assert "\nforged" not in server.log


def test_reset_prefix_cache_forgets_what_was_cached(server):
    def cached():
        return server.complete("r" * 40, 1).usage.prompt_tokens_details.cached_tokens

    assert (cached(), cached()) == (0, 32)
    assert server.call("/reset_prefix_cache", b"", {"Authorization": ""})[0] == 401
    assert server.call("/reset_prefix_cache?reset_running_requests=true", b"")[0] == 400
    assert server.call("/reset_prefix_cache", b"") == (200, {"success": True})
    assert cached() == 0


def test_dev_mode_has_the_route_that_resizes(server):
    code, body = server.scale(0)
    assert code == 400 and "from 1 to 256" in body["error"]["message"]


@pytest.mark.slow
def test_streams_outlive_their_replica_and_end_with_an_error_event_when_the_server_stops(model):
    bodies = {"/v1/responses": {"input": "Hi"}, "/v1/messages": {"messages": HI}}

    def disturbed(tokens, disturb):
        fields = {"max_tokens": tokens, "ignore_eos": True, "stream": True}
        responses = [server.open(path, body | fields).getresponse() for path, body in bodies.items()]
        for response in responses:
            next(line for line in response if b"delta" in line)
        disturb()
        return [read_events(response.read().decode()) for response in responses]

    with Server(model) as server:
        (worker,) = pids_of(server.status())
        wanted = server.chat(max_tokens=600, ignore_eos=True).choices[0].message.content
        responses, messages = disturbed(600, lambda: os.kill(worker, signal.SIGKILL))
        assert Response.model_validate(responses[-1]["response"]).output_text == wanted
        assert (messages[-2]["usage"]["output_tokens"], messages[-1]["type"]) == (600, "message_stop")
        assert server.metric("dist_engine:replica_restarts_total") == 1

        responses, messages = disturbed(4000, lambda: server.process.send_signal(signal.SIGINT))
        pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(responses)
        assert [event["type"] for event in responses[-2:]] == ["error", "response.failed"]
        assert anthropic.types.ErrorResponse.model_validate(messages[-1]).error.type == "api_error"
