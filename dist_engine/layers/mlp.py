"""The gated MLP, and the one with squared ReLU."""

from torch import Tensor

from dist_engine.kernels.activation import squared_relu_
from dist_engine.layers.context import BuildContext
from dist_engine.layers.linear import ColumnParallelLinear, RowParallelLinear, Shard
from dist_engine.layers.residual import Input


class GatedMLP:
    """down(activation(gate(x)) * up(x)), with its width split over the TP ranks."""

    def __init__(self, context: BuildContext, name: str, width: int) -> None:
        model = context.model
        local_width = context.own_width(width)
        gate = Shard(f"{name}.gate_proj", width, local_width)
        up = Shard(f"{name}.up_proj", width, local_width)
        self.gate_up_proj = ColumnParallelLinear(context, model.hidden_size, gate, up, bias=model.mlp_bias)
        self.down_proj = RowParallelLinear(
            context, f"{name}.down_proj", width, local_width, bias=model.mlp_bias, cuts=context.width_cuts(width)
        )
        self._activation = model.activation

    def __call__(self, x: Input) -> Tensor:
        gate_up = self.gate_up_proj
        down = self.down_proj
        if gate_up.method is down.method:  # which can then pass the activations on in its own form
            return down.method.mlp(x, gate_up.weight, gate_up.bias, down.weight, down.bias, self._activation)
        return down(gate_up(x, self._activation))

    def scaled(self, x: Tensor, scales: Tensor) -> Tensor:
        """The output times `scales` [tokens, 1]. They apply before `down_proj`, whose result can be in fixed point."""
        activations = self.gate_up_proj(x, self._activation)
        return self.down_proj((activations * scales).to(x.dtype))


class SquaredReluMLP:
    """down(relu(up(x))²), with its width split over the TP ranks."""

    def __init__(self, context: BuildContext, name: str, width: int) -> None:
        local_width = context.own_width(width)
        up = Shard(f"{name}.up_proj", width, local_width)
        self.up_proj = ColumnParallelLinear(context, context.model.hidden_size, up)
        self.down_proj = RowParallelLinear(context, f"{name}.down_proj", width, local_width)

    def __call__(self, x: Input) -> Tensor:
        return self.down_proj(squared_relu_(self.up_proj(x)))
