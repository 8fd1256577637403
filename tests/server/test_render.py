"""The /render routes, against the ids that generation reports and those that transformers makes."""

import pytest
from transformers import AutoTokenizer

from tests.support.servers import Server

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi 西安"}]
TOOLS = [{"type": "function", "function": {"name": "rest", "parameters": {"type": "object"}}}]
CHATS = {
    "plain": {"messages": MESSAGES},
    "with tools": {"messages": MESSAGES, "tools": TOOLS},
    "truncated": {"messages": MESSAGES, "truncate_prompt_tokens": 5},
    "continued": {"messages": [*MESSAGES, {"role": "assistant", "content": "So"}], "continue_final_message": True},
}


@pytest.fixture(scope="module")
def server(tiny):
    flags = ["--distributed-executor-backend", "inline", "--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    with Server(tiny(), *flags, "--api-key", "secret", key="secret") as running:
        yield running


@pytest.mark.parametrize("name", CHATS)
def test_a_chat_renders_to_the_ids_that_generation_uses(server, name):
    body = CHATS[name] | {"max_tokens": 1, "return_token_ids": True}
    assert server.call(f"{CHAT}/render", body)[1]["token_ids"] == server.call(CHAT, body)[1]["prompt_token_ids"]


def test_a_completion_has_an_entry_for_each_prompt_and_nothing_runs(server, tiny):
    before = server.metric("vllm:prompt_tokens_total")
    body = {"prompt": ["Hi", [5, 6, 7]], "request_id": "r", "top_k": 3, "cache_salt": "s", "stream": True}
    status, (text, ids) = server.call(f"{COMPLETIONS}/render", body)
    assert status == 200
    assert text["token_ids"] == AutoTokenizer.from_pretrained(tiny().path).encode("Hi")
    assert ids == {
        "request_id": "cmpl-r-1",
        "token_ids": [5, 6, 7],
        "features": None,
        "sampling_params": {"top_k": 3, "max_tokens": 16},
        "model": "m",
        "stream": True,
        "stream_options": None,
        "cache_salt": "s",
        "priority": 0,
        "kv_transfer_params": None,
    }
    assert server.metric("vllm:prompt_tokens_total") == before


@pytest.mark.parametrize(
    "path, body",
    [
        (CHAT, {"messages": MESSAGES, "model": "other"}),
        (CHAT, {"messages": MESSAGES, "chat_template": "x"}),
        (CHAT, {"messages": [{"role": "user", "content": "a " * 9000}]}),
        (COMPLETIONS, {"prompt": [10**6]}),
        (COMPLETIONS, {"prompt": []}),
        (COMPLETIONS, {"prompt": ["a"] * 65, "n": 128}),
    ],
)
def test_what_generation_refuses_is_refused_alike(server, path, body):
    refusal = server.call(path, body)
    assert refusal[0] in (400, 404)
    assert server.call(f"{path}/render", body) == refusal


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_the_api_key_is_needed(server, path):
    body = {"prompt": "Hi", "messages": MESSAGES}
    assert server.call(f"{path}/render", body, {"Authorization": "Bearer wrong"})[0] == 401
    assert server.call(f"{path}/render", body)[0] == 200


def test_a_small_body_cannot_ask_for_a_huge_reply(server):
    status, reply = server.call(f"{COMPLETIONS}/render", {"prompt": ["a"] * 2048, "cache_salt": "s" * 10_000})
    assert status == 400
    assert "send several requests" in reply["error"]["message"]
