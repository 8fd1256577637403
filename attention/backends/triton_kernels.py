"""Which of our attention kernels serves a layer on a GPU, and with which tiles."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch

from dist_engine.attention.contract import LayerShape
from dist_engine.attention.shared_prefixes import KEY_ALIGNMENT
from dist_engine.kernels.gpu import gpu_of
from dist_engine.kernels.triton.attention import paged, paged_groups, paged_invariant
from dist_engine.kernels.triton.attention.paged import AttentionTiling
from dist_engine.kernels.triton.launch import GLUON_RELEASES, triton_release

# With more heads of MLA, arithmetic limits a decode, and memory no longer does.
_MAX_FEW_HEADS = 32
# The tilings of the Gluon prefill kernel, by the widths of the keys and the values. It serves no other widths.
_GLUON_PREFILL_TILINGS = {
    (64, 64): AttentionTiling(rows=128, keys=128, warps=4, stages=6),
    (128, 128): AttentionTiling(rows=128, keys=128, warps=4, stages=6),
    (192, 128): AttentionTiling(rows=128, keys=128, warps=4, stages=4),
    (256, 256): AttentionTiling(rows=128, keys=64, warps=4, stages=5),
}
# One program fills a multiprocessor's shared memory.
_GLUON_MLA_TILING = AttentionTiling(rows=64, keys=64, warps=4, stages=2, programs=1)


class AttentionKernel(NamedTuple):
    attend: Callable[..., None]  # with the arguments of `paged.attend`, or for groups of `paged_groups.attend`
    tiling: AttentionTiling


def _gluon_needs(device: torch.device) -> dict[str, bool]:
    release = triton_release()
    return {
        "a Hopper GPU": gpu_of(device).capability[0] == 9,
        f"Triton {GLUON_RELEASES[0]} to {GLUON_RELEASES[-1]}, not {release}": release in GLUON_RELEASES,
    }


def gluon_lacks(layer: LayerShape, device: torch.device) -> list[str]:
    """Return what the fastest prefill kernel needs, and does not have here."""
    has_tiling = (layer.head_dim, layer.value_dim) in _GLUON_PREFILL_TILINGS
    needs = _gluon_needs(device) | {
        "heads of 64, 128 or 256, or of 192 with values of 128": has_tiling and not layer.latent,
        "a 16-bit cache": layer.cache_dtype.itemsize == 2,
        "a --block-size that is a multiple of 16": layer.block_size % 16 == 0,
    }
    return [need for need, met in needs.items() if not met]


def gluon_decode_lacks(layer: LayerShape, device: torch.device) -> list[str]:
    """Return what the fastest decode kernels for MLA need, and do not have here."""
    shape = (layer.num_kv_heads, layer.head_dim, layer.value_dim, layer.window)
    needs = _gluon_needs(device) | {
        "a latent of 512 with 64 rotary columns": shape == (1, 576, 512, None),
        "a 16-bit --dtype": layer.dtype.itemsize == 2,
        f"a 16-bit cache, or over {_MAX_FEW_HEADS} heads": not layer.fp8_cache or layer.num_heads > _MAX_FEW_HEADS,
    }
    return [need for need, met in needs.items() if not met]


def uses_gluon(layer: LayerShape, device: torch.device) -> bool:
    """Whether a Gluon kernel serves the layer's prefills or its decodes."""
    general = (paged.attend, paged_invariant.attend)
    return prefill_kernel(layer, device).attend not in general or decode_kernel(layer, device).attend not in general


@cache
def decode_kernel(layer: LayerShape, device: torch.device, gluon: bool = True) -> AttentionKernel:
    if layer.batch_invariant:
        return _invariant_kernel(layer, device)
    if gluon and layer.latent and not gluon_decode_lacks(layer, device):
        return _gluon_mla_kernel(layer)
    if layer.dtype == torch.float32:
        tiling = _float32_tiling(layer)
    elif layer.head_dim <= 128:
        tiling = AttentionTiling(rows=16, keys=64, warps=4, stages=3)
    elif layer.num_heads <= 32 * layer.num_kv_heads:
        tiling = AttentionTiling(rows=16, keys=32, warps=4, stages=2)
    else:
        tiling = AttentionTiling(rows=64, keys=64, warps=8, stages=2)
    return AttentionKernel(paged.attend, _fitted(tiling, layer, device))


@cache
def prefill_kernel(layer: LayerShape, device: torch.device, gluon: bool = True) -> AttentionKernel:
    if layer.batch_invariant:
        return _invariant_kernel(layer, device)
    if gluon and not gluon_lacks(layer, device):
        from dist_engine.kernels.triton.attention import hopper_prefill

        return AttentionKernel(hopper_prefill.attend, _GLUON_PREFILL_TILINGS[layer.head_dim, layer.value_dim])
    if layer.dtype == torch.float32:
        tiling = _float32_tiling(layer)
    elif layer.head_dim <= 128:
        tiling = AttentionTiling(rows=128, keys=64, warps=4, stages=3)
    elif layer.head_dim in (192, 256) and not layer.latent:
        tiling = AttentionTiling(rows=128, keys=64, warps=8, stages=3)
    else:
        tiling = AttentionTiling(rows=64, keys=32, warps=8, stages=2)
    return AttentionKernel(paged.attend, _fitted(tiling, layer, device))


@cache
def decode_group_kernels(layer: LayerShape, device: torch.device, gluon: bool = True) -> tuple[AttentionKernel, ...]:
    """Return the kernels for decodes that share keys, from the narrowest tiles to the widest."""
    if gluon and layer.latent and not gluon_decode_lacks(layer, device):
        from dist_engine.kernels.triton.attention import hopper_mla

        return (AttentionKernel(hopper_mla.attend_groups, _GLUON_MLA_TILING),)
    tiling = decode_kernel(layer, device, gluon=False).tiling
    if layer.head_dim > 128:  # the registers of only three programs fit a multiprocessor
        tiling = replace(tiling, programs=3)
    narrow = AttentionKernel(paged_groups.attend, tiling)
    # The Gluon kernel reads whole blocks. Drafts' groups end with one, or it would meet a later draft's NaN.
    wide = wide_group_kernel(layer, device, gluon and KEY_ALIGNMENT % layer.block_size == 0)
    return (narrow, wide) if wide.tiling.rows > narrow.tiling.rows else (narrow,)


@cache
def wide_group_kernel(layer: LayerShape, device: torch.device, gluon: bool = True) -> AttentionKernel:
    """Return the kernel for groups of many rows, which has the tiles of the prefill kernel."""
    attend, tiling = prefill_kernel(layer, device, gluon)
    if attend is paged.attend:  # its registers leave room for eight warps at a time
        return AttentionKernel(paged_groups.attend, replace(tiling, programs=8 // tiling.warps))
    from dist_engine.kernels.triton.attention import hopper_prefill

    return AttentionKernel(hopper_prefill.attend_groups, replace(tiling, programs=1))


def _gluon_mla_kernel(layer: LayerShape) -> AttentionKernel:
    from dist_engine.kernels.triton.attention import hopper_mla, hopper_mla_few_heads

    if layer.num_heads > _MAX_FEW_HEADS:
        return AttentionKernel(hopper_mla.attend, _GLUON_MLA_TILING)
    rows = 16 if layer.num_heads <= 16 else 32
    return AttentionKernel(hopper_mla_few_heads.attend, AttentionTiling(rows, keys=64, warps=4, stages=1, programs=2))


def _invariant_kernel(layer: LayerShape, device: torch.device) -> AttentionKernel:
    """One tiling serves prefill and decode, and any number of heads. Hopper's fast GEMMs need 64 rows."""
    if layer.dtype == torch.float32:
        tiling = _float32_tiling(layer)
    elif layer.head_dim <= 128:
        tiling = AttentionTiling(rows=64, keys=64, warps=4, stages=2)
    else:
        tiling = AttentionTiling(rows=64, keys=32, warps=8, stages=2)
    return AttentionKernel(paged_invariant.attend, _fitted(tiling, layer, device))


def _float32_tiling(layer: LayerShape) -> AttentionTiling:
    return AttentionTiling(rows=16, keys=16 if layer.head_dim > 128 else 32, warps=4, stages=1)


def _fitted(tiling: AttentionTiling, layer: LayerShape, device: torch.device) -> AttentionTiling:
    return paged.fit_tiling(tiling, layer.head_dim, layer.value_dim, layer.latent, layer.dtype.itemsize, gpu_of(device))
