"""The frame of GLM-5.3-Flash and DeepSeek-V4: each block reads a mix of several residual streams, and writes to all."""

from typing import ClassVar

from torch import Tensor

from dist_engine.layers.context import BuildContext
from dist_engine.layers.forward_batch import ForwardBatch
from dist_engine.layers.norm import RMSNorm
from dist_engine.layers.residual import ResidualStream
from dist_engine.layers.streams import HyperConnection, ResidualStreams
from dist_engine.models.base import Layer, Renames
from dist_engine.models.deepseek import Deepseek
from dist_engine.models.llama import Block


class HyperConnectedLayer:
    def __init__(self, context: BuildContext, name: str, self_attn: Block, mlp: Block) -> None:
        self.attn_hc = HyperConnection(context, f"{name}.hc_attn")
        self.input_layernorm = RMSNorm(context, f"{name}.input_layernorm")
        self.self_attn = self_attn
        self.ffn_hc = HyperConnection(context, f"{name}.hc_ffn")
        self.post_attention_layernorm = RMSNorm(context, f"{name}.post_attention_layernorm")
        self.mlp = mlp

    def __call__(self, streams: ResidualStreams, batch: ForwardBatch) -> None:
        streams.write(self.self_attn(streams.read(self.attn_hc, self.input_layernorm), batch), batch.query_rows)
        streams.write(self.mlp(streams.read(self.ffn_hc, self.post_attention_layernorm), batch))


class HyperConnected(Deepseek):
    # From transformers' names to the published ones.
    renames: ClassVar[Renames] = ((r"\.(attn|ffn)_hc\.", r".hc_\1_"),)

    def build_layer(self, name: str, index: int) -> Layer:
        self_attn = self.build_attention(f"{name}.self_attn", index)
        return HyperConnectedLayer(self.context, name, self_attn, self.build_mlp(f"{name}.mlp", index))

    def embed(self, token_ids: Tensor) -> ResidualStream:
        return self.stream(self.embed_tokens(token_ids).repeat(1, self.context.model.num_streams))

    def stream(self, hidden: Tensor) -> ResidualStreams:
        return ResidualStreams(self.context, hidden)
