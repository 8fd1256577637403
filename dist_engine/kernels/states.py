"""What all recurrences share: their cache, a step's requests, the causal convolution, and taking drafts back.

Each value head has a state S [value dim, key dim], which every token updates and then reads:

    S = decay * S + delta k^T
    y = S q

q, k and a value v come from the convolution. Recurrences differ in how they get `decay` and `delta`.
The decay is one number, or in KDA one for each key channel.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from dist_engine.config.model import UPDATE_TRAILER

# Tokens that the prefill kernels take at a time.
CHUNK = 64
# In bytes. Counting in these tells the compiler that every layer's cache is as aligned as the first's.
OFFSET_UNIT = 16

# The columns of a `StateBatch`'s tables.
DECODE_FIELDS = ("token", "source", "target")
PREFILL_FIELDS = ("first_token", "num_tokens", "source", "target", "first_chunk")
CHUNK_FIELDS = ("first_token", "num_tokens", "source")  # the source is -1 after a request's first chunk
VERIFICATION_FIELDS = ("first_token", "num_tokens", "source", "target")


class ConvolvedHeads(Protocol):
    """One rank's convolution. Its value head `h` reads its key head `(h + offset) // group`."""

    @property
    def conv(self) -> Tensor:
        """[query, key and value channels, 1, taps]"""

    @property
    def key_heads(self) -> int: ...

    @property
    def group(self) -> int: ...

    @property
    def offset(self) -> int: ...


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

    @property
    def decay_dim(self) -> int:
        """How many numbers an update's decay is: one, or one for each key channel."""
        _, _, value_dim, key_dim = self.recurrent.shape
        return max(self.pending.shape[3] - key_dim - value_dim - UPDATE_TRAILER, 1)

    def current(self, entry: int) -> Tensor:
        """Return a copy of an entry's state, with its pending updates applied."""
        state = self.recurrent[entry]
        _, value_dim, key_dim = state.shape
        updates = self.pending[entry, :, :, None]  # [heads, updates, 1, width]
        num_pending = updates[:, 0, :, -1:]
        widths = [key_dim, value_dim, self.decay_dim]
        for index, update in enumerate(updates.unbind(1)):
            k, delta, decay = update[..., : sum(widths)].split(widths, dim=2)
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


class Recurred(NamedTuple):
    """The results of one request's tokens."""

    out: Tensor  # [tokens, value heads * value dim]
    state: Tensor  # after the last token
    updates: Tensor  # [value heads, tokens, k | delta | decay]
    history: Tensor  # the old history followed by these tokens' inputs


# Takes one request through some rows of the step, from this state and this history.
Recur = Callable[[slice, Tensor, Tensor], Recurred]


def advance_states(x: Tensor, weights: ConvolvedHeads, cache: StateCache, batch: StateBatch, recur: Recur) -> Tensor:
    """Run `recur` for each request and update the cache. Return the outputs [tokens, value heads * value dim]."""
    _, heads, value_dim, _ = cache.recurrent.shape
    recent_rows = weights.conv.shape[2] - 1
    max_drafts = cache.conv.shape[2] - recent_rows
    out = x.new_empty(len(x), heads * value_dim)

    decodes = [(token, 1, source, target) for token, source, target in batch.decodes.tolist()]
    for first_token, num_tokens, source, target in decodes + batch.prefills[:, :4].tolist():
        tokens = slice(first_token, first_token + num_tokens)
        result = recur(tokens, cache.current(source), cache.conv[source])
        out[tokens] = result.out
        if target:
            cache.recurrent[target] = result.state
            cache.pending[target] = 0
            cache.conv[target, :, -recent_rows:] = result.history[:, -recent_rows:]

    for first_token, num_tokens, source, target in batch.verifications[: int(batch.num_verifications)].tolist():
        assert num_tokens - 1 <= max_drafts, "more drafts than the state has room for"
        tokens = slice(first_token, first_token + num_tokens)
        old_state = cache.current(source)
        result = recur(tokens, old_state, cache.conv[source])
        out[tokens] = result.out
        if target:
            store_entry(cache, target, old_state, result.updates, result.history[:, num_tokens:])
    return out


def reject_drafts(rejections: Tensor, layers: LayerStates) -> None:
    """Take back the last tokens of verifications. `rejections` is int32 [requests, 2]: the target, and how many."""
    for entry, num_rejected in rejections.tolist():
        if not entry or not num_rejected:
            continue
        for cache in layers.caches:
            cache.pending[entry, :, 0, -1] -= num_rejected
            cache.conv[entry, :, num_rejected:] = cache.conv[entry, :, :-num_rejected].clone()


def store_entry(cache: StateCache, entry: int, state: Tensor, pending: Tensor, history: Tensor) -> None:
    """Write an entry, with the updates that are still to be applied to `state`."""
    _, num_pending, width = pending.shape
    cache.recurrent[entry] = state
    cache.conv[entry] = history
    cache.pending[entry, :, :num_pending, :width] = pending
    cache.pending[entry, :, 0, -1] = num_pending


def convolve(qkv: Tensor, weights: ConvolvedHeads, state_shape: torch.Size, history: Tensor) -> tuple[Tensor, Tensor]:
    """Return float32 [tokens, value heads, query | key | value], and the history followed by these tokens' inputs."""
    taps = weights.conv.shape[2]
    num_tokens = len(qkv)
    inputs = torch.cat([history.transpose(0, 1), by_value_head(qkv, weights, state_shape)])
    filters = by_value_head(weights.conv[:, 0].T, weights, state_shape).float()
    window = inputs[-(taps - 1 + num_tokens) :]
    convolved = torch.zeros(())
    for tap in range(taps):
        convolved = convolved + window[tap : tap + num_tokens] * filters[tap]
    return convolved, inputs.transpose(0, 1)


def by_value_head(channels: Tensor, weights: ConvolvedHeads, state_shape: torch.Size) -> Tensor:
    """From [rows, all queries | all keys | all values] to [rows, value heads, query | key | value]."""
    heads, value_dim, key_dim = state_shape
    rows = len(channels)
    keys_width = weights.key_heads * key_dim
    q, k, v = channels.split([keys_width, keys_width, heads * value_dim], dim=1)
    key_head_of = (torch.arange(heads, device=channels.device) + weights.offset) // weights.group
    q = q.reshape(rows, -1, key_dim)[:, key_head_of]
    k = k.reshape(rows, -1, key_dim)[:, key_head_of]
    return torch.cat([q, k, v.reshape(rows, heads, value_dim)], dim=2)
