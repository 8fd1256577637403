"""The gated delta net between its two projections: a causal convolution, the gated delta rule and a gated RMSNorm."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_engine.kernels.fixed_order import fixed_sum, sigmoid, silu, softplus

# Tokens that the prefill kernels take at a time.
CHUNK = 64
L2_EPS = 1e-6
# In bytes. Counting in these tells the compiler that every layer's cache is as aligned as the first's.
OFFSET_UNIT = 16


@dataclass(frozen=True)
class DeltaNetWeights:
    """A rank's part. Its value head `h` reads its key head `(h + offset) // group`."""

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

    A value head keeps its own copy of its key head's convolution inputs, so that heads can be updated independently.
    Writing a state costs as much as reading it, so a kernel may note a decode's update and leave the state as it is.
    A verification always does so, and keeps older convolution inputs too, so that its drafts can be taken back.
    """

    recurrent: Tensor  # float32 [entries, value heads, value dim, key dim]
    # float32 [entries, value heads, updates, key | change of the values | decay | padding]. The first row ends
    # with their count.
    pending: Tensor
    conv: Tensor  # [entries, value heads, most drafts + taps - 1, 2 * key dim + value dim], oldest first

    def current(self, entry: int) -> Tensor:
        """A copy of a state, with its pending updates."""
        state, (value_dim, key_dim) = self.recurrent[entry], self.recurrent.shape[2:]
        rows = self.pending[entry, :, :, None]
        for nth, update in enumerate(rows.unbind(1)):
            k, change, decay = update[..., : key_dim + value_dim + 1].split([key_dim, value_dim, 1], dim=2)
            state = torch.where(nth < rows[:, 0, :, -1:], state * decay + change.mT * k, state)
        return state


@dataclass(frozen=True)
class StateBatch:
    """A step's requests, in int32. Each reads the state at its source, and leaves the new one at its target."""

    decodes: Tensor  # [requests with one token, 3]: the token, source, target
    prefills: Tensor  # [requests with more, 5]: first token, tokens, source, target, first chunk
    chunks: Tensor  # [their chunks, 3]: first token, tokens, and the source or, after a request's first chunk, -1
    # In place of either: requests whose tokens after the first can be taken back.
    verifications: Tensor  # [at least those requests, 4]: first token, tokens, source, target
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


def gated_delta_net(x: Tensor, ba: Tensor, weights: DeltaNetWeights, cache: StateCache, batch: StateBatch) -> Tensor:
    """Return [tokens, values].

    `x` is [tokens, queries | keys | values | output gates], and `ba` is [tokens, betas | decays | padding].
    """
    x = torch.cat([x, ba], dim=1)
    (heads, dim), recent = cache.recurrent.shape[1:3], weights.conv.shape[2] - 1
    out = x.new_empty(len(x), heads * dim)
    requests = [(token, 1, source, target) for token, source, target in batch.decodes.tolist()]
    for first, count, source, target in requests + batch.prefills[:, :4].tolist():
        tokens, state = slice(first, first + count), cache.current(source)
        out[tokens], inputs, _ = _one_request(x[tokens], weights, state, cache.conv[source])
        if target:
            cache.recurrent[target], cache.pending[target] = state, 0
            cache.conv[target, :, -recent:] = inputs[:, -recent:]
    for first, count, source, target in batch.verifications[: int(batch.num_verifications)].tolist():
        assert count - 1 <= cache.conv.shape[2] - recent, "more drafts than the state has room for"
        tokens, state = slice(first, first + count), cache.current(source)
        out[tokens], inputs, updates = _one_request(x[tokens], weights, state.clone(), cache.conv[source])
        if target:
            cache.recurrent[target], cache.conv[target] = state, inputs[:, count:]
            cache.pending[target, :, :count, : updates.shape[2]] = updates
            cache.pending[target, :, 0, -1] = count
    return out


def recurrent_delta_net(
    x: Tensor, ba: Tensor, weights: DeltaNetWeights, cache: StateCache, batch: StateBatch
) -> Tensor:
    """As `gated_delta_net`, but a token has the same bits however its request is cut into steps.

    Every request is listed as a verification. One with more tokens than can be taken back writes its state.
    """
    x = torch.cat([x, ba], dim=1)
    (heads, dim), drafts = cache.recurrent.shape[1:3], cache.conv.shape[2] - (weights.conv.shape[2] - 1)
    out = x.new_empty(len(x), heads * dim)
    for first, count, source, target in batch.verifications[: int(batch.num_verifications)].tolist():
        tokens, before = slice(first, first + count), cache.current(source)
        convolved, gates, b, a, inputs = _convolved(x[tokens], weights, before, cache.conv[source])
        y, after, updates = _recur_in_fixed_order(silu(convolved), b, a, weights, before)
        y *= torch.rsqrt(fixed_sum(y * y).unsqueeze(-1) / dim + weights.eps)
        out[tokens] = (y * weights.norm).flatten(1) * silu(gates)
        if target:
            pending = count if count <= 1 + drafts else 0
            cache.recurrent[target], cache.conv[target] = before if pending else after, inputs[:, count:]
            cache.pending[target, :, :pending, : updates.shape[2]] = updates[:, :pending]
            cache.pending[target, :, 0, -1] = pending
    return out


def reject_drafts(rejections: Tensor, layers: LayerStates) -> None:
    """Take back the last tokens of verifications. `rejections` is int32 [requests, 2]: the target, and how many."""
    for entry, count in rejections.tolist():
        for cache in layers.caches if entry and count else ():
            cache.pending[entry, :, 0, -1] -= count
            cache.conv[entry, :, count:] = cache.conv[entry, :, :-count].clone()


def _convolved(x: Tensor, weights: DeltaNetWeights, state: Tensor, history: Tensor) -> tuple[Tensor, ...]:
    """In float32: the convolution by value head, the gates, betas and decays. Then `history` with the new inputs."""
    (heads, value_dim, _), (channels, _, taps) = state.shape, weights.conv.shape
    qkv, z, b, a = x[:, : channels + heads * (value_dim + 2)].split([channels, heads * value_dim, heads, heads], dim=1)
    inputs = torch.cat([history.transpose(0, 1), _by_value_head(qkv, weights, state)])
    filters, read = _by_value_head(weights.conv[:, 0].T, weights, state).float(), inputs[1 - taps - len(x) :]
    convolved = sum((read[tap : tap + len(x)] * filters[tap] for tap in range(taps)), torch.zeros(()))
    return convolved, z.float(), b.float(), a.float(), inputs.transpose(0, 1)


def _one_request(x: Tensor, weights: DeltaNetWeights, state: Tensor, history: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Advances `state`. Gives the outputs and, by head, `history` with the new inputs and each token's update."""
    (_, value_dim, key_dim), (convolved, z, b, a, inputs) = state.shape, _convolved(x, weights, state, history)
    q, k, v = F.silu(convolved).split([key_dim, key_dim, value_dim], dim=2)
    q, k = _l2_normalized(q) * key_dim**-0.5, _l2_normalized(k)
    betas, decays = b.sigmoid(), (-weights.a_log.exp() * F.softplus(a + weights.dt_bias)).exp()
    out, changes = torch.empty_like(v), torch.empty_like(v)
    for token in range(len(x)):
        state *= decays[token, :, None, None]
        changes[token] = (v[token] - (state @ k[token, :, :, None])[..., 0]) * betas[token, :, None]
        state.baddbmm_(changes[token, :, :, None], k[token, :, None, :])
        out[token] = (state @ q[token, :, :, None])[..., 0]
    out = F.rms_norm(out, (value_dim,), weights.norm.float(), weights.eps).flatten(1) * F.silu(z)
    return out, inputs, torch.cat([k, changes, decays[..., None]], dim=2).transpose(0, 1)


def _recur_in_fixed_order(
    qkv: Tensor, b: Tensor, a: Tensor, weights: DeltaNetWeights, state: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The outputs, the last state and the updates. An update rounds as it does in `StateCache.current`."""
    _, value_dim, key_dim = state.shape
    q, k, v = qkv.unsqueeze(2).split([key_dim, key_dim, value_dim], dim=3)  # [tokens, heads, 1, dim]
    q, k = (x * torch.rsqrt(fixed_sum(x * x).unsqueeze(-1) + L2_EPS) for x in (q, k))
    betas, decays = sigmoid(b)[..., None], (-weights.a_log.exp() * softplus(a + weights.dt_bias)).exp()[..., None]
    out, changes = torch.empty_like(v[:, :, 0]), torch.empty_like(v[:, :, 0])
    for token in range(len(qkv)):
        state = state * decays[token, ..., None]
        changes[token] = (v[token, :, 0] - fixed_sum(state * k[token])) * betas[token]
        state += changes[token, ..., None] * k[token]
        out[token] = fixed_sum(state * q[token])
    return out * key_dim**-0.5, state, torch.cat([k[:, :, 0], changes, decays], dim=2).transpose(0, 1)


def _by_value_head(channels: Tensor, weights: DeltaNetWeights, state: Tensor) -> Tensor:
    """From [rows, all queries | all keys | all values] to [rows, value heads, query | key | value]."""
    (heads, value_dim, key_dim), rows = state.shape, len(channels)
    q, k, v = channels.split([weights.key_heads * key_dim] * 2 + [heads * value_dim], dim=1)
    owners = (torch.arange(heads, device=state.device) + weights.offset) // weights.group
    q, k = (each.reshape(rows, -1, key_dim)[:, owners] for each in (q, k))
    return torch.cat([q, k, v.reshape(rows, heads, value_dim)], dim=2)


def _l2_normalized(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(dim=-1, keepdim=True) + L2_EPS)
