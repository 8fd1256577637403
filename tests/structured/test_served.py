"""Structured output and thinking budgets over HTTP, with real processes."""

import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress

import psutil
import pytest

from tests.support import scripted
from tests.support.processes import COMMAND, all_ready, is_running, pids_of, wait_until
from tests.support.servers import Server

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
ONES = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
LETTERS = {"prompt": "a", "structured_outputs": {"regex": "[a-z]{12}"}, "logit_bias": {ord("z"): 100}}
# No process of the server may have more heap than this.
CAPPED = ("prlimit", f"--data={2 << 30}", *COMMAND, "serve")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = scripted.save_scripted(tmp_path_factory.mktemp("scripted"))
    with Server(model, *scripted.FLAGS, "--stall-timeout", 10, command=CAPPED) as running:
        yield running


def tool(schema, **more):
    return {"type": "function", "function": {"name": "weather", "parameters": schema, **more}}


def holding(schema):
    return {"type": "object", "properties": {"v": schema}, "required": ["v"], "additionalProperties": False}


def helpers(server):
    found = []
    for process in psutil.Process(server.process.pid).children(recursive=True):
        with suppress(psutil.Error):
            if "process_pool" in " ".join(process.cmdline()):
                found.append(process)
    return found


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETE, {"prompt": "a", "structured_outputs": {"json": ONES}}),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": ONES}}}),
        (CHAT, {"tools": [tool(holding(ONES))], "tool_choice": "required", "parallel_tool_calls": False}),
    ],
    ids=["structured_outputs", "response_format after reasoning", "a forced tool"],
)
def test_a_reply_that_breaks_unique_items_is_an_error_that_names_it(server, path, body):
    body = body | {"max_tokens": 2000, "temperature": 0} | ({"messages": HELLO} if path == CHAT else {})
    status, reply = server.call(path, body)
    assert status == 400 and "breaks uniqueItems" in reply["error"]["message"]
    _, events = server.call(path, body | {"stream": True})
    assert "breaks uniqueItems" in events and '"finish_reason":"' not in events


def test_no_legal_token_is_a_400(server):
    status, reply = server.call(COMPLETE, LETTERS | {"allowed_token_ids": [ord("1")]})
    assert status == 400 and "No token is legal" in reply["error"]["message"]


@pytest.mark.parametrize(
    "wish",
    [
        {"regex": "PRIVATE("},
        {"grammar": "start: PRIVATE"},
        {"grammar": 'start: "PRIVATE" x\nx: x "a"'},
        {"json": {"type": "PRIVATE"}},
        {"json": {"type": "string", "format": "PRIVATE", "pattern": "(?=PRIVATE)", "maxLength": 1}},
    ],
    ids=str,
)
def test_a_requests_text_is_not_logged(server, wish):
    assert server.call(COMPLETE, {"prompt": "a", "max_tokens": 200, "structured_outputs": wish})[0] == 400
    assert "PRIVATE" not in server.log


@pytest.mark.parametrize(("budget", "thought"), [(0, None), (1, "Need"), (50, scripted.THOUGHT)])
@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_a_call_follows_reasoning_that_was_closed(server, budget, thought, tool_choice):
    settings = {"tool_choice": tool_choice, "parallel_tool_calls": False, "thinking_token_budget": budget}
    message = server.chat(tools=[tool({"type": "object"})], max_tokens=200, **settings).choices[0].message
    assert (message.reasoning or None) == thought
    assert [call.function.name for call in message.tool_calls] == ["weather"]


def test_messages_obeys_budget_tokens(server):
    thinking = {"type": "enabled", "budget_tokens": 1}
    body = {"model": "m", "messages": HELLO, "max_tokens": 50, "temperature": 0, "thinking": thinking}
    thought, text = server.call("/v1/messages", body)[1]["content"][:2]
    assert thought["thinking"] == "Need"
    assert text["text"].startswith(scripted.PREFACE)


@pytest.mark.slow
def test_a_budget_is_kept_after_failover(server):
    body = {"prompt": "<think>", "max_tokens": 1505, "thinking_token_budget": 1500, "logit_bias": {ord("z"): 100}}
    before = server.status()["replicas"][0]
    with ThreadPoolExecutor() as pool:
        running = pool.submit(server.call, COMPLETE, body)
        wait_until(lambda: server.status()["replicas"][0]["generation_tokens"] > before["generation_tokens"] + 20)
        os.kill(pids_of(server.status())[0], signal.SIGKILL)
        assert not running.done()
        assert running.result()[1]["choices"][0]["text"] == "z" * 1500 + "</think>zzzz"
    wait_until(lambda: all_ready(server.status()))


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL], ids=["stopped", "killed"])
def test_a_stream_outlasts_the_loss_of_every_helper(server, number):
    body = LETTERS | {"structured_outputs": {"regex": "[a-z]{300}0"}, "max_tokens": 400, "stream": True}
    with closing(server.open(COMPLETE, body)) as connection:
        response = connection.getresponse()
        lines = [response.readline() for _ in range(10)]
        for process in helpers(server):
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        lines += response.readlines()
    events = [json.loads(line.removeprefix(b"data: ")) for line in lines if line.startswith(b"data: {")]
    assert "".join(event["choices"][0]["text"] for event in events) == "z" * 300 + "0"
    assert server.call(COMPLETE, LETTERS)[1]["choices"][0]["text"] == "z" * 12


@contextmanager
def signalling_helpers(server, number):
    """Every helper gets the signal, as soon as it starts."""
    done = threading.Event()

    def send():
        for process in helpers(server):
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def keep_sending():
        while not done.wait(0.005):
            send()

    send()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(keep_sending)
        try:
            yield
        finally:
            done.set()


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL], ids=["stopped", "killed"])
def test_helpers_that_keep_being_lost_give_503(server, number):
    with signalling_helpers(server, number):
        status, reply = server.call(COMPLETE, LETTERS)
    assert status == 503, reply


@pytest.mark.slow
def test_costly_grammars_kill_no_replica_and_their_helpers_are_bounded_and_end_with_the_server(server):
    """Ends the server, so it comes last."""
    restarts = server.status()["replicas"][0]["restarts"]
    slow_masks = {"grammar": "start: x\nx: x x | /[a-z ]/"}
    schemas = [{"json": {"type": "number", "multipleOf": 10000019 + 2 * n}} for n in range(40)]
    seen = set()
    with ExitStack() as connections:
        for wish in [slow_masks, *schemas]:
            body = {"prompt": "a", "structured_outputs": wish, "max_tokens": 4000, "min_tokens": 4000, "stream": True}
            connections.enter_context(closing(server.open(COMPLETE, body)))

        def a_slow_compilation_is_under_way():
            assert server.call(COMPLETE, {"prompt": "a", "max_tokens": 2})[0] == 200
            running = helpers(server)
            seen.update(running)
            of_the_rank = 0
            longest = 0
            for process in running:
                with suppress(psutil.NoSuchProcess):
                    of_the_rank += process.ppid() != server.process.pid
                    longest = max(longest, process.cpu_times().user if process not in before else 0)
            assert of_the_rank <= 5
            return longest > 1

        before = set(helpers(server))
        wait_until(a_slow_compilation_is_under_way, 120)
        assert server.status()["replicas"][0]["restarts"] == restarts

    for process in helpers(server):
        with suppress(psutil.NoSuchProcess):
            process.suspend()
            seen.add(process)
    server.process.terminate()
    assert server.process.wait(60) == 0
    wait_until(lambda: not any(is_running(process.pid) for process in seen))
