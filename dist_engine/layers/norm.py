"""RMSNorm."""

from torch import Tensor

from dist_engine.kernels import registry as kernels
from dist_engine.layers.context import BuildContext


class RMSNorm:
    """Between layers, use it through `ResidualStream.normalized`."""

    def __init__(self, context: BuildContext, name: str, size: int | None = None, eps: float | None = None) -> None:
        """By default, of the model's hidden size and epsilon."""
        self.weight = context.weights.vector(f"{name}.weight", size or context.model.hidden_size)
        self.eps = context.model.norm_eps if eps is None else eps

    def __call__(self, x: Tensor) -> Tensor:
        return kernels.rms_norm(x, self.weight, self.eps)
