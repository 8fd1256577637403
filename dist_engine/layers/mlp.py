"""The gated MLP."""

from torch import Tensor

from dist_engine.layers.context import BuildContext
from dist_engine.layers.linear import ColumnParallelLinear, RowParallelLinear, Shard
from dist_engine.layers.residual import Input


class GatedMLP:
    """down(activation(gate(x)) * up(x)), with its width split over the TP ranks."""

    def __init__(self, context: BuildContext, name: str, width: int) -> None:
        model, own = context.model, context.own_width(width)
        shards = Shard(f"{name}.gate_proj", width, own), Shard(f"{name}.up_proj", width, own)
        self.gate_up_proj = ColumnParallelLinear(context, model.hidden_size, *shards, bias=model.mlp_bias)
        self.down_proj = RowParallelLinear(
            context, f"{name}.down_proj", width, own, model.mlp_bias, context.width_cuts(width)
        )
        self._activation = model.activation

    def __call__(self, x: Input) -> Tensor:
        up, down = self.gate_up_proj, self.down_proj
        if up.method is down.method:  # which can then pass the activations on in its own form
            return up.method.mlp(x, up.weight, up.bias, down.weight, down.bias, self._activation)
        return down(up(x, self._activation))

    def scaled(self, x: Tensor, scales: Tensor) -> Tensor:
        """Times `scales` [tokens, 1], which come before `down_proj`, since its result can be in fixed point."""
        return self.down_proj((self.gate_up_proj(x, self._activation) * scales).to(x.dtype))
