"""Proves the kernels of KDA and of mHC on a GPU, at the rank's sizes. If one fails, its reference serves."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from dist_engine.config.engine import EngineConfig
from dist_engine.config.model import RecurrenceSpec, StreamsSpec
from dist_engine.kernels import registry as kernels
from dist_engine.kernels.choices import rank_choices
from dist_engine.kernels.kda import KdaWeights
from dist_engine.kernels.proof import Proof, relative_error
from dist_engine.kernels.states import StateBatch, StateCache
from dist_engine.layers.recurrent.base import LocalHeads
from dist_engine.parallel.groups import Groups
from dist_engine.parallel.layout import ParallelRank
from dist_engine.worker.kernel_proofs import has_failed_on_any_rank
from dist_engine.worker.state_trial import recurrence_proof, run_steps

_SINKHORN_TOLERANCE = 1e-4


def prove_kda(config: EngineConfig, groups: Groups, device: torch.device) -> list[str]:
    """Return the lines for the start-up log."""
    spec = config.model.kda
    if spec is None or config.device == "cpu":
        return []
    failures: list[str] = []
    heads = LocalHeads.of(spec, ParallelRank.of(config, groups.tp.rank))
    kda_proof(spec, len(heads.value), getattr(torch, config.dtype), device, failures.append).check()
    rank_choices().has_kda_failed = has_failed_on_any_rank(bool(failures), groups, device)
    return [f"KDA runs in torch, with no CUDA graphs, which is much slower. {failure}" for failure in failures]


def prove_sinkhorn(config: EngineConfig, groups: Groups, device: torch.device) -> list[str]:
    """Return the lines for the start-up log."""
    if config.model.streams is None or config.device == "cpu":
        return []
    failures: list[str] = []
    sinkhorn_proof(config.model.streams, device, failures.append).check()
    rank_choices().has_sinkhorn_failed = has_failed_on_any_rank(bool(failures), groups, device)
    return [f"The residual streams' mixing is balanced in torch, which is slower. {failure}" for failure in failures]


def sinkhorn_proof(spec: StreamsSpec, device: torch.device, fallback: Callable[[str], None]) -> Proof:
    logits = 3 * torch.randn(5, spec.count, spec.count, generator=torch.Generator().manual_seed(0)).to(device)
    return Proof(
        name="The Sinkhorn kernel's result",
        run=lambda: kernels.sinkhorn.on_gpu(logits, spec.sinkhorn_iterations, spec.eps),
        reference=lambda: kernels.sinkhorn.reference(logits, spec.sinkhorn_iterations, spec.eps),
        tolerance=_SINKHORN_TOLERANCE,
        measure=relative_error,
        fallback=fallback,
    )


def kda_proof(
    spec: RecurrenceSpec, num_heads: int, dtype: torch.dtype, device: torch.device, fallback: Callable[[str], None]
) -> Proof:
    run = partial(_run_kda, spec, num_heads, dtype, device)
    return recurrence_proof("The KDA kernel's result", kernels.kda, run, fallback)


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
