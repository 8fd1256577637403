"""The launches of MLA's other forms and of the indexer, at DeepSeek-V3.2's shapes, for `offline_build`."""

from functools import partial

import numpy as np
import torch

from dist_engine.attention import KVCache, LayerShape
from dist_engine.attention.backends.triton_backend import TritonBackend
from dist_engine.attention.contract import Batch
from dist_engine.kernels import registry
from dist_engine.kernels.fp8 import FP8
from dist_engine.kernels.indexer import IndexWork, KeyShard
from dist_engine.kernels.rotary import Rotary

ints = partial(torch.empty, dtype=torch.int32)


def _attend(layer, queries, kv_len=2048):
    keys = torch.empty(512, layer.block_size, layer.num_kv_heads, layer.head_dim, dtype=layer.cache_dtype)
    values, backend = keys[..., : layer.value_dim], TritonBackend()
    plan = backend.plan(Batch(layer, ints(2), ints(1), ints(1, 2048), np.array([queries]), np.array([kv_len])))
    q = torch.empty(queries, layer.num_heads, layer.head_dim, dtype=layer.dtype)
    backend.attend(q, KVCache(keys, values if layer.latent else values.contiguous()), plan)


def expanded_mla(dtype):
    layer = LayerShape(16, 16, 192, 128, 0.1, None, 16, dtype, latent=False)
    _attend(layer, 512)
    _attend(layer, 200, kv_len=30000)  # whose keys are split


def sparse_mla(heads, dtype, fp8_cache):
    _attend(LayerShape(heads, 1, 576, 512, 0.1, None, 1, dtype, fp8_cache, latent=True, sparse=True), 1)


def sparse_mla_without_rope(dtype, fp8_cache):
    """GLM-5.3-Flash's."""
    _attend(LayerShape(16, 1, 512, 512, 0.1, None, 1, dtype, fp8_cache, latent=True, sparse=True), 1)


def mla_rotary(dtype):
    q, k, cache = (torch.empty(*shape, dtype=dtype) for shape in ((64, 16, 192), (64, 1, 576), (512, 16, 1, 576)))
    rotary = Rotary(torch.empty(9, 64), 512, interleaved=True)
    registry.rotate_and_cache.on_gpu(q, k, None, cache, cache, ints(64), ints(64), rotary)


def index_scores(tile, dtype, fp8_cache):
    q, keys = torch.empty(8, 64, 128, dtype=dtype), torch.empty(512, 16, 1, 128, dtype=FP8 if fp8_cache else dtype)
    registry.index_scores.on_gpu(q, q[..., 0], keys, IndexWork(ints(8, 512), ints(9, 5), tile), torch.empty(8, 8192))


def top_k(k):
    picks = registry.keep_top_k.on_gpu(torch.empty(8, 8 * k), ints(8, 8 * k), ints(8), k)[1]
    registry.find_slots.on_gpu(picks, ints(8, 512), ints(8), ints(8), KeyShard(16, 8, 1, 3), ints(8, k), ints(8))


def mla_launches(dtype, has_fp8, everything):
    calls = [
        partial(expanded_mla, dtype),
        partial(sparse_mla, 16, dtype, False),
        partial(index_scores, 2, dtype, False),
    ]
    if not everything:
        return [*calls, partial(top_k, 256)]
    calls += [partial(mla_rotary, dtype), partial(top_k, 2048)]
    for fp8_cache in (False, True)[: 1 + has_fp8]:
        calls += [partial(sparse_mla, heads, dtype, fp8_cache) for heads in (16, 32, 128)]
        calls.append(partial(sparse_mla_without_rope, dtype, fp8_cache))
        calls.append(partial(index_scores, 1, dtype, fp8_cache))
    return calls
