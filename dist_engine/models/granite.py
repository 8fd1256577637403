"""Granite MoE: Llama with Mixtral's experts, and multipliers on the embedding, the residual adds and the logits."""

from torch import Tensor

from dist_engine.layers.residual import ResidualStream
from dist_engine.models.llama import Block, Llama
from dist_engine.models.mixtral import SparseMoE


class GraniteMoe(Llama):
    renames = (
        (r"\.block_sparse_moe\.", ".mlp."),
        (r"\.mlp\.router\.(layer\.)?", ".mlp.gate."),
        (r"\.input_linear\.weight$", ".experts.gate_up_proj"),
        (r"\.output_linear\.weight$", ".experts.down_proj"),
    )

    def build_mlp(self, name: str, index: int) -> Block:
        return SparseMoE(self.context, name, index)

    def embed(self, token_ids: Tensor) -> ResidualStream:
        model = self.context.model
        embeddings = self.embed_tokens(token_ids).mul_(model.embedding_scale)
        return ResidualStream(embeddings, self.context.groups.tp, model.residual_scale)

    def head(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden).mul_(self.context.model.logits_scale)
