"""Against float32 on the dequantized weights, which the first tests compare with the formats' definitions."""

from dataclasses import replace

import pytest
import torch

from dist_engine.kernels import packed
from dist_engine.kernels.activation import CLAMPED_SWIGLU
from dist_engine.kernels.choices import rank_choices
from dist_engine.kernels.fp8 import FP8, Fp8Tensor, dequantized
from dist_engine.kernels.norm import AddNorm
from dist_engine.kernels.packed import Codes, PackedTensor
from dist_engine.kernels.registry import fused_experts, packed_linear, packed_norm_linear
from dist_engine.kernels.triton.experts import fused as experts
from dist_engine.kernels.triton.gemm import weight_only, weight_only_proof
from dist_engine.kernels.triton.gemm.weight_only_tiles import WeightOnlyTiling
from tests.support.devices import DEVICE, DTYPES, assert_close, randn
from tests.support.four_bit import E2M1

FORMS = [("int4", 32), ("uint4", 128), ("uint4", 16), ("fp4", 32), ("fp4", 16), ("fp8", 0), ("fp8", 64)]
# The interpreter is slow, so there each form takes some of the cases.
EVERY_PAIR = DEVICE.type == "cuda"
MAX_PACKED_TOKENS = packed.MAX_PACKED_TOKENS if EVERY_PAIR else 66


@pytest.fixture(autouse=True)
def dequantizes_sooner(monkeypatch):
    monkeypatch.setattr(packed, "MAX_PACKED_TOKENS", MAX_PACKED_TOKENS)


def pairs(cases):
    every = [(form, case, dtype) for form in FORMS for case in cases for dtype in DTYPES]
    return every if EVERY_PAIR else every[:: len(DTYPES) + 1]


def empty(kind, group, rows, columns, dtype):
    return PackedTensor.empty(
        kind, rows, columns, group, dtype, lambda shape, of: torch.empty(shape, dtype=of, device=DEVICE)
    )


def defined(kind, group, rows, columns, dtype):
    """A matrix, and what it stands for. It has every code, and its scales use all their bits."""
    codes, groups = torch.randint(16, (rows, columns), device=DEVICE), -(-columns // (group or columns))
    scales, zeros = torch.rand(rows, groups, device=DEVICE) + 0.1, torch.randint(16, (rows, groups), device=DEVICE)
    factor = 0.4 * columns**-0.5

    def widened(x):
        return x.repeat_interleave(group or columns, dim=1)[:, :columns]

    if kind == "fp8":
        values, scales = (randn(rows, columns) * 50).to(FP8), scales * factor / 16
        stored = torch.nn.functional.pad(scales, (0, -groups % 4 if group else 0))
        return Fp8Tensor(values, stored, group=group), values.float() * widened(scales)
    matrix = empty(kind, group, rows, columns, dtype)
    if kind == "fp4":
        scales, levels = scales.to(FP8).float(), torch.tensor(E2M1 + [-x for x in E2M1], device=DEVICE)
        matrix.fill(Codes(codes.byte(), scales, factor=factor))
        return matrix, levels[codes] * widened(scales) * factor
    scales = (scales * factor / 2).to(dtype).float()
    matrix.fill(Codes(codes.byte(), scales, zeros.byte() if kind == "uint4" else None))
    return matrix, (codes - (widened(zeros) if kind == "uint4" else 8)) * widened(scales)


def assert_near(seen, wanted):
    assert_close(seen, wanted.to(seen.dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("form", FORMS, ids=str)
def test_dequantizing_gives_what_the_format_defines(form, dtype):
    matrix, meant = defined(*form, 70, 272, dtype)
    torch.testing.assert_close(dequantized(matrix, torch.float32), meant, rtol=1e-6, atol=0)
    seen = weight_only.dequantize(matrix, randn(1, 272, dtype=dtype))
    torch.testing.assert_close(seen, meant.to(dtype), rtol=2 * torch.finfo(dtype).eps, atol=1e-7)


def test_mxfp4_scales_far_apart_stay_exact():
    exponents, matrix = (
        torch.tensor([[-100, -90, -75, -80], [40, 20, 30, 12]], device=DEVICE),
        empty("fp4", 32, 2, 128, torch.float32),
    )
    matrix.fill(Codes(torch.full((2, 128), 3, dtype=torch.uint8, device=DEVICE), 2.0**exponents))
    assert weight_only.dequantize(matrix, randn(1, 128))[:, ::32].equal(1.5 * 2.0**exponents)


def test_rounding_to_int4_errs_by_at_most_half_a_level():
    x, matrix = randn(9, 200), empty("uint4", 128, 9, 200, torch.float32)
    matrix.fill(Codes.of(x, 128))
    assert ((matrix.dequantized(torch.float32) - x).abs().amax(1) <= (x.amax(1) - x.amin(1)) / 29.9).all()


CASES = [
    (1, None),
    (1, "silu"),
    (3, "silu"),
    (7, None),
    (20, "silu"),
    (MAX_PACKED_TOKENS, None),
    (MAX_PACKED_TOKENS + 1, "silu"),
]


@pytest.mark.parametrize(("form", "case", "dtype"), pairs(CASES), ids=str)
def test_a_linear_layer_equals_its_reference(form, case, dtype):
    (tokens, activation), (matrix, meant) = case, defined(*form, 44, 592, dtype)
    x, update, weight, bias = (randn(*shape, dtype=dtype) for shape in ((tokens, 592), (tokens, 592), (592,), (44,)))
    seen, seen_sum = packed_norm_linear.on_gpu(AddNorm(x, update, weight / 2, 1e-5, 0.5), matrix, bias, activation)
    norm = AddNorm(x.float(), update.float(), weight.float() / 2, 1e-5, 0.5)
    wanted, wanted_sum = packed_norm_linear.reference(norm, meant, bias.float(), activation)
    assert_near(seen, wanted)
    assert_near(seen_sum, wanted_sum)


@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize(
    "tiling",
    [
        WeightOnlyTiling(1, 128, 8, 128, 4, 2),
        WeightOnlyTiling(4, 64, 2, 128, 2, 2, 2),
        WeightOnlyTiling(16, 64, 1, 128, 4, 2, 4),
    ],
    ids=str,
)
def test_the_depth_can_be_sliced_and_split(tiling, activation):
    (matrix, meant), x = (
        defined("uint4", 128, 36, 1100, DTYPES[-1]),
        randn(max(tiling.tokens - 1, 1), 1100, dtype=DTYPES[-1]),
    )
    seen, _ = weight_only.gemm(x, matrix, None, activation, None, tiling)
    assert_near(seen, packed_linear.reference(x.float(), meant, None, activation))


@pytest.mark.parametrize("tokens", [1, 9, MAX_PACKED_TOKENS + 1])
def test_inputs_are_gathered_into_the_activation_order(tokens):
    (matrix, meant), order, x = (
        defined("uint4", 32, 24, 128, torch.float32),
        torch.randperm(128, device=DEVICE),
        randn(tokens, 128),
    )
    assert_near(packed_linear.on_gpu(x, replace(matrix, order=order.int())), x[:, order] @ meant.T)


def stacked(form, held, hidden, width, dtype):
    """Both matrices, and then what they stand for."""
    both = [
        [x.view(held, rows, columns) for x in defined(*form, held * rows, columns, dtype)]
        for rows, columns in ((2 * width, hidden), (hidden, width))
    ]
    return zip(*both, strict=True)


def routed(tokens):
    ids = torch.rand(tokens, 5, device=DEVICE).topk(2).indices.int()
    ids[1::5] = -1
    return ids, torch.rand(tokens, 2, device=DEVICE)


@pytest.mark.parametrize(("form", "tokens", "dtype"), pairs([1, 1, 6, 40]), ids=str)
def test_experts_equal_their_reference(form, tokens, dtype, monkeypatch):
    """FP8 takes the way of a GPU that has no FP8 GEMMs."""
    monkeypatch.setattr(experts.fp8, "is_native", lambda *_: False)
    (matrices, meant), x, routing = stacked(form, 4, 144, 40, dtype), randn(tokens, 144, dtype=dtype), routed(tokens)
    biases = randn(4, 80, dtype=dtype), randn(4, 144, dtype=dtype)
    seen = fused_experts.on_gpu(x, *routing, *matrices, 1, CLAMPED_SWIGLU, biases)
    assert_near(
        seen, fused_experts.reference(x.float(), *routing, *meant, 1, CLAMPED_SWIGLU, [b.float() for b in biases])
    )


@pytest.mark.parametrize("form", [("fp4", 32), ("fp8", 64)], ids=str)
def test_experts_with_many_tokens_are_dequantized_for_the_16_bit_kernel(form, monkeypatch):
    monkeypatch.setattr(experts.fp8, "is_native", lambda *_: False)
    monkeypatch.setattr(packed, "MAX_PACKED_TOKENS", 2)
    monkeypatch.setattr(experts.experts_weight_only, "gemm", None)
    (matrices, meant), x, routing = stacked(form, 4, 144, 40, DTYPES[-1]), randn(6, 144, dtype=DTYPES[-1]), routed(6)
    seen = fused_experts.on_gpu(x, *routing, *matrices, 1, "silu")
    assert_near(seen, fused_experts.reference(x.float(), *routing, *meant, 1, "silu"))


@pytest.mark.parametrize("tokens", [1, 6])
def test_each_expert_has_its_own_activation_order(tokens):
    (matrices, meant), x, routing = (
        stacked(("uint4", 32), 5, 128, 128, torch.float32),
        randn(tokens, 128),
        routed(tokens),
    )
    orders = torch.rand(2, 5, 128, device=DEVICE).argsort()
    ordered = (replace(matrix, order=order.int()) for matrix, order in zip(matrices, orders, strict=True))
    meant = (w.gather(2, order.argsort()[:, None].expand_as(w)) for w, order in zip(meant, orders, strict=True))
    assert_near(
        fused_experts.on_gpu(x, *routing, *ordered, 0, "silu"), fused_experts.reference(x, *routing, *meant, 0, "silu")
    )


@pytest.mark.parametrize("tokens", [1, 6])
def test_an_experts_two_matrices_can_be_in_different_formats(tokens):
    (gate_up, _), (meant, down) = stacked(("fp4", 16), 5, 64, 32, torch.float32)
    x, routing = randn(tokens, 64), routed(tokens)
    assert_near(
        *(
            each(x, *routing, own, down, 0, "silu")
            for each, own in ((fused_experts.on_gpu, gate_up), (fused_experts.reference, meant))
        )
    )


@pytest.fixture
def prove(monkeypatch):
    monkeypatch.setattr(rank_choices(), "dequantized_formats", set())
    monkeypatch.setattr(rank_choices(), "weight_only_proofs", {})
    if DEVICE.type == "cpu":
        monkeypatch.setattr(weight_only_proof, "_HIDDEN", 256)
        monkeypatch.setattr(weight_only_proof, "_DENSE_TOKENS", (1, 3))
        monkeypatch.setattr(weight_only_proof, "_EXPERT_TOKENS", (1,))
    return weight_only_proof.prove


@pytest.mark.parametrize("form", FORMS if EVERY_PAIR else FORMS[::3], ids=str)
def test_the_kernels_pass_their_proof(prove, form):
    assert prove(*form, DEVICE, DTYPES[-1]) is None and not rank_choices().dequantized_formats


@pytest.mark.parametrize(("fault", "seen"), [(lambda y: y * 1.1, "off by 10%"), (lambda y: y[9], "out of bounds")])
def test_kernels_that_fail_their_proof_give_way_to_dequantizing(prove, monkeypatch, fault, seen):
    gemm = weight_only.gemm
    monkeypatch.setattr(weight_only, "gemm", lambda *arguments: (fault(gemm(*arguments)[0]), None))
    assert seen in prove("fp4", 32, DEVICE, torch.float32)
    monkeypatch.setattr(experts.experts_weight_only, "gemm", None)
    ((gate_up, down), meant), x, routing = stacked(("fp4", 32), 5, 64, 32, torch.float32), randn(1, 64), routed(1)
    assert_near(packed_linear.on_gpu(x, gate_up[0]), x @ meant[0][0].T)
    assert_near(
        fused_experts.on_gpu(x, *routing, gate_up, down, 0, "silu"),
        fused_experts.reference(x, *routing, *meant, 0, "silu"),
    )
