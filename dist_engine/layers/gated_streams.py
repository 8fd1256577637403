"""Several residual streams that each block reads through low-rank gates. `kernels/gated_streams.py` has the math."""

from torch import Tensor

from dist_engine.kernels import registry
from dist_engine.kernels.gated_streams import StreamGates, add_to_streams
from dist_engine.layers.context import BuildContext
from dist_engine.layers.norm import RMSNorm
from dist_engine.layers.residual import ResidualStream
from dist_engine.layers.source import Slice
from dist_engine.parallel.groups import Group


def stream_norm_weights(context: BuildContext, name: str) -> Tensor:
    """Return float32 [streams, hidden]: 1 + w of a norm that takes each stream on its own."""
    model = context.model
    return RMSNorm(context, name, model.residual_size, offset=1.0).weight.view(model.num_streams, -1)


class GatedConnection:
    """One block's connection to the streams. Every rank holds all of it, unquantized."""

    def __init__(self, context: BuildContext, name: str, writes: bool = True) -> None:
        """The output head only reads, and so has no write weights."""
        model = context.model
        spec = model.streams
        assert spec is not None
        weights = context.weights
        down = [Slice(f"{name}.input_mix_weight_down.weight", (spec.gate_rank, model.residual_size))]
        write = Slice(f"{name}.block_inject_weight.weight", (spec.count, model.residual_size))
        if writes:
            down.append(write)
        else:  # a checkpoint can have them anyway
            weights.elsewhere.add(write.name)
        self.gates = StreamGates(
            norm=stream_norm_weights(context, f"{name}.hc_norm"),
            down=weights.tensor(*down, padded_to=spec.projection_size),
            up=weights.tensor(Slice(f"{name}.input_mix_weight_up.weight", (model.residual_size, spec.gate_rank))),
            eps=model.norm_eps,
        )
        self.kernel = context.kernels.proven(registry.read_gated_streams)


class GatedStreams(ResidualStream):
    """The hidden states are [tokens, streams * hidden]. A block's output joins them at the next `read`."""

    def __init__(self, hidden: Tensor, tp: Group) -> None:
        super().__init__(hidden, tp)
        self._write_weights: Tensor | None = None  # of the block that read last

    @property
    def hidden(self) -> Tensor:
        update = self._take_update()
        if update is not None:
            assert self._write_weights is not None
            self._residual = add_to_streams(self._residual, update, self._write_weights).to(update.dtype)
        return self._residual

    def replace(self, hidden: Tensor) -> None:
        """Go on from new hidden states, which were computed from `hidden`."""
        self._residual = hidden

    def read(self, connection: GatedConnection) -> Tensor:
        """Return a block's input."""
        read = connection.kernel(self._residual, self._take_update(), self._write_weights, connection.gates)
        self._residual = read.streams
        self._write_weights = read.write_weights
        return read.block_input

    def add(self, partial: Tensor, rows: Tensor | None = None) -> None:
        assert self._write_weights is not None
        super().add(partial, rows)
        if rows is not None:
            self._write_weights = self._write_weights.index_select(0, rows)

    def _take_update(self) -> Tensor | None:
        """Return the last block's output, all-reduced, unless it has been added."""
        partial = self._partial
        self._partial = None
        return None if partial is None else self._tp.all_reduce(partial)
