"""What a model, a layout and the flags ask of a backend on one rank."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from dist_engine.attention.checker.probes import with_window_at_most
from dist_engine.attention.checker.verdict import Need
from dist_engine.attention.contract import LayerShape
from dist_engine.attention.dcp import attends_key_ranges
from dist_engine.attention.shapes import RankShapes, compressed_layer, indexer_layer, key_shard, sparse_layer
from dist_engine.attention.shared_prefixes import gains_from_sharing
from dist_engine.config.engine import EngineConfig
from dist_engine.config.model import RecurrenceSpec
from dist_engine.kernels.indexer import KeyShard
from dist_engine.parallel.layout import ParallelRank, TokenLayout

LOADS = Need("a backend that loads")
CALLS = Need("calls that bind")
RESULTS = Need("correct results")
EXPANDED = Need("expanded MLA prefill", "its own claim of `expanded_mla`")
KEY_RANGES = Need("key ranges", "its own claim of `key_ranges`")
SHARED_PREFIXES = Need("shared prefixes", "its own claim of `shared_prefixes`")
SPARSE = Need("sparse attention", "the model")
INDEXER = Need("the indexer's top k", "the model")
INVARIANCE = Need("batch invariance", "--deterministic")
RECURRENCE = Need("the recurrent delta net", "--deterministic")

_PROBED_WINDOW = 29
_SHARED_WINDOW = 200  # long enough that drafts share some of it


@dataclass(frozen=True)
class Use:
    """A shape that the backend will be given, and whether prefills come in it."""

    layer: LayerShape
    prefill: bool
    need: Need = RESULTS  # which a wrong result fails

    @property
    def probed_layer(self) -> LayerShape:
        """In a window of thousands, one key too many or too few would vanish in the rounding, so it is cut."""
        return with_window_at_most(self.layer, _SHARED_WINDOW if self.need == SHARED_PREFIXES else _PROBED_WINDOW)


@dataclass(frozen=True)
class IndexerUse:
    layer: LayerShape
    top_k: int
    shard: KeyShard
    entries_per_key: int
    entry_dim: int


@dataclass(frozen=True)
class StateUse:
    spec: RecurrenceSpec
    dtype: torch.dtype


@dataclass(frozen=True)
class Requirements:
    device: torch.device
    uses: tuple[Use, ...]
    indexers: tuple[IndexerUse, ...]
    shortest_window: int | None
    # Each of these is None where the configuration does not ask for it.
    lse: Need | None
    dp_metadata: Need | None
    fp8_cache: Need | None
    graphs: Need | None  # asked only of a backend that declares them
    recurrence: StateUse | None = None

    def uses_for(self, need: Need) -> list[Use]:
        return [use for use in self.uses if use.need == need]

    @classmethod
    def of(cls, config: EngineConfig, rank: int, device: torch.device) -> "Requirements":
        spelled = config.settings.spelled
        all_shapes = RankShapes.of_each_attention(config, ParallelRank.of(config, rank))
        uses = [use for shapes in all_shapes for use in _uses(config, shapes)]
        uses_graphs = device.type == "cuda" and not config.settings.enforce_eager
        return cls(
            device=device,
            uses=tuple(dict.fromkeys(uses)),
            indexers=tuple(dict.fromkeys(_indexer_uses(config))),
            shortest_window=config.model.shortest_window,
            lse=_lse_need(config),
            dp_metadata=Need("cross-DP token metadata", spelled("data_parallel_size")) if config.dp > 1 else None,
            fp8_cache=Need("FP8 cache", spelled("kv_cache_dtype")) if config.fp8_cache else None,
            graphs=Need("CUDA graphs", "running without --enforce-eager") if uses_graphs else None,
            recurrence=_recurrence_use(config),
        )


def _uses(config: EngineConfig, shapes: RankShapes) -> Iterator[Use]:
    if shapes.spec.compressed:
        layer = compressed_layer(shapes)
        yield Use(replace(layer, block_size=config.settings.block_size, sparse=False), prefill=False)
        yield Use(layer, prefill=False, need=SPARSE)
        return
    if config.dcp > 1:
        yield Use(shapes.group_layer, prefill=False)
        if attends_key_ranges(shapes):
            yield Use(shapes.group_layer, prefill=False, need=KEY_RANGES)
    if shapes.own.query:
        yield Use(shapes.own_layer, prefill=True)
    decode_layer = shapes.group_layer if config.dcp > 1 else shapes.own_layer
    if gains_from_sharing(decode_layer) and not (config.dcp > 1 and shapes.spec.window):
        yield Use(decode_layer, prefill=False, need=SHARED_PREFIXES)
    if shapes.spec.mla and not config.deterministic:
        yield Use(shapes.expanded_layer, prefill=True, need=EXPANDED)
    if shapes.spec.top_k:
        yield Use(sparse_layer(shapes.group_layer), prefill=False, need=SPARSE)
        if shapes.own.query:
            yield Use(sparse_layer(shapes.own_layer), prefill=False, need=SPARSE)


def _indexer_uses(config: EngineConfig) -> Iterator[IndexerUse]:
    # The last rank's shard is as good a test as any, and equal ranks are checked once.
    shard = key_shard(TokenLayout.of(config), config.dcp - 1)
    for layer in config.model.layers + config.model.draft_layers:
        spec = layer.indexer
        if spec:
            pool_shard = shard.of_pools(spec.pool_size)
            scored = replace(indexer_layer(config, spec), head_dim=spec.head_dim, block_size=pool_shard.block_size)
            yield IndexerUse(scored, spec.top_k, pool_shard, spec.entries_per_key, spec.entry_dim)


def _lse_need(config: EngineConfig) -> Need | None:
    reasons = []
    if config.dcp > 1:
        reasons.append(config.settings.spelled("decode_context_parallel_size"))
    if config.model.has_sinks:
        reasons.append("the model's attention sinks")
    return Need("softmax LSE", " and ".join(reasons)) if reasons else None


def _recurrence_use(config: EngineConfig) -> StateUse | None:
    recurrence = next((layer.recurrence for layer in config.model.layers if layer.recurrence), None)
    return StateUse(recurrence, getattr(torch, config.dtype)) if recurrence and config.deterministic else None
