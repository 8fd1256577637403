"""Calls of every Triton kernel at real models' shapes, for `offline_build`. Tensors have no memory there."""

import math
from functools import partial
from itertools import product

import numpy as np
import torch

from dist_engine.attention import LayerShape
from dist_engine.attention.backends.triton_backend import TritonBackend
from dist_engine.attention.contract import Batch
from dist_engine.attention.kv_format import KVFormat
from dist_engine.attention.shared_prefixes import PrefixNode, PrefixTree, gains_from_sharing, shared_keys
from dist_engine.config.model import MoESpec, StreamsSpec
from dist_engine.kernels import registry
from dist_engine.kernels.activation import CLAMPED_SILU, CLAMPED_SWIGLU
from dist_engine.kernels.compressed import KeyChoice, LayerCaches, PagedEntries, Pooling, Tokens
from dist_engine.kernels.delta_net import DeltaNetWeights
from dist_engine.kernels.fp8 import FP8, Fp8Tensor
from dist_engine.kernels.gated_streams import StreamGates
from dist_engine.kernels.indexer import KeyShard
from dist_engine.kernels.invariant import Leaves
from dist_engine.kernels.kda import KdaWeights
from dist_engine.kernels.mamba2 import Mamba2Weights
from dist_engine.kernels.ngrams import EmbeddingTable, NgramHash, NgramNorms
from dist_engine.kernels.norm import AddNorm
from dist_engine.kernels.packed import PackedTensor
from dist_engine.kernels.rotary import HeadNorms, Rotary
from dist_engine.kernels.states import LayerStates, StateBatch, StateCache
from dist_engine.kernels.streams import Connection, StreamUpdate
from tests.support.kernel_launches import kernel_launches
from tests.support.mla_launches import mla_launches
from tests.support.peer_launches import peer_launches

# Query heads, KV heads, head size and value size.
HEADS = {
    "Qwen2.5-7B": (28, 4, 128, 128),
    "Qwen3.5-9B": (16, 4, 256, 256),
    "Gemma-4-31B": (32, 4, 512, 512),
    "DeepSeek-V3": (128, 1, 576, 512),
}
MORE_HEADS = {"gpt-oss": (64, 8, 64, 64), "Phi-3": (32, 32, 96, 96), "DeepSeek-V2-Lite": (16, 1, 576, 512)}


def ints(*shape):
    return torch.empty(shape, dtype=torch.int32)


def allocate(shape, dtype):
    return torch.empty(shape, dtype=dtype)


def attention(heads, dtype, window=None, fp8_cache=False, invariant=False):
    """A decode and a prefill, a short chunk after a long prefix, and decodes that share a prefix."""
    *_, head_dim, value_dim = heads
    layer = LayerShape(
        *heads, 0.1, window, 16, dtype, fp8_cache, latent=value_dim < head_dim, batch_invariant=invariant
    )
    batches = [Batch(layer, ints(3), ints(2), ints(2, 256), np.array([1, 512]), np.array([4096, 4096]))]
    if not invariant:
        batches.append(Batch(layer, ints(2), ints(1), ints(1, 512), np.array([2]), np.array([8192])))
    if gains_from_sharing(layer):
        rows, kv_lens = np.arange(64), np.full(64, 4096)
        shared = shared_keys(PrefixTree(rows.tolist(), [PrefixNode(0, 64, 0, 2048)]), rows, kv_lens, window)
        batches.append(Batch(layer, ints(65), ints(64), ints(64, 256), np.ones_like(rows), kv_lens, shared_keys=shared))
    spec, backend = KVFormat(layer), TritonBackend()
    cache = spec.view(torch.empty(spec.num_tensors, 512, *spec.block_shape, dtype=layer.cache_dtype))
    for batch in batches:
        q = torch.empty(int(batch.host_query_lens.sum()), layer.num_heads, layer.head_dim, dtype=dtype)
        backend.attend(q, cache, backend.plan(batch))


def matrix(*shape, dtype, group=None):
    """With a `group` of columns for each scale, in FP8. 0 is the whole row."""
    if group is None:
        return torch.empty(shape, dtype=dtype)
    one = Fp8Tensor.empty(*shape[-2:], group or 1, group, allocate)
    scales = torch.empty(*shape[:-2], *one.scales.shape)  # each expert starts with a block of rows
    return Fp8Tensor(torch.empty(shape, dtype=FP8), scales, one.block_rows, group)


def mlp(tokens, dtype, group=None):
    """Qwen2.5-7B's."""
    x, gate_up, down = (
        torch.empty(tokens, 3584, dtype=dtype),
        matrix(2 * 18944, 3584, dtype=dtype, group=group),
        matrix(3584, 18944, dtype=dtype, group=group),
    )
    norm = AddNorm(x, x, x[0], 1e-6)
    if group is None:
        registry.linear.on_gpu(registry.norm_linear.on_gpu(norm, gate_up, None, "silu")[0], down)
    else:
        registry.fp8_norm_mlp.on_gpu(norm, gate_up, None, down, None, "silu")
        registry.fp8_linear.on_gpu(x, gate_up, None, "silu")


def moe(tokens, dtype, group=None, local_experts=128):
    """Qwen3-30B-A3B's."""
    spec = MoESpec(count=128, active=8, width=768, normalize=True)
    logits = registry.router_logits.on_gpu(torch.empty(tokens, 2048, dtype=dtype), torch.empty(128, 2048, dtype=dtype))
    ids, weights = registry.select_experts.on_gpu(logits, None, spec)
    shapes = ((2 * 768, 2048), (2048, 768))
    gate_up, down = (matrix(local_experts, *shape, dtype=dtype, group=group) for shape in shapes)
    x = torch.empty(tokens, 2048, dtype=dtype)
    registry.fused_experts.on_gpu(x, ids, weights, gate_up, down, 0, "silu", num_experts=128)


def quantized(form, *shape, dtype):
    """`form` is a kind of weights and their group."""
    (kind, group), rows = form, math.prod(shape[:-1])
    if kind == "fp8":
        return matrix(*shape, dtype=dtype, group=group)
    stacked = PackedTensor.empty(kind, rows, shape[-1], group, dtype, allocate)
    return stacked.view(*shape) if len(shape) == 3 else stacked


def weight_only_mlp(tokens, dtype, form):
    """Qwen2.5-7B's."""
    x = torch.empty(tokens, 3584, dtype=dtype)
    gate_up, down = (quantized(form, *shape, dtype=dtype) for shape in ((2 * 18944, 3584), (3584, 18944)))
    inner, _ = registry.packed_norm_linear.on_gpu(AddNorm(x, x, x[0], 1e-6), gate_up, None, "silu")
    registry.packed_norm_linear.on_gpu(AddNorm(x, None, x[0], 1e-6), gate_up, None, "silu")  # as in a first layer
    registry.packed_linear.on_gpu(inner, down)


def weight_only_moe(tokens, dtype, form):
    """gpt-oss-20b's."""
    x, gate_up, down = (
        torch.empty(tokens, 2880, dtype=dtype),
        *(quantized(form, 32, n, 2880, dtype=dtype) for n in (5760, 2880)),
    )
    biases, ids, weights = (x.new_empty(32, 5760), x.new_empty(32, 2880)), ints(tokens, 4), torch.empty(tokens, 4)
    registry.fused_experts.on_gpu(x, ids, weights, gate_up, down, 0, CLAMPED_SWIGLU, biases)


def weight_only(everything):
    """By default each form with one count of tokens. The largest tiles are for 128 in an MLP, and 2,048 in experts."""
    if everything:
        forms = [("int4", 32), ("uint4", 128), ("uint4", 16), ("fp4", 32), ("fp4", 16), ("fp8", 0), ("fp8", 128)]
        cases = product((1, 4, 8, 32, 128, 2048), (torch.bfloat16, torch.float16, torch.float32), forms)
        return [partial(layer, *case) for case in cases for layer in (weight_only_mlp, weight_only_moe)]
    dense = {1: ("uint4", 128), 8: ("fp8", 128), 128: ("int4", 32), 2048: ("fp4", 16)}
    calls = [partial(weight_only_mlp, tokens, torch.bfloat16, form) for tokens, form in dense.items()]
    return [*calls, partial(weight_only_moe, 2048, torch.bfloat16, ("fp4", 32))]


def invariant_mlp(tokens, dtype, form=None):
    """Qwen2.5-7B's."""
    make = partial(quantized, form, dtype=dtype) if form else partial(matrix, dtype=dtype)
    x, leaves = torch.empty(tokens, 3584, dtype=dtype), Leaves.of(range(18944), range(0, 18944, 2368), "meta")
    inner = registry.invariant_linear.on_gpu(x, make(2 * 18944, 3584), None, "silu")
    registry.add_fixed_point.on_gpu(
        x, registry.invariant_row_parallel_linear.on_gpu(inner, make(3584, 18944), None, leaves), 1.0
    )


def invariant_moe(tokens, dtype, form=None):
    """gpt-oss-20b's."""
    make = partial(quantized, form, dtype=dtype) if form else partial(matrix, dtype=dtype)
    x, leaves = torch.empty(tokens, 2880, dtype=dtype), Leaves.of(range(2880), range(0, 2880, 384), "meta")
    routed, biases = (x, ints(tokens, 4), torch.empty(tokens, 4)), (x.new_empty(32, 5760), x.new_empty(32, 2880))
    matrices = make(32, 5760, 2880), make(32, 2880, 2880)
    registry.invariant_experts.on_gpu(*routed, *matrices, 0, CLAMPED_SWIGLU, biases, leaves)


def invariant_mla(dtype):
    """DeepSeek-V3's values."""
    x, weight, out = (torch.empty(shape, dtype=dtype) for shape in ((64, 128, 512), (128, 128, 512), (64, 128, 128)))
    registry.invariant_per_head_linear.on_gpu(x, weight.mT, out)


def invariant(everything):
    if everything:
        forms = [None, ("int4", 32), ("uint4", 128), ("fp4", 16), ("fp8", 0), ("fp8", 128)]
        cases = list(product((1, 32, 64, 256, 1024, 8192), (torch.bfloat16, torch.float32), forms))
        calls = [partial(layer, *case) for case in cases for layer in (invariant_mlp, invariant_moe)]
        return [*calls, partial(invariant_mla, torch.bfloat16), partial(invariant_mla, torch.float32)]
    half = torch.bfloat16
    return [
        partial(invariant_mlp, 8192, half),
        partial(invariant_moe, 1, half, ("fp4", 32)),
        partial(invariant_mla, half),
    ]


def rotary(dtype, cache_dtype):
    """Qwen3-8B's."""
    q, k, v = torch.empty(64, 48, 128, dtype=dtype).split([32, 8, 8], dim=1)
    cache, norms = torch.empty(2, 512, 16, 8, 128, dtype=cache_dtype), HeadNorms(q[0, 0], k[0, 0], 1e-6)
    registry.rotate_and_cache.on_gpu(q, k, v, *cache, ints(64), ints(64), Rotary(torch.empty(4096, 128)), norms)


def latent_rotary(dtype):
    """DeepSeek-V3's, whose queries are narrower than its latent."""
    q, latent, cache = (torch.empty(shape, dtype=dtype) for shape in ((64, 16, 192), (64, 1, 576), (512, 16, 1, 576)))
    rope, norms = Rotary(torch.empty(9, 64), start=512, interleaved=True), HeadNorms(None, latent[0, 0, :512], 1e-6)
    registry.rotate_and_cache.on_gpu(q, latent, None, cache, cache, ints(64), ints(64), rope, norms)
    registry.per_head_linear.on_gpu(q, torch.empty(16, 128, 512, dtype=dtype), torch.empty(64, 16, 576, dtype=dtype))
    attended, values = torch.empty(64, 16, 512, dtype=dtype), torch.empty(16, 128, 512, dtype=dtype).mT
    registry.per_head_linear.on_gpu(attended, values, torch.empty(64, 16, 128, dtype=dtype))


def gpt_oss(tokens, dtype):
    """gpt-oss-20b's sinks and experts."""
    registry.apply_sinks.on_gpu(torch.empty(tokens, 64, 64, dtype=dtype), torch.empty(tokens, 64), torch.empty(64))
    x, gate_up, down = (torch.empty(*rows, 2880, dtype=dtype) for rows in ((tokens,), (32, 2 * 2880), (32, 2880)))
    biases, ids, weights = (gate_up[..., 0], down[..., 0]), ints(tokens, 4), torch.empty(tokens, 4)
    registry.fused_experts.on_gpu(x, ids, weights, gate_up, down, 0, CLAMPED_SWIGLU, biases)


def gemma4(dtype):
    """Gemma-4-26B-A4B's router, sandwich norm and full layers, and a layer that computes no keys."""
    x, spec = torch.empty(64, 2816, dtype=dtype), MoESpec(count=128, active=8, width=704, normalize=True)
    registry.select_experts.on_gpu(torch.empty(64, 128, dtype=dtype), None, spec, torch.empty(128))
    registry.add_normalized.on_gpu(x, x, x[0], 1e-6, x[0, :1])
    q, k, none = torch.empty(64, 18, 512, dtype=dtype).split([16, 2, 0], dim=1)
    cache, norms = torch.empty(2, 512, 16, 2, 512, dtype=dtype), HeadNorms(q[0, 0], k[0, 0], 1e-6, values=True)
    for keys in (k, none):
        registry.rotate_and_cache.on_gpu(q, keys, keys, *cache, ints(64), ints(64), Rotary(torch.empty(9, 512)), norms)


def minimax(dtype):
    """MiniMax-M2's norm across the heads, and with it Ministral 3's scales on the queries."""
    q, k, v = torch.empty(64, 64, 128, dtype=dtype).split([48, 8, 8], dim=1)
    cache, norms = torch.empty(2, 512, 16, 8, 128, dtype=dtype), HeadNorms(q[0].flatten(), k[0].flatten(), 1e-6)
    rope, squares = Rotary(torch.empty(9, 64), query_scales=torch.empty(9)), registry.sum_squares.on_gpu(q, k, 0.5, 0.5)
    registry.rotate_and_cache.on_gpu(q, k, v, *cache, ints(64), ints(64), rope, norms, mean_squares=squares)


def delta_net(dtype, drafts=3):
    """Qwen3.5-9B's."""
    conv, rates = torch.empty(8192, 1, 4, dtype=dtype), torch.empty(32)
    weights = DeltaNetWeights(conv, rates, rates, torch.empty(128, dtype=dtype), 1e-6, key_heads=16, group=2, offset=0)
    updates = 5 + drafts if drafts else 3
    cache = StateCache(
        torch.empty(8, 32, 128, 128), torch.empty(8, 32, updates, 260), torch.empty(8, 32, 3 + drafts, 384, dtype=dtype)
    )
    batch = StateBatch(ints(64, 3), ints(1, 5), ints(8, 3), ints(1 if drafts else 0, 4), ints(1))
    for kernel in (registry.gated_delta_net, registry.recurrent_delta_net):
        kernel.on_gpu(*torch.empty(513, 8192 + 4096 + 64, dtype=dtype).split(8192 + 4096, dim=1), weights, cache, batch)
    registry.reject_drafts.on_gpu(ints(1, 2), LayerStates([cache], ints(1, 2).long()))


def mamba2(dtype, drafts=3):
    """Nemotron 3 Nano's."""
    conv, rates = torch.empty(6144, 1, 4, dtype=dtype), torch.empty(64)
    weights = Mamba2Weights(conv, conv[:, 0, 0], rates, rates, rates, key_heads=8, group=8, offset=0)
    cache = StateCache(
        torch.empty(8, 64, 64, 128),
        torch.empty(8, 64, 5 + drafts, 196),
        torch.empty(8, 64, 3 + drafts, 320, dtype=dtype),
    )
    batch = StateBatch(ints(64, 3), ints(1, 5), ints(8, 3), ints(1, 4), ints(1))
    x, dt = torch.empty(513, 6144 + 4096 + 64, dtype=dtype).split(6144 + 4096, dim=1)
    registry.mamba2_scan.on_gpu(x, dt, weights, cache, batch)


def glm5_next(dtype, drafts=5):
    """GLM-5.3-Flash's, on one of four ranks."""
    vector = torch.empty(2048)
    weights = KdaWeights(torch.empty(6144, 1, 4), vector, vector, vector, eps=1e-5, min_log_decay=-5.0, key_heads=16)
    cache = StateCache(
        torch.empty(8, 16, 128, 128),
        torch.empty(8, 16, 5 + drafts, 388),
        torch.empty(8, 16, 3 + drafts, 384, dtype=dtype),
    )
    batch = StateBatch(ints(64, 3), ints(1, 5), ints(8, 3), ints(1, 4), ints(1))
    x, _, b = torch.empty(513, 6144 + 256 + 16, dtype=dtype).split([6144, 256, 16], dim=1)
    gates = torch.empty(513, 2048, dtype=dtype)
    for kernel in (registry.kda, registry.chunked_kda):
        kernel.on_gpu(x, b, gates, gates, weights, cache, batch)
    registry.gated_activation.on_gpu(gates, CLAMPED_SILU)
    # A latent with no rotary columns.
    q = torch.empty(513, 16, 256, dtype=dtype)
    latents = torch.empty(8, 16, 1, 512, dtype=dtype)
    no_rope = Rotary(torch.empty(4096, 0), start=512, interleaved=True)
    norms = HeadNorms(None, gates[0], 1e-5)
    registry.rotate_and_cache.on_gpu(q, x[:, None, :512], None, latents, latents, ints(513), ints(513), no_rope, norms)


def hyper_connections(dtype):
    """DeepSeek-V4-Pro's."""
    spec = StreamsSpec(count=4, sinkhorn_iterations=20, eps=1e-6)
    block = Connection(torch.empty(24, 4 * 7168), torch.empty(24), torch.empty(3), spec, 1e-6)
    head = Connection(torch.empty(4, 4 * 7168), torch.empty(4), torch.empty(1), spec, 1e-6)
    for tokens in (1, 513):
        streams = torch.empty(tokens, 4 * 7168, dtype=dtype)
        update = StreamUpdate(torch.empty(tokens, 7168, dtype=dtype), torch.empty(tokens, 20))
        registry.connect_streams.on_gpu(streams, update, block)
    registry.connect_streams.on_gpu(streams, None, head)
    registry.write_streams.on_gpu(streams, update)


def deepseek_v4(dtype, cache_dtype):
    """Pro's three kinds of layer on one of eight ranks, under DCP, and its routers."""
    tokens = Tokens(ints(33), ints(33))
    rope_table = torch.empty(4096, 64)
    q = torch.empty(33, 16, 512, dtype=dtype)
    norm = q[0, 0]
    window, pooled = torch.empty(2, 8, 32, 1, 512, dtype=cache_dtype)

    def paged(entries, dcp=1):
        return PagedEntries(entries, ints(4, 64), KeyShard(32 // dcp, dcp, 16))

    for pool_size, width, indexer_dim in ((0, 0, 0), (4, 1024, 128), (128, 512, 0)):
        caches = LayerCaches(paged(window))
        pool_inputs = indexer_q = top_k_indices = None
        poolings = [Pooling(0, torch.empty(pool_size, width), norm)]
        if indexer_dim:
            caches = caches._replace(indexer=paged(window.new_empty(8, 4, 1, indexer_dim), dcp=2))
            poolings.append(Pooling(2 * width, torch.empty(pool_size, 2 * indexer_dim), norm[:indexer_dim]))
            indexer_q = q.new_empty(33, 64, indexer_dim)
            top_k_indices = ints(33, 1024)
        if pool_size:
            pool_inputs = q.new_empty(33, 2 * width + 4 * indexer_dim)
            inputs = paged(q.new_empty(8, 32, 1, pool_inputs.shape[1]))
            caches = caches._replace(pool_inputs=inputs, pooled=paged(pooled[:, : max(16 // pool_size, 1)], dcp=2))
            registry.pool_entries.on_gpu(rope_table, tokens, caches, poolings, 1e-6)
        registry.rotate_and_store.on_gpu(q, q[:, 0], indexer_q, pool_inputs, tokens, caches, rope_table, norm, 1e-6)
        registry.list_slots.on_gpu(ints(33, 1152), ints(33), tokens, caches, KeyChoice(128, pool_size, top_k_indices))
    registry.finish_heads.on_gpu(q, torch.empty(33, 16), torch.empty(16), ints(33), rope_table, dtype)
    experts = MoESpec(count=384, active=6, width=3072, normalize=True, scoring="sqrt_softplus")
    registry.select_experts.on_gpu(torch.empty(33, 384), torch.empty(384), experts)
    registry.select_experts.on_gpu(torch.empty(33, 384), None, experts, listed=ints(33, 6))


def qwen4_exp(dtype):
    """Qwen3.8-Flash-Next's, with its table in each format."""
    norm = torch.empty(4, 2560)
    gates = StreamGates(norm, torch.empty(328, 10240, dtype=dtype), torch.empty(10240, 320, dtype=dtype), 1e-6)
    for tokens in (1, 32, 513):
        streams = torch.empty(tokens, 10240, dtype=dtype)
        block_output = torch.empty(tokens, 2560, dtype=dtype)
        registry.read_gated_streams.on_gpu(streams, block_output, torch.empty(tokens, 4), gates)

    ngrams = NgramHash(ints(3).long(), ints(16).long(), ints(16).long(), end_of_text=248044)
    fp8, fp4, scales = (torch.empty(99, columns, dtype=torch.uint8) for columns in (160, 80, 10))
    for table in (EmbeddingTable(fp8.to(dtype)), EmbeddingTable(fp8), EmbeddingTable(fp4, scales)):
        registry.look_up_ngrams.on_gpu(ints(4096), ints(513).long(), ints(513), ngrams, table, dtype)
    registry.gate_ngrams.on_gpu(streams, streams, block_output, NgramNorms(norm, norm, norm, 1e-6))
    filters = streams.new_empty(10240, 1, 4)
    registry.add_dilated_conv.on_gpu(streams, streams, filters, 3, streams.new_empty(8, 12, 10240), ints(513, 5))

    qk = streams.new_empty(513, 5, 128)
    entries = streams.new_empty(8, 16, 1, 192)
    norms = HeadNorms(norm[0], norm[0], 1e-6)
    registry.cache_mean_pools.on_gpu(qk, entries, ints(513), ints(513), torch.empty(4096, 64), norms, 4)
    registry.expand_pools.on_gpu(ints(513, 512), ints(513), 4)


def small_kernels(dtype):
    x = torch.empty(64, 4096, dtype=dtype)
    heads = x.view(64, 64, 64)
    registry.sigmoid_gate.on_gpu(x, x)
    registry.add_normalized.on_gpu(x, x, x[0], 1e-6)
    registry.sum_squares.on_gpu(heads[:, :48], heads[:, 48:56], 1.0, 1.0)
    registry.apply_sinks.on_gpu(heads, torch.empty(64, 64), torch.empty(64))
    registry.rescore_best.on_gpu(x.new_empty(64, 248320), x, x.new_empty(248320, 4096))
    registry.zero_pieces.on_gpu(torch.empty(2, 512, 1 << 16, dtype=torch.uint8), ints(4))
    memory = torch.empty(1 << 16, dtype=torch.uint8)
    for row_bytes in (256, 576, 1 << 16):  # a head's key, an FP8 latent, and a recurrent state
        registry.copy_rows.on_gpu(ints(4, 2).long(), ints(4, 2).long(), memory, memory, row_bytes)


def launches(capability, everything):
    """By name. The default reaches every kernel, and each of the tilings that take much shared memory."""
    if capability < (8, 0):  # these take long to compile, and MLA fits in no tile
        return {"attention": partial(attention, HEADS["Qwen2.5-7B"], torch.float16)}
    half, has_fp8 = torch.bfloat16, capability >= (8, 9)
    calls = [partial(small_kernels, half), *kernel_launches(half), partial(rotary, half, FP8 if has_fp8 else half)]
    calls += [partial(latent_rotary, half), partial(mlp, 100, half)]
    calls += weight_only(everything) + invariant(everything)
    if everything:
        calls += [partial(gemma4, half), partial(minimax, half), *(partial(gpt_oss, n, half) for n in (1, 32, 2048))]
    for dtype in (half, torch.float32) if everything else (half,):
        calls += [partial(delta_net, dtype), partial(mamba2, dtype), partial(glm5_next, dtype)]
        calls += [partial(deepseek_v4, dtype, dtype), partial(hyper_connections, dtype), partial(qwen4_exp, dtype)]
        calls += mla_launches(dtype, has_fp8, everything)
        for heads in (HEADS | MORE_HEADS if everything else HEADS).values():
            calls.append(partial(attention, heads, dtype))
            if everything or heads == HEADS["Qwen2.5-7B"]:
                calls.append(partial(attention, heads, dtype, invariant=True))
            if everything:
                calls.append(partial(attention, heads, dtype, window=1024))
                calls.append(partial(attention, heads, dtype, window=1024, fp8_cache=has_fp8, invariant=True))
            if everything and has_fp8:
                calls.append(partial(attention, heads, dtype, fp8_cache=True))
        groups = (None, 0, 128) if capability >= (9, 0) and dtype == half else (None,)
        for layer, tokens, group in product((mlp, moe), (1, 32, 2048), groups):
            calls.append(partial(layer, tokens, dtype, group))
    if has_fp8:
        calls.append(partial(deepseek_v4, half, FP8))
    if capability >= (9, 0):
        calls += [partial(moe, tokens, half, 128, local_experts=16) for tokens in (2, 32)]
    calls += peer_launches(everything)
    return {" ".join(map(str, [call.func.__name__, *call.args, *call.keywords])): call for call in calls}
