"""Which kernel multiplies a decode batch by a weight of some shape. `worker.gemm_tuning` decides that at start-up."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor

Gemm = Callable[[Tensor, Tensor, Tensor | None, str | None], Tensor]

# Small and large batches have different candidates. Each choice serves batches up to one of these sizes.
SMALL_BATCHES, LARGE_BATCHES = (4, 8), (32, 64, 128, 256)


class GemmShape(NamedTuple):
    height: int
    depth: int
    has_bias: bool
    activation: str | None
    dtype: torch.dtype
    batch_sizes: tuple[int, ...]


class SameShape(NamedTuple):
    """The layers of one shape, and the kernels that could serve them."""

    candidates: dict[str, Gemm]
    layers: list[tuple[Tensor, Tensor | None]]  # weights and biases


_chosen: dict[tuple[torch.device, GemmShape, int], Gemm] = {}
_noted: ContextVar[dict[GemmShape, SameShape] | None] = ContextVar("noted", default=None)


def choose(device: torch.device, shape: GemmShape, batch_size: int, gemm: Gemm) -> None:
    _chosen[device, shape, batch_size] = gemm


@contextmanager
def noting_gemms() -> Iterator[dict[GemmShape, SameShape]]:
    """Collects the layers that run inside. Each launches all its candidates, so that these can be compiled ahead."""
    noted: dict[GemmShape, SameShape] = {}
    token = _noted.set(noted)
    try:
        yield noted
    finally:
        _noted.reset(token)


def chosen_linear(
    candidates: dict[str, Gemm], x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None
) -> Tensor:
    """With no choice made, the first candidate serves."""
    sizes = SMALL_BATCHES if len(x) <= SMALL_BATCHES[-1] else LARGE_BATCHES
    shape = GemmShape(len(weight), weight.shape[1], bias is not None, activation, weight.dtype, sizes)
    first, *others = candidates.values()
    if (noted := _noted.get()) is not None:
        layers = noted.setdefault(shape, SameShape(candidates, [])).layers
        if not layers:
            for gemm in others:
                gemm(x, weight, bias, activation)
        if not any(weight is known for known, _ in layers):
            layers.append((weight, bias))
    size = next(size for size in sizes if len(x) <= size)
    return _chosen.get((x.device, shape, size), first)(x, weight, bias, activation)
