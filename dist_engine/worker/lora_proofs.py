"""The trial of LoRA's kernels."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from dist_engine.config.engine import EngineConfig
from dist_engine.kernels.invariant import Leaves
from dist_engine.kernels.proof import Proof, count_differences
from dist_engine.layers.kernel_table import LoraKernels, kernel_table_for
from dist_engine.parallel.layout import ParallelRank
from dist_engine.step import NO_SLOT
from dist_engine.worker.fallbacks import Trial

_TOLERANCE = 0.03
# Rows and slots that reach each way of dealing the rows: in their own order, one to a program, and sorted.
_SHAPES = ((37, 5), (5, 40), (1030, 40))
_IN = 1104  # several K splits, the last of them partial
_MODULE_ROWS = (136, 56, 80)  # the first is as long as the others together, so it can be a gate
_TYPICAL_SUM = 2  # by which the activated products are divided, so that they do not hide an error in the sums
_REMEDY = "Drop --deterministic or --enable-lora."
_Run = Callable[[LoraKernels], Tensor]


def lora_trials(config: EngineConfig, rank: ParallelRank, device: torch.device) -> Iterator[Trial]:
    if config.lora is None:
        return
    kernels = kernel_table_for(config).lora
    yield Trial(
        kernels=kernels,
        proofs=lora_proofs(config, kernels, device),
        if_failed="LoRA runs in torch, with no CUDA graphs, which is much slower.",
        fallback_fits_in_graphs=False,
    )


def lora_proofs(config: EngineConfig, kernels: LoraKernels, device: torch.device) -> Iterator[Proof]:
    assert config.lora
    generator = torch.Generator(device).manual_seed(0)

    def random(*shape: int) -> Tensor:
        values = torch.randn(shape, generator=generator, device=device) / shape[-1] ** 0.25
        return values.to(getattr(torch, config.dtype))

    def proof(name: str, run: _Run) -> Proof:
        return Proof(
            name=name,
            run=partial(run, kernels),
            reference=partial(run, kernels.references()),
            tolerance=_TOLERANCE,
            remedy=_REMEDY,
        )

    for num_rows, num_slots in _SHAPES:
        product = _low_rank_product(random, num_rows, num_slots, config.lora.max_lora_rank)
        yield proof(f"The LoRA kernels' result for {num_rows} rows and {num_slots} slots", product)
        if config.deterministic:
            yield Proof(
                name=f"The LoRA kernels' result for {num_rows} rows",
                run=partial(product, kernels),
                reference=partial(product, kernels, num_used=3),
                tolerance=0,
                measure=_differences_in_first_rows,
                if_wrong="depends on the other rows",
                remedy=_REMEDY,
            )
    if config.model.is_moe and config.lora.adapts_experts:
        yield proof("The result of the experts' kernels for LoRA", _expert_gemms(random))


def _differences_in_first_rows(seen: Tensor, wanted: Tensor) -> float:
    return count_differences(seen[: len(wanted)], wanted)


def _low_rank_product(random: Callable[..., Tensor], num_rows: int, num_slots: int, rank: int) -> Callable[..., Tensor]:
    x = random(num_rows, _IN)
    a = random(num_slots, len(_MODULE_ROWS) * rank, _IN)
    b = random(num_slots, sum(_MODULE_ROWS), rank)
    base = random(num_rows, sum(_MODULE_ROWS))
    slots = torch.arange(num_rows, dtype=torch.int32, device=x.device) % (num_slots + 1) + NO_SLOT
    modules = torch.repeat_interleave(torch.tensor(_MODULE_ROWS)).to(x.device, torch.int32)

    def run(kernels: LoraKernels, num_used: int = num_rows) -> Tensor:
        terms = kernels.shrink(x[:num_used], slots[:num_used], a)
        added = kernels.expand(terms, slots[:num_used], b, modules, base[:num_used].clone())
        activated = kernels.expand(terms, slots[:num_used], b, modules.clamp(max=1), base[:num_used].clone(), "silu")
        return torch.cat([added, activated / _TYPICAL_SUM], dim=1)

    return run


def _expert_gemms(random: Callable[..., Tensor]) -> _Run:
    num_tokens = 37
    hidden = 128
    width = 64
    first = 1  # one expert before the local ones, and one after, is another rank's
    num_local = 4
    x = random(num_tokens, hidden)
    gate_up = random(num_local, 2 * width, hidden)
    down = random(num_local, hidden, width)
    weights, ids = random(num_tokens, num_local + 2).float().softmax(dim=1).topk(2)
    leaves = Leaves.of(range(width), (), x.device)

    def run(kernels: LoraKernels) -> Tensor:
        gate, up = kernels.expert_gate_up(x, ids.int(), weights, gate_up, first, None).tensor_split(2, dim=1)
        return kernels.expert_down(gate - up, ids.int(), weights, down, first, None, leaves)

    return run
