"""Against the references on the same FP8 weights. More than 8 tokens are rounded to FP8 too, which errs by 3%."""

import pytest
import torch

from dist_engine.kernels.fp8 import FP8, Fp8Tensor, count_scale_columns, dequantized
from dist_engine.kernels.gpu import Gpu
from dist_engine.kernels.norm import AddNorm, add_rms_norm
from dist_engine.kernels.registry import (
    fp8_add_norm,
    fp8_linear,
    fp8_mlp,
    fp8_norm_linear,
    fused_experts,
    rotate_and_cache,
)
from dist_engine.kernels.rotary import Rotary
from dist_engine.kernels.triton.gemm import fp8
from tests.support.devices import DEVICE, DTYPES, assert_close, randn

DTYPE = DTYPES[-1]


def matrix(*shape, group=None, block_rows=1):
    *experts, rows, columns = shape
    blocks = (*experts, -(-rows // block_rows), count_scale_columns(columns, group or 0))
    scales = (0.5 + torch.rand(blocks, device=DEVICE)) / (50 * columns**0.5)
    return Fp8Tensor((randn(*shape) * 50).to(FP8), scales, block_rows, group or 0)


def error(seen, wanted):
    return float((seen.float() - wanted.float()).norm() / wanted.float().norm())


@pytest.mark.parametrize(("block_rows", "group"), [(1, None), (1, 128), (16, 128), (16, 32), (8, 8)])
@pytest.mark.parametrize(
    ("tokens", "activation"), [(1, None), (1, "silu"), (8, "silu"), (9, "silu"), (40, None), (150, None)]
)
def test_an_fp8_linear_layer_equals_its_reference(tokens, activation, block_rows, group):
    weight, bias = matrix(96, 592, group=group, block_rows=block_rows), randn(96, dtype=DTYPE) / 4
    x, update, norm_weight = randn(tokens, 592, dtype=DTYPE), randn(tokens, 592, dtype=DTYPE), randn(592, dtype=DTYPE)
    arguments = (AddNorm(x, update, norm_weight, 1e-5, 0.5), weight, bias, activation)
    (seen, seen_sum), (wanted, wanted_sum) = fp8_norm_linear.on_gpu(*arguments), fp8_norm_linear.reference(*arguments)
    assert error(seen, wanted) < (0.01 if tokens <= 8 else 0.05)
    assert_close(seen_sum, wanted_sum)


@pytest.mark.parametrize("group", [None, 128])
def test_inputs_that_fp8_holds_exactly_give_the_exact_result(group):
    weight, x = matrix(80, 256, group=group), dequantized(Fp8Tensor.of(randn(2200, 256)), torch.float32)
    x = x.view(-1, 128)  # each run of 128 columns can have its own scale
    x = (x / x.abs().amax(dim=1, keepdim=True) * 448).to(FP8).to(DTYPE).view(-1, 256) / 64
    assert error(fp8_linear.on_gpu(x, weight), fp8_linear.reference(x, weight)) < 0.01


@pytest.mark.parametrize("tokens", [1, 8, 100])
def test_an_fp8_mlp_equals_its_reference(tokens):
    arguments = (randn(tokens, 64, dtype=DTYPE), matrix(320, 64), None, matrix(64, 160), None, "silu")
    assert error(fp8_mlp.on_gpu(*arguments), fp8_mlp.reference(*arguments)) < (0.01 if tokens <= 8 else 0.06)


@pytest.mark.parametrize("group", [None, 64])
@pytest.mark.parametrize("tokens", [1, 8, 12, 90])
def test_fp8_experts_equal_their_reference(tokens, group):
    ids, weights = torch.rand(tokens, 4, device=DEVICE).topk(2).indices.int(), torch.rand(tokens, 2, device=DEVICE)
    gate_up, down = matrix(3, 192, 128, group=group), matrix(3, 128, 96, group=group)
    arguments = (randn(tokens, 128, dtype=DTYPE), ids, weights, gate_up, down, 1, "silu")
    assert error(fused_experts.on_gpu(*arguments), fused_experts.reference(*arguments)) < (
        0.01 if tokens <= 8 else 0.06
    )


@pytest.mark.parametrize("tokens", [1, 5, 30, 301])
@pytest.mark.parametrize("rows", [256, 208])
def test_whole_blocks_of_scales_equal_their_reference(tokens, rows):
    """As in DeepSeek's `kv_a_proj`, the last block of rows can be short."""
    weight = matrix(rows, 1152, group=128, block_rows=128)
    x = randn(tokens, 1152 + 64, dtype=DTYPE)[:, :1152]
    assert error(fp8_linear.on_gpu(x, weight), fp8_linear.reference(x, weight)) < (0.01 if tokens <= 8 else 0.05)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [64, 65, 130])
def test_a_tall_matrix_equals_its_reference_where_cublas_takes_over(tokens):
    weight, x = matrix(6144, 256, group=128, block_rows=128), randn(tokens, 256, dtype=DTYPE)
    assert error(fp8_linear.on_gpu(x, weight), fp8_linear.reference(x, weight)) < 0.05


def test_an_outlier_costs_no_precision_outside_its_128_columns():
    weight, x = matrix(128, 512, group=128, block_rows=128), randn(20, 512, dtype=DTYPE) / 100
    x[:, 3] = 30_000
    weight.values[:, :128] = 0
    assert error(fp8_linear.on_gpu(x, weight), fp8_linear.reference(x, weight)) < 0.05


@pytest.mark.parametrize("tokens", [1, 40, 301])
def test_an_mlp_with_block_scales_equals_its_reference(tokens):
    gate_up, down = matrix(512, 128, group=128, block_rows=128), matrix(128, 256, group=128, block_rows=128)
    arguments = (randn(tokens, 128, dtype=DTYPE), gate_up, None, down, None, "silu")
    assert error(fp8_mlp.on_gpu(*arguments), fp8_mlp.reference(*arguments)) < (0.01 if tokens == 1 else 0.06)


@pytest.mark.parametrize(
    ("tokens", "num_experts"), [(1, 3), (1, 64), (2, 64), (7, 64), (7, 4), (40, 4), (300, 4), (300, 64)]
)
def test_experts_with_block_scales_equal_their_reference(tokens, num_experts):
    """`num_experts` only chooses the kernels and their tiles."""
    ids, weights = torch.rand(tokens, 4, device=DEVICE).topk(2).indices.int(), torch.rand(tokens, 2, device=DEVICE)
    gate_up, down = matrix(3, 256, 256, group=128, block_rows=128), matrix(3, 256, 128, group=128, block_rows=128)
    arguments = (randn(tokens, 256, dtype=DTYPE), ids, weights, gate_up, down, 1, "silu", (None, None), num_experts)
    seen, wanted = fused_experts.on_gpu(*arguments), fused_experts.reference(*arguments)
    assert error(seen, wanted) < (0.01 if tokens <= 8 else 0.06)


@pytest.mark.parametrize("tokens", [1, 20])
def test_a_norm_that_is_computed_once_serves_a_later_gemm(tokens):
    weight, (x, update) = matrix(64, 384, group=128, block_rows=64), randn(2, tokens, 384, dtype=DTYPE)
    norm = AddNorm(x, update, randn(384, dtype=DTYPE), 1e-5)
    computed, residual = fp8_add_norm.on_gpu(norm, weight)
    assert_close(computed.normalized, add_rms_norm(norm)[0])
    assert_close(residual, add_rms_norm(norm)[1])
    assert error(fp8_norm_linear.on_gpu(computed, weight)[0], fp8_norm_linear.reference(norm, weight)[0]) < 0.05


def test_experts_that_round_their_inputs_add_their_biases():
    ids, weights = torch.rand(20, 4, device=DEVICE).topk(2).indices.int(), torch.rand(20, 2, device=DEVICE)
    biases = randn(4, 80, dtype=DTYPE), randn(4, 48, dtype=DTYPE)
    arguments = (randn(20, 48, dtype=DTYPE), ids, weights, matrix(4, 80, 48), matrix(4, 48, 40), 0, "silu", biases)
    assert error(fused_experts.on_gpu(*arguments), fused_experts.reference(*arguments)) < 0.06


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


@pytest.mark.parametrize(("cuda", "takes_cublas"), [("12.6", False), ("12.8", False), ("12.9", True), ("13.0", True)])
def test_block_scales_go_to_cublas_only_where_it_has_them(cuda, takes_cublas, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(fp8, "gpu_of", lambda device: Gpu((9, 0), 227 << 10, 132))
    assert fp8._is_for_cublas(matrix(128, 128, group=128, block_rows=128), 1000) == takes_cublas


def test_a_large_matrix_is_dequantized_in_runs_of_rows_to_the_same_values(monkeypatch):
    weight = matrix(300, 200, group=128, block_rows=64)
    scales = weight.scales.repeat_interleave(64, 0).repeat_interleave(128, 1)[:300, :200]
    monkeypatch.setattr("dist_engine.kernels.fp8._MAX_FLOAT32_ELEMENTS", 1)
    assert torch.equal(dequantized(weight, torch.float32), weight.values.float() * scales)
