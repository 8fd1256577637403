"""DeepSeek-V4's attention: a window and pooled entries under one softmax.

As in sparse attention, each token is a decode over blocks of one entry, whose block table lists the entries that it
sees. Under DCP only the pooled entries are sharded. Every token's queries then go to all ranks, and the first rank adds
the window.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_engine.attention.contract import Batch
from dist_engine.attention.dcp import MAX_MOVED_TOKENS, HeadExchange, ShardedDecodePlan
from dist_engine.attention.metadata import MetadataBuilder, PagedKeys, Planner, Sequences
from dist_engine.attention.plans import AttentionPlan, Segment
from dist_engine.attention.shapes import RankShapes, compressed_layer
from dist_engine.kernels.compressed import KeyChoice, Tokens

# A step's tokens take turns with one table of at most so many slots.
_MAX_SLOTS = 16 << 20


class CompressedPlan(NamedTuple):
    """Each layer fills the batch's block table and lengths with `list_slots` before it attends."""

    tokens: Tokens
    choice: KeyChoice  # without the layer's top-k indices
    batch: Batch
    on_listed: AttentionPlan


class CompressedPlanner(Planner):
    writes_slots = False  # the kernels find their slots in the block tables

    def __init__(self, shapes: RankShapes, max_len: int, exchange: HeadExchange | None, has_window: bool) -> None:
        """`exchange` is for pooled entries under DCP, where only one rank `has_window`."""
        spec = shapes.spec
        self._max_len = max_len
        self._exchange = exchange
        self._top_k = spec.top_k
        self._layer = compressed_layer(shapes)
        self._choice = KeyChoice(
            window=(spec.window or max_len) if has_window else 0,
            pool_size=spec.pooling.size if spec.pooling else 0,
        )
        self.output_shape = shapes.output_shape
        self.output_dtype = shapes.own_layer.dtype

    def plan(self, sequences: Sequences, builder: MetadataBuilder) -> list[Segment[CompressedPlan]]:
        tokens = sequences.by_token()
        is_static = builder.buffers.persistent
        width = self._width(self._max_len if is_static else int(tokens.kv_lens.max()))
        round_tokens = MAX_MOVED_TOKENS if self._exchange else max(_MAX_SLOTS // width, 1)
        if is_static:  # a graph has one round
            round_tokens = len(tokens)
        slots = builder.buffers.empty((builder.group, "listed slots"), min(round_tokens, len(tokens)), width)
        if not is_static:  # no kernel fills it while they are precompiled
            slots.zero_()
        rounds = [tokens[start : start + round_tokens] for start in range(0, len(tokens), round_tokens)]
        return [Segment(len(part), self._plan_round(part, slots[: len(part)], builder)) for part in rounds]

    def _width(self, longest: int) -> int:
        """Return the most entries that a query can see."""
        window, pool_size, _ = self._choice
        if not pool_size:
            return window
        return window + (self._top_k or max(longest // pool_size, 1))

    def _plan_round(self, tokens: Sequences, slots: Tensor, builder: MetadataBuilder) -> CompressedPlan:
        window, pool_size, _ = self._choice
        upper_bounds = np.minimum(tokens.kv_lens, window)
        if pool_size:
            upper_bounds += np.minimum(tokens.kv_lens // pool_size, slots.shape[1] - window)
        listed = PagedKeys(Sequences.numbered(tokens.query_lens, upper_bounds), slots)
        batch = builder.batch("compressed", self._layer, listed)
        on_listed: AttentionPlan = builder.plan_batch("compressed", batch, returns_lse=True)
        if self._exchange:
            on_listed = ShardedDecodePlan(self._exchange, on_listed)
        on_device = Tokens(*builder.upload("compressed tokens", tokens.rows, tokens.prefix_lens))
        return CompressedPlan(on_device, self._choice, batch, on_listed)


class PoolingPlanner(Planner):
    """For the pooled entries and their inputs, which no mixer of their own reads."""

    writes_slots = False
    output_shape = (0,)
    output_dtype = torch.int32

    def plan(self, sequences: Sequences, builder: MetadataBuilder) -> None:
        return None
