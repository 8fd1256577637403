"""The weight-only kernels' speed on a GPU, in CUDA graphs, beside the same layer in bfloat16.

python benchmarks/quantized.py uint4 128          # Qwen2.5-7B's linear layers; INT4 in groups of 128 is kept as uint4
python benchmarks/quantized.py fp4 32 --experts   # gpt-oss-20b's experts
python benchmarks/quantized.py fp8 128 --as-a100  # the kernels and tiles that an A100 takes
python benchmarks/quantized.py uint4 128 --sweep --tokens 1 32
"""

import argparse
import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from triton.runtime.errors import OutOfResources

from dist_engine.kernels import packed
from dist_engine.kernels import registry as kernels
from dist_engine.kernels.fp8 import dequantized
from dist_engine.kernels.gpu import gpu_of
from dist_engine.kernels.precompile import precompiling
from dist_engine.kernels.triton.experts import experts_weight_only
from dist_engine.kernels.triton.experts.routing import Routing, route
from dist_engine.kernels.triton.gemm import weight_only
from dist_engine.kernels.triton.gemm.unquantized import cublas_linear
from dist_engine.kernels.triton.gemm.weight_only_proof import random_matrix
from dist_engine.kernels.triton.gemm.weight_only_tiles import (
    WeightOnlyProblem,
    WeightOnlyTiling,
    dense_tiling,
    expert_tiling,
    fitted,
)

DEVICE = torch.device("cuda", 0)
DTYPE = torch.bfloat16
# Qwen2.5-7B's layers: rows, columns and activation.
DENSE = {
    "qkv": (4608, 3584, None),
    "o": (3584, 3584, None),
    "gate_up": (37888, 3584, "silu"),
    "down": (3584, 18944, None),
}
# gpt-oss-20b's experts.
EXPERTS = 32
TOP_K = 4
HIDDEN = 2880
WIDTH = 2880
# Calls take turns on copies of this many bytes in all, so that L2 does not hold their weights.
COLD_BYTES = 256 << 20

MakeMatrix = Callable[[int, int], Any]


def microseconds(call: Callable[[Any], object], operands: list[Any]) -> float:
    """Return the time of one call, from the fastest replay of a graph that calls it on every operand."""
    call(operands[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for operand in operands:
            call(operand)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(6)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return 1e3 * min(start.elapsed_time(stop) for start, stop in pairwise(events)) / len(operands)


def alternatives(tiling: WeightOnlyTiling, dense: bool) -> Iterator[WeightOnlyTiling]:
    """Yield the tiling with other tiles, and then with one other setting changed."""
    slice_counts = [slices for slices in (1, 2, 4, 8) if slices == 1 or slices * tiling.tokens <= 8]
    for rows, warps in ((32, 2), (64, 2), (64, 4), (128, 4), (128, 8), (256, 8)):
        prefetched_blocks = min(tiling.prefetched_blocks, 32 * warps)
        for slices in slice_counts:
            yield tiling._replace(rows=rows, warps=warps, slices=slices, prefetched_blocks=prefetched_blocks)
    for stages in (2, 3, 4, 6, 8):
        yield tiling._replace(stages=stages)
    yield tiling._replace(k=256)
    if tiling.tokens > 16:
        yield tiling._replace(tokens=tiling.tokens // 2)
        yield tiling._replace(tokens=tiling.tokens * 2)
    if dense:
        yield tiling._replace(prefetched_blocks=0)
        for k_splits in (1, 2, 4, 8, 16):
            yield tiling._replace(k_splits=k_splits)


def sweep(
    call: Callable[[WeightOnlyTiling, Any], object],
    problem: WeightOnlyProblem,
    chosen: WeightOnlyTiling,
    operands: list[Any],
    dense: bool,
) -> None:
    """Print the times of the chosen tiling and of the three fastest."""
    others = [fitted(problem, tiling) for tiling in alternatives(chosen, dense)]
    tilings = list(dict.fromkeys([chosen, *others]))
    with precompiling(DEVICE):
        for tiling in tilings:
            call(tiling, operands[0])
    times = {}
    for tiling in tilings:
        try:
            times[tiling] = microseconds(partial(call, tiling), operands)
        except OutOfResources:
            continue
    fastest = sorted(times, key=times.__getitem__)[:3]
    for tiling in dict.fromkeys([chosen, *fastest]):
        note = " (chosen)" if tiling == chosen else ""
        print(f"    {times[tiling]:8.1f} µs {tiling}{note}")


def dense_layer(name: str, make: MakeMatrix, args: argparse.Namespace) -> None:
    rows, columns, activation = DENSE[name]
    copies = [make(rows, columns)]
    nbytes = copies[0].nbytes
    copies += [make(rows, columns) for _ in range(COLD_BYTES // nbytes)]
    bfloat16_copies = [dequantized(weight, DTYPE) for weight in copies]
    linear = kernels.fp8_linear if args.kind == "fp8" else kernels.packed_linear

    def report(x: torch.Tensor) -> None:
        problem = weight_only.problem_of(copies[0], activation, x)
        tiling = dense_tiling(problem, len(x))

        def fused(tiling: WeightOnlyTiling, weight: Any) -> object:
            return weight_only.gemm(x, weight, None, activation, None, tiling)

        def dequantize_for_cublas(weight: Any) -> object:
            return cublas_linear(x, weight_only.dequantize(weight, x), None, activation)

        time = microseconds(lambda weight: linear(x, weight, None, activation), copies)
        fused_time = microseconds(partial(fused, tiling), copies)
        cublas_time = microseconds(dequantize_for_cublas, copies)
        bfloat16_time = microseconds(lambda weight: kernels.linear(x, weight, None, activation), bfloat16_copies)
        print(
            f"{name}, {len(x)} tokens: {time:.1f} µs, {nbytes / time / 1e6:.2f} TB/s; fused {fused_time:.1f}; "
            f"dequantized for cuBLAS {cublas_time:.1f}; bfloat16 {bfloat16_time:.1f}"
        )
        if args.sweep:
            sweep(fused, problem, tiling, copies, dense=True)

    for tokens in args.tokens:
        report(torch.randn(tokens, columns, device=DEVICE, dtype=DTYPE))


def random_routing(tokens: int) -> Routing:
    topk_weights, topk_ids = torch.rand(tokens, EXPERTS, device=DEVICE).topk(TOP_K)
    return Routing(topk_ids.int(), topk_weights, 0, None, None)


def sweep_experts(x: torch.Tensor, matrices: Any, activation: str | None, routings: list[Routing]) -> None:
    def call(tiling: WeightOnlyTiling, routing: Routing) -> object:
        return experts_weight_only.gemm(x, matrices, None, activation, routing, tiling)

    tokens = len(routings[0].ids)
    problem = weight_only.problem_of(matrices, activation, x)
    sweep(call, problem, expert_tiling(problem, tokens, TOP_K, EXPERTS, EXPERTS), routings, dense=False)


def expert_layer(make: MakeMatrix, args: argparse.Namespace) -> None:
    gate_up = make(EXPERTS * 2 * WIDTH, HIDDEN).view(EXPERTS, 2 * WIDTH, HIDDEN)
    down = make(EXPERTS * HIDDEN, WIDTH).view(EXPERTS, HIDDEN, WIDTH)
    bfloat16_gate_up = dequantized(gate_up, DTYPE)
    bfloat16_down = dequantized(down, DTYPE)

    def report(x: torch.Tensor) -> None:
        tokens = len(x)
        # Other experts in each call keep the weights out of L2, as copies do for a dense layer.
        routings = [random_routing(tokens) for _ in range(8)]

        def time_experts(gate_up: Any, down: Any) -> float:
            return microseconds(
                lambda routing: kernels.fused_experts(x, routing.ids, routing.weights, gate_up, down, 0, "silu"),
                routings,
            )

        time = time_experts(gate_up, down)
        bfloat16_time = time_experts(bfloat16_gate_up, bfloat16_down)
        with mock.patch.object(packed, "MAX_PACKED_TOKENS", math.inf):
            fused_time = time_experts(gate_up, down)
        with mock.patch.object(packed, "MAX_PACKED_TOKENS", 1):
            dequantized_time = time_experts(gate_up, down)
        mean_experts_read = sum(len(routing.ids.unique()) for routing in routings) / len(routings)
        nbytes = mean_experts_read / EXPERTS * (gate_up.nbytes + down.nbytes)
        print(
            f"experts, {tokens} tokens: {time:.1f} µs, {nbytes / time / 1e6:.2f} TB/s; bfloat16 {bfloat16_time:.1f}; "
            f"fused {fused_time:.1f}; dequantized {dequantized_time:.1f}"
        )
        if args.sweep:
            if tokens > 1:
                routings = [route(routing.ids, routing.weights, 0, EXPERTS) for routing in routings]
            inner = torch.randn(tokens * TOP_K, WIDTH, device=DEVICE, dtype=DTYPE)
            sweep_experts(x, gate_up, "silu", routings)
            sweep_experts(inner, down, None, routings)

    for tokens in args.tokens:
        report(torch.randn(tokens, HIDDEN, device=DEVICE, dtype=DTYPE))


def pose_as_a100() -> None:
    """Make the launch code choose an A100's kernels and tiles. Triton still compiles for the real GPU.

    `gpu_of` caches its first answer, so one call under the patch is enough.
    """
    count = torch.cuda.get_device_properties(DEVICE).multi_processor_count
    a100 = SimpleNamespace(major=8, minor=0, shared_memory_per_block_optin=163 << 10, multi_processor_count=count)
    with mock.patch.object(torch.cuda, "get_device_properties", lambda device: a100):
        assert gpu_of(DEVICE).capability == (8, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kind", choices=("int4", "uint4", "fp4", "fp8"), help="uint4 has zero points")
    parser.add_argument("group", type=int, help="the columns that share a scale; in FP8, 0 is the whole row")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 4, 8, 32, 128, 256, 768, 2048, 8192])
    for switch in ("--experts", "--as-a100", "--sweep"):
        parser.add_argument(switch, action="store_true")
    args = parser.parse_args()
    random = torch.Generator(DEVICE).manual_seed(0)
    if args.as_a100:
        pose_as_a100()
    make = partial(random_matrix, args.kind, args.group, dtype=DTYPE, random=random)
    if args.experts:
        expert_layer(make, args)
    else:
        for name in DENSE:
            dense_layer(name, make, args)


if __name__ == "__main__":
    main()
