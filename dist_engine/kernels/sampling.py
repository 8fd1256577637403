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

    seen: Tensor  # int32 [rows, words]
    counts: Tensor  # int32 [rows, vocabulary]
    repetition: Tensor  # float32 [rows], as are the next two
    presence: Tensor
    frequency: Tensor


def noise_keys(seeds: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return two int32 keys for each uint64 seed and position, by SplitMix64."""
    keys = seeds
    for step in (np.uint64(1), positions.astype(np.uint64)):
        keys = keys + step * np.uint64(0x9E3779B97F4A7C15)
        keys = (keys ^ (keys >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
        keys = (keys ^ (keys >> 27)) * np.uint64(0x94D049BB133111EB)
        keys = keys ^ (keys >> 31)
    return keys.view(np.int32).reshape(-1, 2)


def _hash(x: Tensor) -> Tensor:
    # The masks make torch's signed shifts logical.
    x = (x ^ ((x >> 16) & 0xFFFF)) * MULTIPLIERS[0]
    x = (x ^ ((x >> 15) & 0x1FFFF)) * MULTIPLIERS[1]
    return x ^ ((x >> 16) & 0xFFFF)


def count_tokens(table: Tensor, histories: Tensor, vocab_size: int) -> tuple[Tensor, Tensor]:
    """Return a bit for each token that a history has, [rows, words], and its count in the output, [rows, vocabulary].

    `histories` is [rows, 3]: where in `table` each starts, its output starts, and it ends. Only the counts of tokens
    whose bit is set are written, since clearing them all would take longer than reading the logits.
    """
    seen = table.new_zeros(len(histories), -(-vocab_size // TOKENS_PER_WORD))
    counts = table.new_empty(len(histories), vocab_size)
    for row, (start, output_start, stop) in enumerate(histories.tolist()):
        if start < stop:
            ids = table[start:stop].unique()
            output = table[output_start:stop]
            seen[row].index_add_(0, ids // TOKENS_PER_WORD, 1 << (ids % TOKENS_PER_WORD))
            counts[row, ids] = 0
            counts[row].index_add_(0, output, torch.ones_like(output))
    return seen, counts


def _seen_tokens(seen: Tensor) -> tuple[Tensor, Tensor]:
    """Return the row and the token id of each bit that is set."""
    rows, words = seen.nonzero(as_tuple=True)
    bits = (seen[rows, words, None] >> torch.arange(TOKENS_PER_WORD, device=seen.device)) & 1
    nonzero_word, bit = bits.nonzero(as_tuple=True)
    return rows[nonzero_word], words[nonzero_word] * TOKENS_PER_WORD + bit


def penalized(logits: Tensor, penalties: Penalties | None) -> Tensor:
    """Return a float32 copy with the penalties. Repetition counts the whole history, and the others only the output."""
    scores = logits.to(torch.float32, copy=True)
    if penalties is None:
        return scores
    rows, ids = _seen_tokens(penalties.seen)
    x = scores[rows, ids]
    counts = penalties.counts[rows, ids]
    repetition = penalties.repetition[rows]
    x = torch.where(x > 0, x / repetition, x * repetition)
    presence = torch.where(counts > 0, penalties.presence[rows], 0)
    scores[rows, ids] = x - penalties.frequency[rows] * counts - presence
    return scores


def _gumbel_noise(ids: Tensor, keys: Tensor) -> Tensor:
    """Return [rows, ids], for `keys` [rows, 2]."""
    bits = _hash(_hash(ids ^ keys[:, :1]) + keys[:, 1:])
    # Small numbers give the large noise that lets a rare token win, and float32 is finest there.
    uniform = (((bits & 0x7FFFFFFF).float() + 0.5) * 2.0**-31).clamp_(max=1 - 2.0**-24)
    exponential = -(-uniform).log1p()
    return -exponential.log()


def find_winners(
    logits: Tensor,
    temperatures: Tensor,
    keys: Tensor,
    first_id: int = 0,
    thresholds: Tensor | None = None,
    penalties: Penalties | None = None,
) -> Tensor:
    """Return float32 [rows, 2]: the best score and its token, among the logits that reach the row's threshold.

    `logits` are those of the ids from `first_id` on, and all of them if there are `penalties`. A temperature of 0 is
    greedy. A NaN scores +inf.
    """
    if not logits.shape[1]:
        return temperatures.new_full((len(logits), 2), -torch.inf)
    scores = penalized(logits, penalties)
    if thresholds is not None:
        scores.masked_fill_(scores < thresholds[:, None], -torch.inf)
    sampled = temperatures.nonzero().squeeze(1)
    if len(sampled):
        ids = torch.arange(first_id, first_id + scores.shape[1], dtype=torch.int32, device=scores.device)
        scores[sampled] = scores[sampled] / temperatures[sampled, None] + _gumbel_noise(ids, keys[sampled])
    best_scores, best_indices = scores.max(dim=1)
    best_scores = torch.where(best_scores.isnan(), torch.inf, best_scores)
    return torch.stack([best_scores, (first_id + best_indices).float()], dim=1)


def pick_tokens(winners: Tensor, table: Tensor, table_indices: Tensor) -> Tensor:
    """Return int32 tokens from the shards' winners [shards, rows, 2]. A tie goes to the lowest shard.

    A score of ±inf gives `NOT_FINITE`. The tokens also go into `table`, with 0 for `NOT_FINITE`, since the next step
    embeds them before the host has looked.
    """
    best_scores, best_shards = winners[..., 0].max(dim=0)
    best_tokens = winners[..., 1].gather(0, best_shards[None])[0].int()
    tokens = torch.where(best_scores.isfinite(), best_tokens, NOT_FINITE)
    table[table_indices] = tokens.clamp(min=0)
    return tokens


def find_thresholds(
    logits: Tensor,
    temperatures: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    min_p: Tensor,
    penalties: Penalties | None = None,
) -> Tensor:
    """Return each row's threshold. The logits that reach it are those that min-p, top-k and top-p keep, in that order.

    Ties with the last are kept too.
    """
    thresholds = torch.full_like(temperatures, -torch.inf)
    filtered = (temperatures > 0) & ((top_k > 0) | (top_p < 1) | (min_p > 0))
    if penalties is not None and filtered.any():
        logits = penalized(logits, penalties)
    for row in (filtered & logits.amax(dim=1).isfinite()).nonzero().squeeze(1).tolist():
        kept = logits[row].float()
        temperature = temperatures[row]
        kept = kept[kept >= kept.max() + temperature * min_p[row].log()]
        if 0 < top_k[row] < len(kept):
            kept = kept[kept >= kept.topk(int(top_k[row])).values[-1]]
        if top_p[row] < 1:
            kept = kept.sort(descending=True).values
            cumulative = ((kept - kept[0]) / temperature).exp().double().cumsum(0)
            below_top_p = int((cumulative < top_p[row] * cumulative[-1]).sum())
            kept = kept[: below_top_p + 1]
        thresholds[row] = kept.min()
    return thresholds
