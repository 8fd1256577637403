"""Builds a rank's part of the model that a config names, and fills its weights."""

import pkgutil
from collections.abc import Callable

import torch

from dist_engine.config.engine import EngineConfig
from dist_engine.config.model import ModelSpec
from dist_engine.layers.context import BuildContext
from dist_engine.layers.lora.slots import AdapterSlots
from dist_engine.layers.quantization import Quantization
from dist_engine.layers.routing_log import RoutingLog
from dist_engine.layers.weights import Weights
from dist_engine.models.base import Model
from dist_engine.models.checkpoint import Checkpoint
from dist_engine.models.checksum import checksum
from dist_engine.models.host_tables import fill_host_table
from dist_engine.models.prefetch import ALONE, PrefetchShare
from dist_engine.models.vision import build_tower
from dist_engine.parallel.groups import Groups
from dist_engine.parallel.layout import ParallelRank
from dist_engine.parallel.virtual_memory import Region


def model_class(model: ModelSpec) -> type[Model]:
    return pkgutil.resolve_name(f"dist_engine.models.{model.implementation}")


def reads_files(config: EngineConfig, device: torch.device) -> bool:
    """Whether weights come from files. Dummy ones do not, and those on the meta device are only counted."""
    return config.settings.load_format != "dummy" and device.type != "meta"


def build_model(
    config: EngineConfig, rank: ParallelRank, groups: Groups, device: torch.device, region: Region | None = None
) -> Model:
    """Build a rank's part of the model, with its weights allocated and not yet filled."""
    family = model_class(config.model)
    quantization = Quantization(config.model.quantization)
    checkpoint = None
    if reads_files(config, device):
        files = config.files.indexed_weights(config.settings.load_format)
        checkpoint = Checkpoint(files, config.model, family, quantization)
    weights = Weights(getattr(torch, config.dtype), device, quantization, checkpoint, region)
    lora = AdapterSlots(config.lora, weights, config.max_num_batched_tokens) if config.lora else None
    logs_routing = config.settings.enable_return_routed_experts and rank.is_leader
    routing_log = RoutingLog(config, device) if logs_routing else None
    layers = config.stages[rank.stage]
    model = family(BuildContext(config, rank, groups, weights, layers, lora=lora, routing_log=routing_log))
    model.tower = build_tower(model.context)
    return model


def load_weights(model: Model, report: Callable[[float], None], share: PrefetchShare = ALONE) -> None:
    """Fill the weights, and close their files. `report` is told the fraction that is done."""
    weights = model.context.weights
    checkpoint = weights.source
    if isinstance(checkpoint, Checkpoint):
        checkpoint.load(weights, report, share)
        if model.context.config.fp8_cache:
            weights.cache_scales = checkpoint.read_cache_scales()
    else:
        weights.fill_randomly()
    weights.source = None
    for table in model.context.host_tables:
        fill_host_table(table, report, share)
    if model.context.has_last_layer:
        model.lm_head.tie_if_equal()
    if checkpoint:
        record_checksum(weights)


def compute_checksum(weights: Weights) -> str:
    cache_scales = torch.tensor([scale for _, scale in sorted(weights.cache_scales.items())])
    return checksum([*weights.tensors, cache_scales])


def record_checksum(weights: Weights) -> None:
    weights.checksum = compute_checksum(weights)


def weight_bytes(config: EngineConfig, rank: ParallelRank) -> int:
    """What a rank's weights would take. It allocates nothing, and opens no weight file."""
    return build_model(config, rank, Groups(), torch.device("meta")).context.weights.bytes
