"""Against the references on the same FP8 weights. More than 8 tokens are rounded to FP8 too, which errs by 3%."""

import pytest
import torch

from dist_engine.kernels.fp8 import FP8, Fp8Tensor, dequantized
from dist_engine.kernels.norm import AddNorm
from dist_engine.kernels.registry import (
    fp8_linear,
    fp8_mlp,
    fp8_norm_linear,
    fused_experts,
    rotate_and_cache,
)
from dist_engine.kernels.rotary import Rotary
from tests.support.devices import DEVICE, DTYPES, assert_close, randn

DTYPE = DTYPES[-1]


def matrix(*shape, group=None):
    groups = -(-shape[-1] // (group or shape[-1]))
    scales = (0.5 + torch.rand(groups, *shape[:-1], device=DEVICE)) / (50 * shape[-1] ** 0.5)
    return Fp8Tensor((randn(*shape) * 50).to(FP8), scales, group or shape[-1])


def error(seen, wanted):
    return float((seen.float() - wanted.float()).norm() / wanted.float().norm())


@pytest.mark.parametrize("group", [None, 128, 32, 8])
@pytest.mark.parametrize(
    ("tokens", "activation"), [(1, None), (1, "silu"), (8, "silu"), (9, "silu"), (40, None), (150, None)]
)
def test_an_fp8_linear_layer_equals_its_reference(tokens, activation, group):
    weight, bias = matrix(96, 592, group=group), randn(96, dtype=DTYPE) / 4
    x, update, norm_weight = randn(tokens, 592, dtype=DTYPE), randn(tokens, 592, dtype=DTYPE), randn(592, dtype=DTYPE)
    arguments = (AddNorm(x, update, norm_weight, 1e-5, 0.5), weight, bias, activation)
    (seen, seen_sum), (wanted, wanted_sum) = fp8_norm_linear.on_gpu(*arguments), fp8_norm_linear.reference(*arguments)
    assert error(seen, wanted) < (0.01 if tokens <= 8 else 0.05)
    assert_close(seen_sum, wanted_sum)


@pytest.mark.parametrize("group", [None, 128])
def test_inputs_that_fp8_holds_exactly_give_the_exact_result(group):
    weight, x = matrix(80, 256, group=group), dequantized(Fp8Tensor.of(randn(2200, 256)), torch.float32)
    x = (x / x.abs().amax(dim=1, keepdim=True) * 448).to(FP8).to(DTYPE) / 64
    assert error(fp8_linear.on_gpu(x, weight), fp8_linear.reference(x, weight)) < 0.01


@pytest.mark.parametrize("tokens", [1, 8, 100])
def test_an_fp8_mlp_equals_its_reference(tokens):
    arguments = (randn(tokens, 64, dtype=DTYPE), matrix(320, 64), None, matrix(64, 160), None, "silu")
    assert error(fp8_mlp.on_gpu(*arguments), fp8_mlp.reference(*arguments)) < (0.01 if tokens <= 8 else 0.06)


@pytest.mark.parametrize("group", [None, 64])
@pytest.mark.parametrize("tokens", [1, 12, 90])
def test_fp8_experts_equal_their_reference(tokens, group):
    ids, weights = torch.rand(tokens, 4, device=DEVICE).topk(2).indices.int(), torch.rand(tokens, 2, device=DEVICE)
    gate_up, down = matrix(3, 192, 128, group=group), matrix(3, 128, 96, group=group)
    arguments = (randn(tokens, 128, dtype=DTYPE), ids, weights, gate_up, down, 1, "silu")
    assert error(fused_experts.on_gpu(*arguments), fused_experts.reference(*arguments)) < (
        0.06 if tokens == 90 else 0.01
    )


def test_an_fp8_cache_is_written_scaled_and_saturated():
    q, k, v = randn(4, 6, 32, dtype=DTYPE).split(2, dim=1)
    angles, (positions, slots) = randn(9, 16), torch.tensor([[0, 8, 7, 7], [11, -1, 0, 5]], device=DEVICE).int()
    rest = (positions, slots, Rotary(torch.cat([angles.cos(), angles.sin()], dim=1)), None, (0.004, 0.5))
    ours, theirs = torch.zeros(2, 2, 3, 4, 2, 32, device=DEVICE).to(FP8)
    assert (
        error(rotate_and_cache.on_gpu(q, k, v, *ours, *rest), rotate_and_cache.reference(q, k, v, *theirs, *rest))
        < 0.01
    )
    assert ours.float().abs().max() == 448
    assert max(map(error, ours, theirs)) < 0.01
