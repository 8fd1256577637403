"""What coding agents send: more kinds of tools, media in results, and conversations that outgrow the context."""

import ast
import json
import re

import anthropic
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.support.scripted import FLAGS, call_of, save_responder
from tests.support.servers import Server

CONTEXT = 4096
PATCH = '*** Begin Patch\n+print("é\\😀")\n*** End Patch'
REPLIES = {
    "Spawn": call_of("team__spawn", task="count"),
    "Slip": call_of("spawn", task="count again"),
    "Edit": call_of("apply_patch", input=PATCH),
    "Search": call_of("tool_search", query="calendar"),
    "Dial": call_of("dial", input="the number of the help desk"),
    "Break": '<tool_call>\n{"name": "book", "arguments": {"day": [1]: 3}}\n</tool_call>',
    "Book": call_of("book", day="Monday"),
    "": "Done.",
}
TASK = {"type": "object", "properties": {"task": {"type": "string"}}}
TEAM = {
    "type": "namespace",
    "name": "team",
    "description": "Helpers.",
    "tools": [{"type": "function", "name": "spawn", "parameters": TASK, "strict": False}],
}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin Patch" /(.|\\n)*/'}
APPLY_PATCH = {"type": "custom", "name": "apply_patch", "format": GRAMMAR}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
BOOK = {"type": "function", "name": "book", "parameters": {"type": "object"}, "strict": False, "defer_loading": True}
IMAGE_URL = "data:image/png;base64,iVBORw0KGgo="
NO_IMAGES = "[Left out, because this model does not support images.]"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = save_responder(tmp_path_factory.mktemp("responder"), REPLIES, CONTEXT)
    with Server(model, *FLAGS, "--enable-log-requests") as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture(scope="module")
def claude(server):
    return anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0).beta.messages


def user(content):
    return {"role": "user", "content": content}


def prompt_of(server, reply):
    return ast.literal_eval(re.search(rf"Request '{reply.id}': (.*), SamplingParams\(", server.log)[1])


def offered(server, reply):
    """The functions in the reply's prompt, by name."""
    functions = map(json.loads, re.findall(r"<\|function\|>(.*)\n", prompt_of(server, reply)))
    return {function["name"]: function for function in functions}


def events_of(server, **body):
    status, text = server.call("/v1/responses", body | {"stream": True})
    assert status == 200, text
    events = [json.loads(data) for data in re.findall(r"data: (.*)\n", text)]
    return pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)


@pytest.fixture(params=["plain", "streamed"])
def respond(request, server):
    """Sends a Responses request. The reply must fit the client's types."""

    def send(items, **fields):
        if request.param == "streamed":
            events = events_of(server, input=items, **fields)
            done = [event.item for event in events if event.type == "response.output_item.done"]
            assert done == events[-1].response.output
            return events[-1].response
        status, reply = server.call("/v1/responses", {"input": items, **fields})
        assert status == 200, reply
        return Response.model_validate(reply)

    return send


# Responses' tools.


def test_a_function_in_a_namespace_is_offered_and_its_call_names_the_namespace(server, respond):
    tools = [TEAM, {"type": "web_search", "external_web_access": False}]
    reply = respond("Spawn", tools=tools)
    (call,) = reply.output
    assert (call.type, call.namespace, call.name) == ("function_call", "team", "spawn")
    assert json.loads(call.arguments) == {"task": "count"}
    assert offered(server, reply) == {
        "team__spawn": {"name": "team__spawn", "description": "About the team tools: Helpers.", "parameters": TASK}
    }
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "3"}
    last = respond([user("Spawn"), call.to_dict(), result], tools=tools)
    assert '[team__spawn {"task": "count"}];<|tool|>3;' in prompt_of(server, last)


def test_a_call_without_its_namespace_gets_it_if_only_one_tool_fits(respond):
    assert respond("Slip", tools=[TEAM]).output[0].namespace == "team"
    assert respond("Slip", tools=[TEAM, TEAM | {"name": "crew"}]).output[0].namespace is None


def test_tools_that_would_share_a_name_are_refused(server):
    with pytest.raises(openai.BadRequestError, match=r"two different tools as .{1,2}team__spawn"):
        server.client.responses.create(model="m", input="Hi", tools=[TEAM, BOOK | {"name": "team__spawn"}])


def test_a_custom_tool_takes_plain_text(server, respond):
    reply = respond("Edit", tools=[APPLY_PATCH])
    (call,) = reply.output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "apply_patch", PATCH)
    parameters = offered(server, reply)["apply_patch"]["parameters"]
    assert GRAMMAR["definition"] in parameters["properties"]["input"]["description"]
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "ok"}
    last = respond([user("Edit"), call.to_dict(), result], tools=[APPLY_PATCH])
    assert f"[apply_patch {json.dumps({'input': PATCH}, ensure_ascii=False)}];<|tool|>ok;" in prompt_of(server, last)


def test_a_custom_tools_input_is_streamed(server):
    events = events_of(server, input="Edit", tools=[APPLY_PATCH])
    deltas = [event.delta for event in events if event.type == "response.custom_tool_call_input.delta"]
    (done,) = [event.input for event in events if event.type == "response.custom_tool_call_input.done"]
    assert "".join(deltas) == done == PATCH


def test_a_custom_tool_can_be_forced_and_its_regex_holds(respond):
    dial = {"type": "custom", "name": "dial", "format": {"type": "grammar", "syntax": "regex", "definition": "11[02]"}}
    (call,) = respond("Dial", tools=[dial, TEAM], tool_choice={"type": "custom", "name": "dial"}).output[-1:]
    assert call.input in ("110", "112")


def test_the_clients_tool_search_loads_deferred_tools(server, respond):
    tools = [SEARCH, BOOK]
    reply = respond("Search", tools=tools)
    (call,) = reply.output
    assert (call.type, call.execution, call.arguments) == ("tool_search_call", "client", {"query": "calendar"})
    assert list(offered(server, reply)) == ["tool_search"]
    found = {"type": "tool_search_output", "execution": "client", "call_id": call.call_id, "tools": [BOOK, TEAM]}
    last = respond([user("Search"), call.to_dict(), found], tools=tools)
    assert list(offered(server, last)) == ["tool_search", "book", "team__spawn"]
    assert '[tool_search {"query": "calendar"}];<|tool|>The tool book is loaded.\n' in prompt_of(server, last)


def test_deferred_tools_are_offered_at_once_if_the_server_would_have_to_search(server, respond):
    assert list(offered(server, respond("Hi", tools=[{"type": "tool_search"}, BOOK]))) == ["book"]


def test_an_item_can_bring_the_tools(server, respond):
    default_namespace = {"type": "namespace", "name": "functions", "description": "", "tools": [APPLY_PATCH]}
    reply = respond([{"type": "additional_tools", "role": "developer", "tools": [default_namespace]}, user("Edit")])
    assert (reply.output[0].namespace, reply.output[0].name) == ("functions", "apply_patch")


def test_a_message_from_another_agent_is_read(server, respond):
    parts = [{"type": "input_text", "text": "Task:"}, {"type": "encrypted_content", "encrypted_content": "count"}]
    reply = respond([{"type": "agent_message", "author": "/root", "recipient": "/root/a", "content": parts}])
    assert prompt_of(server, reply).startswith("<|user|>Task:\ncount;")


def test_prewarm_caches_the_prompt_and_generates_nothing(server):
    reply = server.client.responses.create(model="m", input="warm" * 20, prompt_cache_options={"prewarm": True})
    assert (reply.status, reply.output) == ("completed", [])
    assert server.client.responses.create(model="m", input="warm" * 20).usage.input_tokens_details.cached_tokens >= 80


def test_reasoning_context_current_turn_drops_the_reasoning_of_earlier_turns(server):
    def thought(text):
        return {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": text}]}

    call = {"type": "function_call", "call_id": "1", "name": "book", "arguments": "{}"}
    items = [user("a"), thought("old"), {"role": "assistant", "content": "b"}, user("c"), thought("new"), call]
    items.append({"type": "function_call_output", "call_id": "1", "output": "d"})
    reply = server.client.responses.create(model="m", input=items, reasoning={"context": "current_turn"})
    assert re.findall(r"\((\w+)\)", prompt_of(server, reply)) == ["new"]


# Messages' tools and blocks.


def tool(name, **fields):
    return {"name": name, "input_schema": {"type": "object"}, **fields}


def tool_turn(call_id, content, name="look", thinking=None):
    """A call and its result."""
    blocks = [{"type": "thinking", "thinking": thinking, "signature": ""}] if thinking else []
    blocks.append({"type": "tool_use", "id": call_id, "name": name, "input": {"n": call_id}})
    result = {"type": "tool_result", "tool_use_id": call_id, "content": content}
    return [{"role": "assistant", "content": blocks}, user([result])]


def create(claude, messages, **fields):
    return claude.create(model="m", messages=messages, **{"max_tokens": 200} | fields)


def test_a_tool_reference_loads_a_deferred_tool(server, claude):
    tools = [tool("look"), tool("book", defer_loading=True), tool("cancel", defer_loading=True)]
    assert list(offered(server, create(claude, [user("Hi")], tools=tools))) == ["look"]
    messages = [user("Hi"), *tool_turn("1", [{"type": "tool_reference", "tool_name": "book"}])]
    reply = create(claude, messages, tools=tools)
    assert list(offered(server, reply)) == ["look", "book"]
    assert "<|tool|>The tool book is loaded.;" in prompt_of(server, reply)


def test_messages_leaves_out_hosted_tools_that_are_only_offered(server, claude):
    search = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
    tools = [search, {"type": "web_search_20250305", "name": "web_search"}, tool("a"), tool("b", defer_loading=True)]
    assert list(offered(server, create(claude, [user("Hi")], tools=tools))) == ["a", "b"]
    with pytest.raises(anthropic.BadRequestError, match="hosted tool web_search_20250305"):
        create(claude, [user("Hi")], tools=tools, tool_choice={"type": "tool", "name": "web_search"})


def test_a_system_message_adds_and_removes_tools(server, claude):
    changes = [
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "a"}},
        {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "b"}},
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool("c")}},
    ]
    messages = [user("Hi"), {"role": "system", "content": changes}]
    reply = create(claude, messages, tools=[tool("a"), tool("b", defer_loading=True)])
    assert list(offered(server, reply)) == ["b", "c"]


def test_input_examples_reach_the_model(server, claude):
    reply = create(claude, [user("Hi")], tools=[tool("book", description="Books.", input_examples=[{"day": 1}])])
    assert offered(server, reply)["book"]["description"] == 'Books.\n\nExamples of input:\n{"day": 1}'


def test_broken_arguments_do_not_become_an_empty_input(claude):
    (call,) = create(claude, [user("Break")], tools=[tool("book")]).content
    assert list(call.input) == ["raw_arguments"]


def test_only_the_billing_line_is_dropped_from_the_system_prompt(server, claude):
    text = "x-anthropic-billing-header: cch=1;\nBe brief."
    for system in (text, [{"type": "text", "text": text}]):
        assert prompt_of(server, create(claude, [user("Hi")], system=system)).startswith("<|system|>Be brief.;")


def test_a_system_message_can_last_for_one_turn(server, claude):
    messages = [user("a"), {"role": "system", "content": "Hurry.", "clear_at": "next_user_message"}]
    assert "Hurry." in prompt_of(server, create(claude, messages))
    messages += [{"role": "assistant", "content": "b"}, user("c")]
    assert "Hurry." not in prompt_of(server, create(claude, messages))


def test_text_documents_and_search_results_are_read(server, claude):
    document = {"type": "document", "title": "A", "source": {"type": "text", "media_type": "text/plain", "data": "b"}}
    found = {"type": "search_result", "title": "C", "source": "d", "content": [{"type": "text", "text": "e"}]}
    prompt = prompt_of(server, create(claude, [user([document, found]), *tool_turn("1", [document, found])]))
    assert prompt.count("|>A\nb\nC\nd\ne;") == 2


# Context edits.


def test_old_tool_results_are_cleared_past_the_trigger(server, claude):
    messages = [user("Hi"), *tool_turn("1", "one" * 30), *tool_turn("2", "two", name="note"), *tool_turn("3", "three")]
    size = claude.count_tokens(model="m", messages=messages).input_tokens

    def edits(trigger, **fields):
        edit = {"type": "clear_tool_uses_20250919", "trigger": {"type": "input_tokens", "value": trigger}}
        edit |= {"keep": {"type": "tool_uses", "value": 1}, "exclude_tools": ["note"], "clear_tool_inputs": True}
        return {"edits": [edit | fields]}

    for idle in (edits(size), edits(0, clear_at_least={"type": "input_tokens", "value": 90})):
        assert create(claude, messages, context_management=idle).context_management.applied_edits == []
    reply = create(claude, messages, context_management=edits(size - 1))
    assert re.findall(r"\[(\w+ \{.*?\})\];<\|tool\|>(.*?);", prompt_of(server, reply)) == [
        ("look {}", "[This result was cleared to save space.]"),
        ('note {"n": "2"}', "two"),
        ('look {"n": "3"}', "three"),
    ]
    left = reply.usage.input_tokens + reply.usage.cache_read_input_tokens
    (applied,) = reply.context_management.applied_edits
    assert (applied.cleared_tool_uses, applied.cleared_input_tokens) == (1, size - left)
    count = claude.count_tokens(model="m", messages=messages, context_management=edits(size - 1))
    assert (count.input_tokens, count.context_management.original_input_tokens) == (left, size)


@pytest.mark.parametrize(
    ("keep", "kept"), [("all", ["a", "b", "c"]), ({"type": "thinking_turns", "value": 1}, ["b", "c"])]
)
def test_old_thinking_is_cleared(server, claude, keep, kept):
    messages = [user("Hi"), *tool_turn("1", "x", thinking="a"), {"role": "assistant", "content": "y"}, user("More")]
    messages += [*tool_turn("2", "x", thinking="b"), *tool_turn("3", "x", thinking="c")]
    edits = {"edits": [{"type": "clear_thinking_20251015", "keep": keep}]}
    with claude.stream(model="m", messages=messages, max_tokens=9, context_management=edits) as stream:
        reply = stream.get_final_message()
    assert re.findall(r"\((\w)\)", prompt_of(server, reply)) == kept
    assert len(reply.context_management.applied_edits) == 3 - len(kept)


def test_compaction_by_the_server_is_refused_by_name(claude):
    with pytest.raises(anthropic.BadRequestError, match="compact_20260112"):
        create(claude, [user("Hi")], context_management={"edits": [{"type": "compact_20260112"}]})


# All three APIs.


def prompts_after_result(server, claude, chat, responses, messages, instruction=None):
    """The prompt that each API makes of a call and its result. A system message can follow them."""
    after = [{"role": "system", "content": instruction}] if instruction else []
    function = {"name": "look", "arguments": '{"n": "1"}'}
    call = {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": function}]}
    items = [user("Hi"), {"type": "function_call", "call_id": "1", **function}]
    items += [{"type": "function_call_output", "call_id": "1", "output": responses}]
    replies = [
        server.chat([user("Hi"), call, {"role": "tool", "tool_call_id": "1", "content": chat}, *after]),
        server.client.responses.create(model="m", input=items + [message | {"role": "developer"} for message in after]),
        create(claude, [user("Hi"), *tool_turn("1", messages), *after]),
    ]
    return [prompt_of(server, reply) for reply in replies]


def test_a_note_stands_in_for_an_image_in_a_tool_result(server, claude):
    prompts = prompts_after_result(
        server,
        claude,
        chat=[{"type": "text", "text": "a"}, {"type": "image_url", "image_url": {"url": IMAGE_URL}}],
        responses=[{"type": "input_text", "text": "a"}, {"type": "input_image", "image_url": IMAGE_URL}],
        messages=[{"type": "text", "text": "a"}, {"type": "image", "source": {"type": "url", "url": IMAGE_URL}}],
    )
    assert all(f"<|tool|>a\n{NO_IMAGES};" in prompt for prompt in prompts)


def test_a_note_stands_in_for_an_image_that_opencode_moved_out_of_a_result(server):
    parts = [{"type": "text", "text": "Attached media from tool result:"}]
    parts.append({"type": "image_url", "image_url": {"url": IMAGE_URL}})
    assert NO_IMAGES in prompt_of(server, server.chat([user(parts)]))


def test_a_note_stands_in_for_a_file_in_a_tool_result(server, claude):
    prompts = prompts_after_result(
        server,
        claude,
        chat=[{"type": "file", "file": {"file_data": "JVBERg=="}}],
        responses=[{"type": "input_file", "file_data": "JVBERg=="}],
        messages=[{"type": "document", "source": {"type": "base64", "data": "JVBERg=="}}],
    )
    assert all("<|tool|>[Left out, because this model does not support files.];" in prompt for prompt in prompts)


def test_a_system_message_after_a_result_stays_in_place(server, claude):
    prompts = prompts_after_result(server, claude, "a", "a", "a", instruction="Hurry.")
    assert all("<|tool|>a;<|system|>Hurry.;<|assistant|>" in prompt for prompt in prompts)


@pytest.mark.parametrize(
    ("path", "field", "kind"),
    [
        ("/v1/chat/completions", "messages", "image_url"),
        ("/v1/responses", "input", "input_image"),
        ("/v1/messages", "messages", "image"),
    ],
)
def test_an_image_from_the_user_is_refused(server, path, field, kind):
    status, reply = server.call(path, {field: [user([{"type": kind}])], "max_tokens": 9})
    assert status == 400
    assert "this model does not support images" in reply["error"]["message"]


def test_results_of_calls_that_share_an_id_keep_their_order(server):
    calls = [{"id": call_id, "type": "function", "function": {"name": "f", "arguments": "{}"}} for call_id in "aba"]
    results = [{"role": "tool", "tool_call_id": call_id, "content": text} for call_id, text in ("a1", "b2", "a3")]
    reply = server.chat([user("Hi"), {"role": "assistant", "tool_calls": calls}, *results])
    assert re.findall(r"<\|tool\|>(\d)", prompt_of(server, reply)) == ["1", "2", "3"]


@pytest.mark.parametrize("field", ["max_tokens", "max_completion_tokens"])
def test_a_chats_output_limit_is_cut_to_what_fits(server, field):
    reply = server.chat("a" * (CONTEXT - 40), ignore_eos=True, **{field: CONTEXT - 100})
    assert (reply.choices[0].finish_reason, reply.usage.total_tokens) == ("length", CONTEXT)


@pytest.mark.parametrize("size", [CONTEXT, 5 << 20], ids=["tokenized", "too long to tokenize"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_that_is_too_long_gets_each_apis_own_error(server, size, stream):
    text = "a" * size
    bodies = {
        "/v1/completions": {"prompt": text},
        "/v1/chat/completions": {"messages": [user(text)]},
        "/v1/responses": {"input": text},
    }
    for path, body in bodies.items():
        status, reply = server.call(path, body | {"stream": stream})
        assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")
    status, reply = server.call("/v1/messages", {"messages": [user(text)], "max_tokens": 9, "stream": stream})
    tokens, maximum = re.fullmatch(
        r"prompt is too long: (\d+) tokens > (\d+) maximum", reply["error"]["message"]
    ).groups()
    assert (status, int(maximum)) == (400, CONTEXT - 1)
    assert int(tokens) >= CONTEXT


def test_the_error_gives_the_prompts_true_length_and_the_most_that_fit(claude):
    empty = claude.count_tokens(model="m", messages=[user("")]).input_tokens
    create(claude, [user("a" * (CONTEXT - 1 - empty))])
    with pytest.raises(anthropic.BadRequestError, match=f"too long: {CONTEXT} tokens > {CONTEXT - 1} maximum"):
        create(claude, [user("a" * (CONTEXT - empty))])


def test_other_ways_of_being_too_long_have_the_same_code(server):
    too_many_bytes = ("/tokenize", {"prompt": "a" * (5 << 20)})
    no_room_for_output = ("/v1/completions", {"prompt": "a" * 100, "max_tokens": CONTEXT - 1})
    for path, body in (too_many_bytes, no_room_for_output):
        assert server.call(path, body)[1]["error"]["code"] == "context_length_exceeded"
