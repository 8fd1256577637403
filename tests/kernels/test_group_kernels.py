"""Attention for groups of tokens that read the same keys. The expected values are float64 attention by definition."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from dist_engine.attention.backends import triton_groups
from dist_engine.attention.backends.triton_backend import TritonBackend
from dist_engine.attention.checker.probes import Bench
from dist_engine.attention.checker.sharing import sharing_decodes, sharing_nothing
from dist_engine.attention.shared_prefixes import NO_PREFIXES, PrefixNode, PrefixTree, shared_keys
from dist_engine.buffers import Buffers
from tests.kernels.test_attention_kernel import attend, bench_of
from tests.support.devices import DEVICE, DTYPES, assert_close

HALF = DTYPES[-1]


def assert_right(result, cases):
    out, lse = result
    assert_close(out, torch.cat([case.out for case in cases]).to(out))
    torch.testing.assert_close(lse, torch.cat([case.lse for case in cases]).to(lse), rtol=0, atol=2e-3)


@pytest.mark.parametrize(
    "shape", [(14, 2, 32, 32, None, 16), (12, 1, 72, 64, None, 3), (8, 1, 16, 16, 200, 16)], ids=str
)
def test_decodes_that_share_nested_prefixes_and_drafts(shape):
    bench = bench_of(shape, HALF, [(1, 1100)])
    cases = sharing_decodes(bench, bench.cases[0])
    assert_right(attend(TritonBackend(), bench, cases), cases)


def test_a_graphs_plan_serves_batches_that_share_otherwise():
    bench = bench_of((10, 1, 16, 16, None, 16), HALF, [(1, 1100)])
    sharing = sharing_decodes(bench, bench.cases[0])
    alone = sharing_nothing(sharing[::-1])
    backend, buffers = TritonBackend(), Buffers(DEVICE, persistent=True)
    plan = backend.plan(bench.batch(alone, buffers))
    for cases in (sharing, alone):
        backend.refresh(plan, bench.batch(cases, buffers))
        assert_right(attend(backend, bench, cases, plan), cases)


def test_a_later_draft_that_is_not_finite_harms_no_earlier_one():
    bench = bench_of((4, 1, 16, 16, None, 16), HALF, [(1, 258)])
    (last,) = bench.cases
    cases = [bench.case(last.q, kv_len, last.blocks) for kv_len in (256, 257, 258)]
    cases[0] = replace(cases[0], shared_keys=shared_keys(NO_PREFIXES, np.zeros(3, int), np.arange(256, 259)))
    bench.cache.values[last.blocks[-1], 1] = torch.nan
    out, lse = attend(TritonBackend(), bench, cases)
    assert cases[0].shared_keys.counts.tolist() == [3]
    assert_right((out[:2], lse[:2]), cases[:2])


@pytest.mark.parametrize(
    "shape", [(6, 2, 32, 32, None, 16), (4, 1, 72, 64, None, 16), (2, 1, 16, 16, 700, 16)], ids=str
)
def test_a_short_chunk_after_a_long_prefix_has_its_keys_split(shape, monkeypatch):
    monkeypatch.setattr(triton_groups, "_MIN_SPLIT_PREFILL_KEYS", 512)
    monkeypatch.setattr(triton_groups, "multiprocessors", lambda device: 16)
    bench = bench_of(shape, HALF, [(1, 40), (9, 9), (45, 1300), (1, 3), (2, 900)])
    backend = TritonBackend()
    plan = backend.plan(bench.batch(bench.cases))
    assert plan.groups[0].num_splits > 2 * 45
    assert_right(attend(backend, bench, bench.cases, plan), bench.cases)


@pytest.mark.parametrize("window", [None, 900])
def test_chunks_of_several_waves_have_only_their_last_wave_split(window, monkeypatch):
    monkeypatch.setattr(triton_groups, "_MIN_SPLIT_PREFILL_KEYS", 512)
    monkeypatch.setattr(triton_groups, "_MIN_WAVE_KEYS", 512)
    monkeypatch.setattr(triton_groups, "_ITEM_OVERHEAD_KEYS", 1)
    monkeypatch.setattr(triton_groups, "multiprocessors", lambda device: 3)
    bench = bench_of((2, 1, 64, 64, window, 16), HALF, [(1, 40), (300, 1300), (9, 9), (100, 1100)])
    backend = TritonBackend()
    plan = backend.plan(bench.batch(bench.cases))
    (groups,) = plan.groups
    num_splits = groups.split_ranges.diff(dim=1).flatten()[1:]
    assert num_splits[:300].min() == 0 and num_splits.max() > 1
    assert_right(attend(backend, bench, bench.cases, plan), bench.cases)


# Qwen2.5-7B, a rank of Llama 70B, Qwen3.5-9B, gpt-oss, Mistral, Gemma 4 and a rank of DeepSeek-V3.
REAL_SHAPES = [
    (28, 4, 128, 128, None, 16),
    (8, 1, 128, 128, None, 16),
    (16, 4, 256, 256, None, 16),
    (64, 8, 64, 64, None, 16),
    (32, 8, 128, 128, 4096, 16),
    (16, 2, 512, 512, None, 16),
    (16, 1, 576, 512, None, 16),
]


@pytest.mark.gpu
@pytest.mark.parametrize("fp8_cache", [False, True], ids=["16 bits", "FP8"])
@pytest.mark.parametrize("shape", REAL_SHAPES, ids=str)
def test_many_decodes_and_a_chunk_on_a_long_prefix_at_real_shapes(shape, fp8_cache):
    layer = replace(bench_of(shape, HALF, [(1, 1)]).layer, fp8_cache=fp8_cache)
    bench = Bench(layer, [(21, 6000), *((1, 1 + 13 * index) for index in range(21))], DEVICE)
    chunk, *tails = bench.cases
    assert_right(attend(TritonBackend(), bench, [chunk]), [chunk])

    cases = [bench.case(tail.q, 2048 + tail.kv_len, chunk.blocks[:128] + tail.blocks) for tail in tails]
    rows = np.arange(len(cases))
    tree = PrefixTree(rows.tolist(), [PrefixNode(0, len(cases), 0, 1024), PrefixNode(0, 2, 1024, 2048)])
    kv_lens = np.array([case.kv_len for case in cases])
    cases[0] = replace(cases[0], shared_keys=shared_keys(tree, rows, kv_lens, layer.window))
    assert_right(attend(TritonBackend(), bench, cases), cases)
