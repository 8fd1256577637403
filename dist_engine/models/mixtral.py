"""Mixtral: Mistral with a mixture of experts in place of each MLP."""

from typing import ClassVar

from torch import Tensor

from dist_engine.layers.context import BuildContext
from dist_engine.layers.forward_batch import ForwardBatch
from dist_engine.layers.moe import FusedMoE, Router
from dist_engine.layers.residual import Normalized
from dist_engine.models.base import Renames
from dist_engine.models.llama import Block
from dist_engine.models.mistral import Mistral


class SparseMoE:
    def __init__(self, context: BuildContext, name: str, index: int) -> None:
        spec = context.model.layers[index].moe
        assert spec is not None
        self.experts = FusedMoE(context, f"{name}.experts", spec, Router(context, f"{name}.gate", spec))

    def __call__(self, x: Normalized, batch: ForwardBatch) -> Tensor:
        return self.experts(x, batch)


class Mixtral(Mistral):
    renames: ClassVar[Renames] = (
        (r"\.block_sparse_moe\.", ".mlp."),
        (r"\.w1\.", ".gate_proj."),
        (r"\.w2\.", ".down_proj."),
        (r"\.w3\.", ".up_proj."),
    )

    def build_mlp(self, name: str, index: int) -> Block:
        return SparseMoE(self.context, name, index)
