import pytest
import torch

from dist_engine.kernels.cpu.library import library
from dist_engine.kernels.norm import AddNorm
from dist_engine.kernels.registry import (
    linear,
    norm_linear,
    rotate_and_cache,
)
from dist_engine.kernels.rotary import HeadNorms, Rotary
from tests.support.devices import assert_close


def randn(*shape):
    return torch.randn(*shape).bfloat16()


@pytest.mark.parametrize("activation", [None, "silu", "gelu"])
@pytest.mark.parametrize("tokens", [1, 5, 40])
@pytest.mark.parametrize(("rows", "norm_dtype"), [(2, torch.float32), (2102, torch.bfloat16)])
def test_a_linear_layer_equals_that_in_float32(rows, norm_dtype, tokens, activation):
    weight, bias, x, update, norm_weight = randn(rows, 544) / 32, randn(rows), *randn(2, tokens, 544), randn(544)
    norm_weight = norm_weight.to(norm_dtype)
    wide = AddNorm(x.float(), update.float(), norm_weight.float(), 1e-5, 0.5)
    wanted, wanted_sum = norm_linear.reference(wide, weight.float(), bias.float(), activation)
    seen, seen_sum = norm_linear(AddNorm(x, update, norm_weight, 1e-5, 0.5), weight, bias, activation)
    assert_close(seen, wanted.bfloat16())
    assert_close(seen_sum, wanted_sum.bfloat16())
    assert_close(linear(x, weight), (wide.residual @ weight.float().T).bfloat16())


@pytest.mark.parametrize("norm_dtype", [None, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("heads", [0, 6])
def test_rotation_and_cache_write_equal_their_reference(heads, norm_dtype):
    q, k, v = randn(4, heads + 4, 24).split([heads, 2, 2], dim=1)
    angles, places = torch.randn(50, 12), torch.tensor([[0, 49, 7, 7], [11, -1, 0, 5]]).int()
    rest = (
        *places,
        Rotary(torch.cat([angles.cos(), angles.sin()], dim=1)),
        HeadNorms(*randn(2, 24).to(norm_dtype), 1e-6) if norm_dtype else None,
    )
    theirs = (ours := randn(2, 3, 4, 2, 24)).clone()
    assert_close(rotate_and_cache(q, k, v, *ours, *rest), rotate_and_cache.reference(q, k, v, *theirs, *rest))
    assert_close(ours, theirs)


def test_with_no_compiler_the_references_run(monkeypatch, caplog):
    weight, x = randn(8, 64), randn(1, 64)
    wanted = linear(x, weight)
    monkeypatch.setenv("CC", "no-such-compiler")
    library.cache_clear()
    try:
        assert_close(linear(x, weight), wanted)
        assert "C compiler" in caplog.text
    finally:
        library.cache_clear()
