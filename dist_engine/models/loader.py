"""Builds a rank's part of the model that a config names, and fills its weights."""

import pkgutil
from collections.abc import Callable

import torch

from dist_engine.config.engine import EngineConfig
from dist_engine.layers.context import BuildContext
from dist_engine.layers.quantization import Quantization
from dist_engine.layers.weights import Weights
from dist_engine.models.base import Model
from dist_engine.models.checkpoint import Checkpoint
from dist_engine.models.checksum import checksum
from dist_engine.models.prefetch import ALONE, PrefetchShare
from dist_engine.parallel.groups import Groups
from dist_engine.parallel.layout import ParallelRank


def build_model(config: EngineConfig, rank: ParallelRank, groups: Groups, device: torch.device) -> Model:
    """With its weights allocated and not yet filled. On the meta device, no weight file is opened."""
    family: type[Model] = pkgutil.resolve_name(f"dist_engine.models.{config.model.implementation}")
    quantization, form, checkpoint = Quantization(config.model.quantization), config.settings.load_format, None
    if form != "dummy" and device.type != "meta":
        checkpoint = Checkpoint(config.files.indexed_weights(form), config.model, family, quantization)
    weights = Weights(getattr(torch, config.dtype), device, quantization, checkpoint)
    return family(BuildContext(config, rank, groups, weights, config.stages[rank.stage]))


def load_weights(model: Model, report: Callable[[float], None], share: PrefetchShare = ALONE) -> None:
    """`report` is told the fraction that is done."""
    weights = model.context.weights
    if isinstance(weights.source, Checkpoint):
        weights.source.load(weights, report, share)
        weights.checksum = checksum([*weights.tensors, weights.source.all_cache_scales()])
    else:
        weights.fill_randomly()
    weights.source = None
    weights.targets = []
    weights.tensors = []
    if model.context.has_last_layer:
        model.lm_head.tie_if_equal()


def weight_bytes(config: EngineConfig, rank: ParallelRank) -> int:
    return build_model(config, rank, Groups(), torch.device("meta")).context.weights.bytes
