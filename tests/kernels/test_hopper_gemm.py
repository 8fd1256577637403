"""The GEMMs that load with TMA. Triton's interpreter runs them too."""

import pytest
import torch

from dist_engine.kernels import invariant
from dist_engine.kernels.gpu import Gpu, gpu_of
from dist_engine.kernels.invariant import Leaves
from dist_engine.kernels.registry import fused_experts, linear
from dist_engine.kernels.triton.gemm import hopper_gemm
from dist_engine.kernels.triton.gemm import invariant as invariant_kernels
from tests.support.devices import DEVICE, DTYPES, assert_close, randn

HALF = DTYPES[-1]
pytestmark = pytest.mark.usefixtures("interpreter_sums_as_tensor_cores_do")


@pytest.fixture(autouse=True)
def on_hopper(monkeypatch):
    if DEVICE.type == "cpu":
        monkeypatch.setattr(Gpu, "has_tma", True)
    elif not gpu_of(DEVICE).has_tma:
        pytest.skip("needs a Hopper GPU")


def operands(tokens, height, depth):
    return randn(tokens, depth, dtype=HALF), (randn(height, depth) / depth**0.5).to(HALF), randn(height, dtype=HALF)


def full_width(*case):
    return pytest.param(*case, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("tokens", "height", "depth", "activation"),
    [
        (33, 750, 136, "silu"),
        (130, 301, 72, None),
        (2100, 70, 8, "gelu_tanh"),
        full_width(48, 37888, 3584, "silu"),
        full_width(100, 37888, 3584, "silu"),
        full_width(200, 4608, 3584, None),
        full_width(2100, 201088, 2880, None),
    ],
)
def test_it_equals_float32_and_has_the_bits_of_the_invariant_gemm(tokens, height, depth, activation):
    x, weight, bias = operands(tokens, height, depth)
    assert hopper_gemm.suits(x, weight)
    seen = hopper_gemm.linear(x, weight, bias, activation)
    assert_close(seen, linear.reference(x.float(), weight.float(), bias.float(), activation).to(HALF))
    assert seen[-3:].equal(invariant_kernels.linear(x[-3:], weight, bias, activation))


@pytest.mark.parametrize(
    ("tokens", "height", "bounds"),
    [
        (40, 50, (0, 1024, 1088, 4096)),
        (300, 140, (0, 64, 192)),
        *(full_width(tokens, 3584, range(0, 18945, 2368)) for tokens in (48, 100, 200, 2100)),
    ],
    ids=str,
)
def test_leaves_have_the_bits_of_the_invariant_gemm(tokens, height, bounds):
    (x, weight, bias), leaves = operands(tokens, height, bounds[-1]), Leaves.of(range(bounds[-1]), bounds, DEVICE)
    assert hopper_gemm.suits(x, weight, leaves)
    seen = hopper_gemm.row_parallel_linear(x, weight, bias, leaves)
    assert_close(seen.to(HALF), linear.reference(x.float(), weight.float(), bias.float()).to(HALF))
    assert seen[-3:].equal(invariant_kernels.row_parallel_linear(x[-3:], weight, bias, leaves))


def test_rows_and_leaves_that_tma_cannot_load_take_the_general_kernel():
    for depth, cut in ((68, 0), (128, 16)):
        (x, weight, bias), leaves = operands(40, 20, depth), Leaves.of(range(depth), [cut], DEVICE)
        seen, wanted = (each.row_parallel_linear(x, weight, bias, leaves) for each in (invariant_kernels, invariant))
        assert_close(seen.to(HALF), wanted.to(HALF))


def test_experts_whose_tiles_reach_into_the_next_expert_equal_their_reference():
    weights, ids = torch.rand(200, 3, device=DEVICE).topk(2)
    matrices = randn(3, 80, 72, dtype=HALF) / 8, randn(3, 72, 40, dtype=HALF) / 6
    arguments = (randn(200, 72, dtype=HALF), ids.int(), weights, *matrices, 0, "silu")
    assert_close(fused_experts.on_gpu(*arguments), fused_experts.reference(*arguments))
