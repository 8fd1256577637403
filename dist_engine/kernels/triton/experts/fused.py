"""The experts of an MoE layer: which kernels serve which step.

| Step | Kernels |
| --- | --- |
| Any, if the experts have no gate | `experts_weight_only` or `tiled_gemm`, by the rows below |
| So few tokens that hardly any share an expert | `experts_gemv` |
| 4-bit weights, and FP8 weights with inputs that keep their 16 bits | `experts_weight_only` |
| A long step of block FP8 on Hopper | `hopper_experts` |
| Others | `tiled_gemm` |
"""

import torch
from torch import Tensor

from dist_engine.kernels.activation import SQUARED_RELU, squared_relu_
from dist_engine.kernels.experts import NO_BIASES, ExpertBiases
from dist_engine.kernels.fp8 import Fp8Activations, Fp8Tensor, Matrix, dequantized
from dist_engine.kernels.packed import PackedTensor, is_worth_dequantizing
from dist_engine.kernels.triton.experts import experts_gemv, experts_weight_only
from dist_engine.kernels.triton.experts.routing import Routing, route, sum_assignments
from dist_engine.kernels.triton.gemm import fp8, tiled_gemm, weight_only
from dist_engine.kernels.triton.gemm.gemv import gemv
from dist_engine.kernels.triton.gemm.quantize import quantize_routed, round_to_fp8
from dist_engine.kernels.triton.gemm.tiles import ExpertLoad, expert_gemv_tiling, expert_tiling, router_tiling
from dist_engine.kernels.triton.gemm.weight_only_tiles import expert_tiling as weight_only_tiling
from dist_engine.kernels.triton.launch import runs_gluon

# GEMVs read an expert once for each of its tokens, so they serve up to so many tokens an expert.
_MOST_SHARE_FOR_GEMV = 0.15
# Under expert parallelism they serve longer, since the few local assignments make too few tiles to fill the GPU.
_MOST_SHARE_FOR_GEMV_UNDER_EP = 0.25
_LEAST_SHARE_FOR_GLUON = 24


def router_logits(x: Tensor, weight: Tensor) -> Tensor:
    """Return logits [tokens, experts], or their K splits [splits, tokens, experts] for `select_experts` to add."""
    if len(x) == 1:
        return gemv(x, weight, None, None, out=x.new_empty(1, len(weight), dtype=torch.float32))[0]
    tiling = router_tiling(len(x), *weight.shape)
    partials = x.new_empty(tiling.k_splits, len(x), len(weight), dtype=torch.float32)
    tiled_gemm.gemm(x, weight, None, None, partials, tiling)
    return partials


def _suits_gemv(matrices: Matrix, dtype: torch.dtype) -> bool:
    return fp8.is_native(matrices, dtype) if isinstance(matrices, Fp8Tensor) else isinstance(matrices, Tensor)


def _rounds_inputs(matrices: Matrix, tokens: int, dtype: torch.dtype) -> bool:
    return isinstance(matrices, Fp8Tensor) and fp8.rounds_inputs(matrices, tokens, dtype)


def _is_weight_only(matrices: Matrix, load: ExpertLoad, dtype: torch.dtype) -> bool:
    """Whether the GEMM unpacks these quantized weights as it goes, and multiplies in the model's type."""
    if isinstance(matrices, Tensor) or not weight_only.suits(matrices) or _rounds_inputs(matrices, load.tokens, dtype):
        return False
    is_reordered = isinstance(matrices, PackedTensor) and matrices.order is not None
    return is_reordered or not is_worth_dequantizing(load.tokens_per_expert, matrices.shape.numel())


def _multiply(
    x: Tensor | Fp8Activations,
    matrices: Matrix,
    bias: Tensor | None,
    activation: str | None,
    routing: Routing,
    load: ExpertLoad,
    dtype: torch.dtype,
) -> Tensor:
    """Return [assignments, outputs]. With an `activation`, `x` has a row for each token, and else for each of those."""
    if isinstance(x, Fp8Activations) or isinstance(matrices, Tensor):
        pass
    elif _rounds_inputs(matrices, load.tokens, dtype):
        x = round_to_fp8(x)
    elif _is_weight_only(matrices, load, dtype):
        problem = weight_only.problem_of(matrices, activation, x)
        tiling = weight_only_tiling(problem, load.tokens, load.top_k, load.num_experts, load.local_experts)
        return experts_weight_only.gemm(x, matrices, bias, activation, routing, tiling)
    else:
        matrices = weight_only.dequantize(matrices, x) if weight_only.suits(matrices) else dequantized(matrices, dtype)
    assert not isinstance(matrices, PackedTensor)
    height = matrices.shape[1]
    out = routing.weights.new_empty(routing.ids.numel(), height // 2 if activation else height, dtype=dtype)
    tiled_gemm.gemm(x, matrices, bias, activation, out, expert_tiling(load, matrices, bool(activation)), routing)
    return out


def _in_fp8(
    x: Fp8Activations,
    gate_up: Fp8Tensor,
    down: Fp8Tensor,
    activation: str,
    biases: ExpertBiases,
    routing: Routing,
    load: ExpertLoad,
    dtype: torch.dtype,
) -> Tensor:
    """Return each assignment's output. The first GEMM rounds its result for the second."""
    device = x.values.device
    has_biases = any(bias is not None for bias in biases)
    if load.bucket_share >= _LEAST_SHARE_FOR_GLUON and not has_biases and runs_gluon(device):
        from dist_engine.kernels.triton.experts import hopper_experts

        if hopper_experts.suits(gate_up, down):
            tiles = hopper_experts.cut_tiles(routing, load.local_experts)
            likely_tiles = int(load.local_assignments) // hopper_experts.TILE_SIZE + load.local_experts
            inner = hopper_experts.gate_up(x, gate_up, activation, routing, tiles, likely_tiles)
            return hopper_experts.down(inner, down, dtype, routing, tiles)
    tiling = expert_tiling(load, gate_up, gated=True)
    inner = Fp8Activations.empty(routing.ids.numel(), down.shape[2], tiling.outputs, device)
    tiled_gemm.gemm(x, gate_up, biases[0], activation, inner, tiling, routing)
    return _multiply(inner, down, biases[1], None, routing, load, dtype)


def _by_gemv(
    x: Tensor, gate_up: Matrix, down: Matrix, activation: str, biases: ExpertBiases, routing: Routing, load: ExpertLoad
) -> Tensor:
    """Return each token's sum, from two launches."""
    assert not isinstance(gate_up, PackedTensor) and not isinstance(down, PackedTensor)
    tiling = expert_gemv_tiling(load, gate_up, gated=True)
    inner = experts_gemv.gate_up(x, gate_up, biases[0], activation, routing, tiling)
    tiling = expert_gemv_tiling(load, down, gated=False)
    return experts_gemv.down(inner, down, biases[1], routing, load.is_mostly_local, tiling)


def _ungated(x: Tensor, up: Matrix, down: Matrix, biases: ExpertBiases, routing: Routing, load: ExpertLoad) -> Tensor:
    """Return each assignment's output. The up projection runs as a down projection does, with top-k weights of 1."""
    by_assignment = x.unsqueeze(1).expand(-1, load.top_k, -1).flatten(0, 1).contiguous()
    unweighted = routing._replace(weights=torch.ones_like(routing.weights))
    inner = squared_relu_(_multiply(by_assignment, up, biases[0], None, unweighted, load, x.dtype))
    del by_assignment  # so that the outputs take its memory
    return _multiply(inner, down, biases[1], None, routing, load, x.dtype)


def fused_experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Matrix,
    down: Matrix,
    first: int,
    activation: str,
    biases: ExpertBiases = NO_BIASES,
    num_experts: int | None = None,
    rounded: Fp8Activations | None = None,
) -> Tensor:
    """As the reference of this name. The table above says which kernels run."""
    tokens, top_k = ids.shape
    local_experts, _, width = down.shape
    if not local_experts or not width:
        return torch.zeros_like(x)
    load = ExpertLoad(tokens, top_k, num_experts or local_experts, local_experts)
    if activation == SQUARED_RELU:
        routing = route(ids, weights, first, local_experts)
        return sum_assignments(_ungated(x, gate_up, down, biases, routing, load), routing, local_experts)
    routing = Routing(ids, weights, first, None, None)
    most_share = _MOST_SHARE_FOR_GEMV if load.is_mostly_local else _MOST_SHARE_FOR_GEMV_UNDER_EP
    shares_little = tokens == 1 or load.bucket_share <= most_share
    if shares_little and _suits_gemv(gate_up, x.dtype) and _suits_gemv(down, x.dtype):
        return _by_gemv(x, gate_up, down, activation, biases, routing, load)
    if not (tokens == 1 and _is_weight_only(gate_up, load, x.dtype) and _is_weight_only(down, load, x.dtype)):
        routing = route(ids, weights, first, local_experts)
    if _rounds_inputs(gate_up, tokens, x.dtype) and _rounds_inputs(down, tokens, x.dtype):
        assert isinstance(gate_up, Fp8Tensor) and isinstance(down, Fp8Tensor)
        if rounded is None:
            rounded = round_to_fp8(x) if load.is_mostly_local else quantize_routed(x, routing, local_experts)
        outputs = _in_fp8(rounded, gate_up, down, activation, biases, routing, load, x.dtype)
    else:
        inner = _multiply(rounded or x, gate_up, biases[0], activation, routing, load, x.dtype)
        outputs = _multiply(inner, down, biases[1], None, routing, load, x.dtype)
    return sum_assignments(outputs, routing, local_experts)
