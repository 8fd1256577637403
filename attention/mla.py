"""Plans MLA's attention, in the form that suits each request. `layers/mla.py` runs the plans.

| Form | For | Attends on |
| --- | --- | --- |
| Absorbed | Decodes, and short chunks after a long prefix | The cached latent, as one KV head |
| Expanded | Other prefills | Each head's keys and values, made in a scratch. That is a third of the arithmetic. |
| Sparse | A model with an indexer, past its top k | The latent of the selected tokens |
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from dist_engine.attention.contract import KVCache, LayerShape, starts_of, unroll
from dist_engine.attention.dcp import ShardedPlanner
from dist_engine.attention.local import LocalPlanner
from dist_engine.attention.metadata import MetadataBuilder, PagedKeys, Planner, Sequences, carve, runs_within
from dist_engine.attention.plans import AttentionPlan, Segment
from dist_engine.attention.shapes import RankShapes
from dist_engine.attention.sparse import SparsePlanner
from dist_engine.config.engine import EngineConfig
from dist_engine.parallel.layout import ceil_div
from dist_engine.step import NULL_BLOCK

# The scratch for expanded keys and values. It is larger only where one step's own tokens need more. It should hold
# several long contexts, since the short chunk of one leaves half of a GPU idle.
_EXPANSION_BYTES = 512 << 20


class Costs(NamedTuple):
    """What chooses a form. These are estimates, from the speeds of the kernels."""

    absorbed: float  # of a multiply-add on the latent, over that of an expanded one
    launches: float  # the multiply-adds that a step must save to pay for the launches of expanding
    # So few absorbed tokens after a long prefix cannot fill the device as a prefill, and go as decodes.
    few_tokens: int
    long_prefix: int


COSTS = {
    "cuda": Costs(absorbed=2.5, launches=2e10, few_tokens=128, long_prefix=1024),
    "cpu": Costs(absorbed=1.0, launches=0.0, few_tokens=0, long_prefix=0),
}


class Form(IntEnum):
    """In the order in which a step runs them. Decodes lead, as backends and DCP expect."""

    DECODE = 0
    ABSORBED = 1
    SPARSE = 2
    EXPANDED = 3


class ExpansionPass(NamedTuple):
    """One filling of the scratch. As every cache does, it begins with the block of zeros."""

    blocks: Tensor  # int32: those of the latent cache to expand
    scratch: KVCache
    plan: AttentionPlan  # over the scratch, with the LSE


class MLAMetadata(NamedTuple):
    """A step's queries by form: first those that attend on the latent, and then the expanded ones."""

    on_latent: list[Segment[AttentionPlan]]
    # Requests that fit in the scratch together, or one that takes several passes, whose results merge.
    expanded: list[Segment[list[ExpansionPass]]]
    # int32 [tokens]: from the step's order to that order, and back. None if they are the same.
    order: Tensor | None = None
    inverse_order: Tensor | None = None


def expansion_bytes(config: EngineConfig, shapes: RankShapes) -> int:
    """Return the size of the scratch for expanded keys and values."""
    block_size = config.settings.block_size
    block_bytes = _expanded_block_bytes(shapes.expanded_layer)
    longest_expanded = min(config.max_model_len, shapes.spec.top_k or config.max_model_len)
    blocks_of_all_requests = config.max_num_seqs * ceil_div(longest_expanded, block_size)
    blocks_of_a_step = ceil_div(config.max_num_batched_tokens, block_size) + 1
    num_blocks = min(max(_EXPANSION_BYTES // block_bytes, blocks_of_a_step), blocks_of_all_requests)
    return (1 + num_blocks) * block_bytes


def _expanded_block_bytes(layer: LayerShape) -> int:
    return layer.block_size * layer.num_kv_heads * (layer.head_dim + layer.value_dim) * layer.dtype.itemsize


class Expansion:
    """Plans the passes of the expanded form."""

    def __init__(self, layer: LayerShape, scratch: Tensor) -> None:
        self._layer = layer
        self._max_blocks = len(scratch) // _expanded_block_bytes(layer) - 1
        num_key_items = (1 + self._max_blocks) * layer.block_size * layer.num_kv_heads * layer.head_dim
        self._keys, self._values = scratch.view(layer.dtype).tensor_split([num_key_items])

    def plan(self, keys: PagedKeys, builder: MetadataBuilder) -> list[Segment[list[ExpansionPass]]]:
        segments = []
        for run in runs_within(ceil_div(keys.sequences.kv_lens, self._layer.block_size), self._max_blocks):
            sequences = keys.sequences[run]
            passes = self._passes(sequences, keys.table, builder)
            segments.append(Segment(sequences.num_tokens, passes, keys.gather_keys))
        return segments

    def _passes(self, sequences: Sequences, table: Tensor, builder: MetadataBuilder) -> list[ExpansionPass]:
        """The first pass ends with the queries' own keys. The blocks before it are whole, and wholly visible."""
        block_size = self._layer.block_size
        # Only a request that is alone in its run can be longer than the scratch.
        num_earlier = max(ceil_div(int(sequences.kv_lens[0]), block_size) - self._max_blocks, 0)
        last_keys = Sequences(sequences.rows, sequences.query_lens, sequences.kv_lens - num_earlier * block_size)
        passes = [self._pass(last_keys, table, num_earlier, builder, causal=True)]
        for first_block in range(0, num_earlier, self._max_blocks):
            num_blocks = min(self._max_blocks, num_earlier - first_block)
            earlier_keys = Sequences(sequences.rows, sequences.query_lens, np.array([num_blocks * block_size]))
            passes.append(self._pass(earlier_keys, table, first_block, builder, causal=False))
        return passes

    def _pass(
        self, sequences: Sequences, table: Tensor, first_block: int, builder: MetadataBuilder, causal: bool
    ) -> ExpansionPass:
        """Plan a pass over `kv_lens` keys of each request, from its block `first_block` on."""
        layer = self._layer
        num_blocks = ceil_div(sequences.kv_lens, layer.block_size)
        entries = np.arange(num_blocks.max())
        in_scratch = 1 + starts_of(num_blocks)[:-1, None] + entries
        in_scratch[entries >= num_blocks[:, None]] = NULL_BLOCK
        requests, offsets = unroll(num_blocks)
        rows, columns, scratch_table = builder.upload(
            "expanded", sequences.rows[requests], first_block + offsets, in_scratch
        )
        blocks = F.pad(table[rows, columns], (1, 0), value=NULL_BLOCK)
        shape = (len(blocks), layer.block_size, layer.num_kv_heads)
        scratch = KVCache(carve(self._keys, (*shape, layer.head_dim)), carve(self._values, (*shape, layer.value_dim)))
        keys = PagedKeys(Sequences.numbered(sequences.query_lens, sequences.kv_lens), scratch_table)
        batch = builder.batch("expanded", layer, keys, causal)
        return ExpansionPass(blocks, scratch, builder.plan_batch("expanded", batch, returns_lse=True))


class MLAPlanner(Planner):
    def __init__(
        self,
        shapes: RankShapes,
        dense: LocalPlanner | ShardedPlanner,
        expansion: Expansion | None,
        sparse: SparsePlanner | None,
        costs: Costs,
    ) -> None:
        """`expansion` is None for a backend that attends only on the latent, and `sparse` with no indexer."""
        self._shapes = shapes
        self._dense = dense
        self._expansion = expansion
        self._sparse = sparse
        self._costs = costs
        self.output_shape = shapes.output_shape
        self.output_dtype = shapes.own_layer.dtype
        self.sharing_layer = None if sparse else dense.sharing_layer

    def plan(self, sequences: Sequences, builder: MetadataBuilder) -> MLAMetadata:
        sequences = sequences.drafts_as_decodes
        if sequences.only_decodes:
            return MLAMetadata((self._sparse or self._dense).plan(sequences, builder), expanded=[])
        forms = self.forms(sequences)
        by_form = {form: sequences[forms == form] for form in Form}
        on_latent = self._plan_on_latent(by_form, builder)
        expanded = []
        if self._expansion and by_form[Form.EXPANDED]:
            for keys in self._dense.keys.whole(by_form[Form.EXPANDED], builder):
                expanded += self._expansion.plan(keys, builder)
        if (np.diff(forms) >= 0).all():
            return MLAMetadata(on_latent, expanded)
        order = np.argsort(np.repeat(forms, sequences.query_lens), kind="stable")
        return MLAMetadata(on_latent, expanded, *builder.upload("order", order, np.argsort(order)))

    def _plan_on_latent(self, by_form: dict[Form, Sequences], builder: MetadataBuilder) -> list[Segment[AttentionPlan]]:
        decodes = by_form[Form.DECODE].by_token()
        parts: list[tuple[Sequences, LocalPlanner | ShardedPlanner | SparsePlanner]]
        if self._sparse:
            parts = [(decodes, self._sparse), (by_form[Form.ABSORBED], self._dense)]
            parts.append((by_form[Form.SPARSE], self._sparse))
        else:
            parts = [(decodes + by_form[Form.ABSORBED], self._dense)]
        segments = []
        for sequences, planner in parts:
            if sequences:
                segments += planner.plan(sequences, builder)
        return segments

    def forms(self, sequences: Sequences) -> np.ndarray:
        """Return each request's form. The ranks of a DCP group choose alike, as their collectives need."""
        costs = self._costs
        forms = np.where(sequences.query_lens == 1, Form.DECODE, Form.ABSORBED)
        if self._sparse:  # up to the top k, every key is selected
            forms[(forms == Form.ABSORBED) & (sequences.kv_lens > self._shapes.top_k)] = Form.SPARSE
        if self._expansion:
            saved = self._saved_by_expanding(sequences)
            is_cheaper_expanded = (forms == Form.ABSORBED) & (saved > 0)
            if saved[is_cheaper_expanded].sum() > costs.launches:
                forms[is_cheaper_expanded] = Form.EXPANDED
        is_latent_prefill = np.isin(forms, (Form.ABSORBED, Form.SPARSE))
        is_after_long_prefix = is_latent_prefill & (sequences.prefix_lens >= costs.long_prefix)
        if sequences.query_lens[is_after_long_prefix].sum() <= costs.few_tokens:
            forms[is_after_long_prefix] = Form.DECODE
        return forms

    def _saved_by_expanding(self, sequences: Sequences) -> np.ndarray:
        """Return the multiply-adds that it saves. One form up-projects each query, and the other each key."""
        latent = self._shapes.own_layer
        expanded = self._shapes.expanded_layer
        mla = self._shapes.spec.mla
        assert mla is not None
        absorbed_cost = (latent.head_dim + latent.value_dim) * self._costs.absorbed
        saved_per_score = absorbed_cost - expanded.head_dim - expanded.value_dim
        num_scores = sequences.query_lens * (sequences.prefix_lens + sequences.query_lens / 2)
        cost_per_key = mla.kv_lora_rank * (mla.nope_dim + mla.value_dim)
        num_heads = max(len(share.query) for share in self._shapes.shares)
        return num_heads * (num_scores * saved_per_score - sequences.prefix_lens * cost_per_key)
