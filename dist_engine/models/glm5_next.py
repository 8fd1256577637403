"""GLM-5.3-Flash: KDA in three layers of four, and in the fourth GLM-5's sparse MLA with no RoPE and pooled keys.

Each block reads a mix of several residual streams, and writes to them all. The experts are DeepSeek-V3's.
"""

from typing import ClassVar

from torch import Tensor

from dist_engine.layers.context import BuildContext
from dist_engine.layers.forward_batch import ForwardBatch
from dist_engine.layers.norm import RMSNorm
from dist_engine.layers.recurrent.kda import KimiDeltaAttention
from dist_engine.layers.streams import HyperConnection, ResidualStreams
from dist_engine.models.base import Layer, Renames
from dist_engine.models.deepseek import Deepseek
from dist_engine.models.llama import Block


class Glm5NextLayer:
    def __init__(self, context: BuildContext, name: str, self_attn: Block, mlp: Block) -> None:
        self.attn_hc = HyperConnection(context, f"{name}.hc_attn")
        self.input_layernorm = RMSNorm(context, f"{name}.input_layernorm")
        self.self_attn = self_attn
        self.ffn_hc = HyperConnection(context, f"{name}.hc_ffn")
        self.post_attention_layernorm = RMSNorm(context, f"{name}.post_attention_layernorm")
        self.mlp = mlp

    def __call__(self, streams: ResidualStreams, batch: ForwardBatch) -> None:
        mixing = self.attn_hc(streams)
        streams.write(mixing, self.self_attn(streams.read(mixing, self.input_layernorm), batch), batch.query_rows)
        mixing = self.ffn_hc(streams)
        streams.write(mixing, self.mlp(streams.read(mixing, self.post_attention_layernorm), batch))


class Glm5Next(Deepseek):
    # From transformers' names to the published ones.
    renames: ClassVar[Renames] = ((r"\.forget_gate\.", "."), (r"\.(attn|ffn)_hc\.", r".hc_\1_"))

    def build_layer(self, name: str, index: int) -> Layer:
        self_attn = self.build_attention(f"{name}.self_attn", index)
        return Glm5NextLayer(self.context, name, self_attn, self.build_mlp(f"{name}.mlp", index))

    def build_attention(self, name: str, index: int) -> Block:
        if self.context.model.layers[index].recurrence:
            return KimiDeltaAttention(self.context, name, index)
        return super().build_attention(name, index)

    def embed(self, token_ids: Tensor) -> ResidualStreams:
        return self.stream(self.embed_tokens(token_ids).repeat(1, self.context.model.num_streams))

    def stream(self, hidden: Tensor) -> ResidualStreams:
        return ResidualStreams(hidden, self.context.groups.tp, self.context.model.num_streams)
