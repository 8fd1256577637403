"""The one way between layers: all-reduce, residual add and RMSNorm, as one operation."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

from torch import Tensor

from dist_engine.kernels import registry as kernels
from dist_engine.kernels.invariant import FIXED_POINT
from dist_engine.kernels.norm import AddNorm
from dist_engine.parallel.groups import Group

T = TypeVar("T")


class Norm(Protocol):
    """An RMSNorm's parameters."""

    weight: Tensor
    eps: float


class ResidualStream:
    """The hidden states [tokens, hidden]. A layer's output joins them at the next norm, which saves a kernel."""

    def __init__(self, embeddings: Tensor, tp: Group, scale: float = 1.0) -> None:
        self._residual = embeddings
        self._tp = tp
        self._scale = scale  # on every layer's output
        self._partial: Tensor | None = None  # this rank's partial sum of the last output, until that is added
        # What else a layer leaves for later ones, each [tokens, ...]. The model declares it, so that it crosses stages.
        self.carried: dict[str, Tensor] = {}

    @property
    def hidden(self) -> Tensor:
        """The hidden states, with the last layer's output all-reduced and added."""
        if self._partial is not None:
            self._residual = self._residual.add(self._tp.all_reduce(self._partial), alpha=self._scale)
            self._partial = None
        return self._residual

    def add(self, partial: Tensor, rows: Tensor | None = None) -> None:
        """Add a layer's output, given as this TP rank's partial sum. With `rows`, the stream keeps only those."""
        if rows is not None:
            self._residual = self._residual.index_select(0, rows)
        if partial.dtype == FIXED_POINT:  # at once, so that a norm sees the same rounded sum as across two stages
            self._residual = kernels.add_fixed_point(self._residual, self._tp.all_reduce(partial), self._scale)
        else:
            self._partial = partial

    def normalized(self, norm: Norm) -> "Normalized":
        return Normalized(self, norm)

    def _add_and_normalize(
        self, norm: Norm, kernel: Callable[..., tuple[T, Tensor]], arguments: tuple[Any, ...], in_gemv: bool
    ) -> T:
        """All-reduce the pending output, and run a kernel that adds it and normalises. Returns the kernel's result."""
        operands = AddNorm(self._residual, self._partial, norm.weight, norm.eps, self._scale)
        self._partial = None
        reduced = self._tp.all_reduce_update(operands, may_normalize=not in_gemv)
        result, self._residual = kernel(reduced, *arguments)
        return result


class SandwichStream(ResidualStream):
    """For layers that normalise a block's output too. That is all-reduced by then, so it joins the stream at once."""

    def add_normalized(
        self, update: Tensor, norm: Norm, rows: Tensor | None = None, scale: Tensor | None = None
    ) -> None:
        """Add the norm of `update`. With `rows`, the stream keeps only those. `scale` multiplies the sum."""
        residual = self._residual if rows is None else self._residual.index_select(0, rows)
        self._residual = kernels.add_normalized(residual, update, norm.weight, norm.eps, scale)


class Normalized(NamedTuple):
    """A norm of the stream that is not computed yet, so that a quantization method can fuse it into its GEMV."""

    stream: ResidualStream
    norm: Norm

    def tensor(self) -> Tensor:
        return self.stream._add_and_normalize(self.norm, kernels.add_rms_norm, (), in_gemv=False)

    def computed_by(self, kernel: Callable[..., tuple[AddNorm, Tensor]], *arguments: Any) -> "ComputedNorm":
        """The norm as a kernel computes it, which can make further forms of it."""
        return ComputedNorm(self.stream._add_and_normalize(self.norm, kernel, arguments, in_gemv=False))

    def fused_into(self, kernel: Callable[..., tuple[Tensor, Tensor]], *arguments: Any) -> Tensor:
        """The result of a kernel that takes an `AddNorm` before these arguments."""
        # One token's GEMV normalises at no cost, where an all-reduce's programs would have to wait for each other.
        is_one_token = len(self.stream._residual) == 1
        return self.stream._add_and_normalize(self.norm, kernel, arguments, in_gemv=is_one_token)


class ComputedNorm(NamedTuple):
    """A norm that several layers read, in the model's type and perhaps in FP8 too."""

    operands: AddNorm

    def tensor(self) -> Tensor:
        assert self.operands.normalized is not None
        return self.operands.normalized

    def fused_into(self, kernel: Callable[..., tuple[Tensor, Tensor]], *arguments: Any) -> Tensor:
        return kernel(self.operands, *arguments)[0]


def norm_of(x: Tensor, norm: Norm) -> Normalized:
    """Return a norm, not computed yet, of a tensor that every rank has whole."""
    return ResidualStream(x, Group()).normalized(norm)


# What a linear layer takes.
Input = Tensor | Normalized | ComputedNorm


def as_tensor(x: Input) -> Tensor:
    return x if isinstance(x, Tensor) else x.tensor()
