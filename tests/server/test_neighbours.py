"""What a costly request, a stalled client or a web page can do to a server that has no API key."""

import json
import re
import select
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil
import pytest
from transformers import AutoTokenizer

from dist_engine.config.server import ServerSettings
from dist_engine.server.listener import bind, listen
from tests.support.checkpoints import CHAT_TEMPLATE
from tests.support.processes import wait_until
from tests.support.servers import Server

COMPLETE, CHAT, COUNT = "/v1/completions", "/v1/chat/completions", "/v1/messages/count_tokens"
QUEUE = 520
MIB = 1 << 20
FRIEND = "https://friend.example"
HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "note", "parameters": {"type": "object"}}}]
# A request's `spin` costs its square in steps of the template, however small the body is.
TEMPLATE = "{% for _ in range(spin or 0) %}{% for _ in range(spin) %}{% endfor %}{% endfor %}" + CHAT_TEMPLATE
ENDLESS_CHAT = {"messages": HELLO, "max_tokens": 1, "chat_template_kwargs": {"spin": 100_000}}
COSTLY_SCHEMA = {"patternProperties": {f"^x{n}y": {"type": "string"} for n in range(5000)}}


@pytest.fixture(scope="module")
def server(tiny):
    flags = ("--max-queued-requests", QUEUE, "--allowed-origins", FRIEND, "--chat-template", TEMPLATE)
    flags += ("--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--enable-log-requests", "--max-log-len", 4)
    with Server(tiny(max_position_embeddings=2048), *flags) as running:
        yield running
        assert "Traceback" not in running.log


def is_answered(client):
    return bool(select.select([client], [], [], 0)[0])


def status_of(client):
    return int(client.recv(100).split()[1])


def cores_in_use(server):
    """Over all the server's processes, for half a second."""

    def cpu_seconds():
        seconds = {}
        for pid in (server.process.pid, *server.descendants()):
            with suppress(psutil.NoSuchProcess):
                seconds[pid] = sum(psutil.Process(pid).cpu_times()[:2])
        return seconds

    before = cpu_seconds()
    time.sleep(0.5)
    return sum(seconds - before.get(pid, 0) for pid, seconds in cpu_seconds().items()) / 0.5


def peak_memory_from_now(server):
    """A function that gives how far the front process's memory has risen since, at its highest."""
    folder = Path(f"/proc/{server.process.pid}")

    def peak():
        return int(re.search(r"VmHWM:\s+(\d+) kB", (folder / "status").read_text())[1]) << 10

    (folder / "clear_refs").write_text("5")
    before = peak()
    return lambda: peak() - before


def helpers_memory(server):
    return sum(psutil.Process(pid).memory_info().rss for pid in server.descendants())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "body"),
    [(CHAT, ENDLESS_CHAT), (COMPLETE, {"prompt": "a", "structured_outputs": {"json": COSTLY_SCHEMA}})],
    ids=["template", "schema"],
)
def test_no_ordinary_request_waits_for_costly_ones_and_a_hang_up_cancels_them(server, path, body):
    logged = len(server.log)
    with ExitStack() as stack:
        costly = [stack.enter_context(closing(server.open(path, body))) for _ in range(6)]
        assert server.complete("a", 2).usage.completion_tokens == 2
        assert server.chat(max_tokens=1, tools=TOOLS).usage.completion_tokens == 1
        assert server.complete("a", structured_outputs={"choice": ["yes"]}).choices[0].text == "yes"
        assert sum(is_answered(connection.sock) for connection in costly) <= 2
    wait_until(lambda: cores_in_use(server) < 0.05, 20)
    assert server.log[logged:].count("takes more than") <= 2


@pytest.mark.slow
def test_a_request_that_outlasts_its_slice_is_served_all_the_same(server, tiny):
    reply = server.chat(max_tokens=1, return_token_ids=True, chat_template_kwargs={"spin": 10_000})
    hello = [{"role": "user", "content": "Hi"}]
    tokenizer = AutoTokenizer.from_pretrained(tiny(max_position_embeddings=2048).path)
    assert reply.prompt_token_ids == tokenizer.apply_chat_template(hello, add_generation_prompt=True)["input_ids"]


def test_chats_that_continue_a_long_open_call_hold_up_no_one(server):
    arguments = '{"items": [' + "1, " * 80_000
    begun = {"role": "assistant", "content": '<tool_call>\n{"name": "note", "arguments": ' + arguments}
    body = {"messages": [*HELLO, begun], "tools": TOOLS, "continue_final_message": True, "n": 128}
    body |= {"truncate_prompt_tokens": 8, "max_tokens": 1}
    with ExitStack() as stack:
        chats = [stack.enter_context(closing(server.open(CHAT, body))) for _ in range(4)]
        assert server.complete("a", 2).usage.completion_tokens == 2
        for connection in chats[1:]:
            connection.close()
        choices = json.load(chats[0].getresponse())["choices"]
    assert len(choices) == 128
    for choice in choices:
        (call,) = choice["message"]["tool_calls"]
        assert call["function"]["arguments"].startswith(arguments.rstrip(", "))


@pytest.mark.slow
def test_half_sent_bodies_take_no_place_in_the_queue_and_time_out(server):
    with ExitStack() as stack:
        clients = [stack.enter_context(server.open_half_sent()) for _ in range(QUEUE)]
        assert server.complete("a", 2).usage.completion_tokens == 2
        assert {status_of(client) for client in clients} == {408}


def test_all_bodies_share_a_budget_from_which_the_largest_are_dropped(server):
    growth = peak_memory_from_now(server)
    with ExitStack() as stack:
        clients = [stack.enter_context(server.open_half_sent(16 * MIB)) for _ in range(40)]
        assert server.call("/tokenize", {"prompt": "a" * 100_000})[1]["count"] == 100_000
        assert growth() < 400 * MIB
        statuses = [status_of(client) for client in clients if is_answered(client)]
    assert len(statuses) >= 40 - 16
    assert 429 in statuses


@pytest.mark.slow
def test_the_largest_texts_are_tokenized_outside_the_front_process(server):
    text = "1," * (2 * MIB - 100)
    before = helpers_memory(server)
    growth = peak_memory_from_now(server)
    with ExitStack() as stack:
        body = {"messages": [{"role": "user", "content": text}]}
        requests = [stack.enter_context(closing(server.open(COUNT, body))) for _ in range(2)]
        counts = [json.load(connection.getresponse())["input_tokens"] for connection in requests]
    assert counts == [len(f"<|user|>{text}\n<|assistant|>")] * 2  # a token for each byte
    assert growth() < 100 * MIB
    assert helpers_memory(server) - before < 400 * MIB  # one text takes over a gigabyte while it is tokenized


def test_the_bodys_limits_apply_to_json_in_its_strings(server):
    lists = '{"a": [' + "[]," * 5_000_000 + "[]]}"
    call = {"id": "1", "type": "function", "function": {"name": "note", "arguments": lists}}
    messages = [*HELLO, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Done"}]
    for path, body in (
        (CHAT, {"messages": messages}),
        (COMPLETE, {"prompt": "a", "structured_outputs": {"json": lists}}),
    ):
        status, reply = server.call(path, body)
        assert status == 400
        assert "more than 200000 lists and objects" in reply["error"]["message"]


def respond(server, path, body, headers):
    with closing(server.open(path, body, headers)) as connection:
        response = connection.getresponse()
        return response.status, response.headers.get("access-control-allow-origin")


@pytest.mark.parametrize("origin", ["https://page.example", "null", "http://127.0.0.1:1", FRIEND + ".example"])
def test_a_foreign_page_is_refused_before_its_request_runs(server, origin):
    before = server.metric("vllm:prompt_tokens_total")
    headers = {"Origin": origin, "Content-Type": "text/plain"}  # for which a browser asks no permission first
    assert respond(server, COMPLETE, {"prompt": "a"}, headers) == (403, None)
    assert respond(server, "/metrics", None, headers) == (403, None)
    assert server.metric("vllm:prompt_tokens_total") == before


def test_a_named_origin_and_the_servers_own_pages_are_served(server):
    body = {"prompt": "a", "max_tokens": 1}
    assert respond(server, COMPLETE, body, {"Origin": FRIEND}) == (200, FRIEND)
    for host in (f"127.0.0.1:{server.port}", "localhost:9000", "[::1]:8000"):
        assert respond(server, COMPLETE, body, {"Origin": f"http://{host}", "Host": host})[0] == 200


def test_a_page_that_points_its_own_name_at_loopback_is_refused(server):
    host = f"page.example:{server.port}"
    assert server.call(COMPLETE, {"prompt": "a"}, {"Host": host, "Origin": f"http://{host}"})[0] == 403
    assert server.call("/status", None, {"Host": host})[0] == 403
    assert server.call("/health", None, {"Host": host})[0] == 200
    assert server.call("/status", None, {"Host": "friend.example"})[0] == 200


def test_the_log_holds_only_as_much_of_a_prompt_as_it_may(server):
    server.complete("openprivate", 1)
    server.await_log("'open',")
    assert "private" not in server.log


def test_listening_beyond_loopback_with_no_key_is_logged(caplog, monkeypatch):
    def warns(**values):
        caplog.clear()
        with bind("127.0.0.1", 0) as listener:
            listen(listener, ServerSettings(**values))
        return "no API key" in caplog.text

    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    assert warns(host="0.0.0.0")
    assert warns(host="::")
    assert not warns(host="0.0.0.0", api_key=("key",))
    assert not warns(host="localhost")
