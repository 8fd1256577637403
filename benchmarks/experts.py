"""Times one block-FP8 MoE layer against its limit, as a rank holds it under TP or expert parallelism (EP).

    python -m benchmarks.experts [--models DeepSeek-V3 ...] [--layouts TP8 EP8 EP32] [--tokens 1 32 8192]

A cell is the microseconds of the router and the experts in a CUDA graph with a cold L2, and in brackets the limit.
That is the larger of the FLOPs' time and the bytes': the weights that are used, the input, the output, and one write
and read of each local assignment's result. A star marks a cell that takes over twice its limit plus 15 microseconds.
Under TP the shared expert is among the experts. Under EP it is a dense layer, which is left out.
"""

import argparse
from typing import NamedTuple

import torch
from torch import Tensor

from dist_engine.config.model import MoESpec
from dist_engine.kernels import registry as kernels
from dist_engine.kernels.fp8 import BLOCK, Fp8Tensor
from dist_engine.worker.gemm_tuning import GraphTimer

# Measured on an H100.
BYTES_PER_MICROSECOND = 3.08e6
FLOPS_PER_MICROSECOND = 1.2e9
TOKENS = (1, 2, 4, 8, 32, 128, 512, 2048, 8192)
# Each layer in a graph gets other tokens, and so other experts.
LAYERS = 8


class Model(NamedTuple):
    hidden: int
    spec: MoESpec


def sigmoid_model(hidden: int, count: int, width: int, shared_width: int, **groups: int) -> Model:
    sizes = {"count": count, "active": 8, "width": width, "shared_width": shared_width}
    return Model(hidden, MoESpec(**sizes, **groups, normalize=True, scoring="sigmoid"))


MODELS = {
    "DeepSeek-V3": sigmoid_model(7168, 256, 2048, 2048, groups=8, active_groups=4),
    "Kimi-K2": sigmoid_model(7168, 384, 2048, 2048),
    "GLM-5": sigmoid_model(6144, 256, 2048, 2048),
    "MiniMax-M2": sigmoid_model(3072, 256, 1536, 0),
    "Qwen3.5-397B": Model(4096, MoESpec(count=512, active=10, width=1024, shared_width=1024, normalize=True)),
}
# The ranks that split an expert's width, and those that split the experts.
LAYOUTS = {"TP8": (8, 1), "EP8": (1, 8), "EP32": (1, 32)}


def random_matrices(experts: int, rows: int, columns: int, block_rows: int, group: int) -> Fp8Tensor:
    def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="cuda")

    stack = Fp8Tensor.empty(experts * rows, columns, block_rows, group, allocate).view(experts, rows, columns)
    for values in stack.values.split(16):
        values.copy_(50 * torch.randn(values.shape, device="cuda", dtype=torch.bfloat16))
    stack.scales.uniform_(0.5, 1.5).div_(50 * columns**0.5)
    return stack


class Layer:
    def __init__(self, model: Model, layout: str) -> None:
        tp, ep = LAYOUTS[layout]
        self.hidden, self.spec = model
        self.shared = bool(self.spec.shared_width) and ep == 1
        self.num_experts = self.spec.count + self.shared
        local_experts = self.num_experts // ep
        width = self.spec.width // tp
        block = min(width & -width, BLOCK)  # a rank's part can start inside a block
        self.gate_up = random_matrices(local_experts, 2 * width, self.hidden, block, BLOCK)
        self.down = random_matrices(local_experts, self.hidden, width, BLOCK, block)
        self.router = self.random_tokens(self.spec.count) / self.hidden**0.5

    def random_tokens(self, count: int) -> Tensor:
        return torch.randn(count, self.hidden, device="cuda", dtype=torch.bfloat16)

    def choose_experts(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return kernels.select_experts(kernels.router_logits(x, self.router), None, self.spec, None, self.shared)

    def __call__(self, x: Tensor) -> Tensor:
        ids, weights = self.choose_experts(x)
        return kernels.fused_experts(x, ids, weights, self.gate_up, self.down, 0, "silu", num_experts=self.num_experts)

    def limit(self, x: Tensor) -> float:
        """Return the fewest microseconds that these tokens could take."""
        ids, _ = self.choose_experts(x)
        local = ids[ids < len(self.down)]
        expert_weights = self.gate_up.shape[1:].numel() + self.down.shape[1:].numel()
        weight_bytes = len(local.unique()) * expert_weights + self.router.nbytes
        activation_bytes = 2 * x.nbytes + 2 * len(local) * x[0].nbytes
        flops = 2 * len(local) * expert_weights + 2 * len(x) * self.router.numel()
        return max((weight_bytes + activation_bytes) / BYTES_PER_MICROSECOND, flops / FLOPS_PER_MICROSECOND)


def time_cell(layer: Layer, tokens: int, timer: GraphTimer) -> str:
    inputs = [layer.random_tokens(tokens) for _ in range(LAYERS if tokens < 512 else 2)]
    limit = sum(map(layer.limit, inputs)) / len(inputs)

    def run_all() -> None:
        for x in inputs:
            layer(x)

    run_all()
    microseconds = 1e6 * timer(run_all) / len(inputs)
    star = "*" if microseconds > 2 * limit + 15 else ""
    return f"{microseconds:.0f} ({limit:.0f}){star}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    given = parser.parse_args()
    torch.manual_seed(0)
    timer = GraphTimer(torch.device("cuda"))
    print("| Model | Layout |", " | ".join(map(str, given.tokens)), "|")
    print("| --- " * (2 + len(given.tokens)) + "|")
    for name in given.models:
        for layout in given.layouts:
            layer = Layer(MODELS[name], layout)
            cells = [time_cell(layer, tokens, timer) for tokens in given.tokens]
            print(f"| {name} | {layout} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
