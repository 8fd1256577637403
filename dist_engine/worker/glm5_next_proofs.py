"""The trial of the kernels of KDA, at the rank's sizes."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from dist_engine.config.engine import EngineConfig
from dist_engine.config.model import RecurrenceSpec
from dist_engine.kernels import registry as kernels
from dist_engine.kernels.choices import rank_choices
from dist_engine.kernels.kda import KdaWeights
from dist_engine.kernels.proof import Proof
from dist_engine.kernels.states import StateBatch, StateCache
from dist_engine.layers.recurrent.base import LocalHeads
from dist_engine.parallel.layout import ParallelRank
from dist_engine.worker.fallbacks import Trial
from dist_engine.worker.state_trial import recurrence_proof, run_steps


def kda_trials(config: EngineConfig, rank: ParallelRank, device: torch.device) -> Iterator[Trial]:
    spec = config.model.recurrence
    if spec is None or spec.kind != "kda":
        return
    num_heads = len(LocalHeads.of(spec, rank).value)
    dtype = getattr(torch, config.dtype)
    yield Trial(
        kernels=[kernels.chunked_kda],
        proofs=[kda_proof(kernels.chunked_kda, spec, num_heads, dtype, device)],
        if_failed="KDA prefills token by token, which is slower.",
        fallback_fits_in_graphs=True,
    )
    if kernels.chunked_kda.triton in rank_choices().failed_kernels:  # that trial has run by now
        yield Trial(
            kernels=[kernels.kda],
            proofs=[kda_proof(kernels.kda, spec, num_heads, dtype, device)],
            if_failed="KDA runs in torch, with no CUDA graphs, which is much slower.",
            fallback_fits_in_graphs=False,
        )


def kda_proof(
    kernel: kernels.Kernel[..., Tensor], spec: RecurrenceSpec, num_heads: int, dtype: torch.dtype, device: torch.device
) -> Proof:
    run = partial(_run_kda, spec, num_heads, dtype, device)
    return recurrence_proof("The KDA kernels' result", kernel, run)


def _run_kda(
    spec: RecurrenceSpec,
    num_heads: int,
    dtype: torch.dtype,
    device: torch.device,
    kda: Callable[..., Tensor],
    reject_drafts: Callable[..., None],
) -> Tensor:
    """Return the outputs of the trial's tokens, on random inputs that are the same at every call."""
    assert spec.min_log_decay is not None
    random = torch.Generator().manual_seed(0)

    def randn(*shape: int) -> Tensor:
        return torch.randn(shape, generator=random).to(device)

    width = num_heads * spec.key_dim
    weights = KdaWeights(
        conv=randn(3 * width, 1, spec.conv_taps) / 2,
        a_log=randn(num_heads) / 4,
        dt_bias=randn(width) - 4,  # slow decays, or a wrong state would soon be forgotten
        norm=randn(spec.value_dim),
        eps=1e-5,
        min_log_decay=spec.min_log_decay,
        key_heads=num_heads,
    )
    projected_widths = [3 * width, 2 * spec.key_dim, num_heads]  # as the layer's, so that its kernels are proven

    def advance(num_tokens: int, cache: StateCache, batch: StateBatch) -> Tensor:
        x, _, b = randn(num_tokens, sum(projected_widths)).to(dtype).split(projected_widths, dim=1)
        forget = randn(num_tokens, width).to(dtype)
        gates = randn(num_tokens, width).to(dtype)
        return kda(x, b, forget, gates, weights, cache, batch)

    return run_steps(spec, num_heads, dtype, device, advance, reject_drafts)
