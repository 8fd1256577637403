"""Manifold-constrained hyper-connections (mHC), which connect a block to several residual streams.

The streams are [tokens, count * hidden]. One projection of them gives a token's logits, of which the mixing follows:

    | read: count | write: count | residual: count from-streams * count to-streams |
                  | mixing                                                          |
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_engine.config.model import StreamsSpec


class Connection(NamedTuple):
    """Its tensors are float32. One that only reads, as the output head's does, has only the read logits."""

    projection: Tensor  # [logits, count * hidden]
    bias: Tensor  # [logits]
    scales: Tensor  # one for each kind of logit
    spec: StreamsSpec
    norm_eps: float


class StreamUpdate(NamedTuple):
    """A block's output that has not joined the streams yet."""

    output: Tensor  # [tokens, hidden]
    mixing: Tensor  # float32 [tokens, count + count * count]


class Connected(NamedTuple):
    streams: Tensor
    block_input: Tensor  # [tokens, hidden], before the block's norm
    mixing: Tensor  # for the block's output. It has no columns if the connection only reads.


def sinkhorn(logits: Tensor, iterations: int, eps: float) -> Tensor:
    """Return matrices whose rows and columns each sum to about 1. `logits` is float32 [tokens, streams, streams]."""
    matrices = logits.softmax(dim=2) + eps
    matrices = matrices / (matrices.sum(dim=1, keepdim=True) + eps)
    for _ in range(iterations - 1):
        matrices = matrices / (matrices.sum(dim=2, keepdim=True) + eps)
        matrices = matrices / (matrices.sum(dim=1, keepdim=True) + eps)
    return matrices


def write_streams(streams: Tensor, update: StreamUpdate) -> Tensor:
    """Return the streams mixed with each other, and with the output added to each by its weight."""
    by_stream = streams.unflatten(1, (-1, update.output.shape[1])).float()
    count = by_stream.shape[1]
    write_weights, residual = update.mixing.split([count, count * count], dim=1)
    mixed = torch.bmm(residual.unflatten(1, (count, count)).mT, by_stream)
    return mixed.addcmul_(write_weights.unsqueeze(2), update.output.unsqueeze(1)).flatten(1).to(streams.dtype)


def connect_streams(streams: Tensor, update: StreamUpdate | None, connection: Connection) -> Connected:
    """Write any update, and then connect the next block."""
    spec = connection.spec
    count = spec.count
    if update is not None:
        streams = write_streams(streams, update)
    hidden = streams.float()
    projected = F.linear(F.rms_norm(hidden, hidden.shape[1:], eps=connection.norm_eps), connection.projection)

    def logits(kind: int, width: int) -> Tensor:
        columns = slice(kind * count, kind * count + width)
        return torch.addcmul(connection.bias[columns], projected[:, columns], connection.scales[kind])

    read_weights = logits(0, count).sigmoid() + spec.eps
    block_input = (read_weights.unsqueeze(2) * hidden.unflatten(1, (count, -1))).sum(dim=1).to(streams.dtype)
    if len(connection.scales) == 1:
        return Connected(streams, block_input, projected[:, :0])
    write_weights = 2 * logits(1, count).sigmoid()
    residual = sinkhorn(logits(2, count * count).unflatten(1, (count, count)), spec.sinkhorn_iterations, spec.eps)
    return Connected(streams, block_input, torch.cat([write_weights, residual.flatten(1)], dim=1))
