"""What a model reads and leaves beside its tokens and logits, and its way from one pipeline stage to the next."""

import math
from collections import deque
from typing import Any

import torch
from torch import Tensor

from dist_engine.models.base import FEATURES, Model
from dist_engine.parallel.layout import ceil_div

# The two ranks of a `previous_stage` or `next_stage` group.
_LATER, _EARLIER = 0, 1
_STEPS_IN_FLIGHT = 2


class Activations:
    """The buffers of a forward batch's `received`, `passed_on` and `target_hidden`. They never move, as graphs need."""

    def __init__(self, model: Model, most_tokens: int, device: torch.device) -> None:
        context, self._groups, self._declared = model.context, model.context.groups, model.activations()

        def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
            # With rows to spare, since a tensor travels in equal parts.
            return torch.zeros(most_tokens + context.rank.tp, *shape, dtype=dtype, device=device)

        self.received = {} if context.has_first_layer else {n: allocate(*x[:2]) for n, x in self._declared.items()}
        self.passed_on = {
            name: allocate(each.shape, each.dtype)
            for name, each in self._declared.items()
            if name == FEATURES or not context.has_last_layer
        }
        self.target_hidden = (
            allocate((context.model.hidden_size,), context.weights.dtype) if model.reads_hidden else None
        )
        # A draft head's features travel only from the first layer that gives one.
        first_feature = min(context.model.feature_layers, default=0)
        self._arriving = [name for name in self.received if name != FEATURES or first_feature < context.layers.start]
        sent = {} if context.has_last_layer else self.passed_on
        self._leaving = [name for name in sent if name != FEATURES or first_feature < context.layers.stop]
        self._sending: deque[tuple[Any, Tensor]] = deque()

    def fill_randomly(self) -> None:
        """For start-up's steps, which no other stage takes part in. All ranks get the same numbers."""
        for x in (*self.received.values(), self.target_hidden):
            if x is not None and x.is_floating_point():
                x.normal_(generator=torch.Generator(x.device).manual_seed(0))

    def receive(self, tokens: int) -> None:
        for name in self._arriving:
            parts = self._parts(name, self.received[name], tokens)
            if len(parts) == 1:
                self._groups.previous_stage.receive(parts[0], _EARLIER)
            else:
                self._groups.tp.all_gather(
                    self._groups.previous_stage.receive(torch.empty_like(parts[0]), _EARLIER), parts
                )

    def send(self, tokens: int) -> None:
        """Does not wait for the next stage, unless that is still to take the step before the last."""
        for name in self._leaving:
            parts = self._parts(name, self.passed_on[name], tokens)
            own = parts[self._groups.tp.rank % len(parts)].clone()
            self._sending.append((self._groups.next_stage.send(own, _LATER), own))
        while len(self._sending) > _STEPS_IN_FLIGHT * len(self._leaving):
            self._sending.popleft()[0].wait()

    def most_bytes_in_flight(self, tokens: int) -> int:
        """What the copies that `send` makes can take at once."""
        step = sum(self._parts(name, self.passed_on[name], tokens)[0].nbytes for name in self._leaving)
        return (_STEPS_IN_FLIGHT + 1) * step

    def _parts(self, name: str, buffer: Tensor, tokens: int) -> Tensor:
        """[parts, numbers]. What all TP ranks hold crosses the link between hosts only once, a part from each."""
        count = self._groups.tp.size if self._declared[name].replicated else 1
        size = ceil_div(tokens * math.prod(buffer.shape[1:]), count)
        return buffer.view(-1)[: count * size].view(count, size)
