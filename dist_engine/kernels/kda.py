"""Kimi delta attention (KDA) between its projections: a delta net whose state decays by key channel.

`x` is | queries | keys | values |, each part with all its heads. After the convolution, each head updates its state
S [value dim, key dim] with every token:

    decay = exp(min_log_decay * sigmoid(exp(a_log) * (forget + dt_bias)))    [key dim]
    delta = sigmoid(b) * (v - (S * decay) k)
    S = S * decay + delta k^T
    y = rms_norm(S q) * sigmoid(gate)
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_engine.kernels.delta_net import l2_normalized
from dist_engine.kernels.states import Recurred, StateBatch, StateCache, advance_states, convolve


@dataclass(frozen=True)
class KdaWeights:
    """One rank's weights. Each value head has a key head of its own."""

    conv: Tensor  # [query, key and value channels, 1, taps]
    a_log: Tensor  # float32 [heads]
    dt_bias: Tensor  # float32 [heads * key dim]
    norm: Tensor  # float32 [value dim]
    eps: float
    min_log_decay: float
    key_heads: int
    group: ClassVar[int] = 1
    offset: ClassVar[int] = 0


def kda(
    x: Tensor, b: Tensor, forget: Tensor, gates: Tensor, weights: KdaWeights, cache: StateCache, batch: StateBatch
) -> Tensor:
    """Return the outputs, and update the cache. `b` is [tokens, heads], and the others are [tokens, heads * dim]."""

    def recur(tokens: slice, state: Tensor, history: Tensor) -> Recurred:
        result = _recur(x[tokens], b[tokens], forget[tokens], weights, state, history)
        return result._replace(out=result.out * gates[tokens].float().sigmoid())

    return advance_states(x, weights, cache, batch, recur)


def _recur(x: Tensor, b: Tensor, forget: Tensor, weights: KdaWeights, old_state: Tensor, history: Tensor) -> Recurred:
    """Take one request through its tokens, one by one. The outputs are normalised, and not yet gated."""
    _, value_dim, key_dim = old_state.shape
    convolved, history = convolve(x, weights, old_state.shape, history)
    q, k, v = F.silu(convolved).split([key_dim, key_dim, value_dim], dim=2)
    q = l2_normalized(q) * key_dim**-0.5
    k = l2_normalized(k)
    betas = b.float().sigmoid()
    forget_logits = weights.a_log.exp()[:, None] * (forget.float() + weights.dt_bias).view_as(k)
    decays = (weights.min_log_decay * forget_logits.sigmoid()).exp()

    state = old_state.clone()
    y = torch.empty_like(v)
    deltas = torch.empty_like(v)
    for token in range(len(v)):
        state *= decays[token, :, None, :]
        deltas[token] = (v[token] - (state @ k[token, :, :, None])[..., 0]) * betas[token, :, None]
        state.addcmul_(deltas[token, :, :, None], k[token, :, None, :])
        y[token] = (state @ q[token, :, :, None])[..., 0]
    out = F.rms_norm(y, (value_dim,), weights.norm, weights.eps).flatten(1)
    updates = torch.cat([k, deltas, decays], dim=2).transpose(0, 1)
    return Recurred(out, state, updates, history)
