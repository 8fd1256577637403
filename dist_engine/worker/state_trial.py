"""The steps through which start-up takes a recurrence's kernels, and their reference."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_engine.attention.recurrent import state_batch
from dist_engine.buffers import Buffers
from dist_engine.config.model import RecurrenceSpec
from dist_engine.kernels import registry as kernels
from dist_engine.kernels.proof import Proof
from dist_engine.kernels.states import LayerStates, StateBatch, StateCache

_TOLERANCE = 0.05  # of any one token's output
_CACHE_ENTRIES = 4


class _Request(NamedTuple):
    tokens: int
    source: int
    target: int
    verifies: bool = False  # its last token is then rejected


def recurrence_proof(name: str, kernel: kernels.Kernel[..., Tensor], run: Callable[..., Tensor]) -> Proof:
    """Return the proof of `kernel` against its reference.

    `run` takes an implementation of the recurrence and one of rejecting drafts, and returns the trial's outputs.
    """
    return Proof(
        name=name,
        run=lambda: run(kernel.on_gpu, kernels.reject_drafts.on_gpu),
        reference=lambda: run(kernel.reference, kernels.reject_drafts.reference),
        tolerance=_TOLERANCE,
        measure=_worst_token_error,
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


def run_steps(
    spec: RecurrenceSpec,
    num_heads: int,
    dtype: torch.dtype,
    device: torch.device,
    advance: Callable[[int, StateCache, StateBatch], Tensor],
    reject_drafts: Callable[..., None],
) -> Tensor:
    """Return the outputs of all tokens of `_steps`. `advance` runs the recurrence on a step of so many tokens."""
    parts = zip(spec.head_shapes, (torch.float32, torch.float32, dtype), strict=True)
    tensors = [torch.zeros(_CACHE_ENTRIES, num_heads, *shape, dtype=kind, device=device) for shape, kind in parts]
    cache = StateCache(*tensors)

    outputs = []
    for step in _steps(spec.draft_tokens):
        requests = np.array(step)
        verifying = requests[:, 3].astype(bool)
        batch = state_batch(requests[:, 0], requests[:, 1:3], Buffers(device), verifying)
        outputs.append(advance(int(requests[:, 0].sum()), cache, batch))
        rejections = [(request.target, 1) for request in step if request.verifies]
        if rejections:
            reject_drafts(torch.tensor(rejections, dtype=torch.int32, device=device), LayerStates.of([cache]))
    return torch.cat(outputs).float()
