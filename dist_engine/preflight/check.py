"""`check`: runs the attention checker with no ranks and no weights, for each rank's shapes in turn on one device."""

import time
from dataclasses import dataclass, field
from functools import partial

import torch

from dist_engine.attention import registry
from dist_engine.attention.checker.choice import choose_backend
from dist_engine.attention.checker.prerequisites import prepare_gpu
from dist_engine.attention.checker.requirements import Requirements
from dist_engine.attention.checker.stages import check_backend
from dist_engine.attention.checker.verdict import Verdict
from dist_engine.attention.contract import AttentionBackend
from dist_engine.config.engine import EngineConfig, resolve
from dist_engine.config.hosts import local_ranks
from dist_engine.config.settings import Settings
from dist_engine.errors import Refusal
from dist_engine.launch.machine import pick_device
from dist_engine.parallel.groups import Groups
from dist_engine.store.attachment import check_memory
from dist_engine.store.entries import whole_forms
from dist_engine.store.peer.requirements import check_requirements
from dist_engine.worker.store_copies import prove_copies
from dist_engine.worker.worker import prove_kernels

# The backend, if it could be made, and the verdict for each TP rank.
Examined = tuple[AttentionBackend | None, dict[int, Verdict]]


@dataclass
class Survey:
    """How every backend fared, and which one a start would choose."""

    config: EngineConfig
    device: str
    verdicts: dict[str, Verdict] = field(default_factory=dict)  # over all rank shapes
    seconds: dict[str, float] = field(default_factory=dict)
    chosen: str | None = None
    refusal: str | None = None
    notes: list[str] = field(default_factory=list)


def survey_backends(settings: Settings) -> Survey:
    """Choose a backend as a start would, and then check the others too."""
    config = resolve(settings, pick_device(settings))
    device = _prepare_device(config)
    survey = Survey(config, torch.cuda.get_device_name(device) if config.device == "cuda" else "cpu")
    examined: dict[str, Examined] = {}

    def examine(name: str, variant: EngineConfig) -> Examined:
        if variant is not config:  # another layout, tried only for a hint
            return _examine(name, variant, device)
        if name not in examined:
            started = time.monotonic()
            examined[name] = _examine(name, config, device)
            survey.seconds[name] = time.monotonic() - started
        return examined[name]

    try:
        choice = choose_backend(config, examine)
        survey.chosen = choice.name
        survey.notes = config.notes + choice.notes
        survey.notes += prove_kernels(config, Groups(), device)
        if config.store:
            survey.notes += _check_store(config, device)
    except Refusal as refusal:
        survey.refusal = str(refusal)
    for name in registry.known_names():
        if not registry.builds_for_minutes(name, config.device):
            examine(name, config)
        elif name not in examined:
            survey.notes.append(registry.not_tried(name))
    survey.verdicts = {name: _combined(name, verdicts) for name, (_, verdicts) in examined.items()}
    return survey


def _check_store(config: EngineConfig, device: torch.device) -> list[str]:
    """Prove the copies. What this host lacks is only a note, since the flags may be meant for another host."""
    prove_copies(whole_forms(config), device)
    settings = config.settings
    notes = []
    for check in (partial(check_memory, config, len(local_ranks(settings))), partial(check_requirements, settings)):
        try:
            check()
        except Refusal as refusal:
            notes.append(f"On this host, `serve` would refuse. {refusal}")
    return notes


def _prepare_device(config: EngineConfig) -> torch.device:
    if config.device == "cpu":
        return torch.device("cpu")
    device = torch.device("cuda", config.device_ids[0])
    if device.index >= torch.cuda.device_count():
        raise Refusal(f"--device-ids names GPU {device.index}, and torch sees {torch.cuda.device_count()}.")
    prepare_gpu(config, device)
    return device


def _examine(name: str, config: EngineConfig, device: torch.device) -> Examined:
    """Check a backend once for each distinct set of requirements among the TP ranks."""
    by_rank = [Requirements.of(config, rank, device) for rank in range(config.tp)]
    backends = {}
    verdicts = {}
    for requirements in dict.fromkeys(by_rank):
        backends[requirements], verdicts[requirements] = check_backend(name, requirements)
    return backends[by_rank[0]], {rank: verdicts[requirements] for rank, requirements in enumerate(by_rank)}


def _combined(name: str, verdicts: dict[int, Verdict]) -> Verdict:
    """One verdict for all ranks, with every failure and the largest errors."""
    whole = Verdict(name, verdicts[0].versions, proven=list(verdicts[0].proven))
    for verdict in verdicts.values():
        for failure in verdict.failures:
            whole.fail(failure.need, failure.seen, failure.remedy)
        for what, error in verdict.errors.items():
            whole.errors[what] = max(whole.errors.get(what, 0.0), error)
    return whole
