"""Granite: Llama with multipliers on the embedding, the attention scores, the residual adds and the logits.

Granite 3's MoE sizes have Mixtral's experts. Granite 4 has an MLP, with or without such experts beside it.
"""

from typing import ClassVar

from torch import Tensor

from dist_engine.layers.context import BuildContext
from dist_engine.layers.forward_batch import ForwardBatch
from dist_engine.layers.mlp import GatedMLP
from dist_engine.layers.residual import Normalized, ResidualStream
from dist_engine.models.base import Renames
from dist_engine.models.llama import Block, Llama
from dist_engine.models.mixtral import SparseMoE


class Granite(Llama):
    def embed(self, token_ids: Tensor) -> ResidualStream:
        return self.stream(self.embed_tokens(token_ids).mul_(self.context.model.embedding_scale))

    def head(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden).mul_(self.context.model.logits_scale)


class GraniteMoe(Granite):
    renames: ClassVar[Renames] = (
        (r"\.block_sparse_moe\.", ".mlp."),
        (r"\.mlp\.router\.(layer\.)?", ".mlp.gate."),
        (r"\.input_linear\.weight$", ".experts.gate_up_proj"),
        (r"\.output_linear\.weight$", ".experts.down_proj"),
    )

    def build_mlp(self, name: str, index: int) -> Block:
        return SparseMoE(self.context, name, index)


class Granite4MLP:
    def __init__(self, context: BuildContext, name: str, index: int) -> None:
        layer = context.model.layers[index]
        self.shared_mlp = GatedMLP(context, f"{name}.shared", layer.intermediate_size)
        self.experts = SparseMoE(context, name, index).experts if layer.moe else None

    def __call__(self, normalized: Normalized, batch: ForwardBatch) -> Tensor:
        if self.experts is None:
            return self.shared_mlp(normalized)
        x = normalized.tensor()
        return self.experts(x, batch).add_(self.shared_mlp(x))


class Granite4(GraniteMoe):
    renames = (
        (r"\.shared_mlp\.input_linear\.", ".mlp.shared.gate_up_proj."),
        (r"\.shared_mlp\.output_linear\.", ".mlp.shared.down_proj."),
        *GraniteMoe.renames,
    )

    def build_mlp(self, name: str, index: int) -> Block:
        return Granite4MLP(self.context, name, index)
