"""Our own kernels. The host deals the work into items, so that ragged batches load the GPU evenly."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
import triton
from torch import Tensor

from dist_engine.attention.contract import (
    AttentionBackend,
    Batch,
    Capabilities,
    KVCache,
    LayerShape,
    TokensAcrossDP,
    starts_of,
    unroll,
)
from dist_engine.kernels.buffers import Buffers, upload
from dist_engine.kernels.gpu import gpu_of
from dist_engine.kernels.triton.attention import ITEM, Tiling, Work, attend, fit_tiling
from dist_engine.kernels.triton.launch import multiprocessors
from dist_engine.parallel.layout import ceil_div

# Decode splits its keys until there are about this many programs for each multiprocessor.
_PROGRAMS_PER_SM = 4
_SHORTEST_SPLIT = 64
# The language still changes between Triton's releases.
_GLUON_RELEASES = ("3.6", "3.7", "3.8")


@dataclass
class TritonPlan:
    batch: Batch
    work: list[Work]
    buffers: Buffers
    reach: np.ndarray  # the lengths that the decode items were dealt for


class TritonBackend(AttentionBackend):
    capabilities = Capabilities(
        devices=("cuda", "cpu") if os.environ.get("TRITON_INTERPRET") == "1" else ("cuda",),
        head_sizes=range(1, 577),
        window=True,
        lse=True,
        latent=True,
        fp8_cache=True,
        graphs=True,
    )

    def plan(self, batch: Batch, *, tokens_across_dp: TokensAcrossDP | None = None) -> TritonPlan:
        if batch.layer.fp8_cache and batch.layer.head_dim % 16:  # Triton 3.6 makes misaligned accesses for those
            raise ValueError(f"an FP8 cache needs a head size that is a multiple of 16, not {batch.layer.head_dim}")
        work, buffers, reach = [], Buffers(batch.kv_lens.device, batch.static), _reach(batch)
        if batch.num_decodes:
            items, ranges, parts = _decode_items(batch, reach)
            on_device = buffers.upload("decode items", items, ranges)
            tiling = decode_tiling(batch.layer, buffers.device)
            work.append(Work(on_device[0], batch.kv_lens, tiling, on_device[1], parts))
        if batch.num_decodes < batch.num_requests:
            tiling = prefill_tiling(batch.layer, buffers.device)
            work.append(Work(upload(buffers.device, _prefill_items(batch, tiling.rows))[0], batch.kv_lens, tiling))
        return TritonPlan(batch, work, buffers, reach)

    def refresh(self, plan: TritonPlan, batch: Batch, *, tokens_across_dp: TokensAcrossDP | None = None) -> None:
        if (reach := _reach(batch)).tobytes() != plan.reach.tobytes():
            plan.buffers.upload("decode items", *_decode_items(batch, reach)[:2])
            plan.reach = reach

    def attend(
        self, q: Tensor, cache: KVCache, plan: TritonPlan, *, return_lse: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        layer, table = plan.batch.layer, plan.batch.block_table
        out, lse = q.new_empty(*q.shape[:2], layer.value_dim), q.new_empty(q.shape[:2], dtype=torch.float32)
        for work in plan.work:
            run = _prefill_kernel(layer, q.device) if work.part_ranges is None else attend
            run(q, cache.keys, cache.values, table, work, out, lse, layer.scale, layer.window or 0)
        return out, lse if return_lse else None


def gluon_lacks(layer: LayerShape, device: torch.device) -> list[str]:
    """What the fastest prefill kernel needs, and does not have here."""
    release = ".".join(triton.__version__.split(".")[:2])
    needs = {
        "a Hopper GPU": gpu_of(device).capability[0] == 9,
        f"Triton {_GLUON_RELEASES[0]} to {_GLUON_RELEASES[-1]}, not {release}": release in _GLUON_RELEASES,
        "heads of 64, 128 or 256, without MLA": layer.head_dim in (64, 128, 256) and not layer.latent,
        "a 16-bit cache": layer.cache_dtype.itemsize == 2,
        "a --block-size that is a multiple of 16": layer.block_size % 16 == 0,
    }
    return [need for need, met in needs.items() if not met]


def uses_gluon(layer: LayerShape, device: torch.device) -> bool:
    return not gluon_lacks(layer, device)


@cache
def _prefill_kernel(layer: LayerShape, device: torch.device) -> Callable[..., None]:
    if not uses_gluon(layer, device):
        return attend
    from dist_engine.kernels.triton import hopper_prefill

    return hopper_prefill.attend


@cache
def decode_tiling(layer: LayerShape, device: torch.device) -> Tiling:
    if layer.dtype == torch.float32:
        tuned = Tiling(16, 16 if layer.head_dim > 128 else 32, 4, 1)
    elif layer.head_dim <= 128:
        tuned = Tiling(16, 64, 4, 3)
    else:
        tuned = Tiling(16, 32, 4, 2) if layer.num_heads <= 32 * layer.num_kv_heads else Tiling(64, 64, 8, 2)
    return _fitted(tuned, layer, device)


@cache
def prefill_tiling(layer: LayerShape, device: torch.device) -> Tiling:
    if uses_gluon(layer, device):
        return Tiling(128, 128, 4, 6) if layer.head_dim <= 128 else Tiling(128, 64, 4, 5)
    if layer.dtype == torch.float32:
        return decode_tiling(layer, device)
    if layer.head_dim <= 128:
        tuned = Tiling(128, 64, 4, 3)
    else:
        tuned = Tiling(128, 64, 8, 3) if layer.value_dim == layer.head_dim == 256 else Tiling(64, 32, 8, 2)
    return _fitted(tuned, layer, device)


def _fitted(tiling: Tiling, layer: LayerShape, device: torch.device) -> Tiling:
    return fit_tiling(tiling, layer.head_dim, layer.value_dim, layer.dtype.itemsize, gpu_of(device))


def _longest_first(columns: tuple[np.ndarray | int, ...], rows: int = 0) -> np.ndarray:
    """The items in the order of launch, padded to `rows`. Short items then fill the gaps that long ones leave."""
    lengths = np.subtract(columns[ITEM.index("key_stop")], columns[ITEM.index("key_start")])
    items = np.zeros((max(rows, len(lengths)), len(ITEM)), dtype=np.int32)
    for index, column in enumerate(columns):
        items[: len(lengths), index] = column
    items[: len(lengths)] = items[np.argsort(-lengths, kind="stable")]
    return items


def _reach(batch: Batch) -> np.ndarray:
    """The decodes' lengths, rounded up so that the same items serve many steps. The kernel stops at the real ones."""
    return ceil_div(batch.host_kv_lens[: batch.num_decodes], _SHORTEST_SPLIT) * _SHORTEST_SPLIT


def _decode_items(batch: Batch, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    layer, tiling = batch.layer, decode_tiling(batch.layer, batch.kv_lens.device)
    tiles = ceil_div(layer.num_heads // layer.num_kv_heads, tiling.rows)
    spare = max(multiprocessors(batch.kv_lens.device) * _PROGRAMS_PER_SM // (layer.num_kv_heads * tiles), 1)
    visible = stops if layer.window is None else np.minimum(stops, layer.window + _SHORTEST_SPLIT - 1)
    split = max(ceil_div(int(visible.sum()), spare * tiling.keys) * tiling.keys, _SHORTEST_SPLIT)
    splits = np.maximum(ceil_div(visible, split), 1)
    requests, nth = unroll(splits * tiles)
    nth, tile = np.divmod(nth, tiles)
    # Only a request that is split has parts. Each has fewer than twice its share of `spare`, which bounds them.
    parts = starts_of(np.where(splits > 1, splits, 0))
    part = np.where(splits[requests] > 1, parts[requests] + nth, -1)
    stop = stops[requests]
    start = stop - visible[requests] + nth * split
    columns = (requests, requests, 1, tile * tiling.rows, start, np.minimum(start + split, stop), part)
    items = _longest_first(columns, (len(stops) + spare) * tiles if batch.static else 0)
    return items, np.stack([parts[:-1], parts[1:]], axis=1), spare + min(spare, len(stops))


def _prefill_items(batch: Batch, rows: int) -> np.ndarray:
    layer = batch.layer
    group = layer.num_heads // layer.num_kv_heads
    requests, tile = unroll(ceil_div(batch.host_query_lens[batch.num_decodes :] * group, rows))
    requests += batch.num_decodes
    count, length = batch.host_query_lens[requests], batch.host_kv_lens[requests]
    start = 0 if layer.window is None else np.maximum(length - count + tile * rows // group - layer.window + 1, 0)
    stop = length - count + np.minimum(ceil_div((tile + 1) * rows, group), count)
    return _longest_first((requests, batch.host_query_starts[requests], count, tile * rows, start, stop, -1))
