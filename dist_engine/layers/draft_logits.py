"""A cheap output head for drafting. The exact one can be most of what a drafter reads."""

import logging
from collections.abc import Iterator
from copy import copy
from functools import partial

import torch
from torch import Tensor

from dist_engine.errors import quote
from dist_engine.kernels import registry as kernels
from dist_engine.kernels.packed import BLOCK, Codes, PackedTensor
from dist_engine.kernels.precompile import precompiling
from dist_engine.kernels.proof import Proof
from dist_engine.layers.embedding import ParallelLMHead
from dist_engine.layers.linear import Linear
from dist_engine.layers.quantization import UNQUANTIZED
from dist_engine.layers.quantization.base import prove_weight_only
from dist_engine.layers.residual import Input

# A head with fewer weights on a rank is read in under 50 microseconds.
_FEWEST_WEIGHTS = 1 << 26
# One for each tiling of the 4-bit GEMM. With more tokens, its arithmetic takes as long as reading the exact weights.
_TOKEN_COUNTS = (1, 4, 8, 16, 32, 64)
# Quantizing takes several float32 copies of them.
_ROWS_AT_A_TIME = 8192
# Relative. Rounding to 4 bits gives about 0.1, and 16-bit results about 0.003.
_ROUGH_ERROR = 0.3
_RESCORED_ERROR = 0.02

_log = logging.getLogger("dist_engine")


def _empty_copy(weight: Tensor, device: torch.device) -> PackedTensor:
    def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=device)

    return PackedTensor.empty("uint4", len(weight), weight.shape[1], BLOCK, weight.dtype, allocate)


def _warn_of_exact_head(problem: str) -> None:
    _log.warning("The drafter uses the exact output head, which is slower. The 4-bit one failed: %s", problem)


class RescoredLinear(Linear):
    """Multiplies by a 4-bit copy of the weight, and then makes the largest results exact.

    The copy alone would often swap the two best tokens, and every swap ends a draft.
    """

    def __init__(self, weight: Tensor) -> None:
        super().__init__(UNQUANTIZED, weight)
        self.rough = _empty_copy(weight, weight.device)
        self.quantize()

    def quantize(self) -> None:
        """Fill the copy from the weight as it is now."""
        weight = self.weight
        for start in range(0, len(weight), _ROWS_AT_A_TIME):
            rows = slice(start, start + _ROWS_AT_A_TIME)
            self.rough[rows].fill(Codes.of(weight[rows], BLOCK))

    def __call__(self, x: Input, activation: str | None = None) -> Tensor:
        assert isinstance(x, Tensor) and activation is None
        if len(x) > _TOKEN_COUNTS[-1]:
            return super().__call__(x)
        return kernels.rescore_best(kernels.packed_linear(x, self.rough), x, self.weight)

    def prove(self) -> bool:
        """Return whether its kernels are right. This compiles them too, so that no request waits for that."""
        random = torch.Generator().manual_seed(0)
        inputs = [torch.randn(count, self.weight.shape[1], generator=random).to(self.weight) for count in _TOKEN_COUNTS]
        if self.weight.is_cuda:
            with precompiling(self.weight.device):
                for x in inputs:
                    self(x)
        return all(proof.check() for x in inputs for proof in self._proofs(x))

    def _proofs(self, x: Tensor) -> Iterator[Proof]:
        rough = kernels.packed_linear(x, self.rough)
        exact = (x @ self.weight.T).float()
        best = rough.argmax(dim=1, keepdim=True)
        proof = partial(Proof, fallback=_warn_of_exact_head, if_wrong=f"is wrong for {len(x)} tokens")
        yield proof(name="its GEMM", run=lambda: rough, reference=lambda: exact, tolerance=_ROUGH_ERROR)
        rough.scatter_(1, best, torch.inf)  # so that a kernel that rescores nothing fails
        yield proof(
            name="its rescoring",
            run=lambda: kernels.rescore_best(rough, x, self.weight).gather(1, best),
            reference=lambda: exact.gather(1, best),
            tolerance=_RESCORED_ERROR,
        )


def cheap_head_bytes(head: ParallelLMHead) -> int:
    """Return what `cheap_head` would allocate, or 0 where it does not pay."""
    if head.linear.method is not UNQUANTIZED or head.linear.weight.numel() < _FEWEST_WEIGHTS:
        return 0
    return _empty_copy(head.linear.weight, torch.device("meta")).nbytes


def cheap_head(head: ParallelLMHead) -> ParallelLMHead:
    """Return a cheap copy of a loaded head, which stays as it is. If the kernels fail here, return that head."""
    weight = head.linear.weight
    try:
        problem = prove_weight_only("uint4", BLOCK, weight.device, weight.dtype)
        if problem:
            _warn_of_exact_head(problem)
            return head
        linear = RescoredLinear(weight)
        if not linear.prove():
            return head
    except Exception as error:  # such as a compiler's
        _warn_of_exact_head(quote(error))
        return head
    cheap = copy(head)
    cheap.linear = linear
    return cheap
