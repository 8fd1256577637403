"""Nemotron-H: a layer is one norm and one block, which is Mamba-2, attention with no positions, experts or an MLP.

Experts and MLPs have no gate, and square their ReLU.
"""

from typing import ClassVar

from torch import Tensor

from dist_engine.config.model import MoESpec
from dist_engine.layers.context import BuildContext
from dist_engine.layers.forward_batch import ForwardBatch
from dist_engine.layers.linear import ReplicatedLinear
from dist_engine.layers.mlp import SquaredReluMLP
from dist_engine.layers.moe import FusedMoE, Router
from dist_engine.layers.norm import RMSNorm
from dist_engine.layers.recurrent.mamba2 import Mamba2
from dist_engine.layers.residual import Normalized, ResidualStream
from dist_engine.models.base import Layer, Renames
from dist_engine.models.llama import Block, Llama


class NemotronMoE:
    """Routed experts beside a shared one."""

    def __init__(self, context: BuildContext, name: str, spec: MoESpec) -> None:
        router = Router(context, f"{name}.gate", spec, in_float32=True)
        self.experts = FusedMoE(context, f"{name}.experts", spec, router)
        self.shared_experts = SquaredReluMLP(context, f"{name}.shared_experts", spec.shared_width)

    def __call__(self, normalized: Normalized, batch: ForwardBatch) -> Tensor:
        x = normalized.tensor()
        return self.routed(x, batch).add_(self.shared_experts(x))

    def routed(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        return self.experts(x, batch)


class LatentMoE(NemotronMoE):
    """The routed experts work in a narrower latent. Leaving it is linear, so each rank projects its own partial sum."""

    def __init__(self, context: BuildContext, name: str, spec: MoESpec) -> None:
        super().__init__(context, name, spec)
        hidden_size = context.model.hidden_size
        latent_size = context.model.routed_size
        self.to_latent = ReplicatedLinear(context, f"{name}.fc1_latent_proj", hidden_size, latent_size)
        self.from_latent = ReplicatedLinear(context, f"{name}.fc2_latent_proj", latent_size, hidden_size)

    def routed(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        return self.from_latent(self.experts(self.to_latent(x), batch, router_input=x))


class NemotronLayer:
    def __init__(self, context: BuildContext, name: str, block: Block) -> None:
        self.norm = RMSNorm(context, f"{name}.norm")
        self.block = block

    def __call__(self, stream: ResidualStream, batch: ForwardBatch) -> None:
        stream.add(self.block(stream.normalized(self.norm), batch), batch.query_rows)


class NemotronH(Llama):
    renames: ClassVar[Renames] = (
        (r"^backbone\.", "model."),
        (r"^model\.embeddings?\.", "model.embed_tokens."),
        (r"^model\.norm_f\.", "model.norm."),
    )

    def build_layer(self, name: str, index: int) -> Layer:
        build = self.build_attention if self.context.model.layers[index].has_mixer else self.build_mlp
        return NemotronLayer(self.context, name, build(f"{name}.mixer", index))

    def build_attention(self, name: str, index: int) -> Block:
        if self.context.model.layers[index].recurrence:
            return Mamba2(self.context, name, index)
        return super().build_attention(name, index)

    def build_mlp(self, name: str, index: int) -> Block:
        layer = self.context.model.layers[index]
        if layer.moe:
            moe_class = LatentMoE if layer.moe.latent_size else NemotronMoE
            return moe_class(self.context, name, layer.moe)
        mlp = SquaredReluMLP(self.context, name, layer.intermediate_size)
        return lambda x, batch: mlp(x)
