"""The gated delta net. A step's decodes, verifications and prefills each have their own kernels."""

from torch import Tensor

from dist_engine.kernels.delta_net import DeltaNetWeights
from dist_engine.kernels.states import StateBatch, StateCache
from dist_engine.kernels.triton.recurrences.delta_net_decode import decode
from dist_engine.kernels.triton.recurrences.delta_net_drafts import verify
from dist_engine.kernels.triton.recurrences.delta_net_prefill import prefill
from dist_engine.kernels.triton.recurrences.states import layout_of


def gated_delta_net(x: Tensor, ba: Tensor, weights: DeltaNetWeights, cache: StateCache, batch: StateBatch) -> Tensor:
    layout = layout_of(x, ba, weights, cache)
    out = x.new_empty(len(x), layout.heads * layout.value_dim)
    if len(batch.decodes):
        decode(x, ba, out, weights, cache, batch, layout)
    if len(batch.verifications):
        verify(x, ba, out, weights, cache, batch, layout)
    if len(batch.chunks):
        prefill(x, ba, out, weights, cache, batch, layout)
    return out
