"""The TRITON backend's speed on a GPU for one head shape, in bfloat16 with blocks of 16.

python benchmarks/attention.py 16 4 256 [--deterministic]
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch

from dist_engine.attention.backends.triton_backend import TritonBackend
from dist_engine.attention.contract import Batch, KVCache, LayerShape, starts_of
from dist_engine.buffers import Buffers

# Requests, queries in each, and keys in each.
WORKLOADS = [(1, 8192, 8192), (1, 8192, 32768), (1, 1, 400), (32, 1, 400), (256, 1, 1100), (4, 1, 30000)]
BLOCK_SIZE = 16
# Decodes take turns on several caches, so that L2 does not hold their keys.
CACHES = 6


def best_seconds(run: Callable[[], object]) -> float:
    """Return the least time that the GPU takes for `run`, of five times after a first."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(6)]
    for event in events:
        run()
        event.record()
    torch.cuda.synchronize()
    return min(start.elapsed_time(stop) for start, stop in pairwise(events)) / 1e3


def measure(layer: LayerShape, requests: int, queries: int, keys: int) -> str:
    """Return a prefill's rate of arithmetic, or a decode's time and bandwidth in a CUDA graph."""
    decode = queries == 1
    blocks = requests * -(-keys // BLOCK_SIZE)
    query_lens = np.full(requests, queries)
    kv_lens = np.full(requests, keys)
    table = np.random.default_rng(0).permutation(blocks).reshape(requests, -1)
    tensors = Buffers(torch.device("cuda", 0), persistent=decode).upload("batch", starts_of(query_lens), kv_lens, table)
    shape = (CACHES if decode else 1, 2, blocks, BLOCK_SIZE, layer.num_kv_heads, layer.head_dim)
    caches = [KVCache(*pair) for pair in torch.randn(shape, device="cuda", dtype=layer.dtype)]
    q = torch.randn(requests * queries, layer.num_heads, layer.head_dim, device="cuda", dtype=layer.dtype)
    backend = TritonBackend()
    plan = backend.plan(Batch(layer, *tensors, query_lens, kv_lens, static=decode))

    def run() -> None:
        for cache in caches:
            backend.attend(q, cache, plan)

    run()
    if not decode:
        flops = 4 * len(q) * (keys - queries / 2) * layer.num_heads * layer.head_dim
        return f"{flops / best_seconds(run) / 1e12:.0f} TFLOP/s"
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    seconds = best_seconds(graph.replay) / CACHES
    nbytes = 2 * requests * keys * layer.num_kv_heads * layer.head_dim * layer.dtype.itemsize  # keys and values
    return f"{seconds * 1e6:.1f} µs, {nbytes / seconds / 1e12:.2f} TB/s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("heads", "kv_heads", "size"):
        parser.add_argument(name, type=int)
    parser.add_argument("--deterministic", action="store_true", help="the batch-invariant kernel")
    args = parser.parse_args()
    size = args.size
    layer = LayerShape(args.heads, args.kv_heads, size, size, size**-0.5, None, BLOCK_SIZE, torch.bfloat16)
    layer = replace(layer, batch_invariant=args.deterministic)
    for requests, queries, keys in WORKLOADS:
        print(f"{requests} x {queries} queries over {keys} keys: {measure(layer, requests, queries, keys)}")


if __name__ == "__main__":
    main()
