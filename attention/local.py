"""Attention on a rank that holds all of its heads' keys. `dcp` has the counterpart of each class."""

from dist_engine.attention.metadata import MetadataBuilder, PagedKeys, Planner, Sequences
from dist_engine.attention.plans import AttentionPlan, Segment
from dist_engine.attention.shapes import RankShapes
from dist_engine.parallel.layout import ceil_div


class LocalKeys:
    """Finds requests' keys in the layer's own cache."""

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size

    def on_this_rank(self, sequences: Sequences, builder: MetadataBuilder) -> PagedKeys:
        num_blocks = ceil_div(max(sequences.kv_lens.tolist()), self._block_size)
        table = builder.block_table("local", sequences.rows, num_blocks)
        return PagedKeys(Sequences.numbered(sequences.query_lens, sequences.kv_lens), table)

    def whole(self, sequences: Sequences, builder: MetadataBuilder) -> list[PagedKeys]:
        """Return all keys, in rounds of consecutive requests. Here one round has them all."""
        return [self.on_this_rank(sequences, builder)]


class LocalPlanner(Planner):
    def __init__(self, shapes: RankShapes) -> None:
        self.own_layer = shapes.own_layer
        self._returns_lse = shapes.spec.sinks
        self.keys = LocalKeys(self.own_layer.block_size)
        self.output_shape = shapes.output_shape
        self.output_dtype = self.own_layer.dtype
        self.sharing_layer = self.own_layer

    def plan(self, sequences: Sequences, builder: MetadataBuilder) -> list[Segment[AttentionPlan]]:
        sequences = sequences.drafts_as_decodes
        keys = self.keys.on_this_rank(sequences, builder)
        shared = builder.shared_keys(self.own_layer, sequences.rows, keys)
        return [Segment(sequences.num_tokens, builder.plan("local", self.own_layer, keys, self._returns_lse, shared))]
