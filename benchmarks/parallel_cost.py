"""What one GPU can show of a parallel layout: one rank's work, with no communication.

python benchmarks/parallel_cost.py
"""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from dist_engine.attention import Batch, LayerShape
from dist_engine.attention.backends.triton_backend import TritonBackend
from dist_engine.attention.cache import CacheSpec
from dist_engine.config.engine import resolve
from dist_engine.config.settings import Settings
from dist_engine.parallel.groups import Groups
from dist_engine.parallel.layout import ParallelRank
from dist_engine.step import ScheduledRequest, SchedulerOutput, SetBlocks
from dist_engine.worker.cuda_graphs import GraphPool
from dist_engine.worker.device import Device
from dist_engine.worker.worker import Worker

LLAMA_70B = {"model_type": "llama", "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
LLAMA_70B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256}
CONTEXT, BATCH, BLOCK, LAYERS = 128 * 1024, 8, 16, 8
GPU = torch.device("cuda", 0)


def milliseconds(work: Callable[[], object], repeats: int = 30) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    work()
    start.record()
    for _ in range(repeats):
        work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / repeats


def attention_microseconds(heads: int, dim: int, value_dim: int, tokens: int) -> float:
    """Over the caches of several layers, as in a real step, so that none stays in the L2 cache."""
    layer = LayerShape(heads, 1, dim, value_dim, dim**-0.5, None, BLOCK, torch.bfloat16, latent=value_dim < dim)
    blocks = tokens // BLOCK
    spec, backend = CacheSpec(layer), TritonBackend()
    stored = torch.randn(LAYERS, spec.num_tensors, BATCH * blocks, *spec.block_shape, dtype=layer.dtype, device=GPU)
    caches = [spec.view(tensors) for tensors in stored]
    table, lens = torch.randperm(BATCH * blocks, device=GPU).int().view(BATCH, -1), np.full(BATCH, tokens)
    starts = torch.arange(BATCH + 1, device=GPU).int()
    plan = backend.plan(
        Batch(layer, starts, torch.tensor(lens, device=GPU).int(), table, np.ones_like(lens), lens, True)
    )
    q = torch.randn(BATCH, heads, dim, device=GPU, dtype=torch.bfloat16)

    def step() -> object:
        return [backend.attend(q, cache, plan, return_lse=True) for cache in caches]

    step()
    return milliseconds(GraphPool().capture(step)[0].replay) * 1e3 / LAYERS


def rank_steps() -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA_70B))
        settings = Settings(model=folder, tensor_parallel_size=8, load_format="dummy", max_num_seqs=32)
        config = resolve(settings, "cuda")
    worker = Worker(config, ParallelRank.of(config, 0), Groups(), Device(config, 0, 0, 1), TritonBackend())
    worker.load(lambda _: None)
    worker.runner.allocate_cache(32 * 64)
    worker.runner.capture_graphs(lambda phase: lambda done: None)
    tables = [SetBlocks(0, row, 0, [1 + row * 64 + n for n in range(64)]) for row in range(32)]
    worker.forward(SchedulerOutput(operations=[*tables]))
    for batch in (1, 32):
        step = SchedulerOutput([ScheduledRequest(row, 1023, 1, samples=True) for row in range(batch)])
        time = milliseconds(lambda step=step: worker.runner.model.head(worker.forward(step).tensor))
        print(f"70B shape, one rank of -tp 8, batch {batch} at 1,024 tokens: {time:.2f} ms")


@torch.inference_mode()
def main() -> None:
    print(torch.cuda.get_device_name())
    for dcp in (1, 2, 4, 8):
        grouped = attention_microseconds(8, 128, 128, CONTEXT // dcp)
        # Under DCP a rank attends with the query heads of its whole group: 16 from each of `dcp` ranks.
        latent = [attention_microseconds(heads, 576, 512, CONTEXT // dcp) for heads in (16, 16 * dcp)]
        print(
            f"dcp {dcp}: 8 heads {grouped:.1f} us; MLA with 16 heads {latent[0]:.1f}, with {16 * dcp} {latent[1]:.1f}"
        )
    rank_steps()


if __name__ == "__main__":
    main()
