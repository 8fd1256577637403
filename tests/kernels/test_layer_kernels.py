import pytest
import torch

from dist_engine.kernels.activation import ACTIVATIONS
from dist_engine.kernels.norm import AddNorm
from dist_engine.kernels.registry import (
    add_normalized,
    add_rms_norm,
    apply_sinks,
    gated_activation,
    linear,
    norm_linear,
    per_head_linear,
    rms_norm,
    rotate_and_cache,
    sum_squares,
)
from dist_engine.kernels.rotary import HeadNorms, Rotary
from tests.support.devices import DEVICE, DTYPES, assert_close, randn

pytestmark = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@pytest.mark.parametrize("width", [48, 3584])
def test_norm_equals_its_reference(dtype, width):
    x, weight = randn(5, width + 16, dtype=dtype)[:, :width], randn(width, dtype=dtype)
    assert_close(rms_norm.on_gpu(x, weight, 1e-5), rms_norm.reference(x, weight, 1e-5))
    norm = AddNorm(randn(5, width, dtype=dtype), x, weight, 1e-5, 0.5)
    for seen, wanted in zip(add_rms_norm.on_gpu(norm), add_rms_norm.reference(norm), strict=True):
        assert_close(seen, wanted)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gated_activation_equals_its_reference(dtype, activation):
    x = randn(3, 2 * 1100, dtype=dtype)
    assert_close(gated_activation.on_gpu(x, activation), gated_activation.reference(x, activation))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "start", "turning", "interleaved", "normed"),
    [
        (7, 1, 128, 0, 128, False, False),
        (6, 6, 96, 0, 72, False, True),
        (0, 2, 16, 0, 16, False, True),
        (5, 1, 576, 512, 64, True, False),
    ],
)
def test_rotation_and_cache_write_equal_their_reference(
    dtype, heads, kv_heads, dim, start, turning, interleaved, normed
):
    q, k, v = randn(4, heads + 2 * kv_heads, dim, dtype=dtype).split([heads, kv_heads, kv_heads], dim=1)
    angles = randn(50, turning // 2)
    rotary = Rotary(torch.cat([angles.cos(), angles.sin()], dim=1), start, interleaved)
    norms = HeadNorms(randn(dim, dtype=dtype), randn(dim, dtype=dtype), 1e-6) if normed else None
    positions, slots = (torch.tensor(x, dtype=torch.int32, device=DEVICE) for x in ([0, 49, 7, 7], [11, -1, 0, 5]))
    ours = randn(2, 3, 4, kv_heads, dim, dtype=dtype)
    theirs, v = ours.clone(), None if start else v
    assert_close(
        rotate_and_cache.on_gpu(q, k, v, *ours, positions, slots, rotary, norms),
        rotate_and_cache.reference(q, k, v, *theirs, positions, slots, rotary, norms),
    )
    assert_close(ours, theirs)


def test_mla_s_latent_is_normalised_as_it_is_cached(dtype):
    q, k = randn(4, 3, 24, dtype=dtype), randn(4, 1, 100, dtype=dtype)[..., 28:]
    angles, weight = randn(50, 4), randn(64, dtype=dtype)
    rest = (*torch.tensor([[0, 49, 7, 7], [11, -1, 0, 5]], device=DEVICE).int(),)
    rest += (Rotary(torch.cat([angles.cos(), angles.sin()], dim=1), 64, interleaved=True),)
    normalized = torch.cat([torch.nn.functional.rms_norm(k[..., :64], (64,), weight, 1e-6), k[..., 64:]], dim=2)
    wanted = torch.zeros(3, 4, 1, 72, dtype=dtype, device=DEVICE)
    wanted_q = rotate_and_cache.reference(q, normalized, None, wanted, wanted, *rest)
    for kernel in (rotate_and_cache.on_gpu, rotate_and_cache.reference):
        cache = torch.zeros_like(wanted)
        assert_close(kernel(q, k, None, cache, cache, *rest, HeadNorms(None, weight, 1e-6)), wanted_q)
        assert_close(cache, wanted)


@pytest.mark.parametrize(
    ("tokens", "k", "n", "tail"), [(1, 24, 80, 8), (40, 300, 20, 0), (3, 16, 8, 72), (300, 8, 8, 8)]
)
def test_a_matrix_for_each_head_multiplies_and_passes_further_columns_through(dtype, tokens, k, n, tail):
    x, weight = randn(tokens, 3, k + tail, dtype=dtype), randn(3, n, k, dtype=dtype).mT / k**0.5
    wanted = torch.cat([torch.einsum("thk,hkn->thn", x[..., :k].float(), weight.float()), x[..., k:]], dim=2)
    assert_close(per_head_linear.on_gpu(x, weight, x.new_empty(tokens, 3, n + tail)), wanted.to(dtype))


@pytest.mark.parametrize(
    ("tokens", "width", "depth", "activation"),
    [(1, 37, 1100, None), (1, 42, 48, "silu"), (1, 20, 2100, "silu"), (5, 6150, 136, "silu"), (32, 6150, 128, None)],
)
def test_a_linear_layer_equals_its_reference(dtype, tokens, width, depth, activation):
    weight, bias = randn(width, depth, dtype=dtype) / depth**0.5, randn(width, dtype=dtype)
    x, update, norm_weight = (
        randn(tokens, depth, dtype=dtype),
        randn(tokens, depth, dtype=dtype),
        randn(depth, dtype=dtype),
    )
    assert_close(linear.on_gpu(x, weight, None, activation), linear.reference(x, weight, None, activation))
    for pending in (None, update):
        arguments = (norm := AddNorm(x.clone(), pending, norm_weight, 1e-5, 0.5), weight, bias, activation)
        for seen, wanted in zip(norm_linear.on_gpu(*arguments), norm_linear.reference(*arguments), strict=True):
            assert_close(seen, wanted)
        assert norm.residual.equal(x)


@pytest.mark.parametrize("scaled", [False, True])
def test_adding_a_normalized_update_equals_its_reference(dtype, scaled):
    arguments = *randn(2, 5, 2816, dtype=dtype), randn(2816), 1e-6, randn(1, dtype=dtype) if scaled else None
    assert_close(add_normalized.on_gpu(*arguments), add_normalized.reference(*arguments))


@pytest.mark.parametrize("heads", [0, 3, 20])
def test_sinks_equal_their_reference(dtype, heads):
    out, lse, sinks = randn(4, heads, 24, dtype=dtype), randn(heads, 4).T * 3, randn(heads)
    assert_close(apply_sinks.on_gpu(out, lse, sinks), apply_sinks.reference(out, lse, sinks))


@pytest.mark.parametrize("variant", ["query scales", "keys are values", "no keys", "across heads"])
def test_the_families_variants_of_the_rotation_equal_their_reference(dtype, variant):
    q, k, v, none = randn(4, 11, 24, dtype=dtype).split([5, 3, 3, 0], dim=1)
    angles, norms, squares = randn(50, 8), HeadNorms(randn(24), randn(24), 1e-6, values=True), None
    rotary = Rotary(torch.cat([angles.cos(), angles.sin()], 1), query_scales=randn(50) if "scales" in variant else None)
    k, v = {"keys are values": (k, k), "no keys": (none, none)}.get(variant, (k, v))
    if variant == "across heads":
        norms, squares = HeadNorms(randn(5 * 24), randn(3 * 24), 1e-6), sum_squares.on_gpu(q, k, 0.01, 0.02)
        assert_close(squares, sum_squares.reference(q, k, 0.01, 0.02))
    positions, slots = (torch.tensor(x, dtype=torch.int32, device=DEVICE) for x in ([0, 49, 7, 7], [11, -1, 0, 5]))
    theirs, rest = (ours := randn(2, 3, 4, 3, 24, dtype=dtype)).clone(), (positions, slots, rotary, norms)
    assert_close(
        rotate_and_cache.on_gpu(q, k, v, *ours, *rest, mean_squares=squares),
        rotate_and_cache.reference(q, k, v, *theirs, *rest, mean_squares=squares),
    )
    assert_close(ours, theirs)
