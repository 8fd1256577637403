"""Runs the weight-only kernels against their reference at start-up, since each GPU has its own code for them."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dist_engine.errors import quote
from dist_engine.kernels import experts as reference_experts
from dist_engine.kernels import gemm as reference
from dist_engine.kernels.choices import rank_choices
from dist_engine.kernels.fp8 import FP8, WEIGHT_ONLY_TOKENS, Fp8Tensor, count_scale_columns
from dist_engine.kernels.norm import AddNorm
from dist_engine.kernels.packed import MAX_PACKED_TOKENS, PackedTensor
from dist_engine.kernels.precompile import precompiling
from dist_engine.kernels.proof import Proof
from dist_engine.kernels.triton.experts import fused as experts
from dist_engine.kernels.triton.gemm import fp8, weight_only
from dist_engine.kernels.triton.gemm.unpack import Quantized

_HIDDEN = 1152
_WIDTH = 128
_EXPERTS = 4
# One count for each kind of tile. The last dense one dequantizes for cuBLAS.
_DENSE_TOKENS = (1, 3, 24, 100, MAX_PACKED_TOKENS + 1)
_EXPERT_TOKENS = (1, 12, 100)
# Rounding to bfloat16 errs by about a fifth of this, and a misplaced bit by far more.
_TOLERANCE = 0.03


def random_matrix(
    kind: Any, group: int, rows: int, columns: int, dtype: torch.dtype, random: torch.Generator
) -> Quantized:
    """Return a matrix whose outputs are about as large as its inputs. In FP8 a `group` of 0 is the whole row."""
    spread = columns**-0.5
    device = random.device
    if kind == "fp8":
        scales = torch.rand(rows, count_scale_columns(columns, group), generator=random, device=device) + 0.5
        values = torch.randn(rows, columns, generator=random, device=device) * 50
        return Fp8Tensor(values.to(FP8), scales * spread / 50, group=group)

    def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=device)

    matrix = PackedTensor.empty(kind, rows, columns, group, dtype, allocate)
    matrix.fill_randomly(random, spread)
    return matrix


def _proofs(
    kind: str, group: int, device: torch.device, dtype: torch.dtype, fallback: Callable[[str], None]
) -> Iterator[Proof]:
    proof = partial(Proof, tolerance=_TOLERANCE, fallback=fallback)
    random = torch.Generator(device).manual_seed(0)
    gate_up = random_matrix(kind, group, _EXPERTS * 2 * _WIDTH, _HIDDEN, dtype, random)
    down = random_matrix(kind, group, _EXPERTS * _HIDDEN, _WIDTH, dtype, random)
    x = torch.randn(max(_DENSE_TOKENS), _HIDDEN, generator=random, device=device).to(dtype)
    # Where FP8 GEMMs serve, they leave only small dense batches to these kernels.
    has_fp8_gemm = isinstance(gate_up, Fp8Tensor) and fp8.is_native(gate_up, dtype)

    def dense(norm_linear: Callable[..., tuple[Tensor, Tensor]], x: Tensor) -> Tensor:
        return norm_linear(AddNorm(x, x, x[0], 1e-6), gate_up, None, "silu")[0]

    dense_tokens = (3, WEIGHT_ONLY_TOKENS) if has_fp8_gemm else _DENSE_TOKENS
    for tokens in dense_tokens:
        yield proof(
            name=f"a linear layer for {tokens} tokens",
            run=partial(dense, weight_only.norm_linear, x[:tokens]),
            reference=partial(dense, reference.norm_linear, x[:tokens].float()),
        )
    if has_fp8_gemm:
        return
    experts_gate_up = gate_up.view(_EXPERTS, 2 * _WIDTH, _HIDDEN)
    experts_down = down.view(_EXPERTS, _HIDDEN, _WIDTH)
    for tokens in _EXPERT_TOKENS:
        topk_weights, topk_ids = torch.rand(tokens, _EXPERTS, generator=random, device=device).topk(2)
        arguments = (topk_ids.int(), topk_weights, experts_gate_up, experts_down, 0, "silu")
        yield proof(
            name=f"a layer of experts for {tokens} tokens",
            run=partial(experts.fused_experts, x[:tokens], *arguments),
            reference=partial(reference_experts.fused_experts, x[:tokens].float(), *arguments),
        )


def prove(kind: str, group: int, device: torch.device, dtype: torch.dtype) -> str | None:
    """Return what went wrong, or None. After a failure this rank does without the kernels."""
    choices = rank_choices()
    form = (kind, group, dtype)
    if form not in choices.weight_only_proofs:
        choices.weight_only_proofs[form] = _first_problem(kind, group, device, dtype)
    if choices.weight_only_proofs[form]:
        choices.dequantized_formats.add("fp8" if kind == "fp8" else "4 bits")
    return choices.weight_only_proofs[form]


def _first_problem(kind: str, group: int, device: torch.device, dtype: torch.dtype) -> str | None:
    problems: list[str] = []
    try:
        proofs = list(_proofs(kind, group, device, dtype, problems.append))
        if device.type == "cuda":
            with precompiling(device):
                for proof in proofs:
                    proof.run()
        if all(proof.check() for proof in proofs):
            return None
    except Exception as error:  # Triton's compiler and its launchers raise many types
        problems.append(quote(error))
    return problems[0].strip().splitlines()[-1]
