"""A head and a `--headless` host on this one machine, which NCCL is told are two."""

import subprocess

import pytest
import torch

from dist_engine.config.hosts import SECRET
from tests.support.checkpoints import reference_logprobs
from tests.support.processes import COMMAND, environment, free_port
from tests.support.servers import Server

pytestmark = pytest.mark.gpu


def host_environment(node):
    return {SECRET: "a test's own secret", "NCCL_HOSTID": f"node-{node}", "NCCL_IB_DISABLE": "1"}


@pytest.mark.parametrize("layout", ["-pp", "-tp"])
def test_a_replica_across_hosts_with_graphs_over_nccl_equals_transformers(tiny, layout):
    model, last_gpu = tiny("qwen3"), torch.cuda.device_count() - 1
    flags = [layout, 2, "--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port(), "--device", "cuda"]
    flags += ["--num-gpu-blocks-override", 256, "--max-num-seqs", 8, "--max-num-batched-tokens", 128]
    flags += ["--attention-backend", "TRITON"]
    words = [*COMMAND, "serve", model.path, *flags, "--node-rank", 1, "--headless", "--device-ids", last_gpu]
    with subprocess.Popen(list(map(str, words)), env=environment(**host_environment(1))) as worker:
        try:
            with Server(model, *flags, env=host_environment(0)) as server:
                assert all(each["graphs"] for each in server.status()["replicas"][0]["workers"])
                (prompt,) = model.prompts(300)
                (choice,) = server.complete(prompt, logprobs=0).choices
            assert worker.wait(60) == 0
        finally:
            worker.kill()
    wanted = reference_logprobs(model.model, prompt + choice.token_ids)[299:-1].max(dim=1).values
    assert choice.logprobs.token_logprobs == pytest.approx(wanted.tolist(), abs=1e-3)
