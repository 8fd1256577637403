"""One engine on two hosts with no Ray. The hosts are network namespaces, and the test is on the head's."""

import json
import os
import shutil
import signal
import socket
import sys
from contextlib import closing, suppress
from functools import partial
from itertools import product
from pathlib import Path

import psutil
import pytest
import zmq
from zmq.utils.monitor import recv_monitor_message

from dist_engine.config.hosts import SECRET
from dist_engine.executors.channels import open_socket
from dist_engine.executors.host_protocol import cluster_keys, monitored
from tests.support.checkpoints import reference_logprobs
from tests.support.drafters import save_pair
from tests.support.engines import start
from tests.support.faults import one_bit_flipped
from tests.support.hosts import HEAD, SPARE, WORKER, addresses_of, ranks_under, two_hosts
from tests.support.processes import COMMAND, all_ready, is_running, run_command, wait_until
from tests.support.rl import assert_all_serve, trained
from tests.support.servers import Server, streamed_tokens

pytestmark = pytest.mark.slow
ENV = {SECRET: "a test's own secret"}
LONG = {"max_position_embeddings": 4096}
NODES = ["--nnodes", 2, "--master-addr", HEAD]
REPLICAS = ["-dp", 2, "--data-parallel-size-local", 1, "--data-parallel-address", HEAD, "-dpp", 13345]


@pytest.fixture
def hosts():
    with two_hosts() as hosts:
        yield hosts


def start_headless(hosts, model, *flags, env=ENV, command=COMMAND):
    path = getattr(model, "path", model)
    return hosts.start(WORKER, *command, "serve", path, "--headless", "--device", "cpu", *flags, env=env)


def await_log(process, text, count=1):
    wait_until(lambda: process.log.read_text().count(text) >= count or process.poll() is not None)
    assert process.poll() is None, process.log.read_text()


def zeromq_endpoints(pid, address):
    """Those of the ports that listen on a process's host which greet as ZeroMQ does."""
    rows = [line.split() for line in Path(f"/proc/{pid}/net/tcp").read_text().splitlines()[1:]]
    for port in (int(row[1].partition(":")[2], 16) for row in rows if row[3] == "0A"):
        with suppress(OSError), socket.create_connection((address, port), timeout=2) as connection:
            if connection.recv(1) == b"\xff":
                yield f"tcp://{address}:{port}"


def keys_from(secret):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(SECRET, secret)
        return cluster_keys()


def shakes_hands(endpoint, kind, keys):
    events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
    with (
        zmq.Context() as context,
        closing(open_socket(context, kind, endpoint, keys, server=False)) as client,
        monitored(client, events) as monitor,
    ):
        client.connect(endpoint)
        assert monitor.poll(30_000)
        return recv_monitor_message(monitor)["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED


def assert_equals_transformers(server, model):
    (prompt,) = model.prompts(50)
    (choice,) = server.complete(prompt, logprobs=0).choices
    wanted = reference_logprobs(model.model, prompt + choice.token_ids)[49:-1].max(dim=1).values
    assert choice.logprobs.token_logprobs == pytest.approx(wanted.tolist(), abs=1e-3)


def test_a_replica_across_hosts_equals_transformers_and_is_closed_to_strangers(hosts, tmp_path):
    model = save_pair(tmp_path, "mtp", "glm4_moe").target
    drafts = {"method": "mtp", "num_speculative_tokens": 2, "num_speculative_tokens_per_batch_size": [[1, 9, 2]]}
    flags = ["-tp", 2, "-dcp", 2, "--speculative-config", json.dumps(drafts), *NODES]
    # The worker starts first. It has its own mounts, and keeps the model and its MTP layer elsewhere than the head.
    copy = shutil.copytree(model.path, hosts.folder / "copy")
    hidden = ["sh", "-c", f'mount -t tmpfs empty {model.path} && exec "$@"', "sh", *COMMAND]
    worker = start_headless(hosts, copy, *flags, "--node-rank", 1, "--block-size", 32, command=hidden)
    await_log(worker, "Waiting for the head")
    with Server(model, *flags, env=ENV) as server:
        assert addresses_of(server) == [HEAD, WORKER]
        (rank,) = ranks_under(worker)
        assert "--block-size 32 has no effect here" in worker.log.read_text()

        # For agents, for ranks, and a follower's for its steps.
        on_head, on_worker = list(zeromq_endpoints(os.getpid(), HEAD)), list(zeromq_endpoints(rank.pid, WORKER))
        assert len(on_head) >= 2 and len(on_worker) >= 1
        for endpoint, kind in [*product(on_head, [zmq.DEALER]), *product(on_worker, [zmq.PUSH])]:
            assert not shakes_hands(endpoint, kind, None) and not shakes_hands(endpoint, kind, keys_from("another"))
        assert shakes_hands(f"tcp://{HEAD}:29501", zmq.DEALER, keys_from(ENV[SECRET]))
        assert_equals_transformers(server, model)
        assert server.metric("vllm:spec_decode_num_drafts_total") > 0

        server.process.send_signal(signal.SIGTERM)
        assert (server.process.wait(30), worker.wait(30)) == (0, 0)


@pytest.mark.parametrize("tp", [1, 2] if os.environ.get("FULL_SWEEP") else [1])
def test_stages_across_hosts_equal_transformers_and_a_stream_outlasts_the_loss_of_one(hosts, tiny, tp):
    model, flags = tiny(**LONG), ["-pp", 2, "-tp", tp, *NODES]
    worker = start_headless(hosts, model, *flags, "--node-rank", 1)
    with Server(model, *flags, env=ENV) as server:
        assert addresses_of(server) == [HEAD] * tp + [WORKER] * tp
        assert_equals_transformers(server, model)

        wanted = server.complete("abc", 300, temperature=1, seed=1).choices[0].token_ids
        stream = server.complete("abc", 300, temperature=1, seed=1, stream=True)
        first = next(stream)
        hosts.end(worker)
        start_headless(hosts, model, *flags, "--node-rank", 1)
        assert streamed_tokens([first, *stream]) == wanted
        (replica,) = server.status()["replicas"]
        assert (replica["restarts"], replica["failovers"]) == (1, 1)


def test_ending_a_host_or_cutting_its_link_loses_no_request_and_it_rejoins(hosts, tiny):
    def complete(**extra):
        return server.complete("abc", 1000, temperature=1, seed=1, **extra)

    def survives(fault):
        before = server.status()["replicas"][1]["failovers"]
        streams = [complete(stream=True) for _ in range(4)]
        firsts = [next(stream) for stream in streams]
        fault()
        assert [streamed_tokens([first, *rest]) for first, rest in zip(firsts, streams, strict=True)] == [wanted] * 4
        lost = server.status()["replicas"][1]
        assert lost["failovers"] > before and lost["state"] != "ready"
        assert "Rank 1 was lost with its host" in lost["last_failure"] and WORKER in lost["last_failure"]

    def rejoins():
        wait_until(lambda: all_ready(server.status()), 120)
        before = server.status()["replicas"][1]["generation_tokens"]
        request = {"model": "m", "prompt": "abc", "temperature": 1, "seed": 1, "return_token_ids": True}
        _, reply = server.call("/v1/completions", request | {"ignore_eos": True}, {"X-data-parallel-rank": "1"})
        assert reply["choices"][0]["token_ids"] == wanted[:16]
        assert server.status()["replicas"][1]["generation_tokens"] == before + 16

    with Server(tiny(**LONG), *REPLICAS, "--enable-elastic-ep", env=ENV, wait=False) as server:
        server.await_log("Waiting on .* for data-parallel rank 1")
        worker = start_headless(hosts, tiny(**LONG), *REPLICAS, "-dpr", 1)
        server.await_serving()
        wait_until(lambda: all_ready(server.status()), 120)
        wanted = complete().choices[0].token_ids

        survives(lambda: hosts.end(worker))
        worker = start_headless(hosts, tiny(**LONG), *REPLICAS, "-dpr", 1)
        rejoins()

        (rank,) = ranks_under(worker)
        survives(lambda: hosts.set_link("down"))
        wait_until(lambda: not is_running(rank.pid))  # it must not keep its memory
        hosts.set_link("up")
        rejoins()

        # A resize can also take the host's replica away and bring it back, but has no place for a third.
        assert server.scale(1)[0] == 200
        wait_until(lambda: not ranks_under(worker))
        assert [server.scale(3)[0], server.scale(2)[0]] == [400, 200]
        rejoins()


def test_updates_reach_a_host_that_lacks_their_folder_or_rejoins(hosts, tiny, tmp_path, monkeypatch):
    second = trained(tiny(), tmp_path / "second")
    only_on_head = trained(tiny(), tmp_path / "only_on_head", seed=2)
    hidden = ["sh", "-c", f'mount -t tmpfs empty {only_on_head.path} && exec "$@"', "sh", *COMMAND]
    start_worker = partial(start_headless, hosts, tiny(), *REPLICAS, "-dpr", 1, command=hidden)
    monkeypatch.setenv(SECRET, ENV[SECRET])
    head = {"data_parallel_size_local": 1, "data_parallel_address": HEAD, "data_parallel_rpc_port": 13345}

    worker = start_worker()
    with start(tiny(), dp=2, distributed_executor_backend="mp", **head) as llm:
        assert_all_serve(llm, tiny())
        llm.update_weights(only_on_head.path)
        assert_all_serve(llm, only_on_head)  # the other host has copied them

        llm.update_weights(second.model.state_dict())
        assert_all_serve(llm, second)
        hosts.end(worker)
        wait_until(lambda: not all_ready(llm.status()))
        start_worker()
        assert_all_serve(llm, second)


def test_while_the_only_replica_lacks_a_host_streams_and_health_get_503_and_the_head_is_live(hosts, tiny):
    flags = ["-pp", 2, "--recovery-timeout", 1, *NODES]
    worker = start_headless(hosts, tiny(), *flags, "--node-rank", 1)
    with Server(tiny(), *flags, env=ENV) as server:
        hosts.end(worker)
        wait_until(lambda: server.status()["replicas"][0]["restarts"])
        status, body = server.call("/v1/completions", {"prompt": "a", "stream": True})
        assert status == 503 and "--recovery-timeout 1" in body["error"]["message"]
        assert [server.call(path)[0] for path in ("/health", "/ready", "/live")] == [503, 503, 200]
        assert server.status()["replicas"][0]["state"] == "waiting"

        start_headless(hosts, tiny(), *flags, "--node-rank", 1)
        wait_until(lambda: server.call("/health")[0] == 200)
        assert server.status()["replicas"][0]["state"] == "starting"


def test_the_head_serves_before_a_late_host_joins_and_takes_only_one_with_its_weights(hosts, tiny):
    def tokens_from(replica):
        request = {"prompt": "abc", "temperature": 0, "ignore_eos": True, "return_token_ids": True}
        _, reply = server.call("/v1/completions", request, {"X-data-parallel-rank": str(replica)})
        return reply["choices"][0]["token_ids"]

    copy = shutil.copytree(tiny().path, hosts.folder / "copy")
    flags = ["-dp", 2, "--nnodes", 2, "--startup-timeout", 60]
    late = [*flags, "--node-rank", 1, "--master-addr", HEAD]
    # Known by a name, as in Kubernetes, the head cannot tell its own address before a host has joined.
    with Server(tiny(), *flags, "--master-addr", "a-name-for-the-head", env=ENV) as server:
        wanted = tokens_from(0)
        assert [replica["state"] for replica in server.status()["replicas"]] == ["ready", "waiting"]
        assert server.call("/health")[0] == 200

        with one_bit_flipped(copy / "model.safetensors"):
            refused = start_headless(hosts, copy, *late)
            assert refused.wait(60) == 2 and "a folder whose weights" in refused.log.read_text()
        start_headless(hosts, copy, *late)
        wait_until(lambda: all_ready(server.status()), 120)
        assert tokens_from(1) == wanted
        joined = server.status()["replicas"][1]
        assert (joined["generation_tokens"], joined["restarts"]) == (len(wanted), 0)


def test_a_head_with_no_ranks_restarts_a_remote_one_and_its_host_outlives_it(hosts, tiny):
    # The head cannot tell from a name which of its addresses the others use.
    flags = ["-dpl", 0, "--master-addr", "a-name-for-the-head", "--device", "auto", "--stall-timeout", 5]
    worker = start_headless(hosts, tiny(), "--master-addr", HEAD)
    with Server(tiny(), *flags, env=ENV) as server:
        assert addresses_of(server) == [WORKER]
        ranks_under(worker)[0].suspend()
        server.await_log("Rank 0 is stopped")
        assert_equals_transformers(server, tiny())
        (rank,) = ranks_under(worker)
        server.process.kill()
    wait_until(lambda: not is_running(rank.pid))
    with Server(tiny(), *flags, env=ENV, wait=False) as server:
        await_log(worker, "Joined the head", count=2)
        wait_until(lambda: ranks_under(worker))[0].kill()
        assert server.process.wait(60) == 1 and f"({WORKER}) (pid" in server.log and "signal 9" in server.log
    # The host logs the death that the head did not order, and not the kill of the frozen rank.
    assert worker.log.read_text().count("was killed by signal 9") == 1


def test_a_host_that_does_not_belong_is_refused_with_the_cause_and_the_head_waits_on(hosts, tiny):
    old = "import dist_engine; dist_engine.__version__ = '0.0.1'; from dist_engine.cli.main import main; main()"
    tuned = shutil.copytree(tiny().path, hosts.folder / "tuned")
    weights = (tuned / "model.safetensors").read_bytes()
    (tuned / "model.safetensors").write_bytes(weights[: len(weights) // 2] + weights[len(weights) // 2 :][::-1])
    flags = ["-tp", 3, "--nnodes", 3, "--master-addr", HEAD, "--node-rank"]
    with Server(tiny(), *flags, 0, env=ENV, wait=False) as server:
        admitted = start_headless(hosts, tiny(), *flags, 1)
        server.await_log("joined, for rank 1")
        refused = {
            f"{SECRET} is not set": start_headless(hosts, tiny(), *flags, 2, env={SECRET: ""}),
            f"its {SECRET} is not this host's": start_headless(hosts, tiny(), *flags, 2, env={SECRET: "another"}),
            "Its version of dist-engine is 0.0.1": start_headless(
                hosts, tiny(), *flags, 2, command=[sys.executable, "-c", old]
            ),
            "Its model's config.json is": start_headless(hosts, tiny(**LONG), *flags, 2),
            "Its model is a folder whose weights": start_headless(hosts, tuned, *flags, 2),
            "Its --tensor-parallel-size is 1": start_headless(hosts, tiny(), *flags, 2, "-tp", 1, "-dp", 3),
            "the head runs rank 0": start_headless(hosts, tiny(), *flags, 0),
            f"({WORKER}) runs rank 1": start_headless(hosts, tiny(), *flags, 1),
        }
        for cause, process in refused.items():
            assert process.wait(120) == 2 and cause in process.log.read_text(), process.log.read_text()
        assert f"its {SECRET} is not the head's" in server.log and "Its version of dist-engine is 0.0.1" in server.log
        assert server.process.poll() is None and admitted.poll() is None
        assert not psutil.Process(server.process.pid).children()  # no rank starts before all have a host


@pytest.mark.parametrize(
    ("flags", "env", "said"),
    [
        ([], {SECRET: ""}, f"{SECRET} is not set"),
        ([], ENV, "No host joined for --node-rank 1 within --startup-timeout 1 seconds"),
        (["--master-addr", SPARE], ENV, f"given as {SPARE}, and no interface of this host has that address"),
        (["-r", 1, "--headless"], ENV, f"The head at {HEAD} port 29501 could not be reached within 1 seconds"),
    ],
    ids=["no secret", "no worker", "another host's address", "no head"],
)
def test_a_host_that_is_alone_is_refused_with_the_cause(hosts, tiny, flags, env, said):
    done = run_command("serve", tiny(), "--device", "cpu", "-tp", 2, *NODES, "--startup-timeout", 1, *flags, env=env)
    assert done.returncode == 2 and said in done.stderr, done.stderr


def test_a_head_with_no_address_warns_that_no_other_machine_can_join(hosts, tiny):
    done = run_command("serve", tiny(), "--device", "cpu", "-tp", 2, "--nnodes", 2, "--startup-timeout", 1, env=ENV)
    assert done.returncode == 2 and "No other machine can join on 127.0.0.1" in done.stderr, done.stderr
