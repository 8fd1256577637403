"""gpt-oss: attention with sinks, windowed in every other layer, and experts with biases and a clamped SwiGLU.

The config describes the sinks and the windows, so the attention is Llama's, with biases.
"""

from torch import Tensor

from dist_engine.kernels.activation import CLAMPED_SWIGLU
from dist_engine.layers.context import BuildContext
from dist_engine.layers.forward_batch import ForwardBatch
from dist_engine.layers.moe import FusedMoE, Router
from dist_engine.layers.residual import Normalized
from dist_engine.models.llama import Block, Llama


class GptOssMoE:
    def __init__(self, context: BuildContext, name: str, index: int) -> None:
        spec = context.model.layers[index].moe
        assert spec is not None
        router = Router(context, f"{name}.router", spec, bias=True)
        self.experts = FusedMoE(context, f"{name}.experts", spec, router, bias=True, activation=CLAMPED_SWIGLU)

    def __call__(self, x: Normalized, batch: ForwardBatch) -> Tensor:
        return self.experts(x.tensor(), batch)


class GptOss(Llama):
    interleaved_experts = True

    def build_mlp(self, name: str, index: int) -> Block:
        return GptOssMoE(self.context, name, index)
