"""Qwen3.8-Flash-Next: Qwen3.5's delta net and experts, and its gated attention over the keys that an indexer selects.

Each block reads several residual streams through gates, which take the place of its norm. Some layers begin by adding
an embedding of the n-grams that end at each token.
"""

from collections.abc import Callable

from torch import Tensor

from dist_engine.layers.context import BuildContext
from dist_engine.layers.forward_batch import ForwardBatch
from dist_engine.layers.gated_streams import GatedConnection, GatedStreams
from dist_engine.layers.indexer import MeanPoolIndexer
from dist_engine.layers.ngrams import NgramEmbedding
from dist_engine.layers.recurrent.delta_net import GatedDeltaNet
from dist_engine.layers.residual import ResidualStream
from dist_engine.models.base import Layer
from dist_engine.models.qwen3_5 import GatedAttention, Qwen35

_MIXER = "model.hyper_connection_mixer"
_Block = Callable[[Tensor, ForwardBatch], Tensor]


class SparseGatedAttention:
    def __init__(self, context: BuildContext, name: str, index: int) -> None:
        self.indexer = MeanPoolIndexer(context, f"{name}.indexer", index)
        self.attention = GatedAttention(context, name, index)

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        return self.attention(x, batch, top_k_indices=self.indexer(x, batch))


class Qwen4ExpLayer:
    def __init__(self, context: BuildContext, name: str, index: int, self_attn: _Block, mlp: _Block) -> None:
        self.ple = NgramEmbedding(context, f"{name}.ple", index) if context.model.layers[index].ngrams else None
        self.attn_connection = GatedConnection(context, f"{name}.attn_hyper_connection")
        self.self_attn = self_attn
        self.mlp_connection = GatedConnection(context, f"{name}.mlp_hyper_connection")
        self.mlp = mlp

    def __call__(self, streams: GatedStreams, batch: ForwardBatch) -> None:
        if self.ple:
            streams.replace(self.ple(streams.hidden, batch))
        streams.add(self.self_attn(streams.read(self.attn_connection), batch), batch.query_rows)
        streams.add(self.mlp(streams.read(self.mlp_connection), batch))


class Qwen4Exp(Qwen35):
    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        if not context.has_last_layer:
            context.weights.skipped_prefixes += (f"{_MIXER}.",)

    def build_layer(self, name: str, index: int) -> Layer:
        context = self.context
        self_attn: _Block
        if context.model.layers[index].recurrence:
            self_attn = GatedDeltaNet(context, f"{name}.linear_attn", index, self.projections)
        else:
            self_attn = SparseGatedAttention(context, f"{name}.self_attn", index)
        return Qwen4ExpLayer(context, name, index, self_attn, self.build_experts(f"{name}.mlp", index))

    def build_output(self) -> None:
        self.mixer = GatedConnection(self.context, _MIXER, writes=False)

    def embed(self, token_ids: Tensor) -> ResidualStream:
        return self.stream(self.embed_tokens(token_ids).repeat(1, self.context.model.num_streams))

    def stream(self, hidden: Tensor) -> GatedStreams:
        return GatedStreams(hidden, self.context.groups.tp)

    def output(self, stream: ResidualStream) -> Tensor:
        assert isinstance(stream, GatedStreams)
        return stream.read(self.mixer)
