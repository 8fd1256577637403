"""A rank's parts of adapters in host memory, from which it fills its slots."""

from collections.abc import Iterable
from functools import cache

import safetensors.torch
import torch
from torch import Tensor

from dist_engine.layers.lora.slots import AdaptedLayer, AdapterSlots, FindMatrices, Matrices
from dist_engine.protocol import Adapter, DropAdapter, KeepAdapter
from dist_engine.step import AdapterOperation, FillSlot

# One slot of each of a layer's buffers, for the layers that an adapter changes.
_Packed = dict[AdaptedLayer, list[Tensor]]


class AdapterCache:
    def __init__(self, slots: AdapterSlots) -> None:
        self._slots = slots
        self._packed: dict[str, _Packed] = {}  # by digest

    def apply(self, operations: Iterable[AdapterOperation]) -> None:
        for operation in operations:
            match operation:
                case KeepAdapter(adapter):
                    self._packed[adapter.digest] = self._pack(adapter)
                case DropAdapter(digest):
                    del self._packed[digest]
                case FillSlot(slot, digest):
                    self._fill(slot, self._packed[digest])

    def _pack(self, adapter: Adapter) -> _Packed:
        packed = {}
        for layer in self._slots.layers:
            if layer.capacities.keys().isdisjoint(adapter.modules):
                continue
            packed[layer] = [
                torch.zeros(buffer.shape[1:], dtype=buffer.dtype, pin_memory=buffer.is_cuda) for buffer in layer.buffers
            ]
            layer.pack(_finder(adapter), *packed[layer])
        return packed

    def _fill(self, slot: int, packed: _Packed) -> None:
        """The copies are in order with the steps, so one that is in flight still reads the slot's last adapter."""
        for layer in self._slots.layers:
            for index, buffer in enumerate(layer.buffers):
                if layer in packed:
                    buffer[slot].copy_(packed[layer][index], non_blocking=True)
                else:
                    buffer[slot].zero_()


def _finder(adapter: Adapter) -> FindMatrices:
    @cache  # a layer can hold many slices of one module
    def find(module: str) -> Matrices | None:
        data = adapter.modules.get(module)
        return Matrices(**safetensors.torch.load(data)) if data else None

    return find
