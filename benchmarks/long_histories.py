"""One attention layer over long histories on a GPU, with and without split keys and shared keys.

python -m benchmarks.long_histories [SHAPE ...]
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import torch

from benchmarks.attention import BLOCK_SIZE, best_seconds
from dist_engine.attention.backends import triton_backend
from dist_engine.attention.backends.triton_backend import TritonBackend
from dist_engine.attention.contract import Batch, LayerShape, starts_of
from dist_engine.attention.kv_format import KVFormat
from dist_engine.attention.shared_prefixes import find_prefixes, shared_keys
from dist_engine.buffers import Buffers
from dist_engine.parallel.layout import ceil_div

_shape = partial(LayerShape, scale=0.08, window=None, block_size=BLOCK_SIZE, dtype=torch.bfloat16)
SHAPES = {
    "qwen2.5-7b": _shape(28, 4, 128, 128),
    "llama-70b-rank": _shape(8, 1, 128, 128),
    "qwen3.5-9b": _shape(16, 4, 256, 256),
    "deepseek-v3-rank": _shape(16, 1, 576, 512, latent=True),
}
HISTORY = 110_000
NEW_TOKENS = (16, 200, 800, 2000)
PREFIX = 16_000
OWN_KEYS = 256
REQUESTS = (2, 8, 32, 256)
VERIFYING_REQUESTS = 16
VERIFIED_TOKENS = 4
VERIFIED_HISTORY = 28_000
# Calls take turns on several caches, so that L2 does not hold their keys.
CACHES = 4
DEVICE = torch.device("cuda", 0)


def make_batch(layer: LayerShape, table: np.ndarray, query_lens: np.ndarray, kv_lens: np.ndarray) -> Batch:
    in_graph = bool((query_lens == 1).all())
    tensors = Buffers(DEVICE, persistent=in_graph).upload("batch", starts_of(query_lens), kv_lens, table)
    return Batch(layer, *tensors, query_lens, kv_lens, static=in_graph)


def block_table(requests: int, shared_tokens: int, own_tokens: int) -> np.ndarray:
    shared = shared_tokens // BLOCK_SIZE
    own = ceil_div(own_tokens, BLOCK_SIZE)
    blocks = 1 + np.random.default_rng(0).permutation(shared + requests * own).astype(np.int32)
    return np.hstack([np.tile(blocks[:shared], (requests, 1)), blocks[shared:].reshape(requests, own)])


def launches(batch: Batch) -> Callable[[], None]:
    """Plan a batch, and return a function that attends once on each cache."""
    layer = batch.layer
    kv_format = KVFormat(layer)
    shape = (CACHES, kv_format.num_tensors, int(batch.block_table.max()) + 1, *kv_format.block_shape)
    caches = [kv_format.view(stored) for stored in torch.randn(shape, device=DEVICE, dtype=layer.dtype)]
    q = torch.randn(batch.host_query_lens.sum(), layer.num_heads, layer.head_dim, device=DEVICE, dtype=layer.dtype)
    backend = TritonBackend()
    plan = backend.plan(batch)

    def run() -> None:
        for cache in caches:
            backend.attend(q, cache, plan)

    return run


def microseconds(batch: Batch) -> float:
    run = launches(batch)
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return best_seconds(graph.replay) / CACHES * 1e6


def chunk_after_history(layer: LayerShape, new_tokens: int) -> Batch:
    kv_len = HISTORY + new_tokens
    return make_batch(layer, block_table(1, 0, kv_len), np.array([new_tokens]), np.array([kv_len]))


def decodes(layer: LayerShape, requests: int, shared_tokens: int, own_tokens: int, tokens_each: int = 1) -> Batch:
    table = block_table(requests, shared_tokens, own_tokens + tokens_each)
    start = shared_tokens + own_tokens
    rows = np.repeat(np.arange(requests), tokens_each)
    kv_lens = np.tile(start + 1 + np.arange(tokens_each), requests)
    tree = find_prefixes(np.arange(requests), np.full(requests, start), table, BLOCK_SIZE)
    batch = make_batch(layer, table[rows], np.ones_like(rows), kv_lens)
    return replace(batch, shared_keys=shared_keys(tree, rows, kv_lens))


def measure(layer: LayerShape) -> Iterator[tuple[str, float, float]]:
    """Yield each case's name, and its time without the feature and with it."""
    for new_tokens in NEW_TOKENS:
        batch = chunk_after_history(layer, new_tokens)
        with mock.patch.object(triton_backend, "prefills_to_split", return_value=np.arange(0)):
            whole = microseconds(batch)
        yield f"{new_tokens:,} tokens after {HISTORY:,}", whole, microseconds(batch)
    sharing = {f"{count} decodes on {PREFIX:,}": decodes(layer, count, PREFIX, OWN_KEYS) for count in REQUESTS}
    verification = decodes(layer, VERIFYING_REQUESTS, 0, VERIFIED_HISTORY, VERIFIED_TOKENS)
    sharing[f"{VERIFYING_REQUESTS} requests verify {VERIFIED_TOKENS} tokens after {VERIFIED_HISTORY:,}"] = verification
    for name, batch in sharing.items():
        yield name, microseconds(replace(batch, shared_keys=None)), microseconds(batch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=list(SHAPES), metavar="SHAPE", help=", ".join(SHAPES))
    print("| Shape | Batch | Without, µs | With, µs |")
    print("| --- | --- | --- | --- |")
    for shape in parser.parse_args().shapes:
        for name, before, after in measure(SHAPES[shape]):
            print(f"| {shape} | {name} | {before:,.0f} | {after:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
