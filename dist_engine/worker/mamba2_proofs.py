"""The trial of Mamba-2's kernels, at the rank's sizes."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from dist_engine.config.engine import EngineConfig
from dist_engine.config.model import RecurrenceSpec
from dist_engine.kernels import registry as kernels
from dist_engine.kernels.mamba2 import Mamba2Weights
from dist_engine.kernels.proof import Proof
from dist_engine.kernels.states import StateBatch, StateCache
from dist_engine.layers.recurrent.base import ROW_ALIGNMENT, LocalHeads
from dist_engine.parallel.layout import ParallelRank
from dist_engine.worker.fallbacks import Trial
from dist_engine.worker.state_trial import recurrence_proof, run_steps


def mamba2_trials(config: EngineConfig, rank: ParallelRank, device: torch.device) -> Iterator[Trial]:
    spec = config.model.recurrence
    if spec is None or spec.kind != "mamba2":
        return
    yield Trial(
        kernels=[kernels.mamba2_scan],
        proofs=[mamba2_proof(spec, LocalHeads.of(spec, rank), getattr(torch, config.dtype), device)],
        if_failed="Mamba-2 runs in torch, with no CUDA graphs, which is much slower.",
        fallback_fits_in_graphs=False,
    )


def mamba2_proof(spec: RecurrenceSpec, heads: LocalHeads, dtype: torch.dtype, device: torch.device) -> Proof:
    run = partial(_run_scan, spec, heads, dtype, device)
    return recurrence_proof("The Mamba-2 kernels' result", kernels.mamba2_scan, run)


def _run_scan(
    spec: RecurrenceSpec,
    heads: LocalHeads,
    dtype: torch.dtype,
    device: torch.device,
    scan: Callable[..., Tensor],
    reject_drafts: Callable[..., None],
) -> Tensor:
    """Return the outputs of the trial's tokens, on random inputs that are the same at every call."""
    random = torch.Generator().manual_seed(0)

    def randn(*shape: int) -> Tensor:
        return torch.randn(shape, generator=random).to(device)

    num_heads = len(heads.value)
    channels = 2 * len(heads.key) * spec.key_dim + num_heads * spec.value_dim
    widths = [channels + num_heads * spec.value_dim, num_heads + -num_heads % ROW_ALIGNMENT]
    weights = Mamba2Weights(
        conv=(randn(channels, 1, spec.conv_taps) / 2).to(dtype),
        conv_bias=(randn(channels) / 2).to(dtype),
        a_log=randn(num_heads) - 2,
        dt_bias=randn(num_heads) - 2,
        skip=randn(num_heads),
        key_heads=len(heads.key),
        group=heads.group,
        offset=heads.offset,
    )

    def advance(num_tokens: int, cache: StateCache, batch: StateBatch) -> Tensor:
        x, dt = randn(num_tokens, sum(widths)).to(dtype).split(widths, dim=1)
        return scan(x, dt, weights, cache, batch)

    return run_steps(spec, num_heads, dtype, device, advance, reject_drafts)
