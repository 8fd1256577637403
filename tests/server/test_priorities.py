"""The `priority` field and its header, on a server whose one row a long request holds."""

from contextlib import closing

import pytest

from tests.support.processes import wait_until
from tests.support.servers import Server

MESSAGES = [{"role": "user", "content": "Hi"}]
BODIES = {
    "/v1/completions": {"prompt": "Hi", "max_tokens": 2},
    "/v1/chat/completions": {"messages": MESSAGES, "max_tokens": 2},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 16},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 2},
}


@pytest.fixture(scope="module")
def server(tiny):
    flags = ["--scheduling-policy", "priority", "--max-num-seqs", 1, "--distributed-executor-backend", "inline"]
    with Server(tiny(max_position_embeddings=65536), *flags, "--api-key", "secret", key="secret") as running:
        endless = {"prompt": "Hi", "max_tokens": 65000, "ignore_eos": True}
        with closing(running.open("/v1/completions", endless)):
            yield running


def assert_preempts(server, path, body, headers=None):
    wait_until(lambda: server.status()["replicas"][0]["running"] == 1 and not server.status()["replicas"][0]["waiting"])
    before = server.metric("vllm:num_preemptions_total")
    assert server.call(path, body, headers)[0] == 200
    assert server.metric("vllm:num_preemptions_total") == before + 1


@pytest.mark.parametrize("path", BODIES)
def test_an_urgent_request_takes_the_row_on_every_route(server, path):
    assert_preempts(server, path, BODIES[path] | {"priority": -1})


def test_the_header_wins_over_the_field(server):
    body = BODIES["/v1/completions"] | {"priority": 5}
    assert_preempts(server, "/v1/completions", body, {"X-Vllm-Priority": "-1"})


@pytest.mark.parametrize("priority", ["high", 0.5, 2**63])
def test_a_priority_that_is_no_integer_of_64_bits_is_refused_by_name(server, priority):
    body = BODIES["/v1/completions"]
    for status, reply in (
        server.call("/v1/completions", body | {"priority": priority}),
        server.call("/v1/completions", body, {"X-Vllm-Priority": str(priority)}),
    ):
        assert status == 400 and "priority" in reply["error"]["message"].lower()
