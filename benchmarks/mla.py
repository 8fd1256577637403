"""One layer of MLA on a GPU, at DeepSeek-V3.2's sizes.

python benchmarks/mla.py decode     128 heads over 16k tokens, in the Gluon kernel and in the general one
python benchmarks/mla.py sparse     the indexer and sparse attention, against dense attention, at 128k tokens
python benchmarks/mla.py prefill    16 heads in each form, beside the form that the engine chooses
python benchmarks/mla.py indexer    the indexer's decode under other tilings
"""

import argparse
import math
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig

from dist_engine.attention import mla, registry
from dist_engine.attention.kv_format import KVFormat
from dist_engine.attention.metadata import MetadataBuilder, Sequences
from dist_engine.attention.planners import build_planners
from dist_engine.attention.plans import run_segments
from dist_engine.attention.shapes import RankShapes, indexer_layer
from dist_engine.buffers import Buffers
from dist_engine.config.engine import resolve
from dist_engine.config.settings import Settings
from dist_engine.layers.indexer import find_top_k
from dist_engine.layers.kernel_table import KernelTable
from dist_engine.layers.mla import LatentMixer, attend_on_latent
from dist_engine.parallel.groups import Groups
from dist_engine.parallel.layout import ParallelRank, ceil_div

# Layers take turns on several caches, so that L2 does not hold their keys.
CACHES = 4
# The cached prefix and the chunk.
PREFILLS = [(0, 256), (0, 1024), (0, 8192), (16384, 8192), *((32768, chunk) for chunk in (16, 64, 128, 256, 1024))]
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


class Step:
    """Some requests of one length, with random keys in shuffled blocks."""

    def __init__(
        self, family: str, heads: int, requests: int, queries: int, keys: int, args: argparse.Namespace
    ) -> None:
        queries = shrunk(queries, args.shrink)
        keys = shrunk(keys, args.shrink)
        with tempfile.TemporaryDirectory() as folder:
            sizes = {"num_attention_heads": heads, "num_key_value_heads": heads, "max_position_embeddings": 163840}
            AutoConfig.for_model(family, **sizes).save_pretrained(folder)
            settings = Settings(model=folder, dtype="bfloat16", kv_cache_dtype=args.kv_cache_dtype)
            config = resolve(settings, "cuda" if DEVICE.type == "cuda" else "cpu")
        self.backend: Any = registry.find_class("TRITON" if DEVICE.type == "cuda" else "TORCH")()
        (self.shapes,) = RankShapes.of_each_attention(config, ParallelRank(0))
        indexer_spec = config.model.layers[0].indexer
        self.layers = [self.shapes.own_layer]  # one for each cache group
        if indexer_spec:
            self.layers.append(indexer_layer(config, indexer_spec))
        self.planners: list[Any] = build_planners(config, ParallelRank(0), Groups(), self.backend, DEVICE)
        self.sequences = Sequences.numbered(np.full(requests, queries), np.full(requests, keys))
        blocks = requests * ceil_div(keys, config.settings.block_size)
        self._table = (1 + torch.randperm(blocks, device=DEVICE)).int().view(requests, -1)
        self.caches = [random_caches(KVFormat(layer), 1 + blocks) for layer in self.layers]

    def metadata(self, group: int = 0) -> Any:
        buffers = Buffers(DEVICE, persistent=bool(self.sequences.query_lens.max() == 1))
        return self.planners[group].plan(self.sequences, MetadataBuilder(self.backend, group, self._table, buffers))

    def queries(self, group: int = 0, width: int | None = None) -> Tensor:
        layer = self.layers[group]
        return randn(int(self.sequences.query_lens.sum()), layer.num_heads, width or layer.head_dim)

    def microseconds(self, group: int, mixer: Callable[..., Tensor], q: Tensor, *per_token: Tensor) -> float:
        """Return one layer's time. A decode runs in a CUDA graph."""
        metadata = self.metadata(group)

        def run() -> None:
            for cache in self.caches[group]:
                mixer(metadata, cache, q, *per_token)

        run()
        if DEVICE.type == "cpu" or len(q) > len(self.sequences):
            return best_seconds(run, 1) / CACHES * 1e6
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run()
        return best_seconds(graph.replay, 50) / CACHES * 1e6


def randn(*shape: int) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)


def random_caches(kv_format: KVFormat, blocks: int) -> list[Any]:
    dtype = kv_format.layer.cache_dtype
    return [kv_format.view(randn(1, blocks, *kv_format.block_shape).to(dtype)) for _ in range(CACHES)]


def shrunk(length: int, factor: int) -> int:
    """Divide a length, without turning a prefill into a decode."""
    return 1 if length == 1 else max(length // factor, 2)


def best_seconds(run: Callable[[], object], repeats: int) -> float:
    def once() -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            run()
        torch.get_device_module(DEVICE).synchronize()
        return (time.perf_counter() - start) / repeats

    return min(once() for _ in range(4))


def without_projections(metadata: mla.MLAMetadata, cache: Any, *per_token: Tensor) -> Tensor:
    return run_segments(metadata.on_latent, attend_on_latent, cache, *per_token)


def dense_decode(step: Step) -> float:
    return step.microseconds(0, without_projections, step.queries())


def decode(new_step: Callable[..., Step]) -> None:
    for heads, requests in ((128, 8), (128, 1), (128, 64), (64, 8)):
        step = new_step("deepseek_v3", heads, requests, 1, 16384)
        faster = dense_decode(step)
        step.backend.general_only = {step.shapes.own_layer}
        print(f"{heads} heads, batch {requests}: {faster:.1f} µs, and {dense_decode(step):.1f} in the general kernel")


def run_indexer(step: Step) -> tuple[float, Tensor]:
    """Return the indexer's microseconds, and its top-k indices."""
    q = step.queries(1)
    weights = randn(*q.shape[:2])
    return step.microseconds(1, find_top_k, q, weights), find_top_k(step.metadata(1), step.caches[1][0], q, weights)


def sparse(new_step: Callable[..., Step]) -> None:
    for requests in (1, 8, 32):
        dense = dense_decode(new_step("deepseek_v3", 128, requests, 1, 131072))
        step = new_step("deepseek_v32", 128, requests, 1, 131072)
        indexing, topk_indices = run_indexer(step)
        attending = step.microseconds(0, without_projections, step.queries(), topk_indices)
        print(
            f"batch {requests}: {indexing:.1f} µs in the indexer and {attending:.1f} to attend, "
            f"which is {(indexing + attending) / dense:.2f} of dense attention's {dense:.1f}"
        )
        del step


def indexer(new_step: Callable[..., Step]) -> None:
    from dist_engine.kernels.triton.attention import indexer as kernels

    steps = [new_step("deepseek_v32", 128, requests, 1, 131072) for requests in (1, 8)]
    candidates: dict[str, list[Any]] = {
        "SCORE_TILING": [kernels.ScoreTiling(*values) for values in product((64, 128), (4, 8), (2, 3, 4))],
        "TOP_K_TILING": [kernels.TopKTiling(*values) for values in product((8192, 16384), (16, 32))],
    }
    for name, tilings in candidates.items():
        for tiling in tilings:
            with mock.patch.object(kernels, name, tiling):
                batch_1, batch_8 = (run_indexer(step)[0] for step in steps)
            print(f"{tiling}: {batch_1:.1f} µs at batch 1, and {batch_8:.1f} at batch 8")


def prefill(new_step: Callable[..., Step]) -> None:
    for prefix, chunk in PREFILLS:
        step = new_step("deepseek_v3", 16, 1, chunk, prefix + chunk)
        spec = step.shapes.spec.mla
        chosen = mla.Form(step.planners[0].forms(step.sequences)[0])
        assert spec is not None
        weight = randn(16, spec.nope_dim + spec.value_dim, spec.kv_lora_rank) / math.sqrt(spec.kv_lora_rank)
        q = step.queries(width=step.shapes.expanded_layer.head_dim)
        forms = [mla.Form.EXPANDED, mla.Form.ABSORBED]
        if chunk <= 256:
            forms.append(mla.Form.DECODE)
        times = []
        for form in forms:
            with mock.patch.object(step.planners[0], "forms", return_value=np.array([form])):
                times.append(f"{form.name} {step.microseconds(0, LatentMixer(weight, spec, KernelTable()), q):.0f}")
        print(f"{chunk} tokens after {prefix}, in µs: {', '.join(times)}. The engine takes {chosen.name}.")


def main() -> None:
    parts = {part.__name__: part for part in (decode, sparse, prefill, indexer)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--kv-cache-dtype", choices=("auto", "fp8"), default="auto")
    parser.add_argument("--shrink", type=int, default=1, help="divide every length by this, to try it on a CPU")
    args = parser.parse_args()
    with torch.inference_mode():
        parts[args.part](partial(Step, args=args))


if __name__ == "__main__":
    main()
