"""N-gram embeddings: the lookup of hashed n-grams, their gate on each residual stream, and a dilated convolution."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_engine.kernels.fp8 import FP8
from dist_engine.kernels.norm import rms_norm
from dist_engine.kernels.packed import nibbles

# The columns of the table that describes a step to the convolution, which has a row for each token.
TOKEN_FIELDS = ("place", "earlier_in_step", "later_in_step", "source", "target")
MIN_AGREEMENT = 1e-6  # under the gate's square root
_E2M1_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


class EmbeddingTable(NamedTuple):
    """A table in host memory, in the format in which it was saved."""

    values: Tensor  # [rows, dim] of floats, or uint8: [rows, dim] in FP8 and [rows, dim / 2] in NVFP4
    group_scales: Tensor | None = None  # in NVFP4, uint8 [rows, dim / 16]: an FP8 scale for each group
    scale: float = 1.0

    @property
    def dim(self) -> int:
        return self.values.shape[1] * (1 if self.group_scales is None else 2)


class NgramHash(NamedTuple):
    """A head's row is the XOR of its n-gram's tokens, each times a multiplier, modulo the head's size.

    The first heads hash 2-grams, and equally many each longer n-gram. Before a request's start, and from an end of
    text backwards, every token counts as an end of text.
    """

    multipliers: Tensor  # int64 [longest n]: for the token itself, for the one before it, and so on
    head_sizes: Tensor  # int64 [heads], in rows
    head_starts: Tensor  # int64 [heads]
    end_of_text: int


class NgramNorms(NamedTuple):
    """The weights of three RMSNorms, each float32 [streams, hidden]."""

    key: Tensor
    query: Tensor
    conv: Tensor
    eps: float


def look_up_ngrams(
    token_table: Tensor,
    token_index: Tensor,
    places: Tensor,
    ngrams: NgramHash,
    table: EmbeddingTable,
    dtype: torch.dtype,
) -> Tensor:
    """Return [tokens, heads * dim]. The first three arguments are as in a `ForwardBatch`."""
    hashes = []
    mixed = token_table[token_index] * ngrams.multipliers[:1]
    has_ended = torch.zeros_like(places, dtype=torch.bool)
    for back in range(1, len(ngrams.multipliers)):
        earlier = token_table[(token_index - back).clamp(min=0)]
        has_ended |= (places < back) | (earlier == ngrams.end_of_text)
        mixed = mixed ^ earlier.masked_fill(has_ended, ngrams.end_of_text) * ngrams.multipliers[back : back + 1]
        hashes.append(mixed)
    by_head = torch.stack(hashes, dim=1).repeat_interleave(len(ngrams.head_sizes) // len(hashes), dim=1)
    rows = by_head % ngrams.head_sizes + ngrams.head_starts
    return _read_rows(table, rows.cpu()).flatten(1).to(places.device, dtype)


def _read_rows(table: EmbeddingTable, rows: Tensor) -> Tensor:
    values = table.values[rows]
    if table.group_scales is not None:
        magnitudes = torch.tensor(_E2M1_VALUES)
        codes = torch.cat([magnitudes, -magnitudes])[nibbles(values).long()]
        scales = table.group_scales[rows].view(FP8).float()
        values = (codes.unflatten(-1, (scales.shape[-1], -1)) * scales.unsqueeze(-1)).flatten(-2)
    elif values.dtype == torch.uint8:
        values = values.view(FP8)
    return values.float() * table.scale


def gate_ngrams(streams: Tensor, keys: Tensor, value: Tensor, norms: NgramNorms) -> tuple[Tensor, Tensor]:
    """Give each stream a share of `value` [tokens, hidden], by how well the stream agrees with its own key.

    Returns the streams with their shares added, and the norms of those shares. Both are [tokens, streams * hidden].
    """
    shape = norms.key.shape
    by_stream = streams.float().unflatten(1, shape)
    queries = rms_norm(by_stream, norms.query, norms.eps)
    keys = rms_norm(keys.float().unflatten(1, shape), norms.key, norms.eps)
    agreement = (queries * keys).sum(dim=2, keepdim=True) / math.sqrt(shape[1])
    logits = agreement.abs().clamp(min=MIN_AGREEMENT).sqrt() * agreement.sign()
    shares = logits.sigmoid() * value.unsqueeze(1)
    normalized = rms_norm(shares, norms.conv, norms.eps)
    return (by_stream + shares).flatten(1).to(streams.dtype), normalized.flatten(1).to(streams.dtype)


def add_dilated_conv(
    streams: Tensor, x: Tensor, filters: Tensor, dilation: int, histories: Tensor, tokens: Tensor
) -> Tensor:
    """Return streams + silu(causal convolution of x), and update the histories. `filters` is [channels, 1, taps].

    `tokens` is int32 [tokens, TOKEN_FIELDS]. `histories` is [entries, rows, channels], and entry 0 is never written.
    A history is a ring, whose row `place % rows` has the input at that place. It has room for drafts beside what the
    next token reads, so a rejected draft needs no taking back.
    """
    taps = filters.shape[2]
    ring_rows = histories.shape[1]
    reach = (taps - 1) * dilation
    out = torch.empty_like(streams)
    for first, (place, num_earlier, num_later, source, target) in enumerate(tokens.tolist()):
        if num_earlier:
            continue
        request = slice(first, first + 1 + num_later)
        ring = histories[source].clone()
        earlier_rows = torch.arange(place - reach, place, device=x.device) % ring_rows
        inputs = torch.cat([ring[earlier_rows], x[request]]).float()
        windows = inputs.unfold(0, reach + 1, 1)[:, :, ::dilation]  # [tokens, channels, taps]
        out[request] = streams[request] + F.silu((windows * filters[:, 0]).sum(dim=2))
        if target:
            places = torch.arange(place, place + 1 + num_later, device=x.device)
            ring[places[-ring_rows:] % ring_rows] = x[request][-ring_rows:]
            histories[target] = ring
    return out
