"""Attention in which an image's tokens also see the later ones of their run, as in Gemma.

No backend is asked for that. The runs are cut out of their chunks and computed here in torch, and the text around them
goes to the backend as ever.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_engine.attention.contract import KVCache, LayerShape, starts_of
from dist_engine.attention.dcp import ShardedPlanner
from dist_engine.attention.local import LocalPlanner
from dist_engine.attention.metadata import MetadataBuilder, Sequences
from dist_engine.attention.plans import AttentionPlan, AttentionState, Segment, merge
from dist_engine.kernels.fp8 import as_bytes

_KEYS_AT_ONCE = 1024  # which bounds the scores' memory


class BidirectionalPlan(NamedTuple):
    """One run. Its queries are the last of `kv_len` keys, and each sees them all, from the start of its own window."""

    layer: LayerShape
    table: Tensor  # int32 [blocks]
    kv_len: int

    def attend(self, q: Tensor, cache: KVCache) -> AttentionState:
        if not self.layer.num_heads:  # a rank that only lends its keys
            return AttentionState(q[..., : cache.values.shape[-1]], None)
        window = self.layer.window or self.kv_len
        first_query = self.kv_len - len(q)
        first_keys = torch.arange(first_query, self.kv_len, device=q.device) - window + 1
        starts = range(max(first_query - window + 1, 0), self.kv_len, _KEYS_AT_ONCE)
        states = (self._attend_from(start, q, cache, first_keys) for start in starts)
        return reduce(merge, states)

    def _attend_from(self, start: int, q: Tensor, cache: KVCache, first_keys: Tensor) -> AttentionState:
        positions = torch.arange(start, min(start + _KEYS_AT_ONCE, self.kv_len), device=q.device)
        blocks = self.table[positions // self.layer.block_size]
        offsets = positions % self.layer.block_size
        keys, values = (as_bytes(held)[blocks, offsets].view(held.dtype) for held in (cache.keys, cache.values))
        by_kv_head = q.unflatten(1, (keys.shape[1], -1)).float()
        scores = torch.einsum("qhgd,khd->qhgk", by_kv_head, keys.float()).mul_(self.layer.scale)
        scores.masked_fill_((positions < first_keys[:, None])[:, None, None], -torch.inf)
        lse = scores.logsumexp(dim=-1)
        # A query that sees none of these keys has an LSE of -inf, and must get weights of 0.
        weights = scores.sub_(lse.nan_to_num(neginf=0.0)[..., None]).exp_()
        output = torch.einsum("qhgk,khd->qhgd", weights, values.float())
        return AttentionState(output.flatten(1, 2), lse.flatten(1))


def plan_with_runs(
    planner: LocalPlanner | ShardedPlanner, sequences: Sequences, builder: MetadataBuilder, runs: Sequence[range]
) -> list[Segment[AttentionPlan]]:
    """Return a step's segments. `runs` are among the step's tokens, and each lies within one request's."""
    segments: list[Segment[AttentionPlan]] = []
    for pieces, is_run in _pieces(sequences.drafts_as_decodes, runs):
        if is_run:
            (keys,) = planner.keys.whole(pieces, builder)
            plan = BidirectionalPlan(planner.own_layer, keys.table[0], int(keys.sequences.kv_lens[0]))
            segments.append(Segment(pieces.num_tokens, plan, keys.gather_keys))
        else:
            segments += planner.plan(pieces, builder)
        builder = builder._replace(prefixes=None)  # only the step's leading decodes share keys
    return segments


def _pieces(sequences: Sequences, runs: Sequence[range]) -> Iterator[tuple[Sequences, bool]]:
    """Cut the requests' queries at the runs. Yield each run alone, and all the text between two runs together."""
    request_starts = starts_of(sequences.query_lens)
    run_starts = {run.start for run in runs}
    cuts = np.array(sorted({*request_starts.tolist(), *run_starts, *(run.stop for run in runs)}))
    requests = np.searchsorted(request_starts, cuts[:-1], side="right") - 1
    kv_lens = sequences.prefix_lens[requests] + cuts[1:] - request_starts[requests]
    pieces = Sequences(sequences.rows[requests], np.diff(cuts), kv_lens)
    run_of_piece = [start if start in run_starts else None for start in cuts[:-1].tolist()]
    first = 0
    for run, members in groupby(run_of_piece):
        stop = first + len(list(members))
        yield pieces[first:stop], run is not None
        first = stop
