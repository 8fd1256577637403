"""Several API processes behave as one server, and the death of one costs only its own connections."""

import asyncio
import json
import os
import select
import signal
import socket
import ssl
import subprocess
import sys
import urllib.request
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import torch
import uvloop
from transformers import AutoTokenizer

from dist_engine import SamplingParams
from dist_engine.config.server import ServerSettings
from dist_engine.config.settings import Settings
from dist_engine.server import connections
from dist_engine.server.connections import Acceptor
from dist_engine.server.processes import count
from dist_engine.server.traffic import Traffic
from tests.support.api_processes import call, connect_to, ready_api_pids, send
from tests.support.engines import start
from tests.support.processes import is_running, pids_of, wait_until
from tests.support.servers import Server

COMPLETE = "/v1/completions"
QUEUE = 12
SEED = 5
LONG = {"max_position_embeddings": 8192}
GREEDY = {"prompt": [1, 2, 3], "max_tokens": 20, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
ENDLESS = GREEDY | {"max_tokens": 8000, "stream": True}


@pytest.fixture(scope="module")
def server(tiny):
    flags = ("-asc", 2, "-dp", 2, "--max-queued-requests", QUEUE, "--stall-timeout", 600)
    with Server(tiny(**LONG), *flags, env={"VLLM_SERVER_DEV_MODE": "1"}) as running:
        yield running


@contextmanager
def connections_to_each(server):
    pids = wait_until(lambda: len(pids := ready_api_pids(server)) == 2 and pids)
    with closing(connect_to(server, pids[0])) as first, closing(connect_to(server, pids[1])) as second:
        yield first, second


@pytest.fixture
def both(server):
    with connections_to_each(server) as pair:
        yield pair
    wait_until(lambda: server.call("/load")[1] == {"server_load": 0} and not open_requests(server))


def open_requests(server):
    return sum(replica["running"] + replica["waiting"] for replica in server.status()["replicas"])


@contextmanager
def stopped(pids):
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


def tokens_in(reply):
    return [choice["token_ids"] for choice in reply["choices"]]


def streamed_tokens(response):
    events = [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]
    return [token for event in events for token in event["choices"][0]["token_ids"]]


def test_each_process_streams_the_tokens_of_transformers(both, tiny):
    tokens = list(GREEDY["prompt"])
    for _ in range(GREEDY["max_tokens"]):
        tokens.append(int(tiny(**LONG).model(torch.tensor([tokens])).logits[0, -1].argmax()))
    for connection in both:
        send(connection, COMPLETE, GREEDY | {"stream": True})
    assert [streamed_tokens(connection.getresponse()) for connection in both] == [tokens[3:]] * 2


def test_each_process_has_templates_helpers_grammars_and_stop_strings(both, tiny):
    messages = [{"role": "user", "content": "Hello"}] * 100  # too many for a plain request
    tokenizer = AutoTokenizer.from_pretrained(tiny(**LONG).path)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    for connection in both:
        assert call(connection, "/tokenize", {"messages": messages})[1]["tokens"] == prompt
        body = {"prompt": "a", "structured_outputs": {"choice": ["one;two"]}, "stop": ";"}
        assert call(connection, COMPLETE, body)[1]["choices"][0]["text"] == "one"
        repeated = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
        body = {"prompt": "a", "structured_outputs": {"json": repeated, "disable_any_whitespace": True}}
        status, reply = call(connection, COMPLETE, body)
        assert status == 400 and "uniqueItems" in reply["error"]["message"]
    assert call(both[0], "/v1/models") == call(both[1], "/v1/models")


def test_choices_that_wait_for_the_prompts_logprobs_get_them_and_count_as_one_request(server, both):
    counted = server.metric("vllm:request_max_num_generation_tokens_count")
    _, reply = call(both[1], COMPLETE, GREEDY | {"n": 3, "prompt_logprobs": 1})
    logprobs = [choice["prompt_logprobs"] for choice in reply["choices"]]
    assert len(logprobs[0]) == 3 and logprobs == [logprobs[0]] * 3
    assert server.metric("vllm:request_max_num_generation_tokens_count") == counted + 1


def test_routing_and_the_prefix_cache_are_the_whole_servers(server, both):
    def cached_tokens(connection, headers=None):
        _, reply = call(connection, COMPLETE, {"prompt": list(range(7, 107)), "max_tokens": 1}, headers)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    first, second = both
    assert cached_tokens(first, {"X-data-parallel-rank": "1"}) == 0
    assert cached_tokens(second) > 64
    assert call(first, "/reset_prefix_cache", {}) == (200, {"success": True})
    assert cached_tokens(second) == 0


def test_a_command_for_the_engine_brings_back_its_result_or_its_error(both):
    first, second = both
    assert call(first, "/scale_elastic_ep", {"new_data_parallel_size": 2})[0] == 200
    assert call(second, "/is_scaling_elastic_ep", {}) == (200, {"is_scaling_elastic_ep": False})
    status, reply = call(second, "/scale_elastic_ep", {"new_data_parallel_size": 0})
    assert (status, reply["error"]["param"]) == (400, "new_data_parallel_size")


def test_all_processes_and_their_helpers_map_one_store_of_segments(server, both):
    def stores_of(pid):
        lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
        return {line.split()[4] for line in lines if "dist-engine-segments" in line}  # their inodes

    pids = ready_api_pids(server)
    (store,) = stores_of(pids[0])
    for pid in pids:
        assert stores_of(pid) == {store}
        wait_until(lambda: {store} in [stores_of(helper.pid) for helper in psutil.Process(pid).children()])  # noqa: B023


def test_the_queues_limit_and_the_load_are_the_whole_servers(server, both):
    first, second = both
    with stopped(pids_of(server.status())):
        send(first, COMPLETE, GREEDY | {"n": QUEUE - 2})
        wait_until(lambda: open_requests(server) == QUEUE - 2)
        assert call(second, "/load")[1] == {"server_load": 1}
        assert call(second, COMPLETE, GREEDY | {"n": 3})[0] == 429
        send(second, COMPLETE, GREEDY | {"n": 2})
        wait_until(lambda: open_requests(server) == QUEUE)
    assert [len(json.load(connection.getresponse())["choices"]) for connection in both] == [QUEUE - 2, 2]
    assert call(second, COMPLETE, GREEDY | {"n": QUEUE})[0] == 200


def test_the_budget_for_bodies_is_the_whole_servers(server, both):
    """18 bodies of 15 MiB are 270 MiB, and neither process holds more than 150."""
    size = 15 << 20
    pids = ready_api_pids(server)
    with ExitStack() as stack:
        sockets = [stack.enter_context(closing(connect_to(server, pids[n % 2]))).sock for n in range(18)]
        for sock in sockets:
            sock.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % (size + 1))
        for _ in range(15):  # in turns, so that none pauses for long
            for sock in sockets:
                with suppress(ConnectionError):
                    sock.sendall(b" " * (1 << 20))
        answered, _, _ = select.select(sockets, [], [], 60)
        assert b" 429 " in answered[0].recv(100)


@pytest.mark.parametrize(("others_connections", "wanted"), [(0, 1), (4, 5), (100, 8)])
def test_a_process_over_its_share_leaves_connections_to_the_others(monkeypatch, others_connections, wanted):
    """Eight connections wait. It takes them until it has over 1.1 times the mean."""
    monkeypatch.setattr(connections, "_DEFER_SECONDS", 3600)
    traffic = Traffic(num_processes=3)  # of which the third is down
    traffic.processes[1].is_accepting = True
    traffic.processes[1].connections = others_connections
    accepted = []

    class Protocol(asyncio.Protocol):
        def connection_made(self, transport):
            accepted.append(transport)

    async def accept(listener):
        acceptor = Acceptor(listener, Protocol, tls=None, reserved_files=0, connections=accepted, traffic=traffic)
        running = asyncio.create_task(acceptor.run())
        for _ in range(100):
            await asyncio.sleep(0)
        running.cancel()
        for transport in accepted:
            transport.abort()

    with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as clients:
        for _ in range(8):
            clients.enter_context(socket.create_connection(listener.getsockname()))
        uvloop.run(accept(listener))
    assert len(accepted) == wanted


def test_responses_of_all_processes_are_counted_by_route_and_status(server, both):
    def counted(**labels):
        return server.metric("http_requests_total", **labels)

    before = counted(handler=COMPLETE, code="400")
    for connection in both:
        assert call(connection, COMPLETE, {"prompt": "a", "n": 0})[0] == 400
        assert call(connection, "/v1/models/private")[0] == 404
        assert call(connection, "/private")[0] == 404
        call(connection, "/metrics")
    assert counted(handler=COMPLETE, method="POST", status="4xx", code="400") == before + 2
    assert counted(handler="/v1/models/{name}", code="404") == counted(handler="none", code="404") == 2
    assert "private" not in server.call("/metrics")[1] and 'handler="/metrics"' not in server.call("/metrics")[1]


def test_a_killed_process_costs_only_its_own_connections_and_is_replaced(server, both):
    first, second = both
    victim, survivor = ready_api_pids(server)
    helpers = [helper.pid for helper in psutil.Process(victim).children()]
    wanted = tokens_in(call(first, COMPLETE, GREEDY)[1])
    call(first, "/metrics")
    answered = server.metric("http_requests_total", handler=COMPLETE, code="200")
    aborted = server.metric("vllm:request_success_total", finished_reason="abort")
    with stopped(pids_of(server.status())):
        send(first, COMPLETE, ENDLESS | {"n": QUEUE - 1})
        send(second, COMPLETE, GREEDY)
        wait_until(lambda: open_requests(server) == QUEUE)
        os.kill(victim, signal.SIGKILL)
        with pytest.raises(ConnectionError):
            first.getresponse()
        wait_until(lambda: server.metric("vllm:request_success_total", finished_reason="abort") == aborted + QUEUE - 1)
        assert server.metric("http_requests_total", handler=COMPLETE, code="200") == answered
    assert tokens_in(json.load(second.getresponse())) == wanted

    with connections_to_each(server) as (replacement, _):
        assert tokens_in(call(replacement, COMPLETE, GREEDY | {"n": QUEUE})[1]) == wanted * QUEUE
    assert victim not in ready_api_pids(server) and survivor in ready_api_pids(server)
    assert helpers and not any(map(is_running, helpers))
    assert server.metric("dist_engine:api_process_restarts_total") == 1
    assert f"API process 0 (pid {victim}) was killed by signal 9" in server.log and "Traceback" not in server.log


@pytest.mark.slow
def test_seeds_are_those_of_one_process_and_sigterm_to_the_group_drains_all(tiny):
    sampled = GREEDY | {"temperature": 1}
    with start(tiny(**LONG), seed=SEED) as llm:
        params = SamplingParams(temperature=1, max_tokens=20, ignore_eos=True)
        wanted = [llm.generate([[1, 2, 3]], params)[0].outputs[0].token_ids for _ in range(2)]
    with Server(tiny(**LONG), "-asc", 2, "--seed", SEED) as server, connections_to_each(server) as both:
        assert [tokens_in(call(connection, COMPLETE, sampled)[1])[0] for connection in both] == wanted
        assert wanted[0] != wanted[1]

        started = server.descendants()
        with connections_to_each(server) as others, stopped(pids_of(server.status())):
            for connection in both:
                send(connection, COMPLETE, GREEDY | {"stream": True})
            wait_until(lambda: open_requests(server) == 2)
            os.killpg(server.process.pid, signal.SIGTERM)
            server.await_log("Shutting down, with 2 requests running")
            for connection in others:
                assert call(connection, "/ready")[0] == call(connection, COMPLETE, GREEDY)[0] == 503
        assert [len(streamed_tokens(connection.getresponse())) for connection in both] == [20, 20]
        assert server.process.wait(30) == 0
        wait_until(lambda: not any(map(is_running, started)))
        assert "Traceback" not in server.log and "will restart" not in server.log


@pytest.mark.slow
def test_when_the_engine_fails_every_process_gives_the_cause_and_ends(tiny):
    with Server(tiny(**LONG), "-asc", 2, "--max-restarts", 0) as server, connections_to_each(server) as both:
        started = server.descendants()
        (rank,) = pids_of(server.status())
        os.kill(rank, signal.SIGSTOP)
        for connection in both:
            send(connection, COMPLETE, GREEDY)
        wait_until(lambda: open_requests(server) == 2)
        os.kill(rank, signal.SIGKILL)
        for connection in both:
            response = connection.getresponse()
            assert response.status == 503 and b"signal 9" in response.read()
        assert server.process.wait(30) == 1
        wait_until(lambda: not any(map(is_running, started)))


@pytest.mark.slow
def test_a_frozen_process_is_replaced_and_none_outlives_a_killed_server(tiny):
    program = "import dist_engine.server.processes.supervisor as s; s.MAX_SILENT_SECONDS = 5\n"
    program += "from dist_engine.cli.main import main; main()"
    with Server(tiny(), "-asc", 2, command=(sys.executable, "-c", program, "serve")) as server:
        frozen, other = wait_until(lambda: len(pids := ready_api_pids(server)) == 2 and pids)
        os.kill(frozen, signal.SIGSTOP)
        assert all(server.call(COMPLETE, GREEDY)[0] == 200 for _ in range(5))
        server.await_log("API process 0 is ready")
        assert "API process 0 has been silent" in server.log and not is_running(frozen)

        started = server.descendants()
        os.kill(other, signal.SIGSTOP)
        server.process.kill()
        wait_until(lambda: not any(map(is_running, started)))


@pytest.mark.slow
def test_tls_is_served_and_the_server_ends_once_no_process_can_start(tiny, tmp_path):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=m -addext subjectAltName=IP:127.0.0.1 -keyout"
    subprocess.run([*make.split(), key, "-out", certificate], check=True, capture_output=True)
    context = ssl.create_default_context(cafile=certificate)
    with Server(tiny(), "-asc", 2, "--ssl-keyfile", key, "--ssl-certfile", certificate) as server:
        with urllib.request.urlopen(f"https://127.0.0.1:{server.port}/status", context=context) as response:
            pids = [process["pid"] for process in json.load(response)["api_processes"]]
        certificate.unlink()
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        assert server.process.wait(300) == 1
        assert "while starting, so the server ends" in server.log


@pytest.mark.parametrize(
    ("values", "cores", "quota", "wanted"),
    [
        ({"data_parallel_size": 2}, 64, "max 100000", 1),
        ({"data_parallel_size": 7}, 64, "max 100000", 4),
        ({"data_parallel_size": 32}, 16, "-1 100000", 4),
        ({"data_parallel_size": 32}, 64, "850000 100000", 2),
        ({"data_parallel_size": 32}, 2, "max 100000", 1),
        ({"data_parallel_size": 256}, 224, "max 100000", 16),
        ({"data_parallel_size": 8, "device": "cpu"}, 64, "max 100000", 1),
        ({"api_server_count": 3}, 2, "max 100000", 3),
    ],
)
def test_the_default_count_follows_the_replicas_and_the_cores(monkeypatch, tmp_path, values, cores, quota, wanted):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(count, "_QUOTA_FILES", [[tmp_path / "missing"], [tmp_path / "cpu.max"]])
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores))
    assert count.count_api_processes(Settings.of({"model": "m", **values}), ServerSettings.of(values)) == wanted
