"""The trial of the kernels of mHC, at the model's sizes."""

from collections.abc import Iterator

import torch
from torch import Tensor

from dist_engine.config.engine import EngineConfig
from dist_engine.config.model import StreamsSpec
from dist_engine.kernels import registry as kernels
from dist_engine.kernels.proof import Proof, relative_error
from dist_engine.kernels.streams import Connection, StreamUpdate
from dist_engine.parallel.layout import ParallelRank
from dist_engine.worker.fallbacks import Trial

_TOLERANCE = 0.01
_TOKEN_COUNTS = (3, 259)  # which reach both ways of splitting the columns


def stream_trials(config: EngineConfig, rank: ParallelRank, device: torch.device) -> Iterator[Trial]:
    spec = config.model.streams
    if spec is None or spec.gate_rank:
        return
    dtype = getattr(torch, config.dtype)
    yield Trial(
        kernels=[kernels.connect_streams, kernels.write_streams],
        proofs=(stream_proof(spec, config.model.hidden_size, tokens, dtype, device) for tokens in _TOKEN_COUNTS),
        if_failed="The residual streams are mixed in torch, which is much slower.",
        fallback_fits_in_graphs=True,
    )


def stream_proof(spec: StreamsSpec, hidden_size: int, tokens: int, dtype: torch.dtype, device: torch.device) -> Proof:
    """A first block, a second, and then both ways in which a model ends."""
    random = torch.Generator().manual_seed(0)

    def randn(*shape: int) -> Tensor:
        return torch.randn(shape, generator=random).to(device)

    width = spec.count * hidden_size
    num_logits = spec.count * (2 + spec.count)
    block = Connection(randn(num_logits, width) * width**-0.5, randn(num_logits), 1 + randn(3) / 4, spec, 1e-6)
    head = block._replace(projection=block.projection[: spec.count], scales=block.scales[:1])
    streams = 3 * randn(tokens, width).to(dtype)
    output = randn(tokens, hidden_size).to(dtype)

    def run(on_gpu: bool) -> Tensor:
        """Return the results one after the other, each scaled so that they count about alike."""
        connect = kernels.connect_streams.on_gpu if on_gpu else kernels.connect_streams.reference
        write = kernels.write_streams.on_gpu if on_gpu else kernels.write_streams.reference
        first = connect(streams, None, block)
        second = connect(first.streams, StreamUpdate(output, first.mixing), block)
        update = StreamUpdate(output, second.mixing)
        results = [first.block_input, *second, connect(second.streams, update, head).block_input]
        results.append(write(second.streams, update))
        return torch.cat([result.float().flatten() * result.numel() ** -0.5 for result in results])

    return Proof(
        name=f"The streams' mixing for {tokens} tokens",
        run=lambda: run(on_gpu=True),
        reference=lambda: run(on_gpu=False),
        tolerance=_TOLERANCE,
        measure=relative_error,
    )
