"""The router, which chooses each token's experts and their weights."""

import torch
from torch import Tensor

from dist_engine.config.model import MoESpec
from dist_engine.layers.context import BuildContext
from dist_engine.layers.forward_batch import ForwardBatch
from dist_engine.layers.linear import Linear
from dist_engine.layers.quantization import UNQUANTIZED
from dist_engine.layers.residual import Input
from dist_engine.layers.source import Slice


class Router:
    """Whole on every rank, and never quantized."""

    def __init__(
        self,
        context: BuildContext,
        name: str,
        spec: MoESpec,
        *,
        in_float32: bool = False,
        bias: bool = False,
        expert_scales: Tensor | None = None,
        shared: bool = False,
        shared_gate: str | None = None,
    ) -> None:
        """With `expert_scales` [experts], each chosen expert's weight is multiplied by its own.

        With `shared`, every token also takes the expert after the last. Its weight is 1, or the sigmoid of the layer
        named `shared_gate`, which becomes one more row of the router.
        """
        weights = context.weights
        hidden = context.model.hidden_size
        rows = [Slice(f"{name}.weight", (spec.count, hidden))]
        if shared_gate:
            rows.append(Slice(f"{shared_gate}.weight", (1, hidden)))
        router_logits = None if context.adapts(*rows) else context.kernels.router_logits
        # Products of 16-bit numbers are exact in float32, so only weights that were saved wider need to stay so.
        stored = weights.source.find(rows[0].name) if weights.source else None
        is_saved_wider = stored is not None and stored.dtype == "F32"
        self._dtype = torch.float32 if in_float32 and (is_saved_wider or not router_logits) else weights.dtype
        biases = weights.vector(f"{name}.bias", spec.count, self._dtype) if bias else None
        gemms = context.adapted(context.gemms(UNQUANTIZED), rows, self._dtype)
        self._linear = Linear(gemms, weights.tensor(*rows, dtype=self._dtype), biases)
        self._fused_logits = router_logits if self._dtype.itemsize == 2 and not bias else None
        self._select = context.kernels.select_experts
        self._spec = spec
        self._expert_scales = expert_scales
        self._shared = shared
        self._choice_bias = None
        self._experts_of_tokens = None
        if spec.by_token_id:
            table = Slice(f"{name}.tid2eid", (context.model.vocab_size, spec.active), num_ids=spec.count)
            self._experts_of_tokens = weights.tensor(table, dtype=torch.int32)
            weights.elsewhere.add(f"{name}.e_score_correction_bias")
        elif spec.scoring != "softmax":
            self._choice_bias = weights.vector(f"{name}.e_score_correction_bias", spec.count, torch.float32)

    def __call__(self, x: Input, batch: ForwardBatch) -> tuple[Tensor, Tensor]:
        """Return the ids and the weights of each token's experts."""
        listed = None
        if self._experts_of_tokens is not None:
            listed = self._experts_of_tokens.index_select(0, batch.token_ids)
        return self._select(self._logits(x), self._choice_bias, self._spec, self._expert_scales, self._shared, listed)

    def _logits(self, x: Input) -> Tensor:
        if not isinstance(x, Tensor):
            return self._linear(x)
        if self._fused_logits:
            return self._fused_logits(x, self._linear.weight)
        return self._linear(x.to(self._dtype))
