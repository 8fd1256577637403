"""From logits to tokens in the token table: the sampling kernels' inputs, their order, and their proof at start-up."""

import logging
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dist_engine.buffers import as_int64, upload
from dist_engine.kernels import registry
from dist_engine.kernels import sampling as references
from dist_engine.kernels.sampling import Penalties, noise_keys
from dist_engine.layers.embedding import VocabShard
from dist_engine.parallel.groups import Group

_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
_FILTERS = ("top_k", "top_p", "min_p")
# The temperatures are high, so that a wrong threshold gives another token.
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
    dtype=[(name, np.int32 if name == "top_k" else np.float32) for name in ("temperature", *_FILTERS, *_PENALTIES)],
)


def plain_inputs(settings: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
    """Temperatures, noise keys, and where each new token goes. `starts` are the requests' places in the table."""
    return [settings["temperature"], noise_keys(settings["seed"], lengths), as_int64(starts + lengths)]


def filter_inputs(settings: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
    """The histories to count, the penalties, and top-k, top-p and min-p."""
    lengths = lengths * settings["penalized"]
    histories = np.stack([starts, starts + np.minimum(settings["prompt_len"], lengths), starts + lengths], axis=1)
    return [as_int64(histories), *(settings[name] for name in (*_PENALTIES, *_FILTERS))]


class TokenPicker:
    """Its methods take the logits, and then `plain_inputs` on the device."""

    def __init__(self, shard: VocabShard, tp: Group, table: Tensor, deterministic: bool = False) -> None:
        self._shard, self._tp, self._table, self._deterministic = shard, tp, table, deterministic
        self._kernels: Any = registry

    @property
    def fits_graphs(self) -> bool:
        """The reference implementations wait for the device."""
        return self._kernels is registry

    def from_shards(self, logits: Tensor, temperatures: Tensor, keys: Tensor, places: Tensor) -> Tensor:
        """The ranks exchange only a score and a token for each row."""
        winners = self._kernels.find_winners(logits, temperatures, keys, self._shard.ids.start)
        return self._kernels.pick_tokens(self._tp.all_gather(winners), self._table, places)

    def from_whole(self, logits: Tensor, *inputs: Tensor) -> Tensor:
        """`filter_inputs` can follow."""
        if self._deterministic:  # on a GPU, the logits' type and stride choose the order of top-p's sums
            logits = logits.float().contiguous()
        return _from_whole(self._kernels, self._table, logits, *inputs)

    def prove(self, dtype: torch.dtype) -> None:
        """Unless the kernels sample as their references do on every TP rank, the references serve."""
        dtype = torch.float32 if self._deterministic else dtype  # as in `from_whole`
        probe, device = _probe(self._shard.vocab_size, dtype), self._table.device
        try:
            same = _tokens(registry, device, *probe) == _tokens(references, torch.device("cpu"), *probe)
            problem = "" if same else "give other tokens than their reference implementations"
        except Exception as error:  # such as a compiler's
            problem = f"fail with {error!r}"
        if problem:
            logging.getLogger("dist_engine").warning("The sampling kernels %s. PyTorch samples, more slowly.", problem)
        if self._tp.all_reduce(torch.tensor([float(bool(problem))], device=device)).item():
            self._kernels = references


def _from_whole(
    kernels: Any, table: Tensor, logits: Tensor, temperatures: Tensor, keys: Tensor, places: Tensor, *filters: Tensor
) -> Tensor:
    thresholds = penalties = None
    if filters:
        histories, repetition, presence, frequency, top_k, top_p, min_p = filters
        seen, counts = kernels.count_tokens(table, histories, logits.shape[1])
        penalties = Penalties(seen, counts, repetition, presence, frequency)
        thresholds = kernels.find_thresholds(logits, temperatures, top_k, top_p, min_p, penalties)
    winners = kernels.find_winners(logits, temperatures, keys, 0, thresholds, penalties)
    return kernels.pick_tokens(winners[None], table, places)


def _probe(vocab_size: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, list[np.ndarray]]:
    """A token table, logits and inputs. Each history holds its row's likeliest tokens, so that the penalties matter."""
    rows, random = len(_PROBES), torch.Generator().manual_seed(0)
    logits = (3 * torch.randn(rows, vocab_size, generator=random)).to(dtype)
    table = logits.topk(min(8, vocab_size)).indices.int().repeat(1, 3)
    starts, lengths = np.arange(rows) * table.shape[1], np.full(rows, table.shape[1] - 1)
    settings: Any = {name: _PROBES[name] for name in _PROBES.dtype.names or ()}
    settings |= {"seed": np.arange(rows, dtype=np.uint64), "prompt_len": 4, "penalized": True}
    return table.flatten(), logits, plain_inputs(settings, starts, lengths) + filter_inputs(settings, starts, lengths)


def _tokens(kernels: Any, device: torch.device, table: Tensor, logits: Tensor, inputs: list[np.ndarray]) -> list[int]:
    return _from_whole(kernels, table.to(device, copy=True), logits.to(device), *upload(device, *inputs)).tolist()
