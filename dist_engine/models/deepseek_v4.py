"""DeepSeek-V4: attention over a short window and over pooled entries, between several residual streams.

Every layer has experts. The first few choose them by the token's id.
"""

from typing import ClassVar

from torch import Tensor

from dist_engine.layers.compressed_attention import CompressedAttention
from dist_engine.layers.context import BuildContext
from dist_engine.layers.forward_batch import ForwardBatch
from dist_engine.layers.grouped_output import GroupedOutputProjection
from dist_engine.layers.linear import MergedLinear, Shard
from dist_engine.layers.norm import RMSNorm
from dist_engine.layers.residual import Input, Normalized, ResidualStream, norm_of
from dist_engine.layers.streams import HyperConnection, ResidualStreams
from dist_engine.models.base import Renames
from dist_engine.models.hyper_connected import HyperConnected
from dist_engine.models.llama import Block
from dist_engine.parallel.layout import scale


class DeepseekV4Attention:
    """The queries, and any indexer's, come from one low-rank projection."""

    def __init__(self, context: BuildContext, name: str, index: int) -> None:
        layer = context.model.layers[index]
        attention = layer.attention
        assert attention.compressed is not None
        q_lora_rank = attention.compressed.q_lora_rank
        self._head_dim = attention.head_dim
        self._indexer = layer.indexer
        q_a_proj = Shard(f"{name}.q_a_proj", q_lora_rank)
        kv_proj = Shard(f"{name}.kv_proj", attention.head_dim)
        self.qkv_a_proj = MergedLinear(context, context.model.hidden_size, [q_a_proj], [kv_proj])
        self.q_a_norm = RMSNorm(context, f"{name}.q_a_norm", q_lora_rank)
        own_rows = scale(context.shapes(index).own.query, attention.head_dim)
        queries = [[Shard(f"{name}.q_b_proj", attention.num_heads * attention.head_dim, own_rows)]]
        if layer.indexer:
            indexer_width = layer.indexer.num_heads * layer.indexer.head_dim
            queries.append([Shard(f"{name}.compressor.indexer.q_b_proj", indexer_width)])
        self.q_b_proj = MergedLinear(context, q_lora_rank, *queries)
        self.attention = CompressedAttention(context, name, index)
        self.o_proj = GroupedOutputProjection(context, name, index)

    def __call__(self, normalized: Normalized, batch: ForwardBatch) -> Tensor:
        x: Input = normalized
        if self.attention.compressor and len(batch.positions) > 1:  # one token's GEMVs each normalise at no cost
            x = self.qkv_a_proj.normalize(normalized)
        compressed_q, kv = self.qkv_a_proj(x)
        queries = self.q_b_proj(norm_of(compressed_q, self.q_a_norm))
        q = queries[0].unflatten(1, (-1, self._head_dim))
        indexer_q = queries[1].unflatten(1, (-1, self._indexer.head_dim)) if self._indexer else None
        heads = self.attention(x, q, kv, indexer_q, batch)
        return self.o_proj(heads) if batch.has_queries else heads


class DeepseekV4(HyperConnected):
    # To transformers' names, but for those of the hyper-connections.
    renames: ClassVar[Renames] = (
        *HyperConnected.renames,
        (r"^(model\.)?embed\.", "model.embed_tokens."),
        (r"^(model\.)?head\.", "lm_head."),
        (r"^(model\.)?hc_head(_|\.hc_)", "model.hc_head_"),
        (r"\.attn\.", ".self_attn."),
        (r"\.ffn\.", ".mlp."),
        (r"\.attn_norm\.", ".input_layernorm."),
        (r"\.ffn_norm\.", ".post_attention_layernorm."),
        (r"\.self_attn\.indexer\.(compressor\.)?", ".self_attn.compressor.indexer."),
        (r"\.indexer\.weights_proj\.", ".indexer.scorer.weights_proj."),
        (r"\.(self_attn|compressor|indexer)\.norm\.", r".\1.kv_norm."),
        (r"\.q_norm\.", ".q_a_norm."),
        (r"\.w(q_a|q_b|kv|gate|o_a|o_b)\.", r".\1_proj."),
        (r"\.w1\.", ".gate_proj."),
        (r"\.w2\.", ".down_proj."),
        (r"\.w3\.", ".up_proj."),
        (r"\.ape$", ".position_bias"),
        (r"\.attn_sink$", ".sinks"),
        (r"\.gate\.bias$", ".gate.e_score_correction_bias"),
        (r"\.scale$", ".weight_scale"),
    )

    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        if not context.has_last_layer:
            context.weights.skipped_prefixes += ("model.hc_head_",)

    def build_attention(self, name: str, index: int) -> Block:
        return DeepseekV4Attention(self.context, name, index)

    def build_output(self) -> None:
        super().build_output()
        self.hc_head = HyperConnection(self.context, "model.hc_head", only_reads=True)

    def output(self, stream: ResidualStream) -> Tensor:
        assert isinstance(stream, ResidualStreams)
        return stream.read(self.hc_head, self.norm).tensor()
