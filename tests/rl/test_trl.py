"""TRL's own trainer against the server. `make test-trl` installs it into TRL_DIR, and runs this."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support.checkpoints import SMOLLM
from tests.support.processes import environment
from tests.support.servers import Server

pytestmark = pytest.mark.skipif("TRL_DIR" not in os.environ, reason="needs TRL, in TRL_DIR")
FLAGS = ("--enable-lora", "--max-loras", 2, "--logprobs-mode", "processed_logprobs", "--max-model-len", 256)


@pytest.fixture(scope="module")
def server():
    env = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with Server(SMOLLM, *FLAGS, "--kv-cache-memory-bytes", "100M", env=env) as server:
        yield server


def test_grpo_trains_an_adapter_on_rollouts_of_its_newest_version(server, tmp_path):
    paths = os.pathsep.join([os.environ["TRL_DIR"], str(Path(__file__).parents[2])])
    command = [sys.executable, "-m", "tests.support.grpo", SMOLLM, server.url, str(tmp_path)]
    subprocess.run(command, env=environment(PYTHONPATH=paths, HF_HUB_DISABLE_TELEMETRY="1"), check=True, timeout=900)
    steps = [entry for entry in json.loads((tmp_path / "log.json").read_text()) if "grad_norm" in entry]
    assert len(steps) == 3 and steps[0]["grad_norm"] > 0
    # TRL compares each sampled token's log-probability with its own model's, which has the newest adapter.
    assert max(step["sampling/sampling_logp_difference/max"] for step in steps) < 1e-3
    assert "trl-policy-v3" in [model.id for model in server.client.models.list()]
    by_completions, by_generate = json.loads((tmp_path / "routes.json").read_text())
    assert "POST /inference/v1/generate" in server.log
    assert by_generate["logprob_token_ids"] == by_completions["logprob_token_ids"]
    assert np.allclose(by_generate["logprobs"], by_completions["logprobs"], atol=1e-4)
