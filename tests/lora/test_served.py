"""Adapters over HTTP, on two replicas behind two API processes."""

import json
import os
import shutil
import signal
from contextlib import closing

import pytest
import torch

from tests.support.adapters import altered, save_adapter
from tests.support.api_processes import call, connect_to, ready_api_pids
from tests.support.checkpoints import reference_logprobs
from tests.support.processes import wait_until
from tests.support.servers import Server

pytestmark = pytest.mark.slow

KEY = "secret"
PROMPT = list(range(40, 80))
LOAD = "/v1/load_lora_adapter"
UNLOAD = "/v1/unload_lora_adapter"


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return [save_adapter(tiny(), folder / str(seed), seed) for seed in range(3)]


@pytest.fixture(scope="module")
def server(tiny, adapters):
    second = json.dumps({"name": "second", "path": str(adapters[1].path)})
    flags = ["--enable-lora", "--lora-modules", f"first={adapters[0].path}", second, "--max-cpu-loras", 1]
    flags += ["-dp", 2, "--api-server-count", 2, "--api-key", KEY, "--enable-elastic-ep"]
    with Server(tiny(), *flags, env={"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"}, key=KEY) as server:
        yield server


def body_for(model, **changes):
    sampling = {"temperature": 0, "max_tokens": 4, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
    return {"model": model, "prompt": PROMPT} | sampling | changes


def assert_is_from(tuned, tokens, logprobs):
    wanted = reference_logprobs(tuned.model, PROMPT + tokens)[len(PROMPT) - 1 : -1]
    assert (wanted[range(len(tokens)), tokens] - torch.tensor(logprobs)).abs().max() < 1e-3


def assert_answers_as(tuned, answer):
    status, reply = answer
    assert status == 200, reply
    (choice,) = reply["choices"]
    assert_is_from(tuned, choice["token_ids"], choice["logprobs"]["token_logprobs"])
    return reply


def test_a_requests_model_names_its_adapter_and_no_cached_prefix_crosses(server, tiny, adapters):
    for _ in range(2):
        for name, tuned in (("first", adapters[0]), ("m", tiny()), ("second", adapters[1])):
            answer = server.call("/v1/completions", body_for(name), {"X-data-parallel-rank": "0"})
            reply = assert_answers_as(tuned, answer)
            assert reply["model"] == name
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 32
    cards = {card.id: card for card in server.client.models.list()}
    assert (cards["m"].parent, cards["first"].parent, cards["first"].root) == (None, "m", str(adapters[0].path))
    assert server.client.models.retrieve("second").parent == "m"
    status, error = server.call("/v1/completions", body_for("third"))
    assert status == 404 and "m, first, second" in error["error"]["message"]


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses", "/v1/messages"])
def test_every_api_takes_an_adapter(server, path):
    messages = [{"role": "user", "content": "Hello"}]
    body = (
        {"input": messages, "max_output_tokens": 16}
        if "responses" in path
        else {"messages": messages, "max_tokens": 16}
    )

    def output(model):
        status, reply = server.call(path, body | {"model": model, "temperature": 0})
        assert status == 200 and reply["model"] == model
        return reply.get("choices") or reply.get("content") or reply["output"][0]["content"]

    assert output("first") != output("m")


def test_an_adapter_that_one_api_process_loads_serves_everywhere_until_it_is_unloaded(server, adapters):
    bearer = {"Authorization": f"Bearer {KEY}"}
    wait_until(lambda: len(ready_api_pids(server)) == 2)
    first_pid, second_pid = ready_api_pids(server)
    load = {"lora_name": "new", "lora_path": str(adapters[2].path)}
    with closing(connect_to(server, first_pid)) as one, closing(connect_to(server, second_pid)) as other:
        assert call(one, LOAD, load)[0] == call(one, UNLOAD, {"lora_name": "first"})[0] == 401
        assert call(one, LOAD, load, bearer)[0] == 200
        for replica in "01":
            headers = bearer | {"X-data-parallel-rank": replica}
            assert_answers_as(adapters[2], call(other, "/v1/completions", body_for("new"), headers))

        replace = load | {"lora_path": str(adapters[1].path)}
        assert call(one, LOAD, replace, bearer)[0] == 400
        assert call(one, LOAD, replace | {"load_inplace": True}, bearer)[0] == 200
        assert_answers_as(adapters[1], call(other, "/v1/completions", body_for("new"), bearer))

        assert call(one, UNLOAD, {"lora_name": "new"}, bearer)[0] == 200
        assert call(other, "/v1/completions", body_for("new"), bearer)[0] == 404
        assert call(other, UNLOAD, {"lora_name": "new"}, bearer)[0] == 404


def test_a_load_that_fails_changes_nothing(server, adapters, tmp_path):
    dora = altered(adapters[2], tmp_path / "dora", use_dora=True)
    loads = {"DoRA": ("first", dora.path), "not a folder": ("first", tmp_path / "none"), "base model": ("m", dora.path)}
    loads |= {"printable": ("a\nb", adapters[2].path), "home directory": ("first", "~no_such_user/adapter")}
    for cause, (name, path) in loads.items():
        status, error = server.call(LOAD, {"lora_name": name, "lora_path": str(path), "load_inplace": True})
        assert status == 400 and cause in error["error"]["message"]
    assert_answers_as(adapters[0], server.call("/v1/completions", body_for("first")))


def test_a_stream_keeps_its_adapter_through_an_unload_and_the_death_of_its_replica(server, adapters, tmp_path):
    path = shutil.copytree(adapters[2].path, tmp_path / "deleted")
    for name in ("running", "kept"):
        assert server.call(LOAD, {"lora_name": name, "lora_path": str(path)})[0] == 200
    shutil.rmtree(path)
    on_first = {"X-data-parallel-rank": "0"}
    body = body_for("running", max_tokens=400)
    stream = server.client.completions.create(
        model=body.pop("model"), prompt=body.pop("prompt"), stream=True, extra_body=body, extra_headers=on_first
    )
    chunks = [next(stream)]
    pid = server.rank_pids()[0]
    os.kill(pid, signal.SIGSTOP)
    try:
        assert server.metric("vllm:lora_requests_info", running_lora_adapters="running", max_lora="1") > 0
        assert server.call(UNLOAD, {"lora_name": "running"})[0] == 200
    finally:
        os.kill(pid, signal.SIGKILL)
    choices = [chunk.choices[0] for chunk in [*chunks, *stream]]
    tokens = [token for choice in choices for token in choice.token_ids]
    assert len(tokens) == 400 and server.status()["replicas"][0]["failovers"] == 1
    assert_is_from(adapters[2], tokens, [logprob for choice in choices for logprob in choice.logprobs.token_logprobs])

    wait_until(lambda: server.status()["replicas"][0]["state"] == "ready")
    before = server.status()["replicas"][0]["generation_tokens"]
    assert_answers_as(adapters[2], server.call("/v1/completions", body_for("kept"), on_first))
    assert server.status()["replicas"][0]["generation_tokens"] > before
    assert server.call(UNLOAD, {"lora_name": "kept"})[0] == 200


def test_a_replica_that_is_added_serves_the_current_adapters(server, adapters):
    assert server.call(LOAD, {"lora_name": "late", "lora_path": str(adapters[2].path)})[0] == 200
    assert server.scale(3)[0] == 200
    assert_answers_as(adapters[2], server.call("/v1/completions", body_for("late"), {"X-data-parallel-rank": "2"}))
    assert server.status()["replicas"][2]["generation_tokens"] == 4
    assert server.call(UNLOAD, {"lora_name": "late"})[0] == 200


def test_serving_an_adapters_folder_applies_it_and_the_routes_are_off_by_default(adapters):
    with Server(adapters[0], "--enable-lora") as server:
        assert_answers_as(adapters[0], server.call("/v1/completions", body_for("m")))
        assert server.call(LOAD, {"lora_name": "a", "lora_path": str(adapters[1].path)})[0] == 404
        assert server.call(UNLOAD, {"lora_name": "a"})[0] == 404
