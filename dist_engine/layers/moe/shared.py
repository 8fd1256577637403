"""Routed experts beside a shared one, which every token takes."""

from torch import Tensor

from dist_engine.config.model import MoESpec
from dist_engine.layers.context import BuildContext
from dist_engine.layers.forward_batch import ForwardBatch
from dist_engine.layers.linear import UnquantizedLinear
from dist_engine.layers.mlp import GatedMLP
from dist_engine.layers.moe.experts import ExpertSlices, FusedMoE
from dist_engine.layers.moe.router import Router
from dist_engine.layers.residual import Normalized, as_tensor


class SharedExpertMoE:
    """Where the shared expert is stored like the routed ones it runs as one of them, and so costs no launch."""

    def __init__(
        self,
        context: BuildContext,
        name: str,
        spec: MoESpec,
        *,
        shared: str,
        shared_gate: str | None = None,
        router_in_float32: bool = False,
    ) -> None:
        """`shared` names the shared expert, and `shared_gate` a layer whose sigmoid scales it."""
        is_stacked = _stacks_with_routed(context, f"{name}.experts", shared, spec)
        router = Router(
            context,
            f"{name}.gate",
            spec,
            in_float32=router_in_float32,
            shared=is_stacked,
            shared_gate=shared_gate if is_stacked else None,
        )
        self.experts = FusedMoE(context, f"{name}.experts", spec, router, shared_expert=shared if is_stacked else None)
        self.shared_expert = None
        self.shared_gate = None
        if spec.shared_width and not is_stacked:
            self.shared_expert = GatedMLP(context, shared, spec.shared_width)
            if shared_gate:
                self.shared_gate = UnquantizedLinear(context, shared_gate, context.model.hidden_size, 1)
        self._kernels = context.kernels

    def __call__(self, normalized: Normalized | Tensor, batch: ForwardBatch) -> Tensor:
        inputs = normalized if isinstance(normalized, Tensor) else self.experts.normalize(normalized)
        routed = self.experts(inputs, batch)
        if self.shared_expert is None:
            return routed
        x = as_tensor(inputs)
        if self.shared_gate is None:
            return routed.add_(self.shared_expert(x))
        return self._kernels.add_gated_mlp(routed, self.shared_expert, x, self.shared_gate(x))


def _stacks_with_routed(context: BuildContext, routed: str, shared: str, spec: MoESpec) -> bool:
    """Whether this rank holds the same columns of the shared expert as of the others, and in the same format."""
    if context.config.settings.enable_expert_parallel or not context.kernels.stacks_shared_expert:
        return False
    if context.lora and context.lora.config.targets_mlps:  # the shared expert's adapters are a plain MLP's
        return False
    if spec.shared_width != spec.width or context.model.mlp_bias:
        return False
    sizes = (context, spec.width, context.own_width(spec.width))
    routed_slices = ExpertSlices.of([f"{routed}.{expert}" for expert in range(spec.count)], *sizes)
    shared_slices = ExpertSlices.of([shared], *sizes)
    method_for = context.weights.method_for
    return all(
        method_for(first) is method_for(second) for first, second in zip(routed_slices, shared_slices, strict=True)
    )
