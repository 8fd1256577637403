"""Several residual streams, and the manifold-constrained hyper-connections (mHC) that mix them."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_engine.kernels import registry
from dist_engine.layers.context import BuildContext
from dist_engine.layers.residual import Norm, Normalized, ResidualStream, norm_of
from dist_engine.layers.source import Slice
from dist_engine.parallel.groups import Group


class Mixing(NamedTuple):
    """How one block is connected to the streams, in float32."""

    read: Tensor  # [tokens, streams]: each stream's weight in the block's input
    write: Tensor  # [tokens, streams]: the weight of the block's output in each stream
    residual: Tensor  # [tokens, from stream, to stream]


class ResidualStreams(ResidualStream):
    """The hidden states are [tokens, streams * hidden]. A family's own connections give each block's `Mixing`."""

    def __init__(self, hidden: Tensor, tp: Group, count: int) -> None:
        super().__init__(hidden, tp)
        self._count = count

    def read(self, mixing: Mixing, norm: Norm) -> Normalized:
        """Return a block's input."""
        weighted = mixing.read.unsqueeze(2) * self._by_stream()
        return norm_of(weighted.sum(dim=1).to(self._residual.dtype), norm)

    def write(self, mixing: Mixing, partial: Tensor, rows: Tensor | None = None) -> None:
        """Mix the streams, and add a block's output, given as this TP rank's partial sum. `rows` are as for `add`."""
        streams = torch.bmm(mixing.residual.mT, self._by_stream().float())
        write_weights = mixing.write
        if rows is not None:
            streams = streams.index_select(0, rows)
            write_weights = write_weights.index_select(0, rows)
        streams.addcmul_(write_weights.unsqueeze(2), self._tp.all_reduce(partial).unsqueeze(1))
        self._residual = streams.flatten(1).to(self._residual.dtype)

    def normalized(self, norm: Norm) -> Normalized:
        """Return the norm of the streams' mean, which the output head reads."""
        return norm_of(self._by_stream().mean(dim=1), norm)

    def _by_stream(self) -> Tensor:
        return self._residual.unflatten(1, (self._count, -1))


class HyperConnection:
    """One projection of all streams gives the logits of a `Mixing`, whose residual matrix is then balanced."""

    def __init__(self, context: BuildContext, name: str) -> None:
        spec = context.model.streams
        assert spec is not None
        weights = context.weights
        self._spec = spec
        self._widths = [spec.count, spec.count, spec.count**2]
        shape = (sum(self._widths), spec.count * context.model.hidden_size)
        self.projection = weights.tensor(Slice(f"{name}_fn", shape), dtype=torch.float32)
        self.bias = weights.vector(f"{name}_base", sum(self._widths), torch.float32)
        self.scales = weights.vector(f"{name}_scale", len(self._widths), torch.float32)
        self._norm_eps = context.model.norm_eps
        self._sinkhorn = context.kernels.proven(registry.sinkhorn)

    def __call__(self, streams: ResidualStreams) -> Mixing:
        spec = self._spec
        hidden = streams.hidden.float()
        projected = F.linear(F.rms_norm(hidden, hidden.shape[1:], eps=self._norm_eps), self.projection)
        parts = zip(self.bias.split(self._widths), projected.split(self._widths, dim=1), self.scales, strict=True)
        read, write, residual = (torch.addcmul(bias, logits, scale) for bias, logits, scale in parts)
        return Mixing(
            read=read.sigmoid() + spec.eps,
            write=2 * write.sigmoid(),
            residual=self._sinkhorn(
                residual.unflatten(1, (spec.count, spec.count)), spec.sinkhorn_iterations, spec.eps
            ),
        )
