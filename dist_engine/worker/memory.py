"""How many KV blocks a rank can hold, or what to change if that is too few."""

from contextlib import suppress
from pathlib import Path

import psutil

from dist_engine.config.engine import EngineConfig
from dist_engine.errors import Refusal
from dist_engine.parallel.layout import TokenLayout, ceil_div

GIB = 1 << 30
DEFAULT_CPU_CACHE = GIB


def gib(size: float) -> str:
    return f"{size / GIB:.2f} GiB"


def outside_torch(config: EngineConfig) -> int:
    """GPU memory that the profile cannot see: the CUDA context, kernels and graphs, and NCCL's buffers."""
    communicators = (config.tp > 1) + (1 < config.dcp < config.tp) + config.lockstep
    return GIB * 11 // 8 + communicators * GIB // 2


def free_host_memory() -> int:
    """What the machine has free, or the container's limit if that is lower."""
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):
        return min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free


def count_blocks(config: EngineConfig, block_bytes: int, room: int, free: int) -> int:
    """`room` is what the budget leaves for the cache, and `free` what the device has left for it."""
    settings, needed = config.settings, TokenLayout.of(config).blocks_for(config.max_model_len)
    most = min(max(free, 0) // block_bytes, 2**31 // settings.block_size - 1)  # slots are int32
    if settings.num_gpu_blocks_override:
        blocks, name, unit = settings.num_gpu_blocks_override, "num_gpu_blocks_override", 1
    elif settings.kv_cache_memory_bytes:
        blocks, name, unit = settings.kv_cache_memory_bytes // block_bytes, "kv_cache_memory_bytes", block_bytes
    else:
        wanted = (
            max(room, 0) // block_bytes if config.device == "cuda" else max(DEFAULT_CPU_CACHE // block_bytes, needed)
        )
        blocks = min(wanted, most)
        if blocks < needed:
            raise _too_small(config, blocks, block_bytes, more_memory_remedies(config, free > room))
        return blocks
    if blocks > most:
        raise Refusal(
            f"{settings.spelled(name)} asks for a KV cache of {gib(blocks * block_bytes)} on each rank, "
            f"and {gib(most * block_bytes)} is free.",
            f"Use {most * unit} or less." if most >= needed else f"Drop it, and {more_memory_remedies(config, False)}.",
        )
    if blocks < needed:
        raise _too_small(config, blocks, block_bytes, f"raise {settings.spelled(name)} to {needed * unit} or more")
    return blocks


def _too_small(config: EngineConfig, blocks: int, block_bytes: int, remedies: str) -> Refusal:
    layout = TokenLayout.of(config)
    shorter = f"set --max-model-len {blocks * layout.span} or less, or " if blocks else ""
    return Refusal(
        f"Too little memory for the KV cache. One request of --max-model-len {config.max_model_len} needs "
        f"{gib(layout.blocks_for(config.max_model_len) * block_bytes)} on each rank, but there is room for "
        f"{gib(blocks * block_bytes)}, which holds {blocks * layout.span} tokens.",
        f"To start, {shorter}{remedies}.",
    )


def weights_too_large(config: EngineConfig, weights: int, budget: int) -> Refusal:
    ranks = ceil_div(weights * config.tp * 5 // 4, max(budget, 1))  # with a quarter more for the cache
    return Refusal(
        f"Too little memory for the weights. Each rank needs {gib(weights)} for them, and has {gib(max(budget, 0))}.",
        f"To start, {more_memory_remedies(config, True, ranks)}.",
    )


def more_memory_remedies(config: EngineConfig, budget_binds: bool, ranks: int = 0) -> str:
    settings, model, remedies = config.settings, config.model, []
    if config.device == "cuda":
        if budget_binds and settings.gpu_memory_utilization < 0.95:
            remedies.append(f"raise {settings.spelled('gpu_memory_utilization')}")
        if ranks <= model.num_heads and config.tp < model.num_heads:
            remedies.append(f"use more GPUs with --tensor-parallel-size {max(ranks, config.tp + 1)} or more")
    elif config.dp > 1:
        remedies.append(f"lower {settings.spelled('data_parallel_size')}")
    if model.experts and config.dp > 1 and not settings.enable_expert_parallel:
        remedies.append("add --enable-expert-parallel, so that the replicas share the experts")
    if not ranks and config.tp // config.dcp > model.num_kv_heads:
        remedies.append(f"stop caching copies with --decode-context-parallel-size {config.tp}")
    if config.dtype == "float32":
        remedies.append("use --dtype bfloat16")
    elif ranks and model.fp8 is None:
        remedies.append("use --quantization fp8")
    return ", or ".join(remedies) or "free some memory, or use a smaller model"
