"""Several residual streams that a block reads through low-rank gates, and writes with one weight for each stream.

normalized = RMSNorm of each stream
gates = sigmoid(up(silu(down(normalized) / streams)))
the block's input = the streams' mean of gates * normalized
write weights = 2 * sigmoid(write(normalized) / streams)
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_engine.kernels.norm import rms_norm


class StreamGates(NamedTuple):
    """The weights of one block's connection to the streams."""

    norm: Tensor  # float32 [streams, hidden]
    down: Tensor  # [rank | a row for each stream's write weight | padding, streams * hidden]
    up: Tensor  # [streams * hidden, rank]
    eps: float


class StreamsRead(NamedTuple):
    streams: Tensor  # [tokens, streams * hidden], with the previous block's output added
    block_input: Tensor  # [tokens, hidden]
    write_weights: Tensor  # float32 [tokens, streams]: of this block's output


def add_to_streams(streams: Tensor, update: Tensor, write_weights: Tensor) -> Tensor:
    """Return the streams in float32, each with its share of `update` [tokens, hidden]."""
    by_stream = streams.unflatten(1, (write_weights.shape[1], -1))
    return torch.addcmul(by_stream, write_weights.unsqueeze(2), update.unsqueeze(1)).flatten(1)


def read_gated_streams(
    streams: Tensor, update: Tensor | None, write_weights: Tensor | None, gates: StreamGates
) -> StreamsRead:
    """Add the previous block's output, if there is one, and read the next block's input."""
    num_streams, hidden = gates.norm.shape
    rank = gates.up.shape[1]
    dtype = streams.dtype
    if update is not None and write_weights is not None:
        streams = add_to_streams(streams, update, write_weights)
    normalized = rms_norm(streams.unflatten(1, (num_streams, hidden)), gates.norm, gates.eps).to(dtype)
    projected = F.linear(normalized.flatten(1), gates.down).float() / num_streams
    gate_logits = F.linear(F.silu(projected[:, :rank]).to(dtype), gates.up)
    gated = gate_logits.float().sigmoid().view(normalized.shape) * normalized
    write_logits = projected[:, rank : rank + num_streams]
    return StreamsRead(streams.to(dtype), gated.mean(dim=1).to(dtype), 2 * write_logits.sigmoid())
