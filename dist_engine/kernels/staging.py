"""Carries a step's small arrays to the device without making the host wait."""

import numpy as np
import torch
from torch import Tensor

# In 4-byte items. Triton compiles a kernel again for a pointer that is not aligned to 16 bytes.
_ALIGNMENT = 4


class Staging:
    """Hands out int32 and float32 device tensors.

    Given an `arena`, it carves them from that. The same calls then give the same addresses, as a CUDA graph needs.
    """

    def __init__(self, device: torch.device, arena: Tensor | None = None) -> None:
        self.device, self._arena, self._used = device, arena, 0

    @property
    def static(self) -> bool:
        return self._arena is not None

    def empty(self, size: int) -> Tensor:
        if self._arena is None:
            return torch.empty(size, dtype=torch.int32, device=self.device)
        start = self._used
        self._used += _aligned(size)
        return self._arena[start : start + size]

    def upload(self, *arrays: np.ndarray) -> list[Tensor]:
        """All in one copy. Integers arrive as int32 and floats as float32."""
        starts = [0]
        for array in arrays:
            starts.append(starts[-1] + _aligned(array.size))
        host = torch.empty(starts[-1], dtype=torch.int32, pin_memory=self.device.type == "cuda")
        ints = host.numpy()
        for start, array in zip(starts, arrays, strict=False):
            (ints.view(np.float32) if array.dtype.kind == "f" else ints)[start : start + array.size] = array.ravel()
        packed = self.empty(starts[-1]).copy_(host, non_blocking=True)
        tensors = []
        for start, array in zip(starts, arrays, strict=False):
            tensor = packed[start : start + array.size]
            tensor = tensor.view(torch.float32) if array.dtype.kind == "f" else tensor
            tensors.append(tensor if array.ndim == 1 else tensor.view(array.shape))
        return tensors


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
