"""--max-model-len auto"""

import os
import signal

import msgspec
import pytest

from dist_engine.config.engine import EngineConfig
from tests.support.engines import start
from tests.support.processes import all_ready, pids_of, wait_until
from tests.support.servers import Server

FITS = 5 * 16  # five blocks, for a model whose own context is 512


@pytest.mark.slow
def test_the_context_is_what_fits_everywhere_and_after_a_restart(tiny):
    with Server(tiny(), "--max-model-len", "auto", "--num-gpu-blocks-override", 5) as server:
        status = server.status()
        assert status["max_model_len"] == server.call("/tokenize", {"prompt": "a"})[1]["max_model_len"] == FITS
        assert [model.max_model_len for model in server.client.models.list()] == [FITS]
        (worker,) = status["replicas"][0]["workers"]
        assert worker["kv_cache_groups"] == [{"layers": 2, "window": None, "tokens": FITS, "states": None}]
        code, refusal = server.call("/v1/completions", {"prompt": [5] * FITS})
        assert code == 400 and f"{FITS} tokens" in refusal["error"]["message"]

        os.kill(pids_of(status)[0], signal.SIGKILL)
        wait_until(lambda: all_ready(now := server.status()) and now["replicas"][0]["restarts"], 120)
        assert server.chat(ignore_eos=True).usage.total_tokens == FITS


def test_a_replica_restarts_with_the_context_in_force_and_not_with_what_then_fits(tiny):
    with start(tiny(), max_model_len="auto", num_gpu_blocks_override=5) as llm:
        fleet = llm._engine._coordinator.fleet
        config = msgspec.msgpack.decode(fleet.program.payload, type=EngineConfig)
    assert (config.max_model_len, config.fits_context_to_memory) == (FITS, False)


def test_the_context_is_the_models_own_if_that_fits(tiny):
    with start(tiny(), max_model_len="auto") as llm:
        assert llm.status()["max_model_len"] == 512
