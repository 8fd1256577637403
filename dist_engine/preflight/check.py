"""The checker with no ranks and no weights: each distinct rank shape, in turn, on the one device at hand."""

import time
from dataclasses import dataclass, field

import torch

from dist_engine.attention import registry
from dist_engine.attention.checker.choice import choose_backend
from dist_engine.attention.checker.prerequisites import prepare_gpu
from dist_engine.attention.checker.requirements import Requirements
from dist_engine.attention.checker.stages import check_backend
from dist_engine.attention.checker.verdict import Verdict
from dist_engine.attention.contract import AttentionBackend
from dist_engine.config.engine import EngineConfig, resolve
from dist_engine.config.settings import Settings
from dist_engine.errors import Refusal
from dist_engine.launch.machine import pick_device
from dist_engine.parallel.groups import Groups
from dist_engine.worker.worker import prove_kernels

Examined = tuple[AttentionBackend | None, dict[int, Verdict]]


@dataclass
class Survey:
    config: EngineConfig
    device: str
    verdicts: dict[str, Verdict] = field(default_factory=dict)  # over all rank shapes
    seconds: dict[str, float] = field(default_factory=dict)
    chosen: str | None = None
    refusal: str | None = None
    notes: list[str] = field(default_factory=list)


def survey_backends(settings: Settings) -> Survey:
    config = resolve(settings, pick_device(settings))
    device = torch.device("cuda", config.device_ids[0]) if config.device == "cuda" else torch.device("cpu")
    if config.device == "cuda":
        if device.index >= torch.cuda.device_count():
            raise Refusal(f"--device-ids names GPU {device.index}, and torch sees {torch.cuda.device_count()}.")
        prepare_gpu(config, device)
    survey = Survey(config, torch.cuda.get_device_name(device) if config.device == "cuda" else "cpu")
    examined: dict[str, Examined] = {}

    def examine(name: str, variant: EngineConfig) -> Examined:
        if variant is not config:
            return _examine(name, variant, device)
        if name not in examined:
            started = time.monotonic()
            examined[name] = _examine(name, config, device)
            survey.seconds[name] = time.monotonic() - started
        return examined[name]

    try:
        choice = choose_backend(config, examine)
        survey.chosen, survey.notes = choice.name, config.notes + choice.notes
        survey.notes += prove_kernels(config, Groups(), device)
    except Refusal as refusal:
        survey.refusal = str(refusal)
    for name in registry.known_names():
        if not registry.builds_for_minutes(name, config.device):
            examine(name, config)
        elif name not in examined:
            survey.notes.append(registry.not_tried(name))
    survey.verdicts = {name: _combined(name, verdicts) for name, (_, verdicts) in examined.items()}
    return survey


def _examine(name: str, config: EngineConfig, device: torch.device) -> Examined:
    shapes = [Requirements.of(config, rank, device) for rank in range(config.tp)]
    results = {needs: check_backend(name, needs) for needs in dict.fromkeys(shapes)}
    return results[shapes[0]][0], {rank: results[needs][1] for rank, needs in enumerate(shapes)}


def _combined(name: str, verdicts: dict[int, Verdict]) -> Verdict:
    whole = Verdict(name, verdicts[0].versions, proven=list(verdicts[0].proven))
    for verdict in verdicts.values():
        for failure in verdict.failures:
            whole.fail(failure.need, failure.seen, failure.remedy)
        for what, error in verdict.errors.items():
            whole.errors[what] = max(whole.errors.get(what, 0.0), error)
    return whole
