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
from itertools import pairwise, product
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

DEVICE, DTYPE = torch.device("cuda", 0), torch.bfloat16
# Rows, columns and activation.
DENSE = {
    "qkv": (4608, 3584, None),
    "o": (3584, 3584, None),
    "gate_up": (37888, 3584, "silu"),
    "down": (3584, 18944, None),
}
EXPERTS, ACTIVE, HIDDEN, WIDTH = 32, 4, 2880, 2880
# Calls take turns on copies of this many bytes in all, so that L2 does not hold their weights.
COLD_BYTES = 256 << 20

Call = Callable[[Any], object]


def microseconds(call: Call, copies: list[Any]) -> float:
    call(copies[0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for each in copies:
            call(each)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(6)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return 1e3 * min(start.elapsed_time(stop) for start, stop in pairwise(events)) / len(copies)


def neighbours(problem: WeightOnlyProblem, tiling: WeightOnlyTiling, dense: bool) -> Iterator[WeightOnlyTiling]:
    """The chosen tiling with other tiles, or with one other setting changed."""
    slices = [n for n in (1, 2, 4, 8) if n == 1 or n * tiling.tokens <= 8]
    for (rows, warps), each in product(((32, 2), (64, 2), (64, 4), (128, 4), (128, 8), (256, 8)), slices):
        yield fitted(
            problem, tiling._replace(rows=rows, warps=warps, slices=each, prefetched=min(tiling.prefetched, 32 * warps))
        )
    changes = [{"stages": n} for n in (2, 3, 4, 6, 8)] + [{"depth": 256}]
    changes += [{"tokens": n} for n in (tiling.tokens // 2, tiling.tokens * 2) if tiling.tokens > 16]
    changes += [{"prefetched": 0}, *({"splits": n} for n in (1, 2, 4, 8, 16))] if dense else []
    yield from (fitted(problem, tiling._replace(**change)) for change in changes)


def sweep(
    call: Callable[[WeightOnlyTiling, Any], object],
    problem: WeightOnlyProblem,
    chosen: WeightOnlyTiling,
    copies: list[Any],
    dense: bool,
) -> None:
    tilings, times = list(dict.fromkeys([chosen, *neighbours(problem, chosen, dense)])), {}
    with precompiling(DEVICE):
        for tiling in tilings:
            call(tiling, copies[0])
    for tiling in tilings:
        try:
            times[tiling] = microseconds(partial(call, tiling), copies)
        except OutOfResources:
            continue
    for tiling in dict.fromkeys([chosen, *sorted(times, key=times.__getitem__)[:3]]):
        print(f"    {times[tiling]:8.1f} µs {tiling}{' (chosen)' * (tiling == chosen)}")


def dense_layer(name: str, make: Callable[[int, int], Any], given: argparse.Namespace) -> None:
    rows, columns, activation = DENSE[name]
    copies = [make(rows, columns)]
    copies += [make(rows, columns) for _ in range(COLD_BYTES // copies[0].nbytes)]
    wide = [dequantized(each, DTYPE) for each in copies]
    linear = kernels.fp8_linear if given.kind == "fp8" else kernels.packed_linear

    def report(x: torch.Tensor) -> None:
        problem = weight_only.problem_of(copies[0], activation, x)
        tiling = dense_tiling(problem, len(x))

        def fused(tiling: WeightOnlyTiling, weight: Any) -> object:
            return weight_only.gemm(x, weight, None, activation, None, tiling)

        ours = microseconds(lambda weight: linear(x, weight, None, activation), copies)
        others = {
            "fused": microseconds(partial(fused, tiling), copies),
            "dequantized for cuBLAS": microseconds(
                lambda w: cublas_linear(x, weight_only.dequantize(w, x), None, activation), copies
            ),
            "bfloat16": microseconds(lambda weight: kernels.linear(x, weight, None, activation), wide),
        }
        print(f"{name}, {len(x)} tokens: {ours:.1f} µs, {copies[0].nbytes / ours / 1e6:.2f} TB/s", end="")
        print(*(f"; {way} {time:.1f}" for way, time in others.items()), sep="")
        if given.sweep:
            sweep(fused, problem, tiling, copies, dense=True)

    for tokens in given.tokens:
        report(torch.randn(tokens, columns, device=DEVICE, dtype=DTYPE))


def expert_layer(make: Callable[[int, int], Any], given: argparse.Namespace) -> None:
    matrices = [make(EXPERTS * n, k).view(EXPERTS, n, k) for n, k in ((2 * WIDTH, HIDDEN), (HIDDEN, WIDTH))]
    wide = [dequantized(each, DTYPE) for each in matrices]

    def report(x: torch.Tensor) -> None:
        # Other experts each time, in place of copies.
        choices = [torch.rand(len(x), EXPERTS, device=DEVICE).topk(ACTIVE) for _ in range(8)]
        routed = [(ids.int(), weights) for weights, ids in choices]
        ours, theirs = (
            microseconds(lambda routing, both=both: kernels.fused_experts(x, *routing, *both, 0, "silu"), routed)
            for both in (matrices, wide)
        )
        share = sum(len(ids.unique()) for ids, _ in routed) / len(routed) / EXPERTS
        speed = share * sum(each.nbytes for each in matrices) / ours / 1e6
        print(f"experts, {len(x)} tokens: {ours:.1f} µs, {speed:.2f} TB/s; bfloat16 {theirs:.1f}", end="")
        for way, most in (("fused", math.inf), ("dequantized", 1)):
            with mock.patch.object(packed, "MAX_PACKED_TOKENS", most):
                time = microseconds(lambda routing: kernels.fused_experts(x, *routing, *matrices, 0, "silu"), routed)
            print(f"; {way} {time:.1f}", end="")
        print()
        if given.sweep:
            lists = [route(*each, 0, EXPERTS) if len(x) > 1 else Routing(*each, 0, None, None) for each in routed]
            inner = torch.randn(len(x) * ACTIVE, WIDTH, device=DEVICE, dtype=DTYPE)
            for inputs, matrix, activation in ((x, matrices[0], "silu"), (inner, matrices[1], None)):
                call = partial(experts_weight_only.gemm, inputs, matrix, None, activation)
                problem = weight_only.problem_of(matrix, activation, inputs)
                chosen = expert_tiling(problem, len(x), ACTIVE, EXPERTS, EXPERTS)
                sweep(lambda tiling, routing, call=call: call(routing, tiling), problem, chosen, lists, dense=False)

    for tokens in given.tokens:
        report(torch.randn(tokens, HIDDEN, device=DEVICE, dtype=DTYPE))


def pose_as_a100() -> None:
    """Triton still compiles for the real GPU. The kernels' launch code remembers the first answer that it gets."""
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
    given, random = parser.parse_args(), torch.Generator(DEVICE).manual_seed(0)
    if given.as_a100:
        pose_as_a100()
    make = partial(random_matrix, given.kind, given.group, dtype=DTYPE, random=random)
    if given.experts:
        expert_layer(make, given)
    else:
        for name in DENSE:
            dense_layer(name, make, given)


if __name__ == "__main__":
    main()
