"""Carries a step's small arrays to the device without making the host wait."""

from collections.abc import Hashable
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

# In 4-byte items. Triton compiles a kernel again for a pointer that is not aligned to 16 bytes.
_ALIGNMENT = 4
# Up to 64 KiB, CUDA puts the data in the command itself, so the source needs no pinning and is free at once.
_INLINE_ITEMS = 16384


class _Parcel:
    """Several arrays' places in one piece of device memory, and in its mirror on the host."""

    def __init__(self, packed: Tensor, arrays: tuple[np.ndarray, ...]) -> None:
        self.size, self._packed, mirror = len(packed), packed, np.empty(len(packed), dtype=np.int32)
        self._mirror, self._fields, self._tensors = torch.from_numpy(mirror), list[np.ndarray](), list[Tensor]()
        for start, array in zip(accumulate((_aligned(x.size) for x in arrays), initial=0), arrays, strict=False):
            field, tensor = mirror[start : start + array.size], packed[start : start + array.size]
            if array.dtype.kind == "f":
                field, tensor = field.view(np.float32), tensor.view(torch.float32)
            self._fields.append(field.reshape(array.shape))
            self._tensors.append(tensor if array.ndim == 1 else tensor.view(array.shape))

    def send(self, arrays: tuple[np.ndarray, ...]) -> list[Tensor]:
        for field, array in zip(self._fields, arrays, strict=True):
            field[...] = array
        large = self.size > _INLINE_ITEMS and self._packed.is_cuda
        self._packed.copy_(self._mirror.pin_memory() if large else self._mirror, non_blocking=True)
        return self._tensors


class Arena:
    """Memory in which the same uploads get the same addresses, as a CUDA graph needs."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.memory = torch.zeros(size, dtype=torch.int32, device=device)
        # Making a tensor's views takes longer than sending it.
        self.parcels: dict[Hashable, _Parcel] = {}


class Staging:
    """Hands out int32 and float32 device tensors: new ones, or parts of an `arena`, from its start on."""

    def __init__(self, device: torch.device, arena: Arena | None = None) -> None:
        self.device, self._arena, self._used = device, arena, 0

    @property
    def static(self) -> bool:
        return self._arena is not None

    def empty(self, size: int) -> Tensor:
        if self._arena is None:
            return torch.empty(size, dtype=torch.int32, device=self.device)
        start = self._used
        self._used += _aligned(size)
        return self._arena.memory[start : start + size]

    def upload(self, *arrays: np.ndarray) -> list[Tensor]:
        """All in one copy. Integers arrive as int32 and floats as float32."""
        parcels = self._arena.parcels if self._arena else {}
        key = (self._used, *[(array.shape, array.dtype.kind) for array in arrays])
        if parcel := parcels.get(key):
            self._used += parcel.size
        else:
            parcel = parcels[key] = _Parcel(self.empty(sum(_aligned(array.size) for array in arrays)), arrays)
        return parcel.send(arrays)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
