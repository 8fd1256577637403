"""For `--deterministic`: proves the engine's own kernel for the delta net's recurrent form."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_engine.attention.checker.diagnoses import TOLERANCES
from dist_engine.attention.checker.invariance import NOT_DETERMINISTIC
from dist_engine.attention.checker.requirements import RECURRENCE, StateUse
from dist_engine.attention.checker.verdict import Verdict
from dist_engine.attention.recurrent import invariant_state_batch, state_batch
from dist_engine.buffers import Buffers
from dist_engine.errors import quote
from dist_engine.kernels import registry as kernels
from dist_engine.kernels.delta_net import DeltaNetWeights, gated_delta_net
from dist_engine.kernels.proof import relative_error
from dist_engine.kernels.states import StateCache


class _StateStep(NamedTuple):
    """One step of a request, with the cache entries from which it reads its state and to which it writes it."""

    tokens: int
    source: int
    target: int


_STEPS = [
    _StateStep(tokens=9, source=0, target=1),
    *[_StateStep(tokens=1, source=1, target=1)] * 5,  # decodes that leave updates pending
    _StateStep(tokens=2, source=1, target=2),  # which leaves a snapshot
    _StateStep(tokens=1, source=2, target=2),
    _StateStep(tokens=13, source=2, target=2),
    _StateStep(tokens=1, source=2, target=1),
]
_TOKENS = sum(step.tokens for step in _STEPS)
_CACHE_ENTRIES = 3


@torch.inference_mode()
def prove_recurrence(use: StateUse, device: torch.device, verdict: Verdict) -> None:
    try:
        wrong = _difference(use, device)
    except Exception as error:
        wrong = f"It raised {quote(error)}"
    if wrong:
        verdict.fail(RECURRENCE, f"{wrong}\nThis is dist-engine's own kernel, whatever the backend.", NOT_DETERMINISTIC)
    verdict.meet(RECURRENCE)


def _difference(use: StateUse, device: torch.device) -> str | None:
    """What is wrong, unless one prefill is near the reference and `_STEPS` give its bits. It uses one key head."""
    spec = use.spec
    random = torch.Generator().manual_seed(0)
    value_heads = spec.value_heads // spec.key_heads

    def randn(*shape: int) -> Tensor:
        return torch.randn(shape, generator=random).to(device)

    def new_cache() -> StateCache:
        tensors = []
        for shape, dtype in zip(spec.head_shapes, (torch.float32, torch.float32, use.dtype), strict=True):
            tensors.append(torch.zeros(_CACHE_ENTRIES, value_heads, *shape, dtype=dtype, device=device))
        return StateCache(*tensors)

    conv_channels = 2 * spec.key_dim + value_heads * spec.value_dim
    qkvz_width = conv_channels + value_heads * spec.value_dim
    conv = (randn(conv_channels, 1, spec.conv_taps) / 2).to(use.dtype)
    projected = randn(_TOKENS, qkvz_width + 8 * value_heads).to(use.dtype)  # betas and decays, with padding
    qkvz, ba = projected.tensor_split([qkvz_width], dim=1)
    weights = DeltaNetWeights(
        conv=conv,
        a_log=randn(value_heads) - 2,
        dt_bias=randn(value_heads),
        norm=randn(spec.value_dim),
        eps=1e-6,
        key_heads=1,
        group=value_heads,
        offset=0,
    )

    def run(steps: list[_StateStep]) -> Tensor:
        cache = new_cache()
        counts = [step.tokens for step in steps]
        outputs = []
        for step, step_qkvz, step_ba in zip(steps, qkvz.split(counts), ba.split(counts), strict=True):
            entries = np.array([[step.source, step.target]])
            batch = invariant_state_batch(np.array([step.tokens]), entries, Buffers(device))
            outputs.append(kernels.recurrent_delta_net(step_qkvz, step_ba, weights, cache, batch))
        return torch.cat(outputs).float()

    whole = run([_StateStep(tokens=_TOKENS, source=0, target=0)])
    prefill = state_batch(np.array([_TOKENS]), np.zeros((1, 2), int), Buffers(device))
    error = relative_error(whole, gated_delta_net(qkvz, ba, weights, new_cache(), prefill))
    if not error <= TOLERANCES[use.dtype]:  # negated, so that NaN fails too
        return f"The output's relative error is {error:.3g}, where {TOLERANCES[use.dtype]:g} is allowed."
    differing = int((run(_STEPS) != whole).sum())
    if differing:
        return f"{differing} of {whole.numel()} values have other bits in decodes and chunks than in one prefill."
    return None
