"""Plans sparse attention over ordinary keys and values. MLA's is in `mla.py`."""

from enum import IntEnum
from itertools import pairwise

import numpy as np

from dist_engine.attention.dcp import ShardedPlanner
from dist_engine.attention.local import LocalPlanner
from dist_engine.attention.metadata import MetadataBuilder, Planner, Sequences
from dist_engine.attention.plans import AttentionPlan, Segment
from dist_engine.attention.shapes import RankShapes
from dist_engine.attention.sparse import SparsePlanner


class _Kind(IntEnum):
    DECODE = 0
    DENSE_PREFILL = 1  # up to the top k, every key is selected
    SPARSE_PREFILL = 2


class SparseGqaPlanner(Planner):
    def __init__(self, shapes: RankShapes, dense: LocalPlanner | ShardedPlanner, sparse: SparsePlanner) -> None:
        self._top_k = shapes.top_k
        self._dense = dense
        self._sparse = sparse
        self.output_shape = dense.output_shape
        self.output_dtype = dense.output_dtype

    def plan(self, sequences: Sequences, builder: MetadataBuilder) -> list[Segment[AttentionPlan]]:
        """Consecutive requests of one kind are planned together."""
        sequences = sequences.drafts_as_decodes
        if sequences.only_decodes:
            return self._sparse.plan(sequences, builder)
        kinds = np.where(sequences.kv_lens <= self._top_k, _Kind.DENSE_PREFILL, _Kind.SPARSE_PREFILL)
        kinds[sequences.query_lens == 1] = _Kind.DECODE
        changes = np.flatnonzero(np.diff(kinds)) + 1
        segments = []
        for start, stop in pairwise([0, *changes.tolist(), len(sequences)]):
            planner = self._dense if kinds[start] == _Kind.DENSE_PREFILL else self._sparse
            segments += planner.plan(sequences[start:stop], builder)
        return segments
