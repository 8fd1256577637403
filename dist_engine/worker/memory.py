"""The memory model: how large a rank's KV cache is, or what to change if that is too small. `plan` uses it too."""

import torch

from dist_engine.attention.planners import scratch_bytes
from dist_engine.attention.shapes import RankShapes
from dist_engine.cache.layout import CacheLayout
from dist_engine.config.engine import EngineConfig
from dist_engine.config.model import LayerSpec, MoESpec
from dist_engine.config.vision import VisionSpec
from dist_engine.errors import Refusal
from dist_engine.kernels.packed import is_worth_dequantizing
from dist_engine.kernels.states import CHUNK
from dist_engine.layers.forward_batch import LARGEST_GRAPH
from dist_engine.parallel.layout import ParallelRank, ceil_div
from dist_engine.parallel.workload import max_graph_tokens
from dist_engine.worker.cache_memory import CacheMemory

GIB = 1 << 30
DEFAULT_CPU_CACHE = GIB
_CUDA_BYTES = GIB * 11 // 8  # the context, kernels and graphs
_COMMUNICATOR_BYTES = GIB // 2  # NCCL's buffers for one group
_INT32_BYTES = 4
# Of a token's hidden states: packed to be sent, as received, unpacked, and two for the float32 sum of the outputs.
_EXCHANGE_COPIES = 5
_SAMPLER_BYTES_PER_LOGIT = 10  # beside the logit itself


def gib(size: float) -> str:
    return f"{size / GIB:.2f} GiB"


def outside_torch(config: EngineConfig) -> int:
    """GPU memory that the profile cannot see: the CUDA context, kernels and graphs, and NCCL's buffers."""
    communicators = min(config.pp - 1, 2)  # to the stages before and after
    if config.tp > 1:
        communicators += 1
    if 1 < config.dcp < config.tp:  # a DCP group of all the TP ranks uses theirs
        communicators += 1
    if config.lockstep:
        communicators += 1
    return _CUDA_BYTES + communicators * _COMMUNICATOR_BYTES + graph_slot_bytes(config)


def gpu_budget(config: EngineConfig, gpu_bytes: float) -> int:
    """What a rank's tensors may take in all, on a GPU with `gpu_bytes` for it."""
    return int(gpu_bytes * config.settings.gpu_memory_utilization) - outside_torch(config)


def estimate_working_bytes(config: EngineConfig, rank: ParallelRank) -> int:
    """Estimate what a real start measures: the largest step, the token and block tables, and attention's scratch."""
    model = config.model
    itemsize = getattr(torch, config.dtype).itemsize

    # A token has several copies of its hidden states at once, and the temporaries of one part of one layer.
    widths = [_attention_width(shapes) for shapes in RankShapes.of_each_attention(config, rank)]
    widths.append(3 * model.num_layers * model.per_layer_input_size)
    widths += [_widest_part(config, layer) for layer in model.layers]
    num_features = len(model.feature_layers)
    hidden_copies = 5 + 2 * num_features  # the latter for what a draft head reads
    if config.pp > 1:  # what comes from the stage before, goes to the next or waits to be sent
        hidden_copies += 4 * (1 + num_features)
    hidden_states = config.max_num_batched_tokens * hidden_copies * model.hidden_size * itemsize
    temporaries = config.max_num_batched_tokens * max(widths) * itemsize
    logits = config.most_sampled * model.vocab_size * (itemsize + _SAMPLER_BYTES_PER_LOGIT)
    activations = hidden_states + max(temporaries, logits)  # the layers have freed theirs before the sampler runs

    layout = CacheLayout.of(config)
    table_widths = [retention.table_width(layout.tokens, config.max_model_len) for retention in layout.retentions]
    block_table_entries = 2 * sum(table_widths)
    tables = config.max_num_seqs * (config.max_model_len + block_table_entries) * _INT32_BYTES
    if config.vision and rank.stage == 0:
        activations = max(activations, _tower_numbers(config.vision) * itemsize) + encoded_image_bytes(config)
    return activations + tables + scratch_bytes(config, rank) + _dequantized_weights(config) * itemsize


def _tower_numbers(vision: VisionSpec) -> int:
    """The most temporary numbers in a tower, for its largest image: the stream, attention's tensors and the MLP's."""
    tower = vision.config["vision_config"]
    width = 10 * tower.get("hidden_size", 1152) + 2 * tower.get("intermediate_size", 4304)
    return vision.max_tokens * vision.patches_per_token * width


def encoded_image_bytes(config: EngineConfig) -> int:
    """What the encoded images that a rank keeps can take, with a step's own two copies of its share."""
    assert config.vision
    tokens = 2 * config.vision.cache_tokens(config.max_num_batched_tokens)
    numbers = tokens * (1 + config.vision.num_deepstack) * config.model.hidden_size
    return numbers * getattr(torch, config.dtype).itemsize


def _attention_width(shapes: RankShapes) -> int:
    """The most temporary numbers for one token on one rank, in attention."""
    layer = shapes.own_layer
    mla = shapes.spec.mla
    if mla is None:
        return 4 * layer.num_heads * layer.head_dim
    # The absorbed form has the queries before and after RoPE, both sides of attention on the latent, and the output.
    query_dim = mla.nope_dim + layer.head_dim - mla.kv_lora_rank
    return layer.num_heads * (2 * query_dim + layer.head_dim + mla.kv_lora_rank + mla.value_dim)


def _widest_part(config: EngineConfig, layer: LayerSpec) -> int:
    """The most temporary numbers for one token on one rank, in a layer's MLP, indexer, recurrence or experts."""
    widths = [3 * ceil_div(layer.intermediate_size, config.tp)]
    if config.model.streams:  # the streams before and after mixing, each also in float32
        widths.append(6 * config.model.num_streams * config.model.hidden_size)
    if layer.indexer:
        widths.append(4 * layer.indexer.num_heads * layer.indexer.head_dim)
    recurrence = layer.recurrence
    if recurrence:  # its projections, their convolution, the chunks' two matrices and the output
        key_heads = ceil_div(recurrence.key_heads, config.tp)
        value_heads = ceil_div(recurrence.value_heads, config.tp)
        widths.append(4 * key_heads * recurrence.key_dim + value_heads * (4 * recurrence.value_dim + 2 * CHUNK))
    if layer.moe:
        widths.append(expert_width(config, layer.moe))
    return max(widths)


def expert_width(config: EngineConfig, moe: MoESpec) -> int:
    """The temporary numbers for one token that a rank's experts get."""
    hidden = config.model.routed_size
    exchanged = _EXCHANGE_COPIES * hidden if config.lockstep else 0
    return moe.active * (hidden + moe.width) + exchanged


def graph_slot_bytes(config: EngineConfig) -> int:
    """What the largest decode graph's experts need for the slots of all replicas, in the graphs' own memory."""
    if not config.lockstep or config.settings.enforce_eager:
        return 0
    slots = config.ep_replicas * min(max_graph_tokens(config), LARGEST_GRAPH)
    widest = max(expert_width(config, layer.moe) for layer in config.model.layers if layer.moe)
    return slots * widest * getattr(torch, config.dtype).itemsize


def _dequantized_weights(config: EngineConfig) -> int:
    """The most 4-bit weights that a long step dequantizes at once: one gate and up matrix, or all the experts'."""
    model = config.model
    if not model.quantization or not model.quantization.has_4_bit_weights:
        return 0

    def dequantized(width: int, tokens_per_matrix: float) -> int:
        num_weights = 2 * ceil_div(width, config.tp) * model.hidden_size
        return num_weights if is_worth_dequantizing(tokens_per_matrix, num_weights) else 0

    tokens = config.max_num_batched_tokens
    sizes = []
    for layer in model.layers:
        moe = layer.moe
        if moe:
            sizes.append(dequantized(moe.shared_width, tokens))
            sizes.append(dequantized(moe.count * moe.width, tokens * moe.active / moe.count))
        else:
            sizes.append(dequantized(layer.intermediate_size, tokens))
    return max(sizes)


def slabs_in(cache: CacheMemory, size: int) -> int:
    """How many slabs fit in `size` bytes, beside the null slab."""
    return min(max(size // cache.slab_bytes - 1, 0), cache.most_slabs)


def longest_request(config: EngineConfig, slabs: int) -> int:
    return CacheLayout.of(config).longest_request(slabs, config.max_num_batched_tokens, config.max_model_len)


def count_slabs(config: EngineConfig, cache: CacheMemory, room: int, free: int) -> int:
    """The slabs of this rank's KV cache, or a refusal if it cannot hold a request.

    `room` is the bytes that the budget leaves for the cache, and `free` those that the device has left for it.
    """
    settings = config.settings
    layout = CacheLayout.of(config)
    free_slabs = slabs_in(cache, free)
    for_longest = layout.slabs_for(config.max_model_len, config.max_num_batched_tokens)
    # If the context is to be fitted to the cache, the shortest possible request is all that has to fit.
    needed = layout.slabs_for(2, 2) if config.fits_context_to_memory else for_longest

    if not settings.num_gpu_blocks_override and not settings.kv_cache_memory_bytes:
        on_cpu = max(DEFAULT_CPU_CACHE // cache.slab_bytes, needed)
        wanted = slabs_in(cache, room) if config.device == "cuda" else on_cpu
        slabs = min(wanted, free_slabs)
        if slabs < needed:
            raise _too_small(config, cache, slabs, for_longest, more_memory_remedies(config, budget_binds=free > room))
        return slabs

    # The user has set the size, in bytes or in blocks of every layer.
    setting = "num_gpu_blocks_override" if settings.num_gpu_blocks_override else "kv_cache_memory_bytes"
    unit_bytes = cache.block_bytes if settings.num_gpu_blocks_override else 1
    size = getattr(settings, setting) * unit_bytes
    slabs = size // cache.slab_bytes
    if size >= layout.tokens.blocks_for(config.max_model_len) * cache.block_bytes:
        slabs = max(slabs, needed)  # room for a request in every layer is not lost to the rounding to slabs
    if slabs > free_slabs:
        free_bytes = free_slabs * cache.slab_bytes
        if free_slabs >= needed:
            hint = f"Use {free_bytes // unit_bytes} or less."
        else:
            hint = f"Drop it, and {more_memory_remedies(config, budget_binds=False)}."
        raise Refusal(
            f"{settings.spelled(setting)} asks for a KV cache of {gib(size)} on each rank, "
            f"and {gib(free_bytes)} is free.",
            hint,
        )
    if slabs < needed:
        enough = ceil_div(for_longest * cache.slab_bytes, unit_bytes)
        raise _too_small(config, cache, slabs, for_longest, f"raise {settings.spelled(setting)} to {enough} or more")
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
    tp_needed = ceil_div(weights * config.tp * 5 // 4, max(budget, 1))  # with a quarter more for the cache
    return Refusal(
        f"Too little memory for the weights. Each rank needs {gib(weights)} for them, and has {gib(max(budget, 0))}.",
        f"To start, {more_memory_remedies(config, budget_binds=True, tp_needed=tp_needed)}.",
    )


def more_memory_remedies(config: EngineConfig, budget_binds: bool, tp_needed: int = 0) -> str:
    """The changes that would give a rank more memory, as part of a hint.

    With `budget_binds`, the limit is --gpu-memory-utilization and not the free memory. `tp_needed` is the TP size at
    which the weights would fit, or 0 if they already do.
    """
    settings = config.settings
    model = config.model
    remedies = []
    if config.device == "cuda":
        if budget_binds and settings.gpu_memory_utilization < 0.95:
            remedies.append(f"raise {settings.spelled('gpu_memory_utilization')}")
        if tp_needed <= model.num_heads and config.tp < model.num_heads:
            remedies.append(f"use more GPUs with --tensor-parallel-size {max(tp_needed, config.tp + 1)} or more")
        elif tp_needed:
            stages = max(ceil_div(tp_needed * config.pp, config.tp), config.pp + 1)
            remedies.append(f"use more GPUs with --pipeline-parallel-size {stages} or more")
    elif config.dp > 1:
        remedies.append(f"lower {settings.spelled('data_parallel_size')}")
    if model.is_moe and config.dp > 1 and not settings.enable_expert_parallel:
        remedies.append("add --enable-expert-parallel, which spreads the experts over the replicas")
    if not tp_needed and config.tp // config.dcp > model.num_kv_heads:
        remedies.append(f"stop caching copies with --decode-context-parallel-size {config.tp}")
    if config.dtype == "float32":
        remedies.append("use --dtype bfloat16")
    elif tp_needed and model.quantization is None:
        remedies.append("use --quantization fp8")
    return ", or ".join(remedies) or "free some memory, or use a smaller model"
