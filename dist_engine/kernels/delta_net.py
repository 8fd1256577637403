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

# Tokens that the prefill kernels take at a time.
CHUNK = 64
L2_EPS = 1e-6
# In bytes. Counting in these tells the compiler that every layer's cache is as aligned as the first's.
OFFSET_UNIT = 16

# The columns of a `StateBatch`'s tables.
DECODE_FIELDS = ("token", "source", "target")
PREFILL_FIELDS = ("first_token", "num_tokens", "source", "target", "first_chunk")
CHUNK_FIELDS = ("first_token", "num_tokens", "source")  # the source is -1 after a request's first chunk
VERIFICATION_FIELDS = ("first_token", "num_tokens", "source", "target")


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


@dataclass(frozen=True)
class StateCache:
    """One layer's states. Entry 0 is all zeros, and is never written.

    Writing a state costs as much as reading it, so a kernel may log a decode's update and leave the state as it is.
    A verification always does so, so that its drafts can be taken back. One head's log of pending updates is:

        update 0    | k | delta | decay | padding | count of updates |
        update 1    | k | delta | decay | padding                    |

    One head's history has the convolution's inputs, oldest first. A value head keeps its own copy of its key head's, so
    that heads can be updated independently.

        max drafts rows    | q | k | v |    which a rejection brings back
        taps - 1 rows      | q | k | v |    which the next token's convolution reads
    """

    recurrent: Tensor  # float32 [entries, value heads, value dim, key dim]
    pending: Tensor  # float32 [entries, value heads, max updates, width of an update]
    conv: Tensor  # [entries, value heads, max drafts + taps - 1, 2 * key dim + value dim]: the histories

    def current(self, entry: int) -> Tensor:
        """Return a copy of an entry's state, with its pending updates applied."""
        state = self.recurrent[entry]
        _, value_dim, key_dim = state.shape
        updates = self.pending[entry, :, :, None]  # [heads, updates, 1, width]
        num_pending = updates[:, 0, :, -1:]
        for index, update in enumerate(updates.unbind(1)):
            k, delta, decay = update[..., : key_dim + value_dim + 1].split([key_dim, value_dim, 1], dim=2)
            state = torch.where(index < num_pending, state * decay + delta.mT * k, state)
        return state


@dataclass(frozen=True)
class StateBatch:
    """A step's requests, in int32. Each reads the state at its source entry, and leaves the new one at its target."""

    decodes: Tensor  # [requests with one token, DECODE_FIELDS]
    prefills: Tensor  # [requests with more, PREFILL_FIELDS]
    chunks: Tensor  # [the prefills' chunks, CHUNK_FIELDS]
    # Requests whose tokens after the first can be taken back. They are in neither table above.
    verifications: Tensor  # [at least those requests, VERIFICATION_FIELDS]
    num_verifications: Tensor  # [1], since a CUDA graph's shapes are fixed


@dataclass(frozen=True)
class LayerStates:
    """Every layer's cache, for one launch to reach them all."""

    caches: list[StateCache]
    offsets: Tensor  # int64 [layers, 2]: from the first layer's `pending` and `conv` to each one's, in `OFFSET_UNIT`s

    @classmethod
    def of(cls, caches: list[StateCache]) -> "LayerStates":
        addresses = torch.tensor([[cache.pending.data_ptr(), cache.conv.data_ptr()] for cache in caches])
        offsets = addresses - addresses[0]
        assert not (offsets % OFFSET_UNIT).any()
        return cls(caches, (offsets // OFFSET_UNIT).to(caches[0].conv.device))


class _Convolved(NamedTuple):
    """One request's tokens after the convolution. All but the history are float32."""

    qkv: Tensor  # [tokens, value heads, query | key | value], before SiLU
    gates: Tensor  # [tokens, value heads * value dim]
    b: Tensor  # [tokens, value heads]
    a: Tensor  # [tokens, value heads]
    history: Tensor  # the old history followed by these tokens' inputs


class _Recurred(NamedTuple):
    """The results of one request's tokens."""

    out: Tensor  # [tokens, value heads * value dim]
    state: Tensor  # after the last token
    updates: Tensor  # [value heads, tokens, k | delta | decay]


def gated_delta_net(x: Tensor, ba: Tensor, weights: DeltaNetWeights, cache: StateCache, batch: StateBatch) -> Tensor:
    """Return the outputs [tokens, value heads * value dim], and update the cache."""
    _, heads, value_dim, _ = cache.recurrent.shape
    recent_rows = weights.conv.shape[2] - 1
    max_drafts = cache.conv.shape[2] - recent_rows
    out = x.new_empty(len(x), heads * value_dim)

    decodes = [(token, 1, source, target) for token, source, target in batch.decodes.tolist()]
    for first_token, num_tokens, source, target in decodes + batch.prefills[:, :4].tolist():
        tokens = slice(first_token, first_token + num_tokens)
        old_state = cache.current(source)
        convolved = _convolve(x[tokens], ba[tokens], weights, old_state.shape, cache.conv[source])
        result = _recur(convolved, weights, old_state)
        out[tokens] = result.out
        if target:
            cache.recurrent[target] = result.state
            cache.pending[target] = 0
            cache.conv[target, :, -recent_rows:] = convolved.history[:, -recent_rows:]

    for first_token, num_tokens, source, target in batch.verifications[: int(batch.num_verifications)].tolist():
        assert num_tokens - 1 <= max_drafts, "more drafts than the state has room for"
        tokens = slice(first_token, first_token + num_tokens)
        old_state = cache.current(source)
        convolved = _convolve(x[tokens], ba[tokens], weights, old_state.shape, cache.conv[source])
        result = _recur(convolved, weights, old_state)
        out[tokens] = result.out
        if target:
            _store(cache, target, old_state, result.updates, convolved.history[:, num_tokens:])
    return out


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
            _store(cache, target, old_state, result.updates, history)
        else:
            _store(cache, target, result.state, result.updates[:, :0], history)
    return out


def reject_drafts(rejections: Tensor, layers: LayerStates) -> None:
    """Take back the last tokens of verifications. `rejections` is int32 [requests, 2]: the target, and how many."""
    for entry, num_rejected in rejections.tolist():
        if not entry or not num_rejected:
            continue
        for cache in layers.caches:
            cache.pending[entry, :, 0, -1] -= num_rejected
            cache.conv[entry, :, num_rejected:] = cache.conv[entry, :, :-num_rejected].clone()


def _store(cache: StateCache, entry: int, state: Tensor, pending: Tensor, history: Tensor) -> None:
    """Write an entry, with the updates that are still to be applied to `state`."""
    _, num_pending, width = pending.shape
    cache.recurrent[entry] = state
    cache.conv[entry] = history
    cache.pending[entry, :, :num_pending, :width] = pending
    cache.pending[entry, :, 0, -1] = num_pending


def _convolve(x: Tensor, ba: Tensor, weights: DeltaNetWeights, state_shape: torch.Size, history: Tensor) -> _Convolved:
    heads, value_dim, _ = state_shape
    channels, _, taps = weights.conv.shape
    num_tokens = len(x)
    qkv, gates = x.split([channels, heads * value_dim], dim=1)
    b, a = ba[:, : 2 * heads].split([heads, heads], dim=1)
    inputs = torch.cat([history.transpose(0, 1), _by_value_head(qkv, weights, state_shape)])
    filters = _by_value_head(weights.conv[:, 0].T, weights, state_shape).float()
    window = inputs[-(taps - 1 + num_tokens) :]
    convolved = torch.zeros(())
    for tap in range(taps):
        convolved = convolved + window[tap : tap + num_tokens] * filters[tap]
    return _Convolved(convolved, gates.float(), b.float(), a.float(), inputs.transpose(0, 1))


def _recur(inputs: _Convolved, weights: DeltaNetWeights, old_state: Tensor) -> _Recurred:
    """Apply the gated delta rule token by token, and then the gated norm."""
    _, value_dim, key_dim = old_state.shape
    q, k, v = F.silu(inputs.qkv).split([key_dim, key_dim, value_dim], dim=2)
    q = _l2_normalized(q) * key_dim**-0.5
    k = _l2_normalized(k)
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
    out = F.rms_norm(y, (value_dim,), weights.norm.float(), weights.eps).flatten(1) * F.silu(inputs.gates)
    updates = torch.cat([k, deltas, decays[..., None]], dim=2).transpose(0, 1)
    return _Recurred(out, state, updates)


def _recur_in_fixed_order(inputs: _Convolved, weights: DeltaNetWeights, state: Tensor) -> _Recurred:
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
    return _Recurred(out, state, updates)


def _by_value_head(channels: Tensor, weights: DeltaNetWeights, state_shape: torch.Size) -> Tensor:
    """From [rows, all queries | all keys | all values] to [rows, value heads, query | key | value]."""
    heads, value_dim, key_dim = state_shape
    rows = len(channels)
    keys_width = weights.key_heads * key_dim
    q, k, v = channels.split([keys_width, keys_width, heads * value_dim], dim=1)
    key_head_of = (torch.arange(heads, device=channels.device) + weights.offset) // weights.group
    q = q.reshape(rows, -1, key_dim)[:, key_head_of]
    k = k.reshape(rows, -1, key_dim)[:, key_head_of]
    return torch.cat([q, k, v.reshape(rows, heads, value_dim)], dim=2)


def _l2_normalized(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(dim=-1, keepdim=True) + L2_EPS)
