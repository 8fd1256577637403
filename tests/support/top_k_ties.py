"""Makes engines break the indexer's ties alike, so that their tokens can be compared exactly.

Top k is not continuous. Where the k-th and the next score are equal but for rounding, two right engines can select
different keys, and from then on sample different tokens. So each later selection for a prefix is replaced by the
first one, and every such replacement must turn out to be a tie in transformers.
"""

from typing import NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from dist_engine.layers.indexer import Indexer

# Of the token's largest score. That is about 100 times float32's precision, and a hundredth of what the checker allows.
TIE = 1e-5


class Disagreement(NamedTuple):
    layer: int
    prefix: tuple[int, ...]
    keys: frozenset[int]  # the positions that only one of the two selections has


class _TopKInputs(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.last = None

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.topk, torch.Tensor.topk):
            self.last = args[0]
        return function(*args, **kwargs or {})


class TopKTies:
    def __init__(self, monkeypatch, target, max_model_len):
        self.disagreements = set()
        self._model = target.model
        self._row_length = max_model_len + 1
        self._first_selections = {}
        select = Indexer.__call__

        def select_as_at_first(indexer, x, compressed_queries, batch):
            indices = select(indexer, x, compressed_queries, batch)
            if batch.target_hidden is None:  # a draft head's selections change only its drafts
                self._replace_by_first(indexer._cache_id.layer, batch, indices)
            return indices

        monkeypatch.setattr(Indexer, "__call__", select_as_at_first)

    def _replace_by_first(self, layer, batch, indices):
        dummy_row_start = len(batch.token_table) - self._row_length
        for place, selected in zip(batch.token_index.tolist(), indices, strict=True):
            if place >= dummy_row_start:
                continue
            prefix = tuple(batch.token_table[place - place % self._row_length : place + 1].tolist())
            first = self._first_selections.setdefault((layer, prefix), selected.tolist())
            if differing := frozenset(first) ^ frozenset(selected.tolist()):
                self.disagreements.add(Disagreement(layer, prefix, differing))
                selected.copy_(torch.tensor(first))

    def gap(self, disagreement):
        """How far apart transformers scores the keys, as a share of the token's largest score."""
        scores = []
        indexer = self._model.model.layers[disagreement.layer].self_attn.indexer
        with torch.inference_mode(), _TopKInputs() as inputs:
            hook = indexer.register_forward_hook(lambda *_: scores.append(inputs.last[0, -1]))
            self._model(torch.tensor([disagreement.prefix]), use_cache=False)
            hook.remove()
        contested = scores[0][list(disagreement.keys)]
        return float((contested.max() - contested.min()) / scores[0].abs().max())

    def assert_only_ties_were_replaced(self):
        for disagreement in self.disagreements:
            assert self.gap(disagreement) < TIE, disagreement
