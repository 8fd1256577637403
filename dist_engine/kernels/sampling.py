"""Samples a token as the argmax of its scaled logit plus Gumbel noise.

The noise is a hash of (seed, position, token id), so neither the batch nor the rank can change a sample, and each
shard of the vocabulary can find its own winner. No kernel changes the logits: each applies the penalties as it reads.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_engine.protocol import NOT_FINITE

# Odd multipliers of a 32-bit integer hash, written as signed numbers to fit int32 arithmetic.
MULTIPLIERS = (0x7FEB352D, 0x846CA68B - 2**32)
TOKENS_PER_WORD = 32


class Penalties(NamedTuple):
    """Each row's history, as `count_tokens` gives it, and its three penalties."""

    seen: Tensor
    counts: Tensor
    repetition: Tensor
    presence: Tensor
    frequency: Tensor


def noise_keys(seeds: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Two int32 keys for each uint64 seed and position, by SplitMix64."""
    keys = seeds
    for step in (np.uint64(1), positions.astype(np.uint64)):
        keys = keys + step * np.uint64(0x9E3779B97F4A7C15)
        keys = (keys ^ (keys >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
        keys = (keys ^ (keys >> 27)) * np.uint64(0x94D049BB133111EB)
        keys = keys ^ (keys >> 31)
    return keys.view(np.int32).reshape(-1, 2)


def _mix(x: Tensor) -> Tensor:
    # The masks make torch's signed shifts logical.
    x = (x ^ ((x >> 16) & 0xFFFF)) * MULTIPLIERS[0]
    x = (x ^ ((x >> 15) & 0x1FFFF)) * MULTIPLIERS[1]
    return x ^ ((x >> 16) & 0xFFFF)


def count_tokens(table: Tensor, histories: Tensor, vocab_size: int) -> tuple[Tensor, Tensor]:
    """A bit for each token that has occurred, [rows, words], and how often it has in the output, [rows, vocabulary].

    `histories` is [rows, 3]: where in `table` each starts, its output starts, and it ends. Only the counts of tokens
    whose bit is set are written, since clearing them all would take longer than reading the logits.
    """
    seen = table.new_zeros(len(histories), -(-vocab_size // TOKENS_PER_WORD))
    counts = table.new_empty(len(histories), vocab_size)
    for row, (start, output, end) in enumerate(histories.tolist()):
        if start < end:
            ids, generated = table[start:end].unique(), table[output:end]
            seen[row].index_add_(0, ids // TOKENS_PER_WORD, 1 << ids % TOKENS_PER_WORD)
            counts[row, ids] = 0
            counts[row].index_add_(0, generated, torch.ones_like(generated))
    return seen, counts


def _penalized(logits: Tensor, penalties: Penalties | None) -> Tensor:
    """A float32 copy. Repetition counts the prompt and the output; presence and frequency count the output alone."""
    scores = logits.to(torch.float32, copy=True)
    if penalties is not None:
        rows, words = penalties.seen.nonzero(as_tuple=True)
        bits = penalties.seen[rows, words, None] >> torch.arange(TOKENS_PER_WORD, device=logits.device)
        which, nth = (bits & 1).nonzero(as_tuple=True)
        rows, ids = rows[which], words[which] * TOKENS_PER_WORD + nth
        x, counts, repetition = scores[rows, ids], penalties.counts[rows, ids], penalties.repetition[rows]
        x = torch.where(x > 0, x / repetition, x * repetition)
        scores[rows, ids] = x - penalties.frequency[rows] * counts - penalties.presence[rows] * (counts > 0)
    return scores


def find_winners(
    logits: Tensor,
    temperatures: Tensor,
    keys: Tensor,
    first_id: int = 0,
    thresholds: Tensor | None = None,
    penalties: Penalties | None = None,
) -> Tensor:
    """float32 [rows, 2]: the best score and its token, among logits no lower than the row's top-k/top-p threshold.

    `logits` are those of the ids from `first_id` on, and all of them if there are `penalties`. A temperature of 0 is
    greedy. A NaN scores +inf.
    """
    if not logits.shape[1]:
        return temperatures.new_full((len(logits), 2), -torch.inf)
    scores = _penalized(logits, penalties)
    if thresholds is not None:
        scores.masked_fill_(scores < thresholds[:, None], -torch.inf)
    if len(rows := temperatures.nonzero().squeeze(1)):
        ids = torch.arange(first_id, first_id + scores.shape[1], dtype=torch.int32, device=scores.device)
        bits = _mix(_mix(ids ^ keys[rows, :1]) + keys[rows, 1:])
        # Small numbers give the large noise that lets a rare token win, and float32 is finest there.
        uniform = (((bits & 0x7FFFFFFF).float() + 0.5) * 2.0**-31).clamp_(max=1 - 2.0**-24)
        scores[rows] = scores[rows] / temperatures[rows, None] - (-(-uniform).log1p()).log()
    best, places = scores.max(dim=1)
    return torch.stack([torch.where(best.isnan(), torch.inf, best), (first_id + places).float()], dim=1)


def pick_tokens(winners: Tensor, table: Tensor, places: Tensor) -> Tensor:
    """int32 tokens from the shards' winners, [shards, rows, 2]. A tie goes to the lowest, and ±inf is `NOT_FINITE`.

    They also go to `places` in `table`, with 0 for `NOT_FINITE`: the next step embeds them before the host has looked.
    """
    best, shards = winners[..., 0].max(dim=0)
    tokens = torch.where(best.isfinite(), winners[..., 1].gather(0, shards[None])[0].int(), NOT_FINITE)
    table[places] = tokens.clamp(min=0)
    return tokens


def find_thresholds(
    logits: Tensor,
    temperatures: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    min_p: Tensor,
    penalties: Penalties | None = None,
) -> Tensor:
    """For each row, the logits from this value up are those that min-p, top-k and top-p keep, in that order.

    Ties with the last are kept too.
    """
    thresholds = torch.full_like(temperatures, -torch.inf)
    filtered = (temperatures > 0) & ((top_k > 0) | (top_p < 1) | (min_p > 0))
    if penalties is not None and filtered.any():
        logits = _penalized(logits, penalties)
    for row in (filtered & logits.amax(dim=1).isfinite()).nonzero().squeeze(1).tolist():
        kept, temperature = logits[row].float(), temperatures[row]
        kept = kept[kept >= kept.max() + temperature * min_p[row].log()]
        if 0 < top_k[row] < len(kept):
            kept = kept[kept >= kept.topk(int(top_k[row])).values[-1]]
        if top_p[row] < 1:
            kept = kept.sort(descending=True).values
            mass = ((kept - kept[0]) / temperature).exp().double().cumsum(0)
            kept = kept[: int((mass < top_p[row] * mass[-1]).sum()) + 1]
        thresholds[row] = kept.min()
    return thresholds
