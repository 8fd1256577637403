"""Reads --enable-lora and its flags."""

import os
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from dist_engine.config.files import ModelFiles
from dist_engine.config.peft import PeftConfig
from dist_engine.config.settings import Settings
from dist_engine.errors import Refusal, counted

_CPU_LORAS_PER_SLOT = 4
# The modules that a checkpoint, or vLLM, can hold as one.
FUSED_MODULES = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_MLP_TARGETS = {"experts", "gate_proj", "up_proj", "down_proj"}
_Text = Annotated[str, Meta(min_length=1)]


class LoraModule(Struct, frozen=True, forbid_unknown_fields=True):
    """An entry of --lora-modules."""

    name: _Text
    path: _Text
    base_model_name: str | None = None


class LoraConfig(Struct, frozen=True, kw_only=True):
    max_loras: int  # the slots on a device
    max_lora_rank: int
    max_expert_lora_rank: int
    max_cpu_loras: int
    target_modules: tuple[str, ...]  # the last parts of the modules' names. Empty is all.
    modules: tuple[LoraModule, ...]
    default: ModelFiles | None  # the adapter of requests that name none, if its folder was given as the model
    expert_obstacle: str | None  # why routed experts take no adapter here
    updates_at_run_time: bool

    def adapts(self, module: str) -> bool:
        """Whether a module other than the routed experts has slots."""
        return not self.target_modules or module.rpartition(".")[2] in self.target_modules

    @property
    def targets_mlps(self) -> bool:
        return not self.target_modules or not _MLP_TARGETS.isdisjoint(self.target_modules)

    @property
    def adapts_experts(self) -> bool:
        return self.targets_mlps and not self.expert_obstacle

    @property
    def notes(self) -> list[str]:
        return [f"LoRA: {counted(self.max_loras, 'slot')} for adapters of up to rank {self.max_lora_rank}"]


def read_lora(settings: Settings, default: ModelFiles | None) -> LoraConfig | None:
    """Return None if no adapter can be used. `default` is the adapter that was given as the model."""
    if not (settings.enable_lora or default):
        if settings.lora_modules:
            raise Refusal("--lora-modules needs --enable-lora. Add that, or drop this.")
        return None
    max_cpu_loras = settings.max_cpu_loras or _CPU_LORAS_PER_SLOT * settings.max_loras
    if max_cpu_loras < settings.max_loras:
        raise Refusal(f"{settings.spelled('max_cpu_loras')} is less than {settings.spelled('max_loras')}. Raise it.")
    max_rank = settings.max_lora_rank
    if default:
        max_rank = max(max_rank, PeftConfig.read(default).highest_rank)
    targets = [part for name in settings.lora_target_modules for part in FUSED_MODULES.get(name, (name,))]
    return LoraConfig(
        max_loras=settings.max_loras,
        max_lora_rank=max_rank,
        max_expert_lora_rank=settings.max_expert_lora_rank or max_rank,
        max_cpu_loras=max_cpu_loras,
        target_modules=tuple(sorted(targets)),
        modules=read_modules(settings.lora_modules),
        default=default,
        expert_obstacle=_expert_obstacle(settings),
        updates_at_run_time=os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "").strip().lower() in ("1", "true"),
    )


def _expert_obstacle(settings: Settings) -> str | None:
    if settings.enable_eplb:
        return "--enable-eplb moves experts without their adapters"
    if settings.ep_size > settings.tensor_parallel_size:
        return "--enable-expert-parallel across replicas sends tokens to ranks that hold other adapters"
    return None


def read_modules(entries: tuple[str | dict[str, Any], ...]) -> tuple[LoraModule, ...]:
    modules: dict[str, LoraModule] = {}
    for entry in entries:
        module = _read_module(entry)
        if module.name in modules:
            raise Refusal(f"--lora-modules has two adapters named {module.name!r}. Rename one.")
        modules[module.name] = module
    return tuple(modules.values())


def _read_module(entry: str | dict[str, Any]) -> LoraModule:
    try:
        if isinstance(entry, dict):
            return msgspec.convert(entry, LoraModule)
        if entry.startswith("{"):
            return msgspec.json.decode(entry, type=LoraModule)
        name, _, path = entry.partition("=")
        return msgspec.convert({"name": name, "path": path}, LoraModule)
    except msgspec.MsgspecError as error:
        raise Refusal(f"--lora-modules cannot have {entry!r:.200}: {error}. Give NAME=PATH, or JSON.") from None
