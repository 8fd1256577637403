"""From logits to tokens in the token table: the sampling kernels' inputs, their order, and their proof at start-up."""

import logging
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dist_engine.buffers import as_int64, upload
from dist_engine.kernels import registry
from dist_engine.kernels import sampling as references
from dist_engine.kernels.proof import Proof, count_differences
from dist_engine.kernels.sampling import Penalties, noise_keys
from dist_engine.layers.embedding import VocabShard
from dist_engine.layers.kernel_table import KernelTable
from dist_engine.parallel.groups import Group

_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
_FILTERS = ("top_k", "top_p", "min_p")
# The settings that the proof samples with. The temperatures are high, so that a wrong threshold gives another token.
_PROBE_FIELDS = ("temperature", *_FILTERS, *_PENALTIES)
_PROBES = np.array(
    [
        (0, 0, 1, 0, 1, 0, 0),
        (0, 0, 1, 0, 1.5, 0, 0),
        (1, 0, 1, 0, 1, 2, 0),
        (9, 20, 0.8, 0, 1.05, 0, 0),
        (9, 300, 1, 0, 1, 0, 1),
        (2, 0, 0.3, 0, 1, 0, 0),
        (9, 0, 1, 0.8, 0.9, -1, 0.5),
    ],
    dtype=[(name, np.int32 if name == "top_k" else np.float32) for name in _PROBE_FIELDS],
)

_log = logging.getLogger("dist_engine")


def plain_inputs(settings: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
    """Return temperatures, noise keys, and where each new token goes. `starts` are the rows' places in the table."""
    temperatures = settings["temperature"]
    is_greedy = np.count_nonzero(temperatures) == 0  # and so needs no noise, whose keys are slow to make
    keys = np.zeros((len(settings), 2), dtype=np.int32) if is_greedy else noise_keys(settings["seed"], lengths)
    return [temperatures, keys, as_int64(starts + lengths)]


def filter_inputs(settings: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
    """Return the histories to count, the penalties, and top-k, top-p and min-p."""
    lengths = np.where(settings["penalized"], lengths, 0)
    prompt_ends = starts + np.minimum(settings["prompt_len"], lengths)
    histories = np.stack([starts, prompt_ends, starts + lengths], axis=1)
    return [as_int64(histories), *(settings[name] for name in (*_PENALTIES, *_FILTERS))]


class TokenPicker:
    """Its methods take the logits, and then `plain_inputs` on the device."""

    def __init__(self, shard: VocabShard, tp: Group, token_table: Tensor, kernel_table: KernelTable) -> None:
        self._shard = shard
        self._tp = tp
        self._token_table = token_table
        self._logits_to_filter = kernel_table.logits_to_filter
        self._kernels: Any = registry  # or the module of their references

    @property
    def fits_graphs(self) -> bool:
        """The reference implementations do not, since they wait for the device."""
        return self._kernels is registry

    def from_shards(self, logits: Tensor, temperatures: Tensor, keys: Tensor, places: Tensor) -> Tensor:
        """Sample from this rank's part of the vocabulary. The ranks exchange only a score and a token for each row."""
        winners = self._kernels.find_winners(logits, temperatures, keys, self._shard.ids.start)
        return self._kernels.pick_tokens(self._tp.all_gather(winners), self._token_table, places)

    def from_whole(self, logits: Tensor, *inputs: Tensor) -> Tensor:
        """Sample from the whole vocabulary. `filter_inputs` can follow."""
        return _from_whole(self._kernels, self._token_table, self._logits_to_filter(logits), *inputs)

    def processed_logits(self, logits: Tensor, tokens: Tensor, *inputs: Tensor) -> Tensor:
        """Return the float32 logits that `from_whole` has sampled these tokens from. Those filtered out are -inf."""
        temperatures, _, _, *filters = inputs
        logits = self._logits_to_filter(logits)
        thresholds, penalties = _find_filters(self._kernels, self._token_table, logits, temperatures, *filters)
        scores = references.penalized(logits, penalties)
        if thresholds is not None:
            # The kernels round a penalty otherwise, which must not filter out the token that they chose.
            sampled = scores.gather(1, tokens.long().clamp(min=0)[:, None])
            scores.masked_fill_(scores < torch.minimum(thresholds[:, None], sampled), -torch.inf)
        return scores / temperatures.where(temperatures > 0, 1.0)[:, None]

    def prove(self, dtype: torch.dtype) -> None:
        """Unless the kernels sample as their references do on every TP rank, have the references serve."""
        device = self._token_table.device
        table, logits, inputs = _probe(self._shard.vocab_size, dtype)
        logits = self._logits_to_filter(logits)

        def sample(kernels: Any, device: torch.device) -> Tensor:
            return _from_whole(kernels, table.to(device, copy=True), logits.to(device), *upload(device, *inputs))

        holds = Proof(
            name="The sampling kernels",
            run=lambda: sample(registry, device),
            reference=lambda: sample(references, torch.device("cpu")),
            tolerance=0,
            fallback=lambda problem: _log.warning("%s. PyTorch samples, more slowly.", problem),
            measure=count_differences,
            if_wrong="give other tokens than their reference implementations",
        ).check()
        num_failures = self._tp.all_reduce(torch.tensor([0.0 if holds else 1.0], device=device)).item()
        if num_failures:
            self._kernels = references


def _from_whole(
    kernels: Any, table: Tensor, logits: Tensor, temperatures: Tensor, keys: Tensor, places: Tensor, *filters: Tensor
) -> Tensor:
    thresholds, penalties = _find_filters(kernels, table, logits, temperatures, *filters)
    winners = kernels.find_winners(logits, temperatures, keys, 0, thresholds, penalties)
    return kernels.pick_tokens(winners[None], table, places)


def _find_filters(
    kernels: Any, table: Tensor, logits: Tensor, temperatures: Tensor, *filters: Tensor
) -> tuple[Tensor | None, Penalties | None]:
    """Return each row's threshold and penalties, if there are `filter_inputs`."""
    if not filters:
        return None, None
    histories, repetition, presence, frequency, top_k, top_p, min_p = filters
    seen, counts = kernels.count_tokens(table, histories, logits.shape[1])
    penalties = Penalties(seen, counts, repetition, presence, frequency)
    return kernels.find_thresholds(logits, temperatures, top_k, top_p, min_p, penalties), penalties


def _probe(vocab_size: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, list[np.ndarray]]:
    """Return a token table, logits and inputs. A history holds its row's likeliest tokens, so that penalties matter."""
    num_rows = len(_PROBES)
    logits = (3 * torch.randn(num_rows, vocab_size, generator=torch.Generator().manual_seed(0))).to(dtype)
    table = logits.topk(min(8, vocab_size)).indices.int().repeat(1, 3)
    starts = np.arange(num_rows) * table.shape[1]
    lengths = np.full(num_rows, table.shape[1] - 1)
    settings: Any = {name: _PROBES[name] for name in _PROBE_FIELDS}
    settings |= {"seed": np.arange(num_rows, dtype=np.uint64), "prompt_len": 4, "penalized": True}
    return table.flatten(), logits, plain_inputs(settings, starts, lengths) + filter_inputs(settings, starts, lengths)
