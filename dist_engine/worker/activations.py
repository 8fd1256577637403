"""The activations that enter and leave a rank's model: between pipeline stages, and to a draft head."""

import math
from collections import deque
from typing import Any

import torch
from torch import Tensor

from dist_engine.models.base import FEATURES, Model
from dist_engine.parallel.layout import ceil_div

# The two ranks of a `previous_stage` or `next_stage` group.
_LATER = 0
_EARLIER = 1
_STEPS_IN_FLIGHT = 2


class Activations:
    """The buffers of a forward batch's `received`, `passed_on` and `target_hidden`, and their sending.

    The buffers never move, as CUDA graphs need.
    """

    def __init__(self, model: Model, max_tokens: int, device: torch.device) -> None:
        context = model.context
        self._groups = context.groups
        self._declared = model.activations()

        def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
            # With rows to spare, since a tensor travels in equal parts.
            return torch.zeros(max_tokens + context.rank.tp, *shape, dtype=dtype, device=device)

        self.received: dict[str, Tensor] = {}
        self.passed_on: dict[str, Tensor] = {}
        for name, activation in self._declared.items():
            if not context.has_first_layer:
                self.received[name] = allocate(activation.shape, activation.dtype)
            if not context.has_last_layer or name == FEATURES:  # the last stage passes those to its draft head
                self.passed_on[name] = allocate(activation.shape, activation.dtype)
        self.target_hidden: Tensor | None = None
        if model.reads_hidden:
            self.target_hidden = allocate((context.model.residual_size,), context.weights.dtype)

        def crossing(boundary: int) -> list[str]:
            """What crosses the boundary before a layer. The features do only if an earlier layer has given one."""
            has_features = any(layer < boundary for layer in context.model.feature_layers)
            return [name for name in self._declared if name != FEATURES or has_features]

        self._arriving = [] if context.has_first_layer else crossing(context.layers.start)
        self._leaving = [] if context.has_last_layer else crossing(context.layers.stop)
        self._sending: deque[tuple[Any, Tensor]] = deque()  # each send's handle, and the tensor that it reads

    def fill_randomly(self) -> None:
        """Fill the inputs for start-up's steps, which no other stage takes part in. All ranks get the same numbers."""
        for buffer in (*self.received.values(), self.target_hidden):
            if buffer is not None and buffer.is_floating_point():
                buffer.normal_(generator=torch.Generator(buffer.device).manual_seed(0))

    def receive(self, tokens: int) -> None:
        """Fill `received` from the stage before."""
        for name in self._arriving:
            parts = self._parts(name, self.received[name], tokens)
            if len(parts) == 1:
                self._groups.previous_stage.receive(parts[0], _EARLIER)
            else:
                part = self._groups.previous_stage.receive(torch.empty_like(parts[0]), _EARLIER)
                self._groups.tp.all_gather(part, parts)

    def send(self, tokens: int) -> None:
        """Send a copy of `passed_on` to the next stage. It waits only if that stage is more than two steps behind."""
        for name in self._leaving:
            parts = self._parts(name, self.passed_on[name], tokens)
            part = parts[self._groups.tp.rank % len(parts)].clone()
            handle = self._groups.next_stage.send(part, _LATER)
            self._sending.append((handle, part))
        while len(self._sending) > _STEPS_IN_FLIGHT * len(self._leaving):
            handle, _ = self._sending.popleft()
            handle.wait()

    def most_bytes_in_flight(self, tokens: int) -> int:
        """What the copies that `send` makes can take at once."""
        step_bytes = sum(self._parts(name, self.passed_on[name], tokens)[0].nbytes for name in self._leaving)
        return (_STEPS_IN_FLIGHT + 1) * step_bytes

    def _parts(self, name: str, buffer: Tensor, tokens: int) -> Tensor:
        """A buffer's first tokens as [parts, numbers].

        What all TP ranks hold has a part for each, so that it crosses the link between hosts only once.
        """
        count = self._groups.tp.size if self._declared[name].replicated else 1
        size = ceil_div(tokens * math.prod(buffer.shape[1:]), count)
        return buffer.view(-1)[: count * size].view(count, size)
