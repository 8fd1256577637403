"""The backend for our own kernels. `triton_kernels` chooses them. `triton_items` and `triton_groups` cut their work."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_engine.attention.backends.triton_groups import (
    TokenGroups,
    decode_groups,
    group_items,
    prefill_groups,
    prefills_to_split,
)
from dist_engine.attention.backends.triton_items import decode_items, prefill_items, rounded_decode_lens
from dist_engine.attention.backends.triton_kernels import (
    AttentionKernel,
    decode_group_kernels,
    decode_kernel,
    prefill_kernel,
    wide_group_kernel,
)
from dist_engine.attention.contract import (
    AttentionBackend,
    Batch,
    Capabilities,
    KVCache,
    LayerShape,
    SharedKeys,
    TokensAcrossDP,
)
from dist_engine.buffers import Buffers, upload
from dist_engine.kernels.triton.attention.paged import AttentionWork, merge_splits, new_split_scratch
from dist_engine.kernels.triton.attention.paged_groups import AttentionResults, GroupWork

# A kernel, and the work that it is launched with.
_Launch = tuple[Callable[..., None], AttentionWork]


class _GroupLaunches(NamedTuple):
    """The launches for some groups of tokens. They share a scratch, which one merge then reads."""

    launches: list[tuple[Callable[..., None], GroupWork]]
    split_ranges: Tensor
    num_splits: int


@dataclass
class TritonPlan:
    batch: Batch
    buffers: Buffers
    decode_lens: np.ndarray  # the rounded lengths that the decode items were made for
    work: list[_Launch] = field(default_factory=list)  # the decodes' first
    groups: list[_GroupLaunches] = field(default_factory=list)
    shared_keys: SharedKeys | None = None  # that the decode items were made for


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
        key_ranges=True,
        shared_prefixes=True,
    )

    general_only: frozenset[LayerShape] = frozenset()  # shapes in which a Gluon kernel has failed the checker

    def plan(self, batch: Batch, *, tokens_across_dp: TokensAcrossDP | None = None) -> TritonPlan:
        if batch.layer.fp8_cache and batch.layer.head_dim % 16:  # Triton 3.6 makes misaligned accesses for those
            raise ValueError(f"an FP8 cache needs a head size that is a multiple of 16, not {batch.layer.head_dim}")
        buffers = Buffers(batch.kv_lens.device, batch.static)
        plan = TritonPlan(batch, buffers, rounded_decode_lens(batch), shared_keys=batch.shared_keys)
        gluon = batch.layer not in self.general_only
        if batch.num_decodes and batch.shared_keys:
            plan.groups.append(_plan_shared_decodes(batch, plan.decode_lens, buffers, gluon))
        elif batch.num_decodes:
            plan.work.append(_plan_decodes(batch, plan.decode_lens, buffers, gluon))
        if batch.num_decodes < batch.num_requests:
            _plan_prefills(plan, gluon)
        return plan

    def refresh(self, plan: TritonPlan, batch: Batch, *, tokens_across_dp: TokensAcrossDP | None = None) -> None:
        decode_lens = rounded_decode_lens(batch)
        is_unchanged = decode_lens.tobytes() == plan.decode_lens.tobytes() and batch.shared_keys == plan.shared_keys
        if is_unchanged and batch.host_key_starts is None:  # items hold a range's exact start, which always moves
            return
        plan.decode_lens = decode_lens
        plan.shared_keys = batch.shared_keys
        # Planning again uploads to the same buffers.
        plan_again = _plan_shared_decodes if batch.shared_keys else _plan_decodes
        plan_again(batch, decode_lens, plan.buffers, gluon=batch.layer not in self.general_only)

    def attend(
        self, q: Tensor, cache: KVCache, plan: TritonPlan, *, return_lse: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        layer = plan.batch.layer
        tokens, heads, _ = q.shape
        out = q.new_empty(tokens, heads, layer.value_dim)
        lse = q.new_empty(tokens, heads, dtype=torch.float32)
        values = None if layer.latent else cache.values
        table = plan.batch.block_table
        window = layer.window or 0
        for attend, work in plan.work:
            attend(q, cache.keys, values, table, work, out, lse, layer.scale, window)
        for groups in plan.groups:
            results = AttentionResults(out, lse, *new_split_scratch(groups.num_splits, out))
            for attend_groups, group_work in groups.launches:
                attend_groups(q, cache.keys, values, table, group_work, results, layer.scale, window)
            merge_splits(results.split_outs, results.split_lses, groups.split_ranges, out, lse)
        return out, lse if return_lse else None


def _plan_decodes(batch: Batch, decode_lens: np.ndarray, buffers: Buffers, gluon: bool) -> _Launch:
    attend, tiling = decode_kernel(batch.layer, buffers.device, gluon)
    decodes = decode_items(batch, decode_lens, tiling)
    items, split_ranges = buffers.upload("decode items", decodes.items, decodes.split_ranges)
    # Sparse attention skips a merge of nothing. A graph needs that kernel anyway, since its next batch can have splits.
    if batch.layer.sparse and not batch.static and not decodes.split_ranges.any():
        split_ranges = split_ranges[:0]
    work = AttentionWork(
        items, batch.kv_lens, tiling, split_ranges, decodes.num_splits, late_lengths=batch.layer.sparse
    )
    return attend, work


def _plan_shared_decodes(batch: Batch, decode_lens: np.ndarray, buffers: Buffers, gluon: bool) -> _GroupLaunches:
    assert batch.shared_keys is not None
    kernels = decode_group_kernels(batch.layer, buffers.device, gluon)
    return _plan_groups(batch, decode_groups(batch.shared_keys, decode_lens), kernels, batch.kv_lens, buffers)


def _plan_groups(
    batch: Batch, groups: TokenGroups, kernels: tuple[AttentionKernel, ...], token_lens: Tensor, buffers: Buffers
) -> _GroupLaunches:
    cut = group_items(batch, groups, [kernel.tiling for kernel in kernels])
    order, split_ranges, *rest = buffers.upload("group items", groups.order, cut.split_ranges, *cut.items, *cut.counts)
    tables = rest[: len(kernels)]
    counts = rest[len(kernels) :]
    launches = [
        (kernel.attend, GroupWork(items, count, kernel.tiling, order, token_lens, split_ranges))
        for kernel, items, count in zip(kernels, tables, counts, strict=True)
        if len(items)
    ]
    return _GroupLaunches(launches, split_ranges, cut.num_splits)


def _plan_prefills(plan: TritonPlan, gluon: bool) -> None:
    batch = plan.batch
    device = plan.buffers.device
    attend, tiling = prefill_kernel(batch.layer, device, gluon)
    whole = np.arange(batch.num_decodes, batch.num_requests)
    split = prefills_to_split(batch, tiling.rows)
    if len(split):
        whole = np.setdiff1d(whole, split)
        kernel = wide_group_kernel(batch.layer, device, gluon)
        groups, host_token_lens = prefill_groups(batch, split, kernel.tiling.rows)
        (token_lens,) = upload(device, host_token_lens)
        plan.groups.append(_plan_groups(batch, groups, (kernel,), token_lens, plan.buffers))
    if len(whole):
        host_kv_lens = batch.host_kv_lens
        if not batch.causal:  # queries that see every key are placed as if they came after the last
            host_kv_lens = host_kv_lens + batch.host_query_lens - 1
        items, kv_lens = upload(device, prefill_items(batch, whole, host_kv_lens, tiling.rows), host_kv_lens)
        plan.work.append((attend, AttentionWork(items, kv_lens, tiling)))
