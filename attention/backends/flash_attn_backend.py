"""flash-attn 4, and the flash-attn 2 package where only that is installed."""

import math
from collections.abc import Sequence
from dataclasses import replace
from importlib import metadata
from typing import Any

import torch
from torch import Tensor

from dist_engine.attention.contract import AttentionBackend, Batch, Capabilities, KVCache, Library, LibraryCall

_CAPABILITIES = Capabilities(
    devices=("cuda",),
    dtypes=(torch.bfloat16, torch.float16),
    head_sizes=range(8, 257, 8),
    window=True,
    lse=True,
    graphs=True,
)


class FlashAttn4Backend(AttentionBackend):
    capabilities = _CAPABILITIES
    library = Library("flash-attn-4", "4.0.0b12 to 4.0.0b43", "pip install 'flash-attn-4>=4.0.0b12,<=4.0.0b43'")

    def __init__(self) -> None:
        from flash_attn.cute import flash_attn_varlen_func

        self._varlen = flash_attn_varlen_func

    def library_calls(self) -> Sequence[LibraryCall]:
        lengths = ("cu_seqlens_q", "max_seqlen_q", "max_seqlen_k", "seqused_k", "page_table")
        return [LibraryCall(self._varlen, 3, (*lengths, "softmax_scale", "causal", "window_size", "return_lse"))]

    def attend(
        self, q: Tensor, cache: KVCache, plan: Batch, *, return_lse: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        layer = plan.layer
        out, lse = self._varlen(
            q,
            cache.keys,
            cache.values,
            cu_seqlens_q=plan.query_starts,
            max_seqlen_q=int(plan.host_query_lens.max()),
            max_seqlen_k=plan.block_table.shape[1] * layer.block_size,
            seqused_k=plan.kv_lens,
            page_table=plan.block_table,
            softmax_scale=layer.scale,
            causal=True,
            window_size=(None, None) if layer.window is None else (layer.window - 1, 0),
            return_lse=return_lse,
        )
        if not return_lse:
            return out, None
        return out, lse.T


class RecentFlashAttn4Backend(FlashAttn4Backend):
    """For compute capabilities 8 and 12, where early betas read no paged cache."""

    library = Library("flash-attn-4", "from 4.0.0b43", "pip install 'flash-attn-4==4.0.0b43'")


class FlashAttn2Backend(AttentionBackend):
    capabilities = replace(_CAPABILITIES, block_sizes=range(256, 4097, 256))
    library = Library("flash-attn", "2.6 to 2.8", "pip install --no-build-isolation 'flash-attn>=2.6,<2.9'")

    def __init__(self) -> None:
        from flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache

        self._varlen = flash_attn_varlen_func
        self._with_cache = flash_attn_with_kvcache

    def library_calls(self) -> Sequence[LibraryCall]:
        shared = ("block_table", "softmax_scale", "causal", "window_size")
        lengths = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
        return [
            LibraryCall(self._varlen, 3, (*shared, *lengths, "return_attn_probs")),
            LibraryCall(self._with_cache, 3, (*shared, "cache_seqlens", "return_softmax_lse")),
        ]

    def attend(
        self, q: Tensor, cache: KVCache, plan: Batch, *, return_lse: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        layer = plan.layer
        shared: dict[str, Any] = {
            "block_table": plan.block_table,
            "softmax_scale": layer.scale,
            "causal": True,
            "window_size": (-1, -1) if layer.window is None else (layer.window - 1, 0),
        }
        if plan.num_decodes == plan.num_requests:
            # For single queries, the other function regroups the heads and returns the LSE in another order.
            out, lse = self._with_cache(
                q.unsqueeze(1), cache.keys, cache.values, cache_seqlens=plan.kv_lens, return_softmax_lse=True, **shared
            )
            out = out.squeeze(1)
            lse = lse.squeeze(2)
        else:
            out, lse, _ = self._varlen(
                q,
                cache.keys,
                cache.values,
                cu_seqlens_q=plan.query_starts,
                cu_seqlens_k=torch.nn.functional.pad(plan.kv_lens.cumsum(0, dtype=torch.int32), (1, 0)),
                max_seqlen_q=int(plan.host_query_lens.max()),
                max_seqlen_k=int(plan.host_kv_lens.max()),
                return_attn_probs=True,
                **shared,
            )
            lse = lse.T
        if not return_lse:
            return out, None
        # The library marks a row with no keys by +inf.
        return out, lse.masked_fill(lse == math.inf, -math.inf)


def for_this_gpu() -> type[AttentionBackend]:
    """The class that the name FLASH_ATTN stands for here. With no GPU, that is Hopper's."""
    major = torch.cuda.get_device_capability()[0] if torch.cuda.is_available() else 9
    if 9 <= major <= 11:
        return FlashAttn4Backend
    only_version_2 = _is_installed("flash-attn") and not _is_installed("flash-attn-4")
    return FlashAttn2Backend if only_version_2 else RecentFlashAttn4Backend


def _is_installed(distribution: str) -> bool:
    """Whether a distribution is installed. An import could not tell, since both versions are `flash_attn`."""
    return any(metadata.distributions(name=distribution))
