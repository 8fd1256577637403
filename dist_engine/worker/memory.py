"""The memory model: how large a rank's KV cache is, or what to change if that is too small. `plan` uses it too."""

from contextlib import suppress
from pathlib import Path

import psutil
import torch

from dist_engine.attention.cache import CacheMemory
from dist_engine.attention.groups import scratch_bytes
from dist_engine.attention.shapes import RankShapes
from dist_engine.config.engine import EngineConfig
from dist_engine.config.quantization import Fp8Format
from dist_engine.errors import Refusal
from dist_engine.kernels.delta_net import CHUNK
from dist_engine.kernels.packed import is_worth_dequantizing
from dist_engine.parallel.cache_layout import CacheLayout
from dist_engine.parallel.layout import ParallelRank, TokenLayout, ceil_div

GIB = 1 << 30
DEFAULT_CPU_CACHE = GIB


def gib(size: float) -> str:
    return f"{size / GIB:.2f} GiB"


def outside_torch(config: EngineConfig) -> int:
    """GPU memory that the profile cannot see: the CUDA context, kernels and graphs, and NCCL's buffers."""
    communicators = (config.tp > 1) + (1 < config.dcp < config.tp) + config.lockstep + min(config.pp - 1, 2)
    return GIB * 11 // 8 + communicators * GIB // 2


def free_host_memory() -> int:
    """What the machine has free, or the container's limit if that is lower."""
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):
        return min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free


def gpu_budget(config: EngineConfig, gpu_bytes: float) -> int:
    """What a rank's tensors may take in all, of so much memory."""
    return int(gpu_bytes * config.settings.gpu_memory_utilization) - outside_torch(config)


def estimate_working_bytes(config: EngineConfig, rank: ParallelRank) -> int:
    """What a real start measures: the largest step, the token and block tables, and attention's scratch."""
    model, tokens, item = config.model, config.max_num_batched_tokens, getattr(torch, config.dtype).itemsize
    groups, layout = RankShapes.of_each_cache_group(config, rank), TokenLayout.of(config)
    widths = [4 * shapes.own_layer.num_heads * shapes.own_layer.head_dim for shapes in groups]
    widths.append(3 * model.num_layers * model.per_layer_input_size)
    for layer in model.layers:
        widths.append(3 * ceil_div(layer.intermediate_size, config.tp))
        if net := layer.delta_net:  # its projections, their convolution, the chunks' two matrices and the output
            heads = ceil_div(net.value_heads, config.tp)
            widths.append(
                4 * ceil_div(net.key_heads, config.tp) * net.key_dim + heads * (4 * net.value_dim + 2 * CHUNK)
            )
        if moe := layer.moe:
            widths.append((config.dp if config.lockstep else 1) * moe.active * (model.hidden_size + moe.width))
    step = tokens * (max(widths) + 5 * model.hidden_size) * item + config.most_sampled * model.vocab_size * (item + 10)
    # What comes from the stage before, goes to the next or waits to be sent, and what a draft head reads.
    carried = 4 * (config.pp > 1) * (1 + len(model.feature_layers)) + 2 * len(model.feature_layers)
    step += tokens * carried * model.hidden_size * item
    tables = (
        4 * config.max_num_seqs * (config.max_model_len + 2 * len(groups) * layout.blocks_for(config.max_model_len))
    )
    return step + tables + scratch_bytes(config, rank) + _dequantized_weights(config) * item


def _dequantized_weights(config: EngineConfig) -> int:
    """A long step dequantizes one 4-bit matrix, or stack of experts, at a time. Gate and up are the largest."""
    model = config.model
    if not model.quantization or all(isinstance(each, Fp8Format) for each in model.quantization.formats):
        return 0
    tokens, widths = config.max_num_batched_tokens, list[tuple[float, int]]()
    for layer in model.layers:
        widths.append((tokens, layer.moe.shared_width if layer.moe else layer.intermediate_size))
        if moe := layer.moe:
            widths.append((tokens * moe.active / moe.count, moe.count * moe.width))
    sizes = ((each, 2 * ceil_div(width, config.tp) * model.hidden_size) for each, width in widths)
    return max((size for each, size in sizes if is_worth_dequantizing(each, size)), default=0)


def slabs_in(cache: CacheMemory, size: int) -> int:
    """How many fit in so many bytes, beside the null slab."""
    return min(max(size // cache.slab_bytes - 1, 0), cache.most_slabs)


def longest_request(config: EngineConfig, slabs: int) -> int:
    return CacheLayout.of(config).longest_request(slabs, config.max_num_batched_tokens, config.max_model_len)


def count_slabs(config: EngineConfig, cache: CacheMemory, room: int, free: int) -> int:
    """`room` is what the budget leaves for the cache, and `free` what the device has left for it."""
    settings, layout, most = config.settings, CacheLayout.of(config), slabs_in(cache, free)
    whole = layout.slabs_for(config.max_model_len, config.max_num_batched_tokens)
    needed = layout.slabs_for(2, 2) if config.fits_context_to_memory else whole
    if settings.num_gpu_blocks_override:  # so many blocks of every layer
        name, unit = "num_gpu_blocks_override", cache.block_bytes
    elif settings.kv_cache_memory_bytes:
        name, unit = "kv_cache_memory_bytes", 1
    else:
        on_cpu = max(DEFAULT_CPU_CACHE // cache.slab_bytes, needed)
        if (slabs := min(slabs_in(cache, room) if config.device == "cuda" else on_cpu, most)) < needed:
            raise _too_small(config, cache, slabs, whole, more_memory_remedies(config, free > room))
        return slabs
    size = getattr(settings, name) * unit
    slabs = size // cache.slab_bytes
    if size >= layout.tokens.blocks_for(config.max_model_len) * cache.block_bytes:
        slabs = max(slabs, needed)  # room for a request in every layer is not lost to the rounding to slabs
    if slabs > most:
        raise Refusal(
            f"{settings.spelled(name)} asks for a KV cache of {gib(size)} on each rank, "
            f"and {gib(most * cache.slab_bytes)} is free.",
            f"Use {most * cache.slab_bytes // unit} or less."
            if most >= needed
            else f"Drop it, and {more_memory_remedies(config, False)}.",
        )
    if slabs < needed:
        enough = ceil_div(whole * cache.slab_bytes, unit)
        raise _too_small(config, cache, slabs, whole, f"raise {settings.spelled(name)} to {enough} or more")
    return slabs


def _too_small(config: EngineConfig, cache: CacheMemory, slabs: int, needed: int, remedies: str) -> Refusal:
    longest = longest_request(config, slabs)
    shorter = f"set --max-model-len {longest} or less, or " if longest else ""
    return Refusal(
        f"Too little memory for the KV cache. One request of --max-model-len {config.max_model_len} needs "
        f"{gib(needed * cache.slab_bytes)} on each rank, but there is room for "
        f"{gib(slabs * cache.slab_bytes)}, which holds {longest} tokens.",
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
        elif ranks:
            stages = max(ceil_div(ranks * config.pp, config.tp), config.pp + 1)
            remedies.append(f"use more GPUs with --pipeline-parallel-size {stages} or more")
    elif config.dp > 1:
        remedies.append(f"lower {settings.spelled('data_parallel_size')}")
    if model.is_moe and config.dp > 1 and not settings.enable_expert_parallel:
        remedies.append("add --enable-expert-parallel, which spreads the experts over the replicas")
    if not ranks and config.tp // config.dcp > model.num_kv_heads:
        remedies.append(f"stop caching copies with --decode-context-parallel-size {config.tp}")
    if config.dtype == "float32":
        remedies.append("use --dtype bfloat16")
    elif ranks and model.quantization is None:
        remedies.append("use --quantization fp8")
    return ", or ".join(remedies) or "free some memory, or use a smaller model"
