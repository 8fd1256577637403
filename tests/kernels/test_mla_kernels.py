"""TRITON in MLA's three forms, against attention's definition in float64. On Hopper these reach the Gluon kernels."""

import pytest
import torch

from dist_engine.attention import LayerShape
from dist_engine.attention.backends.triton_backend import TritonBackend
from dist_engine.attention.checker.diagnoses import judge_empty_rows, judge_lse, judge_output
from dist_engine.attention.checker.probes import Bench
from tests.support.devices import DEVICE, DTYPES

HALF = DTYPES[-1]
needs_gpu = pytest.mark.gpu


def assert_right(bench, cases):
    backend, q = TritonBackend(), bench.queries(cases)
    with bench.planning(cases) as batch:
        plan = backend.plan(batch)
    out, lse = backend.attend(q, bench.cache, plan, return_lse=True)
    empty = torch.tensor([not case.kv_len for case in cases for _ in case.q])
    assert not judge_output(out, torch.cat([case.out for case in cases]), q, empty).wrong
    assert not judge_lse(lse, torch.cat([case.lse for case in cases]), q, empty).wrong
    assert not judge_empty_rows(out, lse, empty)


def expanded(heads, dim, value_dim, dtype=HALF):
    return LayerShape(heads, heads, dim, value_dim, dim**-0.5, None, 16, dtype, latent=False)


def latent(heads, block_size, fp8_cache=False):
    return LayerShape(heads, 1, 576, 512, 0.07, None, block_size, HALF, fp8_cache, latent=True, sparse=block_size == 1)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("layer", [expanded(2, 192, 128), expanded(1, 256, 256), expanded(3, 20, 10, torch.float32)])
def test_expanded_prefills(layer, causal):
    bench = Bench(layer, [(21, 21), (130, 150), (2, 200)], DEVICE)
    cases = [bench.case(case.q, case.kv_len, case.blocks, causal) for case in bench.cases]
    fewer_keys = [] if causal else [bench.case(cases[1].q, 70, cases[1].blocks, causal)]
    assert_right(bench, cases + fewer_keys)


@pytest.mark.parametrize(("heads", "fp8_cache"), [(16, False), (72, True)])
def test_sparse_rows_whose_lengths_come_after_the_plan(heads, fp8_cache):
    """The empty row was planned with several parts, like the longest."""
    bench = Bench(latent(heads, 1, fp8_cache), [(1, 0), (1, 1), (1, 65), (1, 200)], DEVICE)
    assert_right(bench, bench.cases)


@needs_gpu
@pytest.mark.parametrize("layer", [expanded(16, 192, 128), expanded(8, 256, 256)])
def test_expanded_prefills_that_outnumber_the_multiprocessors(layer):
    bench = Bench(layer, [(1100, 1100), (129, 1500), (128, 128), *[(70, 333)] * 20], DEVICE)
    assert_right(bench, bench.cases)


@needs_gpu
@pytest.mark.parametrize(
    "layer",
    [
        *(latent(128, 16), latent(128, 16, True), latent(64, 1), latent(64, 1, True), latent(40, 24)),
        *(latent(16, 16), latent(16, 1), latent(5, 24), latent(32, 16), latent(20, 64)),
    ],
)
def test_decodes_with_many_heads_or_few_split_or_whole(layer):
    bench = Bench(layer, [(1, length) for length in (0, 1, 63, 64, 65, 128, 129, 700, 2048, 9000)], DEVICE)
    for cases in (bench.cases, bench.cases[-1:], bench.cases[:-1] * 30):
        assert_right(bench, cases)
