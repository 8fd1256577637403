"""The backend for our own kernels. `triton_kernels` chooses them, and `triton_items` deals out their work."""

import os
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dist_engine.attention.backends.triton_items import decode_items, prefill_items, rounded_decode_lens
from dist_engine.attention.backends.triton_kernels import decode_kernel, prefill_kernel
from dist_engine.attention.contract import AttentionBackend, Batch, Capabilities, KVCache, LayerShape, TokensAcrossDP
from dist_engine.buffers import Buffers, upload
from dist_engine.kernels.triton.attention.paged import AttentionWork

# A kernel, and the work that it is launched with.
_Launch = tuple[Callable[..., None], AttentionWork]


@dataclass
class TritonPlan:
    batch: Batch
    work: list[_Launch]  # the decodes' first
    buffers: Buffers
    decode_lens: np.ndarray  # the rounded lengths that the decode items were made for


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
    )

    general_only: frozenset[LayerShape] = frozenset()  # shapes in which a Gluon kernel has failed the checker

    def plan(self, batch: Batch, *, tokens_across_dp: TokensAcrossDP | None = None) -> TritonPlan:
        if batch.layer.fp8_cache and batch.layer.head_dim % 16:  # Triton 3.6 makes misaligned accesses for those
            raise ValueError(f"an FP8 cache needs a head size that is a multiple of 16, not {batch.layer.head_dim}")
        buffers = Buffers(batch.kv_lens.device, batch.static)
        plan = TritonPlan(batch, [], buffers, rounded_decode_lens(batch))
        gluon = batch.layer not in self.general_only
        if batch.num_decodes:
            plan.work.append(_plan_decodes(batch, plan.decode_lens, buffers, gluon))
        if batch.num_decodes < batch.num_requests:
            plan.work.append(_plan_prefills(batch, buffers.device, gluon))
        return plan

    def refresh(self, plan: TritonPlan, batch: Batch, *, tokens_across_dp: TokensAcrossDP | None = None) -> None:
        decode_lens = rounded_decode_lens(batch)
        # The items hold a range's exact start, which moves at every step.
        if batch.host_key_starts is None and decode_lens.tobytes() == plan.decode_lens.tobytes():
            return
        _, work = plan.work[0]
        decodes = decode_items(batch, decode_lens, work.tiling)
        plan.buffers.upload("decode items", decodes.items, decodes.split_ranges)
        plan.decode_lens = decode_lens

    def attend(
        self, q: Tensor, cache: KVCache, plan: TritonPlan, *, return_lse: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        layer = plan.batch.layer
        tokens, heads, _ = q.shape
        out = q.new_empty(tokens, heads, layer.value_dim)
        lse = q.new_empty(tokens, heads, dtype=torch.float32)
        values = None if layer.latent else cache.values
        for attend, work in plan.work:
            attend(q, cache.keys, values, plan.batch.block_table, work, out, lse, layer.scale, layer.window or 0)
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


def _plan_prefills(batch: Batch, device: torch.device, gluon: bool) -> _Launch:
    attend, tiling = prefill_kernel(batch.layer, device, gluon)
    host_kv_lens = batch.host_kv_lens
    if not batch.causal:  # queries that see every key are placed as if they came after the last
        host_kv_lens = host_kv_lens + batch.host_query_lens - 1
    items, kv_lens = upload(device, prefill_items(batch, host_kv_lens, tiling.rows), host_kv_lens)
    return attend, AttentionWork(items, kv_lens, tiling)
