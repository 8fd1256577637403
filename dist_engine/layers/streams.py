"""Several residual streams, and the manifold-constrained hyper-connections (mHC) that mix them."""

import torch
from torch import Tensor

from dist_engine.kernels import registry
from dist_engine.kernels.streams import Connected, Connection, StreamUpdate
from dist_engine.layers.context import BuildContext
from dist_engine.layers.residual import Norm, Normalized, ResidualStream, norm_of
from dist_engine.layers.source import Slice


class HyperConnection:
    """One projection of all streams says how a block reads them, how they mix, and how the block writes to them."""

    def __init__(self, context: BuildContext, name: str, only_reads: bool = False) -> None:
        spec = context.model.streams
        assert spec is not None
        weights = context.weights
        widths = [spec.count] if only_reads else [spec.count, spec.count, spec.count**2]
        shape = (sum(widths), context.model.residual_size)
        self._connection = Connection(
            projection=weights.tensor(Slice(f"{name}_fn", shape), dtype=torch.float32),
            bias=weights.vector(f"{name}_base", sum(widths), torch.float32),
            scales=weights.vector(f"{name}_scale", len(widths), torch.float32),
            spec=spec,
            norm_eps=context.model.norm_eps,
        )
        self._connect = context.kernels.proven(registry.connect_streams)

    def __call__(self, streams: Tensor, update: StreamUpdate | None = None) -> Connected:
        return self._connect(streams, update, self._connection)


class ResidualStreams(ResidualStream):
    """The hidden states are [tokens, streams * hidden]. A block's output joins them when the next block reads."""

    def __init__(self, context: BuildContext, hidden: Tensor) -> None:
        super().__init__(hidden, context.groups.tp)
        self._count = context.model.num_streams
        self._write_streams = context.kernels.proven(registry.write_streams)
        self._mixing: Tensor | None = None  # of the block that has read last
        self._update: StreamUpdate | None = None

    @property
    def hidden(self) -> Tensor:
        if self._update is not None:
            self._residual = self._write_streams(self._residual, self._update)
            self._update = None
        return self._residual

    def read(self, connection: HyperConnection, norm: Norm) -> Normalized:
        """Return a block's input."""
        self._residual, block_input, self._mixing = connection(self._residual, self._update)
        self._update = None
        return norm_of(block_input, norm)

    def write(self, partial: Tensor, rows: Tensor | None = None) -> None:
        """Add that block's output, given as this TP rank's partial sum. `rows` are as for `add`."""
        mixing = self._mixing
        assert mixing is not None
        if rows is not None:
            self._residual = self._residual.index_select(0, rows)
            mixing = mixing.index_select(0, rows)
        self._update = StreamUpdate(self._tp.all_reduce(partial), mixing)

    def normalized(self, norm: Norm) -> Normalized:
        """Return the norm of the streams' mean."""
        return norm_of(self.hidden.unflatten(1, (self._count, -1)).mean(dim=1), norm)
