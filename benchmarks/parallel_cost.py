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
from dist_engine.attention.kv_format import KVFormat
from dist_engine.config.engine import resolve
from dist_engine.config.settings import Settings
from dist_engine.parallel.groups import Groups
from dist_engine.parallel.layout import ParallelRank
from dist_engine.step import ScheduledRequest, SchedulerOutput, SetBlocks
from dist_engine.worker.cuda_graphs import GraphPool
from dist_engine.worker.device import Device
from dist_engine.worker.worker import Worker

LLAMA_70B = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
CONTEXT = 128 * 1024
BATCH = 8
BLOCK = 16
LAYERS = 8
GPU = torch.device("cuda", 0)


def milliseconds(work: Callable[[], object], repeats: int = 30) -> float:
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    work()
    start.record()
    for _ in range(repeats):
        work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / repeats


def attention_microseconds(heads: int, dim: int, value_dim: int, tokens: int) -> float:
    """One layer's decode attention. It is timed over several layers' caches, so that none stays in the L2 cache."""
    layer = LayerShape(
        num_heads=heads,
        num_kv_heads=1,
        head_dim=dim,
        value_dim=value_dim,
        scale=dim**-0.5,
        window=None,
        block_size=BLOCK,
        dtype=torch.bfloat16,
        latent=value_dim < dim,
    )
    blocks = tokens // BLOCK
    spec = KVFormat(layer)
    backend = TritonBackend()
    stored = torch.randn(LAYERS, spec.num_tensors, BATCH * blocks, *spec.block_shape, dtype=layer.dtype, device=GPU)
    caches = [spec.view(tensors) for tensors in stored]
    kv_lens = np.full(BATCH, tokens)
    batch = Batch(
        layer=layer,
        query_starts=torch.arange(BATCH + 1, device=GPU).int(),
        kv_lens=torch.tensor(kv_lens, device=GPU).int(),
        block_table=torch.randperm(BATCH * blocks, device=GPU).int().view(BATCH, -1),
        host_query_lens=np.ones_like(kv_lens),
        host_kv_lens=kv_lens,
        static=True,
    )
    plan = backend.plan(batch)
    q = torch.randn(BATCH, heads, dim, device=GPU, dtype=torch.bfloat16)

    def step() -> object:
        return [backend.attend(q, cache, plan, return_lse=True) for cache in caches]

    step()
    graph, _ = GraphPool().capture(step)
    return milliseconds(graph.replay) * 1e3 / LAYERS


def rank_steps() -> None:
    """Print the time of one TP rank's whole decode step."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA_70B))
        settings = Settings(model=folder, tensor_parallel_size=8, load_format="dummy", max_num_seqs=32)
        config = resolve(settings, "cuda")
    worker = Worker(
        config, ParallelRank.of(config, 0), Groups(), Device(config, rank=0, gpu=0, neighbours=1), TritonBackend()
    )
    worker.load(lambda _: None)
    worker.runner.allocate_cache(32 * 64)
    worker.warm_up.capture_graphs(lambda phase: lambda done: None)
    tables = [SetBlocks.of(0, row, 0, [1 + row * 64 + n for n in range(64)]) for row in range(32)]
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
        latent = attention_microseconds(16, 576, 512, CONTEXT // dcp)
        # Under DCP a rank attends with the query heads of its whole group: 16 from each of `dcp` ranks.
        group_heads = 16 * dcp
        gathered = attention_microseconds(group_heads, 576, 512, CONTEXT // dcp)
        print(f"dcp {dcp}: 8 heads {grouped:.1f} us; MLA with 16 heads {latent:.1f}, with {group_heads} {gathered:.1f}")
    rank_steps()


if __name__ == "__main__":
    main()
