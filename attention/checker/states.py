"""For `--deterministic`: proves the engine's own kernel for the delta net's recurrent form."""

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
from dist_engine.kernels.delta_net import DeltaNetWeights, StateCache, gated_delta_net

# A request's steps as tokens, source and target: decodes that leave updates pending, a snapshot, and short chunks.
_STEPS = [(9, 0, 1), *[(1, 1, 1)] * 5, (2, 1, 2), (1, 2, 2), (13, 2, 2), (1, 2, 1)]
_TOKENS = sum(step[0] for step in _STEPS)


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
    spec, random = use.spec, torch.Generator().manual_seed(0)
    group = spec.value_heads // spec.key_heads

    def randn(*shape: int) -> Tensor:
        return torch.randn(shape, generator=random).to(device)

    def new_cache() -> StateCache:
        parts = zip(spec.head_shapes, (torch.float32, torch.float32, use.dtype), strict=True)
        return StateCache(*(torch.zeros(3, group, *part, dtype=kind, device=device) for part, kind in parts))

    def run(steps: list[tuple[int, int, int]]) -> Tensor:
        table, cache = np.array(steps), new_cache()
        each = (invariant_state_batch(step[:1], step[None, 1:], Buffers(device)) for step in table)
        counts = table[:, 0].tolist()
        pieces = zip(each, x.split(counts), ba.split(counts), strict=True)
        return torch.cat(
            [kernels.recurrent_delta_net(qkvz, rates, weights, cache, states) for states, qkvz, rates in pieces]
        ).float()

    # One key head, with its value heads.
    channels = 2 * spec.key_dim + group * spec.value_dim
    conv = (randn(channels, 1, spec.conv_taps) / 2).to(use.dtype)
    projected = randn(_TOKENS, channels + group * (spec.value_dim + 8)).to(use.dtype)
    x, ba = projected.tensor_split([channels + group * spec.value_dim], dim=1)
    weights = DeltaNetWeights(conv, randn(group) - 2, randn(group), randn(spec.value_dim), 1e-6, 1, group, 0)
    whole, batch = run([(_TOKENS, 0, 0)]), state_batch(np.array([_TOKENS]), np.zeros((1, 2), int), Buffers(device))
    wanted = gated_delta_net(x, ba, weights, new_cache(), batch).float()
    if not (error := float((whole - wanted).norm() / wanted.norm())) <= TOLERANCES[use.dtype]:
        return f"The output's relative error is {error:.3g}, where {TOLERANCES[use.dtype]:g} is allowed."
    if differing := int((run(_STEPS) != whole).sum()):
        return f"{differing} of {whole.numel()} values have other bits in decodes and chunks than in one prefill."
    return None
