"""A replica that starts after an update gets the current weights, or no request."""

import itertools
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from dist_engine.engine import tensor_sender
from dist_engine.errors import EngineFailure
from tests.support.engines import assert_equal_to_reference, generate, start
from tests.support.processes import wait_until
from tests.support.rl import assert_all_serve, trained


def replicas(llm):
    return llm.status()["replicas"]


def kill(llm, index):
    """Return once the engine has noticed."""
    replica = replicas(llm)[index]
    os.kill(replica["workers"][0]["pid"], signal.SIGKILL)
    wait_until(lambda: replicas(llm)[index]["workers"] != replica["workers"])


@pytest.mark.slow
def test_a_replica_that_is_killed_during_or_after_an_update_comes_back_with_it(tiny, tmp_path, monkeypatch):
    model = tiny()
    second = trained(model, tmp_path / "second")
    with start(model, dp=2, distributed_executor_backend="mp") as llm:
        pack = tensor_sender.TensorSender._pack
        chunks = itertools.count()

        def kill_before_the_second_chunk(sender, pieces, chunk):
            if next(chunks) == 1:
                kill(llm, 1)
            pack(sender, pieces, chunk)

        with monkeypatch.context() as patch:
            patch.setattr(tensor_sender, "_HOST_CHUNK_BYTES", 100_000)
            patch.setattr(tensor_sender.TensorSender, "_pack", kill_before_the_second_chunk)
            llm.update_weights(second.model.state_dict())
        assert_all_serve(llm, second)  # from its sibling
        assert replicas(llm)[1]["restarts"] == 1

        folder = shutil.copytree(model.path, tmp_path / "third")
        llm.update_weights(folder)
        shutil.copy(second.path / "model.safetensors", folder)
        kill(llm, 0)
        assert_all_serve(llm, model)  # from its sibling too, since the folder has changed


@pytest.mark.slow
def test_a_lone_replica_comes_back_from_the_folder_and_stays_out_if_the_weights_died_with_it(tiny, tmp_path):
    model = tiny()
    second = trained(model, tmp_path / "second")
    with start(model, distributed_executor_backend="mp") as llm, ThreadPoolExecutor(1) as pool:
        llm.update_weights(second.path)
        running = pool.submit(generate, llm, model.prompts(9), max_tokens=480)
        wait_until(lambda: replicas(llm)[0]["generation_tokens"], pause=0.001)
        kill(llm, 0)
        assert_equal_to_reference(second, running.result())
        assert replicas(llm)[0]["failovers"] == 1

        llm.update_weights(model.model.state_dict())
        kill(llm, 0)
        wait_until(lambda: "No other replica holds them" in replicas(llm)[0]["last_failure"], 180)
        with pytest.raises(EngineFailure, match="no complete weights"):
            generate(llm, [[1]])
        llm.update_weights(second.model.state_dict())
        assert_all_serve(llm, second)


@pytest.mark.slow
def test_an_added_group_copies_experts_that_have_moved(tiny, tmp_path):
    model = tiny("qwen3_moe")
    second = trained(model, tmp_path / "second")
    balancing = {"enable_eplb": True, "eplb_config": {"step_interval": 3, "window_size": 3, "num_redundant_experts": 2}}
    with start(model, tp=2, ep=True, enable_elastic_ep=True, distributed_executor_backend="mp", **balancing) as llm:
        llm.update_weights(second.model.state_dict())
        generate(llm, model.prompts(30), max_tokens=20)
        assert replicas(llm)[0]["experts"]["moved"] > 0
        llm._engine.resize(2, drain_timeout=0)
        assert_all_serve(llm, second)
