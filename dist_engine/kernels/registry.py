"""Every kernel that the layers and the sampler call, beside its reference implementation.

Attention's kernels are not here: they are backends, which the checker proves.
"""

import pkgutil
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, ParamSpec, TypeVar

from torch import Tensor

from dist_engine.kernels import (
    activation,
    compressed,
    copying,
    delta_net,
    experts,
    fp8,
    gated_streams,
    gemm,
    indexer,
    invariant,
    lora,
    mamba2,
    ngrams,
    norm,
    pools,
    rescoring,
    rotary,
    sampling,
    sinks,
    states,
    streams,
    zeroing,
)
from dist_engine.kernels import kda as kda_reference
from dist_engine.kernels.choices import KernelCall, rank_choices
from dist_engine.kernels.packed import PackedTensor

P = ParamSpec("P")
R = TypeVar("R")


@dataclass
class Kernel(Generic[P, R]):
    """Runs the implementation for the device of its first argument. One that is named and missing raises."""

    reference: Callable[P, R]
    # As module:function, since Triton is imported only where it runs.
    triton: str
    cpu: str | None = None
    is_proven: bool = False  # whether start-up repeats its calls against the reference
    fallback: "Kernel[P, R] | None" = None  # serves if this one fails its trial. With none, the reference does.

    @cached_property
    def on_gpu(self) -> Callable[P, R]:
        return pkgutil.resolve_name(f"dist_engine.kernels.triton.{self.triton}")

    @cached_property
    def on_cpu(self) -> Callable[P, R]:
        return pkgutil.resolve_name(f"dist_engine.kernels.cpu.{self.cpu}") if self.cpu else self.reference

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        first: Any = args[0]
        recording = rank_choices().recording if self.is_proven else None
        if recording:
            recording.calls.setdefault((self.triton, *map(_variant, args)), KernelCall(self, args))
        implementation = self.on_gpu if first.is_cuda else self.on_cpu
        return implementation(*args, **kwargs)


def _variant(argument: Any) -> Hashable:
    """Return what can choose another kernel for an argument, apart from its count of tokens."""
    if isinstance(argument, norm.AddNorm):
        return argument.update is None
    if isinstance(argument, Tensor):
        return argument.shape[1:]
    if isinstance(argument, fp8.Fp8Tensor):
        return argument.shape, argument.block_rows, argument.group
    if isinstance(argument, PackedTensor):
        return argument.shape, argument.kind, argument.group
    return argument if isinstance(argument, str | int) else None


rms_norm = Kernel(norm.rms_norm, triton="norm:rms_norm")
add_rms_norm = Kernel(norm.add_rms_norm, triton="norm:add_rms_norm")
add_normalized = Kernel(norm.add_normalized, triton="norm:add_normalized")
sum_squares = Kernel(norm.sum_squares, triton="norm:sum_squares")
gated_activation = Kernel(activation.gated_activation, triton="activation:gated_activation")
sigmoid_gate = Kernel(activation.sigmoid_gate, triton="activation:sigmoid_gate")
connect_streams = Kernel(streams.connect_streams, triton="streams:connect_streams")
write_streams = Kernel(streams.write_streams, triton="streams:write_streams")
read_gated_streams = Kernel(gated_streams.read_gated_streams, triton="gated_streams:read_gated_streams")

look_up_ngrams = Kernel(ngrams.look_up_ngrams, triton="ngrams:look_up_ngrams")
gate_ngrams = Kernel(ngrams.gate_ngrams, triton="ngrams:gate_ngrams")
add_dilated_conv = Kernel(ngrams.add_dilated_conv, triton="ngrams:add_dilated_conv")

linear = Kernel(gemm.linear, triton="gemm.unquantized:linear", cpu="gemm:linear")
norm_linear = Kernel(gemm.norm_linear, triton="gemm.unquantized:norm_linear", cpu="gemm:norm_linear")
per_head_linear = Kernel(gemm.per_head_linear, triton="gemm.per_head_gemm:per_head_linear")
round_to_fp8 = Kernel(fp8.round_to_fp8, triton="gemm.quantize:round_to_fp8")
fp8_add_norm = Kernel(gemm.add_norm, triton="gemm.fp8:add_norm")
fp8_linear = Kernel(gemm.linear, triton="gemm.fp8:linear", is_proven=True)
fp8_norm_linear = Kernel(gemm.norm_linear, triton="gemm.fp8:norm_linear", is_proven=True)
fp8_mlp = Kernel(gemm.mlp, triton="gemm.fp8:mlp", is_proven=True)
fp8_norm_mlp = Kernel(gemm.norm_mlp, triton="gemm.fp8:norm_mlp", is_proven=True)
packed_linear = Kernel(gemm.linear, triton="gemm.weight_only:linear")
packed_norm_linear = Kernel(gemm.norm_linear, triton="gemm.weight_only:norm_linear")
rescore_best = Kernel(rescoring.rescore_best, triton="sampling.rescoring:rescore_best")

router_logits = Kernel(experts.router_logits, triton="experts.fused:router_logits")
select_experts = Kernel(experts.select_experts, triton="experts.routing:select_experts")
fused_experts = Kernel(
    experts.fused_experts, triton="experts.fused:fused_experts", cpu="gemm:fused_experts", is_proven=True
)

lora_shrink = Kernel(lora.shrink, triton="gemm.lora_shrink:shrink")
lora_expand = Kernel(lora.expand, triton="gemm.lora_expand:expand")
expert_gate_up = Kernel(lora.expert_gate_up, triton="gemm.invariant:expert_gate_up")
expert_down = Kernel(lora.expert_down, triton="gemm.invariant:expert_down")

# For --deterministic. The norms, and on a GPU the kernels that have no GEMM, are batch-invariant as they are.
invariant_linear = Kernel(invariant.linear, triton="gemm.invariant:linear")
invariant_row_parallel_linear = Kernel(invariant.row_parallel_linear, triton="gemm.invariant:row_parallel_linear")
invariant_per_head_linear = Kernel(invariant.per_head_linear, triton="gemm.invariant:per_head_linear")
invariant_experts = Kernel(invariant.fused_experts, triton="gemm.invariant:fused_experts")
invariant_select_experts = Kernel(invariant.select_experts, triton="experts.routing:select_experts")
invariant_gated_activation = Kernel(invariant.gated_activation, triton="activation:gated_activation")
invariant_sigmoid_gate = Kernel(invariant.sigmoid_gate, triton="activation:sigmoid_gate")
invariant_lora_shrink = Kernel(lora.invariant_shrink, triton="gemm.lora_shrink:invariant_shrink")
invariant_lora_expand = Kernel(lora.invariant_expand, triton="gemm.lora_expand:invariant_expand")
add_fixed_point = Kernel(invariant.add_fixed_point, triton="gemm.invariant:add_fixed_point")

rotate_and_cache = Kernel(rotary.rotate_and_cache, triton="rotary:rotate_and_cache", cpu="rotary:rotate_and_cache")
zero_pieces = Kernel(zeroing.zero_pieces, triton="zeroing:zero_pieces")
copy_rows = Kernel(copying.copy_rows, triton="copying:copy_rows")
gated_delta_net = Kernel(delta_net.gated_delta_net, triton="recurrences.delta_net:gated_delta_net")
recurrent_delta_net = Kernel(
    delta_net.recurrent_delta_net, triton="recurrences.delta_net_recurrent:recurrent_delta_net"
)
mamba2_scan = Kernel(mamba2.scan, triton="recurrences.mamba2:scan")
kda = Kernel(kda_reference.kda, triton="recurrences.kda:kda")
chunked_kda = Kernel(kda_reference.kda, triton="recurrences.kda:chunked_kda", fallback=kda)
reject_drafts = Kernel(states.reject_drafts, triton="recurrences.delta_net_drafts:reject_drafts")
apply_sinks = Kernel(sinks.apply_sinks, triton="attention.sinks:apply_sinks")
apply_sinks_invariant = Kernel(sinks.apply_sinks_invariant, triton="attention.sinks:apply_sinks")

index_scores = Kernel(indexer.index_scores, triton="attention.indexer:index_scores")
keep_top_k = Kernel(indexer.keep_top_k, triton="attention.indexer:keep_top_k")
find_slots = Kernel(indexer.find_slots, triton="attention.indexer:find_slots")
cache_mean_pools = Kernel(pools.cache_mean_pools, triton="attention.pools:cache_mean_pools")
expand_pools = Kernel(pools.expand_pools, triton="attention.pools:expand_pools")

rotate_and_store = Kernel(compressed.rotate_and_store, triton="attention.compressed:rotate_and_store")
pool_entries = Kernel(compressed.pool_entries, triton="attention.compressed:pool_entries")
list_slots = Kernel(compressed.list_slots, triton="attention.compressed:list_slots")
finish_heads = Kernel(compressed.finish_heads, triton="attention.compressed:finish_heads")

count_tokens = Kernel(sampling.count_tokens, triton="sampling.penalties:count_tokens")
find_thresholds = Kernel(sampling.find_thresholds, triton="sampling.thresholds:find_thresholds")
find_winners = Kernel(sampling.find_winners, triton="sampling.gumbel:find_winners")
pick_tokens = Kernel(sampling.pick_tokens, triton="sampling.gumbel:pick_tokens")
