"""Proves Mamba-2's kernels on a GPU, at the rank's sizes. If they fail, the reference serves, with no CUDA graphs."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_engine.attention.recurrent import state_batch
from dist_engine.buffers import Buffers
from dist_engine.config.engine import EngineConfig
from dist_engine.config.model import RecurrenceSpec
from dist_engine.kernels import registry as kernels
from dist_engine.kernels.choices import rank_choices
from dist_engine.kernels.mamba2 import Mamba2Weights
from dist_engine.kernels.proof import Proof
from dist_engine.kernels.states import LayerStates, StateCache
from dist_engine.layers.recurrent.base import ROW_ALIGNMENT, LocalHeads
from dist_engine.parallel.groups import Groups
from dist_engine.parallel.layout import ParallelRank
from dist_engine.worker.kernel_proofs import has_failed_on_any_rank

_TOLERANCE = 0.05  # of any one token's output
_CACHE_ENTRIES = 4


class _Request(NamedTuple):
    tokens: int
    source: int
    target: int
    verifies: bool = False  # its last token is then rejected


def prove_mamba2(config: EngineConfig, groups: Groups, device: torch.device) -> list[str]:
    """Return the lines for the start-up log."""
    spec = config.model.mamba2
    if spec is None or config.device == "cpu":
        return []
    failures: list[str] = []
    heads = LocalHeads.of(spec, ParallelRank.of(config, groups.tp.rank))
    mamba2_proof(spec, heads, getattr(torch, config.dtype), device, failures.append).check()
    if not has_failed_on_any_rank(bool(failures), groups, device):
        return []
    rank_choices().has_mamba2_failed = True
    return [f"Mamba-2 runs in torch, with no CUDA graphs, which is much slower. {failure}" for failure in failures]


def mamba2_proof(
    spec: RecurrenceSpec, heads: LocalHeads, dtype: torch.dtype, device: torch.device, fallback: Callable[[str], None]
) -> Proof:
    run = partial(_run_steps, spec, heads, dtype, device)
    return Proof(
        name="The Mamba-2 kernels' result",
        run=lambda: run(kernels.mamba2_scan.on_gpu, kernels.reject_drafts.on_gpu),
        reference=lambda: run(kernels.mamba2_scan.reference, kernels.reject_drafts.reference),
        tolerance=_TOLERANCE,
        measure=_worst_token_error,
        fallback=fallback,
    )


def _worst_token_error(seen: Tensor, wanted: Tensor) -> float:
    return float(((seen - wanted).norm(dim=1) / wanted.norm(dim=1)).max())


def _steps(draft_tokens: int) -> list[list[_Request]]:
    """Prefills of several chunks, decodes that fill the log of updates, snapshots, and verifications."""
    steps = [[_Request(70, 0, 1), _Request(1, 0, 2)]]
    steps += [[_Request(1, 1, 1)]] * 4
    steps += [[_Request(1, 1, 3), _Request(2, 2, 2)]]
    if draft_tokens:
        steps += [[_Request(1 + draft_tokens, 3, 3, verifies=True)]] * 3
    return [*steps, [_Request(3, 3, 1), _Request(1, 2, 2)], [_Request(1, 1, 1)]]


def _run_steps(
    spec: RecurrenceSpec,
    heads: LocalHeads,
    dtype: torch.dtype,
    device: torch.device,
    scan: Callable[..., Tensor],
    reject_drafts: Callable[..., None],
) -> Tensor:
    """Return the outputs of all tokens of `_steps`, on random inputs that are the same at every call."""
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
    parts = zip(spec.head_shapes, (torch.float32, torch.float32, dtype), strict=True)
    tensors = [torch.zeros(_CACHE_ENTRIES, num_heads, *shape, dtype=kind, device=device) for shape, kind in parts]
    cache = StateCache(*tensors)

    outputs = []
    for step in _steps(spec.draft_tokens):
        requests = np.array(step)
        verifying = requests[:, 3].astype(bool)
        batch = state_batch(requests[:, 0], requests[:, 1:3], Buffers(device), verifying)
        x, dt = randn(int(requests[:, 0].sum()), sum(widths)).to(dtype).split(widths, dim=1)
        outputs.append(scan(x, dt, weights, cache, batch))
        rejections = [(request.target, 1) for request in step if request.verifies]
        if rejections:
            reject_drafts(torch.tensor(rejections, dtype=torch.int32, device=device), LayerStates.of([cache]))
    return torch.cat(outputs).float()
