import pytest
import torch

from dist_engine.kernels.elementwise import ACTIVATIONS, gated_activation, rms_norm
from dist_engine.kernels.linear import Residual, project
from dist_engine.kernels.rotary import HeadNorms, Rotary, rotate_and_cache
from tests.support.devices import DEVICE, DTYPES, assert_close, randn

pytestmark = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@pytest.mark.parametrize("width", [48, 3584])
def test_norm_equals_its_reference(dtype, width):
    x, weight = randn(5, width + 16, dtype=dtype)[:, :width], randn(width, dtype=dtype)
    assert_close(rms_norm.kernel(x, weight, 1e-5), rms_norm.reference(x, weight, 1e-5))
    ours = randn(5, width, dtype=dtype)
    theirs = ours.clone()
    assert_close(rms_norm.kernel(x, weight, 1e-5, ours, 0.5), rms_norm.reference(x, weight, 1e-5, theirs, 0.5))
    assert_close(ours, theirs)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gated_activation_equals_its_reference(dtype, activation):
    x = randn(3, 2 * 1100, dtype=dtype)
    assert_close(gated_activation.kernel(x, activation), gated_activation.reference(x, activation))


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
        rotate_and_cache.kernel(q, k, v, *ours, positions, slots, rotary, norms),
        rotate_and_cache.reference(q, k, v, *theirs, positions, slots, rotary, norms),
    )
    assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("tokens", "width", "depth", "activation"),
    [(1, 37, 1100, None), (1, 42, 48, "silu"), (1, 20, 2100, "silu"), (5, 6150, 136, "silu"), (32, 6150, 128, None)],
)
def test_a_product_equals_its_reference(dtype, tokens, width, depth, activation):
    weight, bias = randn(width, depth, dtype=dtype) / depth**0.5, randn(width, dtype=dtype)
    x, update, norm_weight = (
        randn(tokens, depth, dtype=dtype),
        randn(tokens, depth, dtype=dtype),
        randn(depth, dtype=dtype),
    )
    assert_close(
        project.kernel(weight, None, x, None, activation), project.reference(weight, None, x, None, activation)
    )
    for pending in (None, update):
        ours, theirs = (Residual(x.clone(), 1e-5, 0.5, pending) for _ in range(2))
        seen, wanted = (
            project.kernel(weight, bias, ours, norm_weight, activation),
            project.reference(weight, bias, theirs, norm_weight, activation),
        )
        assert_close(seen, wanted)
        assert_close(ours.total, theirs.total)
        assert ours.update is None
