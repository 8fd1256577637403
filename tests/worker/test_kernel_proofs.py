"""With no GPU the kernels run in Triton's interpreter. tests/gpu plants the same fault in a whole engine."""

from dataclasses import replace

import pytest
import torch

from dist_engine.errors import Refusal
from dist_engine.kernels import registry
from dist_engine.kernels.choices import KernelCall, rank_choices
from dist_engine.kernels.experts import NO_BIASES
from dist_engine.kernels.fp8 import FP8, Fp8Tensor, dequantized
from dist_engine.kernels.norm import AddNorm
from dist_engine.kernels.triton.experts import experts_gemv
from dist_engine.kernels.triton.gemm import tiled_gemm
from dist_engine.worker.kernel_proofs import prove_calls
from tests.kernels.conftest import interpreter_rounds_to_fp8_as_gpus_do  # noqa: F401
from tests.kernels.test_fp8_kernels import DTYPE, matrix
from tests.support.devices import DEVICE, randn


@pytest.fixture
def calls():
    """Of two equal layers, each with experts and a dense FP8 GEMM."""
    x, ids = randn(1, 128, dtype=DTYPE), torch.tensor([[0, 2]], dtype=torch.int32, device=DEVICE)
    with rank_choices().record() as recording:
        for _ in range(2):
            gate_up, down = matrix(3, 128, 128, group=128, block_rows=64), matrix(3, 128, 64, group=64, block_rows=128)
            registry.fused_experts(x, ids, ids.float(), gate_up, down, 0, "silu", NO_BIASES, 3, None)
            registry.fp8_norm_linear(AddNorm(x, x, x[0], 1e-6), gate_up[0], None, None)
    return list(recording.calls.values())


def test_right_kernels_pass_and_equal_layers_are_proven_once(calls):
    assert [call.kernel for call in calls] == [registry.fused_experts, registry.fp8_norm_linear]
    prove_calls(calls, [1, 20])


def test_a_kernel_that_reads_the_wrong_expert_is_refused(calls, monkeypatch):
    right = experts_gemv.gate_up
    monkeypatch.setattr(
        experts_gemv,
        "gate_up",
        lambda x, matrices, *rest: right(
            x, replace(matrices, values=matrices.values.view(torch.uint8).roll(1, 0).view(FP8)), *rest
        ),
    )
    with pytest.raises(Refusal, match=r"fused_experts is off by \d+% for 1 tokens and weights of 3 x 128 x 128"):
        prove_calls(calls, [1, 20])


def test_a_kernel_that_spoils_one_token_of_a_batch_is_refused(calls, monkeypatch):
    def spoil_last_token(x, weight, bias, activation, out, tiling, right=tiled_gemm.gemm):
        right(x, weight, bias, activation, out, tiling)
        out[..., -1, :] = torch.nan

    monkeypatch.setattr(tiled_gemm, "gemm", spoil_last_token)
    with pytest.raises(Refusal, match="norm_linear is off by nan% for 20 tokens"):
        prove_calls(calls[1:], [1, 20])


def test_a_right_kernel_passes_on_a_layer_that_one_neuron_dominates():
    """Published models have such layers. Rounding to FP8 alone moves some tokens' results by more than a quarter."""
    torch.manual_seed(0)
    gate_up, down = (torch.randn(2, 1024) / 32).to(DEVICE), torch.ones(8, 1, device=DEVICE)
    kernel = replace(registry.fp8_mlp)
    kernel.on_gpu = lambda x, *rest: kernel.reference(dequantized(Fp8Tensor.of(x), x.dtype), *rest)
    prove_calls([KernelCall(kernel, (randn(1, 1024), 30 * gate_up, None, down, None, "silu"))], [16384])
