"""RMSNorm."""

import torch
from torch import Tensor

from dist_engine.kernels import registry as kernels
from dist_engine.layers.context import BuildContext
from dist_engine.layers.source import Slice


class RMSNorm:
    """x / RMS(x) * weight. Between layers, use it through `ResidualStream.normalized`."""

    def __init__(
        self, context: BuildContext, name: str, size: int | None = None, eps: float | None = None, offset: float = 0.0
    ) -> None:
        """By default, of the model's hidden size and epsilon. It multiplies by `offset` plus the stored weight."""
        part = Slice(f"{name}.weight", (size or context.model.hidden_size,), offset=offset)
        # In 16 bits, 1 + w would lose most of a small w.
        self.weight = context.weights.tensor(part, dtype=torch.float32 if offset else None)
        self.eps = context.model.norm_eps if eps is None else eps

    def __call__(self, x: Tensor) -> Tensor:
        return kernels.rms_norm(x, self.weight, self.eps)


class ShardedRMSNorm:
    """The weights for this rank's columns of a norm that spans the TP ranks."""

    def __init__(self, context: BuildContext, name: str, size: int, columns: range) -> None:
        self.weight = context.weights.tensor(Slice(f"{name}.weight", (size,), columns))
        self.eps = context.model.norm_eps
