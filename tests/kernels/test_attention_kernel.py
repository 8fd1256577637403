from dataclasses import replace

import pytest
import torch

from dist_engine.attention import LayerShape, TorchBackend
from dist_engine.attention.backends import triton_backend, triton_kernels
from dist_engine.attention.backends.triton_backend import TritonBackend
from dist_engine.attention.backends.triton_kernels import prefill_kernel
from dist_engine.attention.checker.probes import Bench
from dist_engine.buffers import Buffers
from dist_engine.kernels.gpu import Gpu
from tests.support.devices import DEVICE, DTYPES, assert_close

# query heads, KV heads, head size, value size, window, block size
SHAPES = [
    (7, 1, 128, 128, None, 16),
    (4, 2, 96, 96, 15, 16),
    (2, 2, 8, 8, 200, 3),
    (36, 1, 72, 64, None, 32),
    (5, 1, 576, 512, None, 16),
    (4, 1, 256, 256, 100, 16),
    (8, 1, 512, 512, None, 16),
]


def bench_of(shape, dtype, lengths):
    heads, kv_heads, dim, value_dim, window, block_size = shape
    return Bench(
        LayerShape(heads, kv_heads, dim, value_dim, dim**-0.5, window, block_size, dtype, latent=value_dim < dim),
        lengths,
        DEVICE,
    )


def attend(backend, bench, cases, plan=None):
    return backend.attend(bench.queries(cases), bench.cache, plan or backend.plan(bench.batch(cases)), return_lse=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_ragged_batch_equals_the_torch_backend(shape, dtype):
    bench = bench_of(shape, dtype, [(1, 0), (1, 1), (1, 16), (1, 530), (21, 21), (1, 17), (6, 140)])
    (out, lse), (wanted_out, wanted_lse) = (
        attend(kind(), bench, bench.cases) for kind in (TritonBackend, TorchBackend)
    )
    assert_close(out, wanted_out)
    torch.testing.assert_close(lse, wanted_lse, rtol=0, atol=1e-3)


def test_a_refreshed_plan_serves_other_lengths():
    bench = bench_of(SHAPES[0], torch.float16, [(1, 5), (1, 1), (1, 2600), (1, 0)])
    backend, buffers = TritonBackend(), Buffers(DEVICE, persistent=True)
    plan = backend.plan(bench.batch(bench.cases[:2], buffers))
    backend.refresh(plan, bench.batch(bench.cases[2:], buffers))
    assert_close(attend(backend, bench, bench.cases[2:], plan)[0], attend(TorchBackend(), bench, bench.cases[2:])[0])


@pytest.mark.parametrize("window", [None, 100])
def test_a_plan_serves_a_request_as_it_grows(window):
    bench = bench_of((2, 1, 32, 32, window, 16), torch.float16, [(1, length) for length in (257, 258, 320, 321)])
    backend, buffers = TritonBackend(), Buffers(DEVICE, persistent=True)
    plan = backend.plan(bench.batch(bench.cases[1:2], buffers))
    for case in bench.cases:
        backend.refresh(plan, bench.batch([case], buffers))
        assert_close(attend(backend, bench, [case], plan)[0], attend(TorchBackend(), bench, [case])[0])


@pytest.mark.parametrize("shape", [(128, 1, 576, 512, None, 16), (8, 1, 512, 512, None, 16)], ids=str)
def test_the_tiles_for_a_gpu_with_less_shared_memory_give_the_same_results(shape, monkeypatch):
    bench = bench_of(shape, torch.float16, [(1, 150), (5, 70)])
    _, tuned = prefill_kernel(bench.layer, DEVICE)
    monkeypatch.setattr(triton_kernels, "gpu_of", lambda device: Gpu((8, 9), 99 << 10, 58))
    for name in ("decode_kernel", "prefill_kernel"):
        monkeypatch.setattr(triton_backend, name, getattr(triton_backend, name).__wrapped__)
    assert triton_backend.prefill_kernel(bench.layer, DEVICE)[1].rows < tuned.rows
    assert_close(*(attend(kind(), bench, bench.cases)[0] for kind in (TritonBackend, TorchBackend)))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape",
    [
        (28, 4, 128, 128, None, 16),
        (16, 8, 128, 128, 300, 48),
        (3, 3, 64, 64, None, 256),
        (16, 4, 256, 256, None, 16),
        (4, 2, 256, 256, 300, 128),
        (8, 1, 512, 512, None, 16),
    ],
    ids=str,
)
def test_long_prefills_that_outnumber_the_multiprocessors_equal_the_torch_backend(shape):
    bench = bench_of(shape, torch.bfloat16, [(1100, 1100), (1, 0), (129, 1500), (128, 128), *[(70, 333)] * 50])
    (out, lse), (wanted_out, wanted_lse) = (
        attend(kind(), bench, bench.cases) for kind in (TritonBackend, TorchBackend)
    )
    assert_close(out, wanted_out)
    torch.testing.assert_close(lse, wanted_lse, rtol=0, atol=1e-3)


@pytest.mark.parametrize("shape", [SHAPES[0], (16, 1, 576, 512, None, 16), (8, 2, 256, 256, None, 16)], ids=str)
def test_an_fp8_cache_equals_the_torch_backend(shape):
    layer = replace(bench_of(shape, DTYPES[-1], [(1, 1)]).layer, fp8_cache=True)
    bench = Bench(layer, [(1, 1), (1, 530), (21, 21), (6, 140)], DEVICE)
    assert_close(*(attend(kind(), bench, bench.cases)[0] for kind in (TritonBackend, TorchBackend)))
