"""The Triton kernels of --deterministic, under the probes that start-up runs on a GPU."""

import pytest
import torch

from dist_engine.config.engine import resolve
from dist_engine.config.settings import Settings
from dist_engine.kernels import invariant, registry
from dist_engine.kernels.activation import CLAMPED_SWIGLU
from dist_engine.kernels.fp8 import dequantized
from dist_engine.kernels.invariant import Leaves
from dist_engine.kernels.triton.gemm import invariant as triton
from dist_engine.kernels.triton.gemm.weight_only_proof import random_matrix
from dist_engine.parallel.groups import Groups
from dist_engine.worker import invariance, invariance_probes
from tests.support.devices import DEVICE, DTYPES, assert_close, randn

HALF = DTYPES[-1]
pytestmark = pytest.mark.usefixtures("interpreter_sums_as_tensor_cores_do")


def test_the_kernels_pass_the_proof_of_start_up(tiny, monkeypatch):
    for kernel in vars(registry).values():
        if isinstance(kernel, registry.Kernel) and kernel.triton.startswith("invariant:"):
            monkeypatch.setattr(kernel, "on_cpu", kernel.on_gpu)
    monkeypatch.setitem(invariance_probes._BATCH_SIZES, "cpu", (70, 20, 1))
    monkeypatch.setitem(invariance_probes._MATRIX_SIZE, "cpu", 128)
    dtype = str(HALF).removeprefix("torch.")
    settings = Settings(model=str(tiny("deepseek_v3").path), dtype=dtype, quantization="fp8", deterministic=True)
    assert invariance.prove_invariance(resolve(settings, DEVICE.type), Groups(), DEVICE)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_ragged_leaves_and_biased_experts_of_another_rank_match_the_reference(dtype):
    x, leaves = randn(5, 40, dtype=dtype), Leaves.of(range(10, 46), (3, 17, 18, 50), DEVICE)
    weights, ids = randn(5, 6).softmax(dim=1).topk(2)
    matrices = randn(3, 72, 40, dtype=dtype) / 6, randn(3, 40, 36, dtype=dtype) / 6
    rest = ids.int(), weights, *matrices, 2, CLAMPED_SWIGLU, (randn(3, 72, dtype=dtype), randn(3, 40, dtype=dtype))
    assert_close(*(each.fused_experts(x, *rest, leaves).to(dtype) for each in (triton, invariant)))


@pytest.mark.parametrize("form", [("int4", 32), ("uint4", 128), ("fp4", 16), ("fp8", 32), ("fp8", 24)], ids=str)
def test_quantized_weights_give_the_bits_of_their_values_with_leaves_inside_their_groups(form):
    weight = random_matrix(*form, 48, 304, HALF, torch.Generator(DEVICE).manual_seed(0))
    x, leaves = randn(3, 304, dtype=HALF), Leaves.of(range(304), (48, 144, 160), DEVICE)
    seen, wanted = (triton.row_parallel_linear(x, each, None, leaves) for each in (weight, dequantized(weight, HALF)))
    assert seen.equal(wanted)
    assert_close(seen.to(HALF), (x.float() @ dequantized(weight, torch.float32).T).to(HALF))


def test_the_largest_tiles_give_a_token_the_bits_that_it_has_alone():
    x, weight = randn(2100, 48, dtype=HALF), randn(144, 48, dtype=HALF)
    leaves = Leaves.of(range(48), (16,), DEVICE)
    for kernel, last in ((triton.linear, "silu"), (triton.row_parallel_linear, leaves)):
        assert kernel(x, weight, weight[:, 0].clone(), last)[-1:].equal(
            kernel(x[-1:], weight, weight[:, 0].clone(), last)
        )


def test_a_rank_with_no_columns_adds_zeros():
    leaves = Leaves.of(range(8, 8), (4, 8), DEVICE)
    assert triton.row_parallel_linear(randn(2, 0), randn(5, 0), None, leaves).tolist() == [[0] * 5] * 2


def test_equal_log_probabilities_are_listed_by_id():
    logits = torch.tensor([[1.0, 3.0, -torch.inf, 3.0, 2.0, 3.0]], device=DEVICE)
    assert invariant.top_ids(invariant.log_softmax(logits), 6).tolist() == [[1, 3, 5, 4, 0, 2]]
