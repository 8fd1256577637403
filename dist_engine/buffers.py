"""Carries a step's small arrays to the device without making the host wait."""

import math
from collections.abc import Hashable

import numpy as np
import torch
from torch import Tensor

# In 4-byte items. Triton compiles a kernel again for a pointer that is not aligned to 16 bytes.
_ALIGNMENT = 4
# Up to 64 KiB, CUDA puts the data in the command itself, so the source needs no pinning and is free at once.
_INLINE_ITEMS = 16384


class _Wide(np.ndarray):
    """Integers that `upload` sends as int64."""


def as_int64(array: np.ndarray) -> np.ndarray:
    """Mark an array to arrive as int64, as offsets must whose table can have 2**31 entries or more."""
    return array.view(_Wide)


class _Packed:
    """Several arrays' places in one piece of device memory, and in its mirror on the host."""

    def __init__(self, packed: Tensor, arrays: tuple[np.ndarray, ...]) -> None:
        self._packed = packed
        mirror = np.empty(len(packed), dtype=np.int32)
        self._mirror = torch.from_numpy(mirror)
        self._pins = len(packed) > _INLINE_ITEMS and packed.is_cuda
        self._fields: list[np.ndarray] = []
        self._tensors: list[Tensor] = []
        start = 0
        for array in arrays:
            place = slice(start, start + _count_items(array))
            field = mirror[place]
            tensor = packed[place]
            if array.dtype.kind == "f":
                field = field.view(np.float32)
                tensor = tensor.view(torch.float32)
            elif isinstance(array, _Wide):
                field = field.view(np.int64)
                tensor = tensor.view(torch.int64)
            self._fields.append(field.reshape(array.shape))
            self._tensors.append(tensor if array.ndim == 1 else tensor.view(array.shape))
            start = _aligned(place.stop)

    def send(self, arrays: tuple[np.ndarray, ...]) -> list[Tensor]:
        for field, array in zip(self._fields, arrays, strict=True):
            field[...] = array
            is_narrowed = array.dtype.kind != "f" and array.itemsize > field.itemsize
            if is_narrowed and np.count_nonzero(field != array):
                raise OverflowError(f"Values from {array.min()} to {array.max()} do not fit in 32 bits.")
        self._packed.copy_(self._mirror.pin_memory() if self._pins else self._mirror, non_blocking=True)
        return self._tensors


def upload(device: torch.device, *arrays: np.ndarray) -> list[Tensor]:
    """Return new tensors, filled in one copy.

    Floats arrive as float32. Integers arrive as int32 unless marked by `as_int64`, and raise if they do not fit.
    """
    return _Packed(torch.empty(_packed_size(arrays), dtype=torch.int32, device=device), arrays).send(arrays)


class Buffers:
    """Named device tensors. If `persistent`, a name always has the same address, as a CUDA graph needs.

    A name's memory is allocated at its first use, which must therefore be its largest.
    """

    def __init__(self, device: torch.device, persistent: bool = False) -> None:
        self.device, self.persistent = device, persistent
        self._memory: dict[Hashable, Tensor] = {}
        # Making a tensor's views takes longer than sending it.
        self._views: dict[Hashable, Tensor] = {}
        self._packed: dict[Hashable, _Packed] = {}

    def empty(self, name: Hashable, *shape: int) -> Tensor:
        """An int32 tensor."""
        if not self.persistent:
            return torch.empty(shape, dtype=torch.int32, device=self.device)
        if (view := self._views.get((name, shape))) is None:
            if name not in self._memory:
                self._memory[name] = torch.zeros(math.prod(shape), dtype=torch.int32, device=self.device)
            view = self._views[name, shape] = self._memory[name][: math.prod(shape)].view(shape)
        return view

    def upload(self, name: Hashable, *arrays: np.ndarray) -> list[Tensor]:
        """As the function `upload`."""
        if not self.persistent:
            return upload(self.device, *arrays)
        key = (name, *[array.shape for array in arrays])
        if (packed := self._packed.get(key)) is None:
            packed = self._packed[key] = _Packed(self.empty(name, _packed_size(arrays)), arrays)
        return packed.send(arrays)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _count_items(array: np.ndarray) -> int:
    """Return the 4-byte items that an array takes on the device."""
    return 2 * array.size if isinstance(array, _Wide) else array.size


def _packed_size(arrays: tuple[np.ndarray, ...]) -> int:
    return sum(_aligned(_count_items(array)) for array in arrays)
