"""Runs the weight-only kernels against their reference at start-up, since each GPU has its own code for them."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from dist_engine.errors import quote
from dist_engine.kernels import experts as reference_experts
from dist_engine.kernels import gemm as reference
from dist_engine.kernels.fp8 import FP8, WEIGHT_ONLY_TOKENS, Fp8Tensor, count_scale_columns
from dist_engine.kernels.norm import AddNorm
from dist_engine.kernels.packed import MAX_PACKED_TOKENS, PackedTensor
from dist_engine.kernels.precompile import precompiling
from dist_engine.kernels.triton.experts import fused as experts
from dist_engine.kernels.triton.gemm import fp8, weight_only
from dist_engine.kernels.triton.gemm.unpack import Quantized

_HIDDEN, _WIDTH, _EXPERTS = 1152, 128, 4
# One for each kind of tile, and the last dequantizes for cuBLAS.
_DENSE_TOKENS, _EXPERT_TOKENS = (1, 3, 24, 100, MAX_PACKED_TOKENS + 1), (1, 12, 100)
# Rounding to bfloat16 errs by about a fifth of this, and a misplaced bit by far more.
_TOLERANCE = 0.03

# What it multiplies, the kernel's result, and the reference's.
Probe = tuple[str, Callable[[], Tensor], Callable[[], Tensor]]


def random_matrix(
    kind: Any, group: int, rows: int, columns: int, dtype: torch.dtype, random: torch.Generator
) -> Quantized:
    """It keeps the size of its inputs. In FP8 a `group` of 0 is the whole row."""
    spread, device = columns**-0.5, random.device
    if kind == "fp8":
        scales = torch.rand(rows, count_scale_columns(columns, group), generator=random, device=device) + 0.5
        values = torch.randn(rows, columns, generator=random, device=device) * 50
        return Fp8Tensor(values.to(FP8), scales * spread / 50, group=group)
    matrix = PackedTensor.empty(
        kind, rows, columns, group, dtype, lambda shape, of: torch.empty(shape, dtype=of, device=device)
    )
    matrix.fill_randomly(random, spread)
    return matrix


def _probes(kind: str, group: int, device: torch.device, dtype: torch.dtype) -> Iterator[Probe]:
    random = torch.Generator(device).manual_seed(0)
    gate_up = random_matrix(kind, group, _EXPERTS * 2 * _WIDTH, _HIDDEN, dtype, random)
    down = random_matrix(kind, group, _EXPERTS * _HIDDEN, _WIDTH, dtype, random)
    x = torch.randn(max(_DENSE_TOKENS), _HIDDEN, generator=random, device=device).to(dtype)
    has_fp8_gemm = isinstance(gate_up, Fp8Tensor) and fp8.is_native(gate_up, dtype)

    def dense(kernel: Callable[..., tuple[Tensor, Tensor]], x: Tensor) -> Tensor:
        return kernel(AddNorm(x, x, x[0], 1e-6), gate_up, None, "silu")[0]

    for tokens in (3, WEIGHT_ONLY_TOKENS) if has_fp8_gemm else _DENSE_TOKENS:
        ours, theirs = (
            partial(dense, weight_only.norm_linear, x[:tokens]),
            partial(dense, reference.norm_linear, x[:tokens].float()),
        )
        yield f"a linear layer for {tokens} tokens", ours, theirs
    stacked = gate_up.view(_EXPERTS, 2 * _WIDTH, _HIDDEN), down.view(_EXPERTS, _HIDDEN, _WIDTH)
    for tokens in () if has_fp8_gemm else _EXPERT_TOKENS:
        weights, ids = torch.rand(tokens, _EXPERTS, generator=random, device=device).topk(2)
        rest = ids.int(), weights, *stacked, 0, "silu"
        ours = partial(experts.fused_experts, x[:tokens], *rest)
        yield f"experts for {tokens} tokens", ours, partial(reference_experts.fused_experts, x[:tokens].float(), *rest)


def _first_failure(probes: list[Probe], device: torch.device) -> str | None:
    if device.type == "cuda":
        with precompiling(device):
            for _, ours, _ in probes:
                ours()
    for what, ours, theirs in probes:
        wanted = theirs()
        if not (error := float((ours() - wanted).norm() / wanted.norm())) < _TOLERANCE:
            return f"in {what} they are off by {error:.0%}"
    return None


@cache
def prove(kind: str, group: int, device: torch.device, dtype: torch.dtype) -> str | None:
    """What went wrong, if anything did. The process then does without the kernels."""
    try:
        failure = _first_failure(list(_probes(kind, group, device, dtype)), device)
    except Exception as error:  # Triton's compiler and its launchers raise many types
        failure = quote(error).strip().splitlines()[-1]
    if failure:
        weight_only.FAILED.add("fp8" if kind == "fp8" else "4 bits")
    return failure
