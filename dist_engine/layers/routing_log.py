"""The experts that a step's tokens were routed to, for --enable-return-routed-experts."""

import re

import torch
from torch import Tensor

from dist_engine.config.engine import EngineConfig
from dist_engine.layers.forward_batch import LARGEST_GRAPH

_LAYER_INDEX = re.compile(r"\.layers\.(\d+)\.")


class RoutingLog:
    """One buffer that each forward pass overwrites, so that CUDA graphs write it too."""

    def __init__(self, config: EngineConfig, device: torch.device) -> None:
        routing = config.model.routing
        max_tokens = max(config.max_num_batched_tokens, LARGEST_GRAPH)
        # [tokens, layers, top k]. A layer without experts keeps its zeros.
        self._ids = torch.zeros(max_tokens, *routing.shape, dtype=getattr(torch, routing.dtype), device=device)

    def of_layer(self, name: str, top_k: int) -> Tensor:
        """Return the [tokens, top k] that the experts of this name write."""
        found = _LAYER_INDEX.search(name)
        assert found is not None
        return self._ids[:, int(found[1]), :top_k]

    def to_host(self, num_tokens: int) -> Tensor:
        """Start to copy the last forward pass's entries."""
        return self._ids[:num_tokens].to("cpu", non_blocking=True, copy=True)
