"""FlashInfer's paged `fa2` kernels. Its tensor-core decode is these same kernels, so one build serves all batches."""

import math
import os
import shutil
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from importlib import util
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dist_engine.attention.contract import (
    AttentionBackend,
    Batch,
    Capabilities,
    KVCache,
    Library,
    LibraryCall,
    TokensAcrossDP,
    starts_of,
    unroll,
)
from dist_engine.buffers import upload
from dist_engine.errors import Refusal
from dist_engine.parallel.layout import ceil_div

_WORKSPACE_BYTES = 512 << 20
_GRAPH_BUFFERS = ("qo_indptr_buf", "paged_kv_indptr_buf", "paged_kv_indices_buf", "paged_kv_last_page_len_buf")


@dataclass
class _Wrapper:
    """One of FlashInfer's wrapper objects, which holds one plan at a time."""

    kernels: Any
    # FlashInfer uploads a plan from one pinned buffer, so the next plan must wait until that copy has run.
    uploaded: torch.cuda.Event = field(default_factory=torch.cuda.Event)


@dataclass(frozen=True, eq=False)
class FlashInferPlan:
    batch: Batch
    wrapper: _Wrapper


def builds_its_kernels() -> bool:
    """Whether FlashInfer is installed without its prebuilt kernels."""
    return util.find_spec("flashinfer") is not None and util.find_spec("flashinfer_jit_cache") is None


def _nvcc() -> str:
    """The nvcc that FlashInfer would use."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    usual = f"{home}/bin/nvcc" if home else shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    return os.environ.get("FLASHINFER_NVCC", usual)


def _pinned(values: np.ndarray) -> Tensor:
    return torch.from_numpy(values).int().pin_memory()


class FlashInferBackend(AttentionBackend):
    capabilities = Capabilities(
        devices=("cuda",),
        dtypes=(torch.bfloat16, torch.float16),
        head_sizes=(64, 128, 256),
        window=True,
        lse=True,
        graphs=True,
    )
    library = Library("flashinfer-python", "0.6.18 to 0.7", "pip install 'flashinfer-python>=0.6.18,<0.8'")
    lse_to_natural = math.log(2)  # its LSE is in base 2

    def __init__(self) -> None:
        from flashinfer import BatchPrefillWithPagedKVCacheWrapper

        nvcc = _nvcc()
        if builds_its_kernels() and not shutil.which(nvcc):
            raise Refusal(
                f"FlashInfer builds its kernels with nvcc, and {nvcc} was not found. "
                "Install the CUDA toolkit and set CUDA_HOME, or install flashinfer-jit-cache, which has them built."
            )
        self._wrapper_type = BatchPrefillWithPagedKVCacheWrapper
        self._idle: list[_Wrapper] = []

    @cached_property
    def _workspace(self) -> Tensor:
        return torch.empty(_WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")

    def library_calls(self) -> Sequence[LibraryCall]:
        shape = ("num_qo_heads", "num_kv_heads", "head_dim_qk", "page_size")
        return [
            LibraryCall(self._wrapper_type, 1, ("backend", "use_cuda_graph", *_GRAPH_BUFFERS)),
            LibraryCall(self._wrapper_type.plan, 5, (*shape, "causal", "sm_scale", "window_left", "q_data_type")),
            LibraryCall(self._wrapper_type.run, 3, ("return_lse",)),
        ]

    def plan(self, batch: Batch, *, tokens_across_dp: TokensAcrossDP | None = None) -> FlashInferPlan:
        if batch.static:
            count = batch.num_requests
            sizes = (count + 1, count + 1, batch.block_table.numel(), count)
            buffers = {name: batch.kv_lens.new_zeros(size) for name, size in zip(_GRAPH_BUFFERS, sizes, strict=True)}
            kernels = self._wrapper_type(self._workspace, backend="fa2", use_cuda_graph=True, **buffers)
            plan = FlashInferPlan(batch, _Wrapper(kernels))
        else:
            wrapper = self._idle.pop() if self._idle else _Wrapper(self._wrapper_type(self._workspace, backend="fa2"))
            plan = FlashInferPlan(batch, wrapper)
            weakref.finalize(plan, self._idle.append, wrapper)  # a wrapper is costly to build
        self.refresh(plan, batch)
        return plan

    def refresh(self, plan: FlashInferPlan, batch: Batch, *, tokens_across_dp: TokensAcrossDP | None = None) -> None:
        # A row with no keys attends to one arbitrary key instead, and `attend` overwrites its result.
        kv_lens = np.maximum(batch.host_kv_lens, 1)
        layer = batch.layer
        num_blocks = ceil_div(kv_lens, layer.block_size)
        rows, columns = upload(batch.kv_lens.device, *unroll(num_blocks))  # of the block table's entries in use
        query_starts = _pinned(batch.host_query_starts)
        block_starts = _pinned(starts_of(num_blocks))
        last_block_lens = _pinned((kv_lens - 1) % layer.block_size + 1)
        plan.wrapper.uploaded.synchronize()
        plan.wrapper.kernels.plan(
            query_starts,
            block_starts,
            batch.block_table[rows, columns],
            last_block_lens,
            num_qo_heads=layer.num_heads,
            num_kv_heads=layer.num_kv_heads,
            head_dim_qk=layer.head_dim,
            page_size=layer.block_size,
            causal=True,
            sm_scale=layer.scale,
            window_left=layer.window - 1 if layer.window else -1,
            q_data_type=layer.dtype,
        )
        plan.wrapper.uploaded.record()

    def attend(
        self, q: Tensor, cache: KVCache, plan: FlashInferPlan, *, return_lse: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        result = plan.wrapper.kernels.run(q, (cache.keys, cache.values), return_lse=return_lse)
        if not return_lse:
            return result, None
        out, lse = result
        lse = lse * self.lse_to_natural
        decodes = plan.batch.num_decodes
        if decodes:
            empty = plan.batch.kv_lens[:decodes, None] == 0
            out[:decodes].masked_fill_(empty.unsqueeze(-1), 0)
            lse[:decodes].masked_fill_(empty, -math.inf)
        return out, lse
