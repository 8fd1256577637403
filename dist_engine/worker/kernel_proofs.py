"""Proves the expert and FP8 kernels against their references, on the weights and at the sizes that they will serve."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dist_engine.kernels import registry as kernels
from dist_engine.kernels.choices import KernelCall
from dist_engine.kernels.fp8 import FP8
from dist_engine.kernels.norm import AddNorm
from dist_engine.kernels.proof import Proof
from dist_engine.layers.quantization.base import LocalExperts

# Of a token's output. Rounding the inputs of two GEMMs to FP8 errs by about 5%, and one wrong expert of nine by 45%.
_TOLERANCE = 0.25
# A layer that a few neurons dominate magnifies rounding. It may err by so many times what rounding its input does.
_ROUNDING_MARGIN = 3
_REMEDY = "Install the torch and Triton that constraints.txt names, or try --deterministic, which has other kernels."


def prove_calls(calls: Iterable[KernelCall], token_counts: Sequence[int]) -> None:
    """Repeat each call on random inputs of each size, and refuse to start if a token's result is wrong.

    Tokens do not affect each other, so one run of the reference serves all sizes.
    """
    for call in calls:
        inputs, fixed = _random_inputs(call, max(token_counts))
        wanted = _result(call.kernel.reference(*inputs, *fixed))
        shape = " x ".join(map(str, fixed[0].shape))
        for tokens in token_counts:
            Proof(
                name=f"Kernel {call.kernel.triton}",
                run=partial(_run_kernel, call, inputs, fixed, tokens),
                reference=wanted.float,
                tolerance=_TOLERANCE,
                measure=partial(_error_beyond_rounding, call, inputs, fixed),
                if_wrong=f"is off by {{error:.0%}} for {tokens} tokens and weights of {shape}",
                remedy=_REMEDY,
            ).check()


def _run_kernel(call: KernelCall, inputs: list[Any], fixed: tuple[Any, ...], tokens: int) -> Tensor:
    return _result(call.kernel.on_gpu(*[_first_tokens(x, tokens) for x in inputs], *fixed))


def _error_beyond_rounding(
    call: KernelCall, inputs: list[Any], fixed: tuple[Any, ...], seen: Tensor, wanted: Tensor
) -> float:
    """Return the worst token's error. One past the tolerance counts as none if rounding explains it."""
    error = _worst_error(seen, wanted)
    if error > _TOLERANCE and error <= _ROUNDING_MARGIN * _rounding_error(call, inputs, fixed, wanted):
        return 0.0
    return error


def _rounding_error(call: KernelCall, inputs: list[Any], fixed: tuple[Any, ...], wanted: Tensor) -> float:
    """Return the reference's own worst error when its input is rounded to FP8."""

    def rounded(x: Tensor) -> Tensor:
        return x.to(FP8).to(x.dtype)

    x, *routing = inputs
    if isinstance(x, AddNorm):
        x = x._replace(residual=rounded(x.residual), update=None if x.update is None else rounded(x.update))
    else:
        x = rounded(x)
    return _worst_error(_result(call.kernel.reference(x, *routing, *fixed)), wanted)


def _random_inputs(call: KernelCall, tokens: int) -> tuple[list[Any], tuple[Any, ...]]:
    """Return random values for the arguments that have a row for each token, and the other arguments."""
    first = call.arguments[0]
    like = first.residual if isinstance(first, AddNorm) else first
    random = torch.Generator(like.device).manual_seed(0)

    def random_rows(x: Tensor) -> Tensor:
        """Return rows with the stride of `x`, for which the kernel is compiled already."""
        rows = torch.randn(tokens, x.stride(0), generator=random, device=x.device, dtype=x.dtype)
        return rows[:, : x.shape[1]]

    if isinstance(first, AddNorm):
        update = None if first.update is None else random_rows(first.update)
        return [AddNorm(random_rows(like), update, first.weight, first.eps, first.scale)], call.arguments[1:]
    if call.kernel is not kernels.fused_experts:
        return [random_rows(first)], call.arguments[1:]
    _, ids, _, *layer, _ = call.arguments
    experts = LocalExperts(*layer)
    scores = torch.rand(tokens, experts.num_experts, generator=random, device=like.device)
    scores[0, experts.first : experts.first + 1] = 1  # so that even one token meets a local expert
    weights, ids = scores.topk(ids.shape[1])
    return [random_rows(first), ids.int(), weights / ids.shape[1]], experts


def _first_tokens(x: Tensor | AddNorm, tokens: int) -> Tensor | AddNorm:
    if isinstance(x, Tensor):
        return x[:tokens]
    return x._replace(residual=x.residual[:tokens], update=None if x.update is None else x.update[:tokens])


def _result(returned: Tensor | tuple[Tensor, Tensor]) -> Tensor:
    """Return a kernel's output in float32. One that takes a norm returns the new residual too."""
    return (returned if isinstance(returned, Tensor) else returned[0]).float()


def _worst_error(seen: Tensor, wanted: Tensor) -> float:
    """Return the largest relative error of a token in `seen`, which has the first tokens of `wanted`.

    A token with a small output is measured against the typical one. One whose reference overflows is left out.
    """
    sizes = wanted.norm(dim=1)
    is_finite = sizes.isfinite()
    typical = sizes.where(is_finite, 0).square().mean().sqrt().clamp(min=torch.finfo(torch.float32).tiny)
    errors = (seen - wanted[: len(seen)]).norm(dim=1) / sizes[: len(seen)].maximum(typical)
    return float(errors.where(is_finite[: len(seen)], 0).max())
