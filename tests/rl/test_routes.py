"""The routes that trainers use, behind several API processes and an API key."""

import base64
import io
import json
from contextlib import closing

import numpy as np
import pytest
import torch

from tests.support.checkpoints import reference_logprobs
from tests.support.rl import Trainer, build_library, reference_experts, trained
from tests.support.servers import Server
from tests.support.stores import checked_hit

FLAGS = ("--weight-transfer-config", '{"backend": "nccl"}', "--enable-sleep-mode", "--api-key", "secret")
LAYOUT = ("-tp", 2, "-dp", 2, "--api-server-count", 2, "--distributed-executor-backend", "inline")


@pytest.fixture(scope="module")
def second(tiny, tmp_path_factory):
    return trained(tiny(), tmp_path_factory.mktemp("trained") / "second")


@pytest.fixture(scope="module")
def running(tiny, tmp_path_factory):
    env = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_NCCL_SO_PATH": build_library("nccl", tmp_path_factory.mktemp("nccl"))}
    with Server(tiny(), *FLAGS, *LAYOUT, env=env, key="secret") as server:
        yield server


@pytest.fixture
def server(running, tiny):
    assert running.call("/update_weights", {"weight_dir": str(tiny().path), "weight_version": "first"})[0] == 200
    return running


def assert_serves(server, model):
    checked_hit(server, model, model.prompts(20)[0])


def test_an_update_from_a_folder_is_named_in_replies(server, second):
    status, reply = server.call("/update_weights", {"weight_dir": str(second.path), "weight_version": "step 1"})
    assert (status, reply["weight_version"]) == (200, "step 1")
    assert_serves(server, second)
    spans = [{"version": "step 1", "start": 0, "end": 3}]
    assert server.complete([1, 2], 3, return_weight_versions=True).choices[0].weight_versions == spans
    assert server.call("/update_weight_version", {"new_version": "renamed"})[0] == 200
    assert server.call("/weight_info")[1] == {"weight_version": "renamed"}
    chunks = list(server.chat(stream=True, max_tokens=3, ignore_eos=True, return_weight_versions=True))
    assert chunks[-1].choices[0].weight_versions == [spans[0] | {"version": "renamed"}]


@pytest.mark.parametrize("capacity", [None, 4096])
def test_a_trainer_broadcasts_its_weights_in_parts(server, second, tmp_path, capacity):
    trainer = Trainer(server, tmp_path / "group", capacity)
    tensors = list(second.model.state_dict().items())
    assert server.call("/pause?mode=keep&clear_cache=false", {})[1] == {"status": "paused"}
    assert server.call("/start_weight_update", {})[0] == 200
    for part in (tensors[:5], tensors[5:]):
        assert trainer.send(dict(part))[0] == 200
    assert server.call("/finish_weight_update", {"weight_version": "sent"})[0] == 200
    assert server.call("/is_paused")[1] == {"is_paused": True}
    assert server.call("/resume", {})[0] == 200
    assert_serves(server, second)
    assert server.status()["weight_version"] == "sent"


def test_a_broadcast_that_is_incomplete_or_does_not_fit_is_undone(server, tiny, second, tmp_path):
    trainer = Trainer(server, tmp_path / "group", capacity=4096)
    tensors = second.model.state_dict()
    for sent, status, cause in (
        (dict(list(tensors.items())[:5]), 200, "is missing"),
        (tensors | {"model.norm.weight": torch.ones(3)}, 400, "has shape"),
    ):
        server.call("/start_weight_update", {})
        assert trainer.send(sent)[0] == status
        status, reply = server.call("/finish_weight_update", {})
        assert status == 400 and cause in reply["error"]["message"]
        assert_serves(server, tiny())
    server.call("/start_weight_update", {})
    assert trainer.send(tensors)[0] == 200  # so the refused broadcast was received too
    assert server.call("/finish_weight_update", {})[0] == 200
    assert_serves(server, second)


def test_a_sleeping_server_is_healthy_and_not_ready(server, tiny):
    assert server.call("/sleep?level=2", {})[1] == {"status": "sleeping", "level": 2}
    assert server.call("/is_sleeping")[1] == {"is_sleeping": True}
    assert [server.call(path)[0] for path in ("/health", "/ready")] == [200, 503]
    status, reply = server.call("/v1/completions", {"prompt": [1]})
    assert status == 503 and "asleep" in reply["error"]["message"]
    assert server.call("/wake_up?tags=weights", {})[1]["status"] == "sleeping"
    assert server.call("/wake_up", {})[1]["status"] == "awake"
    assert_serves(server, tiny())


def test_generate_takes_what_render_gives(server, tiny):
    (prompt,) = tiny().prompts(9)
    completion = {"prompt": prompt, "max_tokens": 4, "n": 2, "seed": 1, "logprobs": 2, "ignore_eos": True}
    (rendered,) = server.call("/v1/completions/render", completion)[1]
    status, reply = server.call("/inference/v1/generate", rendered)
    assert status == 200 and len(reply["choices"]) == 2
    for choice in reply["choices"]:
        wanted = reference_logprobs(tiny().model, prompt + choice["token_ids"])[len(prompt) - 1 : -1]
        for row, token, entry in zip(wanted, choice["token_ids"], choice["logprobs"]["content"], strict=True):
            assert (entry["token_id"], entry["logprob"]) == (token, pytest.approx(float(row[token]), abs=1e-3))
            assert [top["token_id"] for top in entry["top_logprobs"]] == row.topk(2).indices.tolist()


def test_a_pause_ends_a_stream_with_the_tokens_that_it_has(server):
    body = {"token_ids": [1], "stream": True, "sampling_params": {"ignore_eos": True, "logprobs": 0}}
    with closing(server.open("/inference/v1/generate", body)) as connection:
        response = connection.getresponse()
        first = response.readline()
        server.call("/pause", {})
        events = (first + response.read()).decode().split("data: ")[1:]
    server.call("/resume", {})
    choices = [json.loads(event)["choices"][0] for event in events[:-1]]
    num_tokens = sum(len(choice["token_ids"]) for choice in choices)
    assert choices[-1]["finish_reason"] == "abort"
    assert choices[-1]["weight_versions"] == [{"version": "first", "start": 0, "end": num_tokens}]


def test_the_server_describes_itself(server):
    config = server.call("/server_info?config_format=json")[1]["vllm_config"]
    assert config["weight_transfer_config"] == {"backend": "nccl"}
    assert (config["lora_config"], config["parallel_config"]["data_parallel_size"]) == (None, 2)
    assert server.call("/get_world_size")[1] == {"world_size": 4}
    assert server.call("/get_world_size?include_dp=false")[1] == {"world_size": 2}


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/pause?mode=stop", {}, "mode"),
        ("/sleep?level=3", {}, "level"),
        ("/wake_up?tags=all", {}, "tags"),
        ("/update_weights", {}, "weight_dir"),
        ("/update_weights", {"weight_dir": "/absent"}, "not a folder"),
        ("/update_weights", {"update_info": {"names": ["a"]}}, "one length"),
        ("/finish_weight_update", {}, "No update"),
        ("/init_weight_transfer_engine", {"init_info": {"rank_offset": 1, "world_size": 5}}, "master_address"),
        ("/inference/v1/generate", {"token_ids": [1], "sampling_params": {"top_p": 7}}, "top_p"),
    ],
)
def test_bad_input_is_named_and_the_key_is_needed(running, path, body, cause):
    status, reply = running.call(path, body)
    assert status == 400 and cause in reply["error"]["message"]
    assert running.call(path, body, {"Authorization": "Bearer wrong"})[0] == 401
    assert running.call("/ready")[0] == 200


@pytest.mark.slow
def test_without_dev_mode_no_route_changes_the_server_and_replies_have_their_routed_experts(tiny):
    model = tiny("qwen3_moe")
    with Server(model, "--enable-return-routed-experts", "--distributed-executor-backend", "inline") as server:
        for path in ("/pause", "/sleep", "/update_weights", "/init_weight_transfer_engine", "/start_weight_update"):
            assert server.call(path, {})[0] == 404
        assert server.call("/server_info")[0] == 404
        (choice,) = server.complete([1, 2, 3], 4).choices
    routed = np.load(io.BytesIO(base64.b64decode(choice.routed_experts)))
    assert np.array_equal(np.sort(routed), reference_experts(model.model, [1, 2, 3, *choice.token_ids[:-1]]))
