"""Calls of the sampler's kernels and of the GEMM for a few tokens, for `offline_build`."""

from functools import partial

import torch

from dist_engine.kernels import registry
from dist_engine.kernels.sampling import Penalties
from dist_engine.kernels.triton.gemm.small_batch import small_batch_linear
from dist_engine.kernels.triton.gemm.split_k import sum_splits


def sampling(dtype, vocab=151936):
    logits, each = torch.empty(64, vocab, dtype=dtype), torch.empty(64)
    table, whole, pairs, triples = (torch.empty(64, n, dtype=torch.int32) for n in (99, 1, 2, 3))
    penalties = Penalties(*registry.count_tokens.on_gpu(table, triples, vocab), each, each, each)
    registry.find_thresholds.on_gpu(logits, each, whole, each, each)
    thresholds = registry.find_thresholds.on_gpu(logits, each, whole, each, each, penalties)
    registry.find_winners.on_gpu(logits, each, pairs, 0, thresholds, penalties)
    winners = registry.find_winners.on_gpu(logits[:, vocab // 2 :], each, pairs, vocab // 2)
    registry.pick_tokens.on_gpu(torch.stack([winners, winners]), table, whole)


def small_batch(dtype, height=3584, depth=18944, activation=None):
    """By default the last layer of Qwen2.5-7B's MLP."""
    x, weight = torch.empty(4, depth, dtype=dtype), torch.empty(height, depth, dtype=dtype)
    for rows in (16, 32):
        small_batch_linear(x, weight, torch.empty(height, dtype=dtype), activation, rows=rows)
    sum_splits(x.new_empty(2, 4, height), None, None, x.new_empty(4, height))


def lora(dtype, rows, slots, rank):
    """On Qwen2.5-7B's queries, keys and values."""
    x = torch.empty(rows, 3584, dtype=dtype)
    row_slots = torch.empty(rows, dtype=torch.int32)
    modules = torch.empty(4608, dtype=torch.int32)
    terms = registry.lora_shrink.on_gpu(x, row_slots, x.new_empty(slots, 3 * rank, 3584))
    b = x.new_empty(slots, 4608, rank)
    for activation in (None, "silu"):
        registry.lora_expand.on_gpu(terms, row_slots, b, modules, x.new_empty(rows, 4608), activation)


def kernel_launches(dtype):
    calls = [partial(sampling, dtype), partial(small_batch, dtype), partial(small_batch, dtype, 37888, 3584, "silu")]
    return [*calls, partial(lora, dtype, 256, 8, 16), partial(lora, dtype, 2048, 64, 64)]
