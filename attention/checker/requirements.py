"""What a model, a layout and the flags ask of a backend on one rank."""

from dataclasses import dataclass

import torch

from dist_engine.attention.checker.verdict import Need
from dist_engine.attention.contract import LayerShape
from dist_engine.attention.shapes import RankShapes
from dist_engine.config.engine import EngineConfig
from dist_engine.parallel.layout import ParallelRank

LOADS = Need("a backend that loads")
CALLS = Need("calls that bind")
RESULTS = Need("correct results")


@dataclass(frozen=True)
class Use:
    """A shape that the backend will be given, and whether prefills come in it."""

    layer: LayerShape
    prefill: bool


@dataclass(frozen=True)
class Requirements:
    device: torch.device
    uses: tuple[Use, ...]
    shortest_window: int | None
    # Each of these is None where the configuration does not ask for it.
    lse: Need | None
    dp_metadata: Need | None
    fp8_cache: Need | None
    graphs: Need | None  # asked only of a backend that declares them

    @classmethod
    def of(cls, config: EngineConfig, rank: int, device: torch.device) -> "Requirements":
        uses, spelled = [], config.settings.spelled
        for shapes in RankShapes.of_each_cache_group(config, ParallelRank.of(config, rank)):
            uses += [Use(shapes.group_layer, prefill=False)] if config.dcp > 1 else []
            uses += [Use(shapes.own_layer, prefill=True)] if shapes.own.query else []
        graphs = device.type == "cuda" and not config.settings.enforce_eager
        lse_for = [spelled("decode_context_parallel_size")] * (config.dcp > 1)
        lse_for += ["the model's attention sinks"] * config.model.has_sinks
        return cls(
            device=device,
            uses=tuple(dict.fromkeys(uses)),
            shortest_window=config.model.shortest_window,
            lse=Need("softmax LSE", " and ".join(lse_for)) if lse_for else None,
            dp_metadata=Need("cross-DP token metadata", spelled("data_parallel_size")) if config.dp > 1 else None,
            fp8_cache=Need("FP8 cache", spelled("kv_cache_dtype")) if config.fp8_cache else None,
            graphs=Need("CUDA graphs", "running without --enforce-eager") if graphs else None,
        )
