"""Builds a rank's part of the drafter that a config names, and fills its weights."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from msgspec import structs

from dist_engine.config.engine import EngineConfig
from dist_engine.config.files import WeightFiles
from dist_engine.config.model import ModelSpec
from dist_engine.errors import Refusal
from dist_engine.layers.context import BuildContext
from dist_engine.layers.draft_logits import cheap_head, cheap_head_bytes
from dist_engine.layers.quantization import Quantization
from dist_engine.layers.weights import Weights
from dist_engine.models.base import Model
from dist_engine.models.checkpoint import Checkpoint
from dist_engine.models.drafter import Drafter, DraftHead, DraftModel
from dist_engine.models.loader import build_model, load_weights, model_class, reads_files
from dist_engine.models.storage import WeightFile
from dist_engine.parallel.groups import Groups
from dist_engine.parallel.layout import ParallelRank
from dist_engine.parallel.virtual_memory import Region


class DrafterCheckpoint(Checkpoint):
    """A drafter's tensors. A draft head takes only its own, since its files can hold a whole target too."""

    def __init__(
        self,
        files: WeightFiles,
        model: ModelSpec,
        family: type[Model],
        quantization: Quantization,
        open_file: Callable[[Path], WeightFile] = WeightFile,
    ) -> None:
        self._drafter = model
        # The files know nothing of the target's layers.
        own_layers = structs.replace(model, layers=model.layers[model.first_layer :])
        super().__init__(files, own_layers, family, quantization, open_file)

    def select(self, name: str) -> str | None:
        if not issubclass(self._family, DraftHead):
            return super().select(name)
        return name if self._family.owns(name, self._drafter) else None


def has_drafter(config: EngineConfig, rank: ParallelRank) -> bool:
    return bool(config.speculation and config.speculation.model) and rank.in_last_stage


def build_drafter(target: Model, region: Region | None = None) -> Drafter:
    """Build the drafter, with its weights allocated and not yet filled.

    Call it before the target loads, since it can add to the target's weights.
    """
    target_context = target.context
    speculation = target_context.config.speculation
    assert speculation and speculation.model and speculation.files
    model = speculation.model
    device = target_context.weights.device
    config = structs.replace(target_context.config, model=model, files=speculation.files, vision=None)
    groups = target_context.groups
    if speculation.method != "mtp":  # its experts, if it has any, are few, and replicas need not wait for each other
        config = structs.replace(config, settings=replace(config.settings, enable_expert_parallel=False))
        groups = replace(groups, dp=Groups().dp)

    family = model_class(model)
    quantization = Quantization(model.quantization)
    checkpoint = None
    try:
        if reads_files(config, device):
            files = config.files.indexed_weights(config.settings.load_format)
            checkpoint = DrafterCheckpoint(files, model, family, quantization)
        weights = Weights(target_context.weights.dtype, device, quantization, checkpoint, region)
        context = BuildContext(
            config=config,
            rank=target_context.rank,
            groups=groups,
            weights=weights,
            layers=range(model.first_layer, model.num_layers),
            rope_tables=target_context.rope_tables,
        )
        drafter = family(context, target) if issubclass(family, DraftHead) else DraftModel(family(context))
        if checkpoint:  # now, and not after minutes of loading the target
            checkpoint.verify(weights)
    except Refusal as refusal:
        what = "MTP layer in" if speculation.method == "mtp" else "drafter"
        raise Refusal(f"The {what} {config.files.name!r} cannot be used. {refusal}") from None
    weights.bytes += _cheap_head_bytes(drafter)
    return drafter


def _cheap_head_bytes(drafter: Drafter) -> int:
    return cheap_head_bytes(drafter.lm_head) if drafter.context.config.device == "cuda" else 0


def load_drafter(drafter: Drafter, report: Callable[[float], None]) -> None:
    """Fill the drafter's weights, after the target's. `report` is told the share that is done."""
    load_weights(drafter, report)
    drafter.finish_loading()


def use_cheap_head(drafter: Drafter) -> None:
    """Give the drafter a 4-bit copy of its head, where that pays. Call it once it is loaded and kernels can run."""
    if _cheap_head_bytes(drafter):
        drafter.replace_head(cheap_head(drafter.lm_head))


def drafter_bytes(config: EngineConfig, rank: ParallelRank) -> int:
    """What the drafter adds to a rank's weights."""
    if not has_drafter(config, rank):
        return 0
    target = build_model(config, rank, Groups(), torch.device("meta"))
    target_alone = target.context.weights.bytes
    drafter = build_drafter(target)
    added_to_target = target.context.weights.bytes - target_alone
    return drafter.context.weights.bytes + added_to_target
