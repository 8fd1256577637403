"""The operations that have more than one kernel. Start-up picks one table, which layers find as `context.kernels`.

A layer calls any other kernel straight from the registry.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, ParamSpec, Protocol, TypeVar

import torch
from torch import Tensor

from dist_engine.config.engine import EngineConfig
from dist_engine.kernels import fixed_order, invariant, registry
from dist_engine.kernels.choices import rank_choices
from dist_engine.layers.quantization.base import Gemms
from dist_engine.layers.quantization.invariant import InvariantGemms
from dist_engine.parallel.groups import Group
from dist_engine.parallel.layout import Heads

P = ParamSpec("P")
R = TypeVar("R")


class HeadShare(NamedTuple):
    """A TP rank's part of a norm over all of a layer's query heads, and of one over all its key heads."""

    own: Heads
    num_heads: int
    num_kv_heads: int
    head_dim: int
    num_kv_holders: int  # the ranks that hold the same KV heads, which must count once
    is_first_kv_holder: bool


class ScalableMLP(Protocol):
    def __call__(self, x: Tensor) -> Tensor: ...

    def scaled(self, x: Tensor, scales: Tensor) -> Tensor: ...


class LoraKernels(NamedTuple):
    """See `kernels/lora.py`."""

    shrink: Any
    expand: Any
    expert_gate_up: Any = registry.expert_gate_up
    expert_down: Any = registry.expert_down

    def references(self) -> "LoraKernels":
        return LoraKernels(*(kernel.reference for kernel in self))


class KernelTable:
    """The fastest kernels."""

    # Whether a shared expert may run as one more routed expert, in the same launches.
    stacks_shared_expert = True
    # The type of a rank's term of a sum over ranks. None is the model's.
    term_dtype: torch.dtype | None = None

    def __init__(self) -> None:
        self.choices = rank_choices()  # those that start-up makes by proving and timing kernels
        self.gated_activation = registry.gated_activation
        self.sigmoid_gate = registry.sigmoid_gate
        self.select_experts = self.proven(registry.select_experts)
        self.apply_sinks = registry.apply_sinks
        self.delta_net = self.proven(registry.gated_delta_net)
        # From 16-bit operands to float32 logits. Without it, a router is a linear layer like any other.
        self.router_logits: Callable[[Tensor, Tensor], Tensor] | None = registry.router_logits
        lora = LoraKernels(registry.lora_shrink, registry.lora_expand)
        self.lora = LoraKernels(*(self.proven(kernel) for kernel in lora))

    def proven(self, kernel: registry.Kernel[P, R]) -> Callable[P, R]:
        """Return the kernel, or its fallback if it failed its trial at start-up (`worker/fallbacks.py`)."""
        if kernel.triton not in self.choices.failed_kernels:
            return kernel
        return self.proven(kernel.fallback) if kernel.fallback else kernel.reference

    def gemms(self, method: Gemms[Any], columns: range | None, cuts: Iterable[int], device: torch.device) -> Gemms[Any]:
        """Return what multiplies by a method's weights. See `BuildContext.gemms`."""
        return method

    def per_head_linear(self, x: Tensor, weight: Tensor, out: Tensor) -> Tensor:
        """Multiply [tokens, heads, in] by [heads, in, out]. Further columns of `x` pass through to `out`."""
        return registry.per_head_linear(x, weight, out)

    def add_scaled(self, x: Tensor, update: Tensor, factor: float) -> Tensor:
        """Return x + factor * update. It can overwrite both."""
        return x.add_(update, alpha=factor)

    def add_gated_mlp(self, out: Tensor, mlp: ScalableMLP, x: Tensor, gate_logits: Tensor) -> Tensor:
        """Add mlp(x) * sigmoid(gate_logits) to `out`."""
        return out.addcmul_(mlp(x), gate_logits.sigmoid_())

    def mean_squares(self, q: Tensor, k: Tensor, share: HeadShare, tp: Group) -> Tensor:
        """Return float32 [tokens, 2]: the mean square of the queries, and of the keys, over all ranks' heads."""
        query_weight = 1 / (share.num_heads * share.head_dim)
        key_weight = 1 / (share.num_kv_heads * share.head_dim * share.num_kv_holders)
        return tp.all_reduce(registry.sum_squares(q, k, query_weight, key_weight))

    def logits_to_filter(self, logits: Tensor) -> Tensor:
        """Return a whole vocabulary's logits in the form that top-k and top-p read."""
        return logits

    def log_softmax(self, logits: Tensor) -> Tensor:
        """In float32."""
        return logits.log_softmax(dim=1, dtype=torch.float32)

    def top_logprobs(self, logprobs: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Return each row's largest values, and their token ids."""
        values, ids = logprobs.topk(count)
        return values, ids


class InvariantKernelTable(KernelTable):
    """Kernels that give a token the same bits in any batch, and under the common layouts."""

    stacks_shared_expert = False  # which expert parallelism cannot, and the bits must not depend on that
    term_dtype = invariant.FIXED_POINT

    def __init__(self) -> None:
        super().__init__()
        self.gated_activation = registry.invariant_gated_activation
        self.sigmoid_gate = registry.invariant_sigmoid_gate
        self.select_experts = registry.invariant_select_experts
        self.apply_sinks = registry.apply_sinks_invariant
        self.delta_net = registry.recurrent_delta_net
        self.router_logits = None
        self.lora = LoraKernels(registry.invariant_lora_shrink, registry.invariant_lora_expand)

    def gemms(self, method: Gemms[Any], columns: range | None, cuts: Iterable[int], device: torch.device) -> Gemms[Any]:
        return InvariantGemms(None if columns is None else invariant.Leaves.of(columns, cuts, device))

    def per_head_linear(self, x: Tensor, weight: Tensor, out: Tensor) -> Tensor:
        _, in_size, out_size = weight.shape
        registry.invariant_per_head_linear(x[..., :in_size], weight, out[..., :out_size])
        out[..., out_size:] = x[..., in_size:]
        return out

    def add_scaled(self, x: Tensor, update: Tensor, factor: float) -> Tensor:
        return x.add_(update.mul_(factor))  # on the CPU, `alpha` rounds a tensor's last elements differently

    def add_gated_mlp(self, out: Tensor, mlp: ScalableMLP, x: Tensor, gate_logits: Tensor) -> Tensor:
        return out.add_(mlp.scaled(x, fixed_order.sigmoid(gate_logits.float())))

    def mean_squares(self, q: Tensor, k: Tensor, share: HeadShare, tp: Group) -> Tensor:
        # One rank gives each head's term and the others give zero, so that the all-reduce rounds nothing.
        terms = q.new_zeros(len(q), 2, share.num_heads, dtype=torch.float32)
        query_heads = share.own.query
        kv_heads = share.own.kv
        terms[:, 0, query_heads.start : query_heads.stop] = fixed_order.fixed_sum(q.float().square()) / share.num_heads
        if share.is_first_kv_holder:
            terms[:, 1, kv_heads.start : kv_heads.stop] = fixed_order.fixed_sum(k.float().square()) / share.num_kv_heads
        terms = tp.all_reduce(terms.flatten(1)).view_as(terms)
        return fixed_order.fixed_sum(terms) / share.head_dim

    def logits_to_filter(self, logits: Tensor) -> Tensor:
        return logits.float().contiguous()  # on a GPU, their type and stride choose the order of top-p's sums

    def log_softmax(self, logits: Tensor) -> Tensor:
        return invariant.log_softmax(logits)

    def top_logprobs(self, logprobs: Tensor, count: int) -> tuple[Tensor, Tensor]:
        ids = invariant.top_ids(logprobs, count)
        return logprobs.gather(1, ids), ids


def kernel_table_for(config: EngineConfig) -> KernelTable:
    return InvariantKernelTable() if config.deterministic else KernelTable()
