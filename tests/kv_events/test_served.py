"""Real engines, followed through their sockets."""

import os
import signal
import socket

import pytest
import zmq

from dist_engine.errors import Refusal
from tests.support.engines import generate, start
from tests.support.indexer import Subscriber, branching_prompts, events_config, open_socket
from tests.support.processes import all_ready, pids_of, wait_until
from tests.support.servers import Server

# Each has a family, its settings, and what an indexer must be told.
ENGINES = {
    "DCP": ("llama", {"tp": 2, "dcp": 2, "block_size": 4, "num_gpu_blocks_override": 24}, {}),
    "pipeline": ("llama", {"pp": 2, "num_gpu_blocks_override": 24}, {}),
    "only windows": ("mistral", {"num_gpu_blocks_override": 13}, {"window": 15}),
    "some windows": ("gemma3", {"num_gpu_blocks_override": 36}, {"num_groups": 2}),
    "states": ("qwen3_5", {"num_gpu_blocks_override": 40}, {"num_groups": 2}),
    "compressed caches": ("deepseek_v4", {"num_gpu_blocks_override": 24}, {"num_groups": 3}),
    "an indexer's cache": ("deepseek_v32", {"num_gpu_blocks_override": 36}, {}),
}


@pytest.mark.parametrize("name", ENGINES)
def test_the_indexer_predicts_cached_tokens_after_evictions_and_preemptions(tiny, tmp_path, name):
    family, settings, told = ENGINES[name]
    settings = {"block_size": 8, "max_model_len": 128, "max_num_batched_tokens": 32} | settings
    subscriber = Subscriber(f"ipc://{tmp_path}/replay", **told)
    prompts = branching_prompts(8)
    hits = []
    with start(tiny(family), kv_events_config=events_config(tmp_path), **settings) as llm:
        generate(llm, prompts, max_tokens=30)
        assert llm.status()["replicas"][0]["preemptions"] > 0 or name == "only windows"  # which never grow
        for prompt in [*reversed(prompts), *prompts]:
            predicted = subscriber.catch_up().cached_tokens(prompt)
            hits.append(generate(llm, [prompt], max_tokens=1)[0].num_cached_tokens)
            assert hits[-1] == predicted
        assert subscriber.indexer.block_size == 8
        assert subscriber.indexer.num_removed > 0
        assert len(set(hits)) > 2
        llm.reset_prefix_cache()
        assert not subscriber.catch_up().held


def test_an_engine_whose_port_is_taken_refuses_to_start(tiny, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        endpoint = f"tcp://127.0.0.1:{taken.getsockname()[1]}"
        with pytest.raises(Refusal, match="already in use.*--kv-events-config"):
            start(tiny(), kv_events_config=events_config(tmp_path, replay_endpoint=endpoint))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("events")


@pytest.fixture(scope="module")
def server(tiny, folder):
    """Its flag is given in parts, as launch lines often do."""
    flags = ["-dp", 2, "--api-key", "secret", "--kv-events-config.enable_kv_cache_events", "true"]
    flags += ["--kv-events-config.endpoint", f"ipc://{folder}/live", "--kv-events-config.topic", "kv@pod@m"]
    flags += [f"--kv-events-config.replay_endpoint=ipc://{folder}/replay"]
    with Server(tiny(), *flags, key="secret") as running:
        yield running


@pytest.fixture
def subscribers(folder):
    return [Subscriber(f"ipc://{folder}/replay"), Subscriber(f"ipc://{folder}/replay_dp1", replica=1)]


def chat(text, **fields):
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 2} | fields


def cached_tokens(server, body, replica):
    reply = server.call("/v1/chat/completions", body, {"X-data-parallel-rank": str(replica)})[1]
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def predictions(server, subscribers, body):
    """What a router expects of each replica."""
    tokens = server.call("/v1/chat/completions/render", body)[1]["token_ids"]
    return [subscriber.catch_up().cached_tokens(tokens, body.get("cache_salt")) for subscriber in subscribers]


@pytest.mark.slow
def test_a_router_finds_the_replica_that_has_a_chat_under_its_salt(server, subscribers):
    plain, salted = chat("One two. " * 9), chat("One two. " * 9, cache_salt="tenant")
    cached_tokens(server, plain, replica=0)
    cached_tokens(server, salted, replica=1)
    for body, holder in ((plain, 0), (salted, 1)):
        predicted = predictions(server, subscribers, body)
        assert predicted[holder] > 0 == predicted[1 - holder]
        assert predicted == [cached_tokens(server, body, replica) for replica in (0, 1)]


@pytest.mark.slow
def test_blocks_that_no_other_request_can_hit_are_not_announced(server, subscribers):
    cached_tokens(server, chat("Private. " * 9, skip_reading_prefix_cache=True), replica=0)
    assert predictions(server, subscribers, chat("Private. " * 9)) == [0, 0]


@pytest.mark.slow
def test_a_long_salt_is_shown_as_its_digest(server, subscribers):
    cached_tokens(server, chat("Long. " * 9, cache_salt="a" * 1_000_000), replica=0)
    subscribers[0].catch_up()
    salts = [event["extra_keys"][0] for event in subscribers[0].events if "extra_keys" in event]
    assert salts[-1] == ["cdc76e5c9914fb9281a1c7e284d73e67f1809a48a497200e046d39ccc7112cd0"]  # FIPS 180-2's vector


@pytest.mark.slow
def test_a_replica_that_dies_is_cleared_and_its_numbers_go_on(server, subscribers, folder):
    body = chat("Before the end. " * 6)
    for replica in (0, 1):
        cached_tokens(server, body, replica)
    hit, _ = predictions(server, subscribers, body)
    with open_socket(zmq.SUB) as live:
        live.subscribe(b"kv@")
        live.connect(f"ipc://{folder}/live_dp1")
        os.kill(pids_of(server.status())[1], signal.SIGKILL)
        wait_until(lambda: server.status()["replicas"][1]["state"] != "ready")
        wait_until(lambda: predictions(server, subscribers, body) == [hit, 0])
        assert not all_ready(server.status())
        wait_until(lambda: all_ready(server.status()))
        assert cached_tokens(server, body, replica=1) == 0
        assert predictions(server, subscribers, body) == [hit, hit]
        last = subscribers[1].next_number - 1
        wait_until(lambda: int.from_bytes(live.recv_multipart()[1], "big") == last)
