"""The time that a row's decode steps would take if the memory's bandwidth were the only limit. It is arithmetic."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import safe_open

from benchmarks.comparison.workloads import WORKLOADS, Batch
from dist_engine.cache.spec import cache_groups
from dist_engine.config.engine import EngineConfig, resolve
from dist_engine.config.settings import Settings
from dist_engine.parallel.layout import ParallelRank
from dist_engine.preflight.speed import entries_read, local_entry_bytes, share_chosen

BYTES_PER_SECOND = 3.08e12  # measured on an H100
_DECODE_WORKLOADS = ("single", "batch32")
_NOT_MULTIPLIED = re.compile("embed|tid2eid|visual|vision|mtp")  # tables, towers and draft heads


class Limit(NamedTuple):
    """In seconds, over all of a workload's steps."""

    layers: float  # their weights and caches
    head: float

    def share(self, measured: float) -> float:
        """The share of the limit's speed that a measured time reaches, with the output head's time taken off."""
        return self.layers / (measured - self.head)


def decode_limits(model: Path, options: dict[str, Any]) -> dict[str, Limit]:
    """By workload. A step reads each cache once, and each weight that it needs as the checkpoint stores it."""
    config = resolve(Settings(model=str(model), **options), "cuda")
    sizes = _layer_tensor_bytes(model, converts_to_fp8=options.get("quantization") == "fp8")
    expert_bytes = sum(size for name, size in sizes.items() if ".experts." in name)
    dense_bytes = sum(sizes.values()) - expert_bytes
    head_bytes = 2 * config.model.vocab_size * config.model.hidden_size
    moe = next((layer.moe for layer in config.model.layers if layer.moe), None)

    limits = {}
    for name in _DECODE_WORKLOADS:
        batch = WORKLOADS[name]
        assert isinstance(batch, Batch) and isinstance(batch.prompt, int) and isinstance(batch.output, int)
        step_bytes = dense_bytes + batch.requests * _cache_bytes(config, context=batch.prompt + batch.output / 2)
        if moe:
            step_bytes += share_chosen(moe, batch.requests) * expert_bytes
        limits[name] = Limit(
            layers=batch.output * step_bytes / BYTES_PER_SECOND,
            head=batch.output * head_bytes / BYTES_PER_SECOND,
        )
    return limits


def _layer_tensor_bytes(model: Path, converts_to_fp8: bool) -> dict[str, int]:
    sizes = {}
    for path in model.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in file.offset_keys():
                if "layers." not in name or _NOT_MULTIPLIED.search(name):
                    continue
                tensor = file.get_tensor(name)  # mapped, not read
                is_converted = converts_to_fp8 and name.endswith("_proj.weight")
                sizes[name] = tensor.numel() if is_converted else tensor.nbytes
    return sizes


def _cache_bytes(config: EngineConfig, context: float) -> float:
    """What one request's token reads, in all layers."""
    rank = ParallelRank.of(config, 0)
    return sum(
        len(group.layers) * entries_read(group, context) * local_entry_bytes(config, rank, group)
        for group in cache_groups(config.model)
    )


def table(limits: dict[str, Limit], measured: dict[str, float]) -> str:
    lines = ["| Seconds | Limit, head aside | Head | Measured | Share |", "| --- | --- | --- | --- | --- |"]
    for name, limit in limits.items():
        reached = f"{measured[name]:.4g} | {limit.share(measured[name]):.0%}" if name in measured else "- | -"
        lines.append(f"| {name} | {limit.layers:.4g} | {limit.head:.4g} | {reached} |")
    return "\n".join(lines)
