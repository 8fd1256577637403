"""Mamba-2 between its input projection and its norm: a causal convolution, the selective scan and a gate.

In the terms of `kernels/states.py`, C is the query, B the key and x the value, and a group is a key head. A token's
inputs are two rows, each part with all its heads:

    x     | C | B | x | gates z |
    dt    | time steps | padding |

After the convolution, each head updates its state S [head dim, state size] with every token:

    step = softplus(dt + dt_bias)
    S = exp(-exp(a_log) * step) * S + step * x B^T
    y = (S C + skip * x) * silu(z)
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_engine.kernels.states import Recurred, StateBatch, StateCache, advance_states, by_value_head, convolve


@dataclass(frozen=True)
class Mamba2Weights:
    """One rank's weights. Its head `h` reads B and C of its group `(h + offset) // group`."""

    conv: Tensor  # [channels of C, B and x, 1, taps]
    conv_bias: Tensor  # [those channels]
    a_log: Tensor  # float32 [heads]
    dt_bias: Tensor  # float32 [heads]
    skip: Tensor  # float32 [heads]: the paper's D
    key_heads: int
    group: int
    offset: int


def scan(x: Tensor, dt: Tensor, weights: Mamba2Weights, cache: StateCache, batch: StateBatch) -> Tensor:
    """Return the gated outputs [tokens, heads * head dim], and update the cache."""

    def recur(tokens: slice, state: Tensor, history: Tensor) -> Recurred:
        return _recur(x[tokens], dt[tokens], weights, state, history)

    return advance_states(x, weights, cache, batch, recur)


def _recur(x: Tensor, dt: Tensor, weights: Mamba2Weights, old_state: Tensor, history: Tensor) -> Recurred:
    """Take one request through its tokens, one by one."""
    heads, value_dim, key_dim = old_state.shape
    inputs, gates = x.split([len(weights.conv), heads * value_dim], dim=1)
    convolved, history = convolve(inputs, weights, old_state.shape, history)
    convolved += by_value_head(weights.conv_bias[None], weights, old_state.shape)
    q, k, v = F.silu(convolved).split([key_dim, key_dim, value_dim], dim=2)
    steps = F.softplus(dt[:, :heads].float() + weights.dt_bias)
    decays = (-weights.a_log.exp() * steps).exp()
    deltas = steps[..., None] * v

    state = old_state.clone()
    y = weights.skip[:, None] * v
    for token in range(len(v)):
        state *= decays[token, :, None, None]
        state.addcmul_(deltas[token, :, :, None], k[token, :, None, :])
        y[token] += (state @ q[token, :, :, None])[..., 0]
    updates = torch.cat([k, deltas, decays[..., None]], dim=2).transpose(0, 1)
    return Recurred(y.flatten(1) * F.silu(gates.float()), state, updates, history)
