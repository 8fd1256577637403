"""The gated delta net between its two projections: a causal convolution, the gated delta rule and a gated RMSNorm.

A token's inputs are two rows, each part with all its heads:

    x     | queries | keys | values | output gates |
    ba    | b | a | padding |

After the convolution, each value head updates its state S [value dim, key dim] with every token:

    decay = exp(-exp(a_log) * softplus(a + dt_bias))
    delta = sigmoid(b) * (v - decay * S k)
    S = decay * S + delta k^T
    y = S q
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_engine.kernels.fixed_order import fixed_sum, sigmoid, silu, softplus
from dist_engine.kernels.states import Recurred, StateBatch, StateCache, advance_states, convolve, store_entry

L2_EPS = 1e-6


@dataclass(frozen=True)
class DeltaNetWeights:
    """One rank's weights. Its value head `h` reads its key head `(h + offset) // group`."""

    conv: Tensor  # [query, key and value channels, 1, taps]
    a_log: Tensor  # float32 [value heads]
    dt_bias: Tensor  # float32 [value heads]
    norm: Tensor  # [value dim]
    eps: float
    key_heads: int
    group: int
    offset: int
    has_sigmoid_gate: bool = False  # on the output, in place of SiLU. `recurrent_delta_net` has only SiLU.


class _Convolved(NamedTuple):
    """One request's tokens after the convolution. All but the history are float32."""

    qkv: Tensor  # [tokens, value heads, query | key | value], before SiLU
    gates: Tensor  # [tokens, value heads * value dim]
    b: Tensor  # [tokens, value heads]
    a: Tensor  # [tokens, value heads]
    history: Tensor  # the old history followed by these tokens' inputs


def gated_delta_net(x: Tensor, ba: Tensor, weights: DeltaNetWeights, cache: StateCache, batch: StateBatch) -> Tensor:
    """Return the outputs [tokens, value heads * value dim], and update the cache."""

    def recur(tokens: slice, state: Tensor, history: Tensor) -> Recurred:
        return _recur(_convolve(x[tokens], ba[tokens], weights, state.shape, history), weights, state)

    return advance_states(x, weights, cache, batch, recur)


def recurrent_delta_net(
    x: Tensor, ba: Tensor, weights: DeltaNetWeights, cache: StateCache, batch: StateBatch
) -> Tensor:
    """As `gated_delta_net`, but a token has the same bits however its request is cut into steps.

    Every request is listed as a verification. One with more tokens than can be taken back writes its state.
    """
    _, heads, value_dim, _ = cache.recurrent.shape
    max_drafts = cache.conv.shape[2] - (weights.conv.shape[2] - 1)
    out = x.new_empty(len(x), heads * value_dim)
    for first_token, num_tokens, source, target in batch.verifications[: int(batch.num_verifications)].tolist():
        tokens = slice(first_token, first_token + num_tokens)
        old_state = cache.current(source)
        convolved = _convolve(x[tokens], ba[tokens], weights, old_state.shape, cache.conv[source])
        result = _recur_in_fixed_order(convolved, weights, old_state)
        out[tokens] = result.out
        if not target:
            continue
        history = convolved.history[:, num_tokens:]
        if 0 < num_tokens <= 1 + max_drafts:
            store_entry(cache, target, old_state, result.updates, history)
        else:
            store_entry(cache, target, result.state, result.updates[:, :0], history)
    return out


def _convolve(x: Tensor, ba: Tensor, weights: DeltaNetWeights, state_shape: torch.Size, history: Tensor) -> _Convolved:
    heads, value_dim, _ = state_shape
    qkv, gates = x.split([len(weights.conv), heads * value_dim], dim=1)
    b, a = ba[:, : 2 * heads].split([heads, heads], dim=1)
    convolved, history = convolve(qkv, weights, state_shape, history)
    return _Convolved(convolved, gates.float(), b.float(), a.float(), history)


def _recur(inputs: _Convolved, weights: DeltaNetWeights, old_state: Tensor) -> Recurred:
    """Apply the gated delta rule token by token, and then the gated norm."""
    _, value_dim, key_dim = old_state.shape
    q, k, v = F.silu(inputs.qkv).split([key_dim, key_dim, value_dim], dim=2)
    q = l2_normalized(q) * key_dim**-0.5
    k = l2_normalized(k)
    betas = inputs.b.sigmoid()
    decays = (-weights.a_log.exp() * F.softplus(inputs.a + weights.dt_bias)).exp()
    state = old_state.clone()
    y = torch.empty_like(v)
    deltas = torch.empty_like(v)
    for token in range(len(v)):
        state *= decays[token, :, None, None]
        deltas[token] = (v[token] - (state @ k[token, :, :, None])[..., 0]) * betas[token, :, None]
        state.baddbmm_(deltas[token, :, :, None], k[token, :, None, :])
        y[token] = (state @ q[token, :, :, None])[..., 0]
    gates = inputs.gates.sigmoid() if weights.has_sigmoid_gate else F.silu(inputs.gates)
    out = F.rms_norm(y, (value_dim,), weights.norm.float(), weights.eps).flatten(1) * gates
    updates = torch.cat([k, deltas, decays[..., None]], dim=2).transpose(0, 1)
    return Recurred(out, state, updates, inputs.history)


def _recur_in_fixed_order(inputs: _Convolved, weights: DeltaNetWeights, state: Tensor) -> Recurred:
    """As `_recur`, with batch-invariant arithmetic. An update rounds as it does in `StateCache.current`."""
    _, value_dim, key_dim = state.shape
    q, k, v = silu(inputs.qkv).split([key_dim, key_dim, value_dim], dim=2)
    q = q * torch.rsqrt(fixed_sum(q * q).unsqueeze(-1) + L2_EPS)
    k = k * torch.rsqrt(fixed_sum(k * k).unsqueeze(-1) + L2_EPS)
    betas = sigmoid(inputs.b)
    decays = (-weights.a_log.exp() * softplus(inputs.a + weights.dt_bias)).exp()
    y = torch.empty_like(v)
    deltas = torch.empty_like(v)
    for token in range(len(v)):
        state = state * decays[token, :, None, None]
        deltas[token] = (v[token] - fixed_sum(state * k[token, :, None, :])) * betas[token, :, None]
        state += deltas[token, :, :, None] * k[token, :, None, :]
        y[token] = fixed_sum(state * q[token, :, None, :])
    y *= key_dim**-0.5
    y *= torch.rsqrt(fixed_sum(y * y).unsqueeze(-1) / value_dim + weights.eps)
    out = (y * weights.norm).flatten(1) * silu(inputs.gates)
    updates = torch.cat([k, deltas, decays[..., None]], dim=2).transpose(0, 1)
    return Recurred(out, state, updates, inputs.history)


def l2_normalized(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(dim=-1, keepdim=True) + L2_EPS)
