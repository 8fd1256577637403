"""Carries a step's small arrays to the device without making the host wait."""

import math
from collections.abc import Hashable

import numpy as np
import torch
from torch import Tensor

# In 4-byte items. Triton compiles a kernel again for a pointer that is not aligned to 16 bytes.
_ALIGNMENT = 4
# Up to 64 KiB, CUDA puts the data in the command itself, so the source needs no pinning and is free at once.
_MAX_INLINE_ITEMS = 16384


class _Int64Array(np.ndarray):
    """Integers that `upload` sends as int64."""


def as_int64(array: np.ndarray) -> np.ndarray:
    """Mark an array to arrive as int64, as offsets must whose table can have 2**31 entries or more."""
    return array.view(_Int64Array)


class _PackedArrays:
    """Several arrays in one piece of device memory, which one copy fills from a mirror on the host.

    Each starts at a multiple of 16 bytes:

        | array 0 | padding | array 1 | padding | ...
    """

    def __init__(self, packed: Tensor, arrays: tuple[np.ndarray, ...]) -> None:
        self._packed = packed
        mirror = np.empty(len(packed), dtype=np.int32)
        self._mirror = torch.from_numpy(mirror)
        self._needs_pinning = len(packed) > _MAX_INLINE_ITEMS and packed.is_cuda
        self._fields: list[np.ndarray] = []
        self._tensors: list[Tensor] = []
        start = 0
        for array in arrays:
            items = slice(start, start + _count_items(array))
            field = mirror[items]
            tensor = packed[items]
            if array.dtype.kind == "f":
                field = field.view(np.float32)
                tensor = tensor.view(torch.float32)
            elif isinstance(array, _Int64Array):
                field = field.view(np.int64)
                tensor = tensor.view(torch.int64)
            self._fields.append(field.reshape(array.shape))
            self._tensors.append(tensor if array.ndim == 1 else tensor.view(array.shape))
            start = _aligned(items.stop)

    def send(self, arrays: tuple[np.ndarray, ...]) -> list[Tensor]:
        """Start copying arrays of the same shapes to the device, and return their tensors."""
        for field, array in zip(self._fields, arrays, strict=True):
            if field.size == 0:
                continue
            field[...] = array
            is_narrowed = array.itemsize > field.itemsize and array.dtype.kind != "f"
            if is_narrowed and np.count_nonzero(field != array):
                raise OverflowError(f"Values from {array.min()} to {array.max()} do not fit in 32 bits.")
        self._packed.copy_(self._mirror.pin_memory() if self._needs_pinning else self._mirror, non_blocking=True)
        return self._tensors


def upload(device: torch.device, *arrays: np.ndarray) -> list[Tensor]:
    """Return new tensors, filled in one copy.

    Floats arrive as float32. Integers arrive as int32 unless marked by `as_int64`, and raise if they do not fit.
    """
    memory = torch.empty(_packed_size(arrays), dtype=torch.int32, device=device)
    return _PackedArrays(memory, arrays).send(arrays)


class Buffers:
    """Named device tensors. If `persistent`, a name always has the same address, as a CUDA graph needs.

    A name's memory is allocated at its first use, which must therefore be its largest.
    """

    def __init__(self, device: torch.device, persistent: bool = False) -> None:
        self.device = device
        self.persistent = persistent
        self._memory: dict[Hashable, Tensor] = {}
        # Making a tensor's views takes longer than sending it.
        self._views: dict[Hashable, Tensor] = {}
        self._packed: dict[Hashable, _PackedArrays] = {}
        self._last_sent: dict[Hashable, tuple[list[int], Tensor]] = {}  # by `upload_if_changed`

    def empty(self, name: Hashable, *shape: int) -> Tensor:
        """Return an int32 tensor, whose values are not set."""
        if not self.persistent:
            return torch.empty(shape, dtype=torch.int32, device=self.device)
        view = self._views.get((name, shape))
        if view is None:
            size = math.prod(shape)
            if name not in self._memory:
                self._memory[name] = torch.zeros(size, dtype=torch.int32, device=self.device)
            view = self._memory[name][:size].view(shape)
            self._views[name, shape] = view
        return view

    def upload(self, name: Hashable, *arrays: np.ndarray) -> list[Tensor]:
        """As the function `upload`, into the memory of this name."""
        if not self.persistent:
            return upload(self.device, *arrays)
        key = (name, *[array.shape for array in arrays])
        packed = self._packed.get(key)
        if packed is None:
            packed = _PackedArrays(self.empty(name, _packed_size(arrays)), arrays)
            self._packed[key] = packed
        return packed.send(arrays)

    def upload_if_changed(self, name: Hashable, integers: np.ndarray) -> Tensor:
        """As `upload`, for a vector that many steps have in common. Nothing else may write to this name's memory."""
        values = integers.tolist()
        last = self._last_sent.get(name)
        if last is not None and last[0] == values:
            return last[1]
        (tensor,) = self.upload(name, integers)
        if self.persistent:
            self._last_sent[name] = (values, tensor)
        return tensor


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _count_items(array: np.ndarray) -> int:
    """Return the 4-byte items that an array takes on the device."""
    return 2 * array.size if isinstance(array, _Int64Array) else array.size


def _packed_size(arrays: tuple[np.ndarray, ...]) -> int:
    return sum(_aligned(_count_items(array)) for array in arrays)
