"""Our own kernels. The host deals the work into items, so that ragged batches load the GPU evenly."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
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
from dist_engine.buffers import Buffers, upload
from dist_engine.kernels.gpu import gpu_of
from dist_engine.kernels.triton.attention import paged_invariant
from dist_engine.kernels.triton.attention.paged import ITEM, AttentionTiling, AttentionWork, attend, fit_tiling
from dist_engine.kernels.triton.attention.paged_invariant import RANGE
from dist_engine.kernels.triton.launch import GLUON_RELEASES, multiprocessors, triton_release
from dist_engine.parallel.layout import ceil_div

_SHORTEST_SPLIT = 64
# For the parts of batch-invariant decodes. A request whose ranges do not fit is not split.
_PARTS_BYTES = 64 << 20
# With more heads of MLA, arithmetic limits a decode, and memory no longer does.
_MAX_FEW_HEADS = 32
_GLUON_WIDTHS = ((64, 64), (128, 128), (192, 128), (256, 256))  # of the keys and the values


@dataclass
class TritonPlan:
    batch: Batch
    work: list[tuple[Callable[..., None], AttentionWork]]  # each with its kernel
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
        expanded_mla=True,
        sparse=True,
        batch_invariant=True,
    )

    general_only: frozenset[LayerShape] = frozenset()  # shapes in which a Gluon kernel has failed the checker

    def plan(self, batch: Batch, *, tokens_across_dp: TokensAcrossDP | None = None) -> TritonPlan:
        if batch.layer.fp8_cache and batch.layer.head_dim % 16:  # Triton 3.6 makes misaligned accesses for those
            raise ValueError(f"an FP8 cache needs a head size that is a multiple of 16, not {batch.layer.head_dim}")
        work, buffers, reach = [], Buffers(batch.kv_lens.device, batch.static), _reach(batch)
        gluon = batch.layer not in self.general_only
        if batch.num_decodes:
            run, tiling = decode_kernel(batch.layer, buffers.device, gluon)
            items, ranges, parts = _decode_items(batch, reach, tiling)
            on_device = buffers.upload("decode items", items, ranges)
            # With nothing to merge, only a graph needs that kernel, since its next batch can have some.
            merged = on_device[1] if batch.static or not batch.layer.sparse or ranges.any() else on_device[1][:0]
            work.append((run, AttentionWork(on_device[0], batch.kv_lens, tiling, merged, parts, batch.layer.sparse)))
        if batch.num_decodes < batch.num_requests:
            run, tiling = prefill_kernel(batch.layer, buffers.device, gluon)
            # Queries that see every key are placed as if they came after the last.
            lens = batch.host_kv_lens + (0 if batch.causal else batch.host_query_lens - 1)
            prefills, kv_lens = upload(buffers.device, _prefill_items(batch, lens, tiling.rows), lens)
            work.append((run, AttentionWork(prefills, kv_lens, tiling)))
        return TritonPlan(batch, work, buffers, reach)

    def refresh(self, plan: TritonPlan, batch: Batch, *, tokens_across_dp: TokensAcrossDP | None = None) -> None:
        if (reach := _reach(batch)).tobytes() != plan.reach.tobytes():
            plan.buffers.upload("decode items", *_decode_items(batch, reach, plan.work[0][1].tiling)[:2])
            plan.reach = reach

    def attend(
        self, q: Tensor, cache: KVCache, plan: TritonPlan, *, return_lse: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        layer, table = plan.batch.layer, plan.batch.block_table
        out, lse = q.new_empty(*q.shape[:2], layer.value_dim), q.new_empty(q.shape[:2], dtype=torch.float32)
        values = None if layer.latent else cache.values
        for run, work in plan.work:
            run(q, cache.keys, values, table, work, out, lse, layer.scale, layer.window or 0)
        return out, lse if return_lse else None


def _gluon_needs(device: torch.device) -> dict[str, bool]:
    release = triton_release()
    return {
        "a Hopper GPU": gpu_of(device).capability[0] == 9,
        f"Triton {GLUON_RELEASES[0]} to {GLUON_RELEASES[-1]}, not {release}": release in GLUON_RELEASES,
    }


def gluon_lacks(layer: LayerShape, device: torch.device) -> list[str]:
    """What the fastest prefill kernel needs, and does not have here."""
    widths = (layer.head_dim, layer.value_dim)
    needs = _gluon_needs(device) | {
        "heads of 64, 128 or 256, or of 192 with values of 128": widths in _GLUON_WIDTHS and not layer.latent,
        "a 16-bit cache": layer.cache_dtype.itemsize == 2,
        "a --block-size that is a multiple of 16": layer.block_size % 16 == 0,
    }
    return [need for need, met in needs.items() if not met]


def gluon_decode_lacks(layer: LayerShape, device: torch.device) -> list[str]:
    """What the fastest decode kernels for MLA need, and do not have here."""
    shape = (layer.num_kv_heads, layer.head_dim, layer.value_dim, layer.window)
    needs = _gluon_needs(device) | {
        "a latent of 512 with 64 rotary columns": shape == (1, 576, 512, None),
        "a 16-bit --dtype": layer.dtype.itemsize == 2,
        f"a 16-bit cache, or over {_MAX_FEW_HEADS} heads": not layer.fp8_cache or layer.num_heads > _MAX_FEW_HEADS,
    }
    return [need for need, met in needs.items() if not met]


def uses_gluon(layer: LayerShape, device: torch.device) -> bool:
    """In prefill or in decode."""
    kernels = {choose(layer, device)[0] for choose in (prefill_kernel, decode_kernel)}
    return not kernels <= {attend, paged_invariant.attend}


@cache
def decode_kernel(
    layer: LayerShape, device: torch.device, gluon: bool = True
) -> tuple[Callable[..., None], AttentionTiling]:
    if layer.batch_invariant:
        return paged_invariant.attend, _invariant_tiling(layer, device)
    if gluon and layer.latent and not gluon_decode_lacks(layer, device):
        from dist_engine.kernels.triton.attention import hopper_mla, hopper_mla_few_heads

        if layer.num_heads > _MAX_FEW_HEADS:  # one program fills a multiprocessor's shared memory
            return hopper_mla.attend, AttentionTiling(rows=64, keys=64, warps=4, stages=2, programs=1)
        head_tile = 16 if layer.num_heads <= 16 else 32
        return hopper_mla_few_heads.attend, AttentionTiling(rows=head_tile, keys=64, warps=4, stages=1, programs=2)
    if layer.dtype == torch.float32:
        tuned = AttentionTiling(16, 16 if layer.head_dim > 128 else 32, 4, 1)
    elif layer.head_dim <= 128:
        tuned = AttentionTiling(16, 64, 4, 3)
    else:
        tuned = (
            AttentionTiling(16, 32, 4, 2)
            if layer.num_heads <= 32 * layer.num_kv_heads
            else AttentionTiling(64, 64, 8, 2)
        )
    return attend, _fitted(tuned, layer, device)


@cache
def prefill_kernel(
    layer: LayerShape, device: torch.device, gluon: bool = True
) -> tuple[Callable[..., None], AttentionTiling]:
    if layer.batch_invariant:
        return decode_kernel(layer, device)
    if gluon and not gluon_lacks(layer, device):
        from dist_engine.kernels.triton.attention import hopper_prefill

        keys, slots = {192: (128, 4), 256: (64, 5)}.get(layer.head_dim, (128, 6))
        return hopper_prefill.attend, AttentionTiling(128, keys, 4, slots)
    if layer.dtype == torch.float32:
        return decode_kernel(layer, device)
    if layer.head_dim <= 128:
        tuned = AttentionTiling(128, 64, 4, 3)
    else:
        tuned = (
            AttentionTiling(128, 64, 8, 3)
            if layer.head_dim in (192, 256) and not layer.latent
            else AttentionTiling(64, 32, 8, 2)
        )
    return attend, _fitted(tuned, layer, device)


def _invariant_tiling(layer: LayerShape, device: torch.device) -> AttentionTiling:
    """For prefill and decode, and for any number of heads. Hopper's fast GEMMs need 64 rows."""
    if layer.dtype == torch.float32:
        tuned = AttentionTiling(16, 16 if layer.head_dim > 128 else 32, 4, 1)
    else:
        tuned = AttentionTiling(64, 64, 4, 2) if layer.head_dim <= 128 else AttentionTiling(64, 32, 8, 2)
    return _fitted(tuned, layer, device)


def _fitted(tiling: AttentionTiling, layer: LayerShape, device: torch.device) -> AttentionTiling:
    return fit_tiling(tiling, layer.head_dim, layer.value_dim, layer.latent, layer.dtype.itemsize, gpu_of(device))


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


def _decode_items(batch: Batch, stops: np.ndarray, tiling: AttentionTiling) -> tuple[np.ndarray, np.ndarray, int]:
    layer = batch.layer
    tiles = ceil_div(layer.num_heads // layer.num_kv_heads, tiling.rows)
    spare = max(multiprocessors(batch.kv_lens.device) * tiling.programs // (layer.num_kv_heads * tiles), 1)
    visible = stops if layer.window is None else np.minimum(stops, layer.window + _SHORTEST_SPLIT - 1)
    if layer.batch_invariant:
        return _decode_items_by_range(batch, stops - visible, stops, tiling.rows, tiles, spare)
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


def _decode_items_by_range(
    batch: Batch, starts: np.ndarray, stops: np.ndarray, rows: int, tiles: int, spare: int
) -> tuple[np.ndarray, np.ndarray, int]:
    """An item is some whole ranges of keys, and a request that is split has a part for each range."""
    room = _PARTS_BYTES // (4 * batch.layer.num_heads * batch.layer.value_dim)
    firsts = starts // RANGE
    ranges = ceil_div(stops, RANGE) - firsts
    each = max(ceil_div(int(ranges.sum()), spare), 1)
    is_split = (ranges > each) & (np.cumsum(ranges * (ranges > each)) <= room)
    requests, nth = unroll(np.where(is_split, ceil_div(ranges, each), 1) * tiles)
    nth, tile = np.divmod(nth, tiles)
    parts, is_split = starts_of(ranges * is_split), is_split[requests]
    start, stop = (firsts[requests] + nth * each) * RANGE, stops[requests]
    keys = np.maximum(start, starts[requests]), np.where(is_split, np.minimum(start + each * RANGE, stop), stop)
    columns = (requests, requests, 1, tile * rows, *keys, np.where(is_split, parts[requests] + nth * each, -1))
    items = _longest_first(columns, (len(stops) + spare) * tiles if batch.static else 0)
    return items, np.stack([parts[:-1], parts[1:]], axis=1), room if batch.static else int(parts[-1])


def _prefill_items(batch: Batch, lens: np.ndarray, rows: int) -> np.ndarray:
    layer = batch.layer
    group = layer.num_heads // layer.num_kv_heads
    requests, tile = unroll(ceil_div(batch.host_query_lens[batch.num_decodes :] * group, rows))
    requests += batch.num_decodes
    count, length = batch.host_query_lens[requests], lens[requests]
    start = 0 if layer.window is None else np.maximum(length - count + tile * rows // group - layer.window + 1, 0)
    stop = length - count + np.minimum(ceil_div((tile + 1) * rows, group), count)
    stop = np.minimum(stop, batch.host_kv_lens[requests])
    return _longest_first((requests, batch.host_query_starts[requests], count, tile * rows, start, stop, -1))
