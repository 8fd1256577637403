"""What a model, a layout and the flags ask of a backend on one rank."""

from dataclasses import dataclass

import torch

from dist_engine.attention.checker.verdict import Need
from dist_engine.attention.contract import LayerShape
from dist_engine.attention.shapes import RankShapes, sparse_layer
from dist_engine.attention.sparse import key_shard
from dist_engine.config.engine import EngineConfig
from dist_engine.config.model import DeltaNetSpec
from dist_engine.kernels.indexer import KeyShard
from dist_engine.parallel.cache_layout import state_group
from dist_engine.parallel.layout import ParallelRank, TokenLayout

LOADS = Need("a backend that loads")
CALLS = Need("calls that bind")
RESULTS = Need("correct results")
EXPANDED = Need("expanded MLA prefill", "its own claim of `expanded_mla`")
SPARSE = Need("sparse attention", "the model")
INDEXER = Need("the indexer's top k", "the model")
INVARIANCE = Need("batch invariance", "--deterministic")
RECURRENCE = Need("the recurrent delta net", "--deterministic")


@dataclass(frozen=True)
class Use:
    """A shape that the backend will be given, and whether prefills come in it."""

    layer: LayerShape
    prefill: bool
    need: Need = RESULTS  # which a wrong result fails


@dataclass(frozen=True)
class IndexerUse:
    layer: LayerShape
    top_k: int
    shard: KeyShard


@dataclass(frozen=True)
class StateUse:
    spec: DeltaNetSpec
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
        uses, indexers, spelled, place = [], [], config.settings.spelled, ParallelRank.of(config, rank)
        for shapes in RankShapes.of_each_cache_group(config, place):
            if shapes.spec.is_indexer:
                # The last rank's shard is as good a test as any, and equal ranks are checked once.
                shard = key_shard(TokenLayout.of(config), config.dcp - 1)
                indexers.append(IndexerUse(shapes.own_layer, shapes.top_k, shard))
                continue
            uses += [Use(shapes.group_layer, prefill=False)] if config.dcp > 1 else []
            uses += [Use(shapes.own_layer, prefill=True)] if shapes.own.query else []
            uses += [Use(shapes.expanded_layer, True, EXPANDED)] if shapes.spec.mla and not config.deterministic else []
            if shapes.spec.top_k:
                uses += [Use(sparse_layer(each), False, SPARSE) for each in (shapes.group_layer, shapes.own_layer)]
        graphs = device.type == "cuda" and not config.settings.enforce_eager
        lse_for = [spelled("decode_context_parallel_size")] * (config.dcp > 1)
        lse_for += ["the model's attention sinks"] * config.model.has_sinks
        states = state_group(config.model) if config.deterministic else None
        return cls(
            device=device,
            uses=tuple(dict.fromkeys(uses)),
            indexers=tuple(indexers),
            shortest_window=config.model.shortest_window,
            lse=Need("softmax LSE", " and ".join(lse_for)) if lse_for else None,
            dp_metadata=Need("cross-DP token metadata", spelled("data_parallel_size")) if config.dp > 1 else None,
            fp8_cache=Need("FP8 cache", spelled("kv_cache_dtype")) if config.fp8_cache else None,
            graphs=Need("CUDA graphs", "running without --enforce-eager") if graphs else None,
            recurrence=StateUse(states.spec, getattr(torch, config.dtype)) if states else None,
        )
