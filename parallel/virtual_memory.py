"""Memory that can be given back and taken again at the same addresses, so that CUDA graphs stay valid.

On a GPU the driver's virtual memory API keeps the addresses reserved while no memory is mapped to them.
"""

import ctypes
import math
import mmap
from abc import ABC, abstractmethod
from ctypes import byref, c_int, c_size_t, c_ubyte, c_uint64, c_ushort, c_void_p

import torch
from torch import Tensor

from dist_engine.parallel.cuda_ipc import call_driver, device_bytes
from dist_engine.parallel.layout import ceil_div

_ALIGNMENT = 512  # as torch's allocator has
# From cuda.h.
_ALLOCATION_PINNED = 1
_LOCATION_DEVICE = 1
_READ_AND_WRITE = 3
_MINIMUM_GRANULARITY = 0


class _Location(ctypes.Structure):
    _fields_ = (("type", c_int), ("id", c_int))


class _AllocationProperties(ctypes.Structure):
    _fields_ = (
        ("type", c_int),
        ("requested_handle_types", c_int),
        ("location", _Location),
        ("win32_metadata", c_void_p),
        ("compression_type", c_ubyte),
        ("rdma_capable", c_ubyte),
        ("usage", c_ushort),
        ("reserved", c_ubyte * 4),
    )


class _Access(ctypes.Structure):
    _fields_ = (("location", _Location), ("flags", c_int))


def _round_up(size: int, unit: int) -> int:
    return ceil_div(size, unit) * unit


class Region(ABC):
    """Some tensors, which are released and restored together. None is ever freed alone."""

    is_released = False

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        return self._allocate(max(size, dtype.itemsize))[:size].view(dtype).view(shape)

    @abstractmethod
    def _allocate(self, size: int) -> Tensor:
        """Return so many bytes of zeros."""

    @abstractmethod
    def release(self) -> None:
        """Give the memory back. No tensor may be touched until `restore`."""

    @abstractmethod
    def restore(self) -> None:
        """Take memory again, full of zeros."""


class HostRegion(Region):
    def __init__(self) -> None:
        self._mappings: list[mmap.mmap] = []

    def _allocate(self, size: int) -> Tensor:
        self._mappings.append(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))
        return torch.frombuffer(self._mappings[-1], dtype=torch.uint8)

    def release(self) -> None:
        for mapping in self._mappings:
            mapping.madvise(mmap.MADV_DONTNEED)
        self.is_released = True

    def restore(self) -> None:
        self.is_released = False  # the system gives a page of zeros at each first touch


class DeviceRegion(Region):
    """Tensors lie one after the other in a reserved range, whose start is mapped as far as they reach."""

    def __init__(self, device: torch.device, max_bytes: int) -> None:
        self._device = device
        location = _Location(_LOCATION_DEVICE, device.index)
        self._properties = _AllocationProperties(type=_ALLOCATION_PINNED, location=location)
        self._access = _Access(location, _READ_AND_WRITE)
        granularity = c_size_t()
        call_driver("cuMemGetAllocationGranularity", byref(granularity), byref(self._properties), _MINIMUM_GRANULARITY)
        self._granularity = granularity.value
        self._reserved_bytes = _round_up(max_bytes, self._granularity)
        start = c_uint64()
        anywhere = c_uint64(0)
        size = c_size_t(self._reserved_bytes)
        call_driver("cuMemAddressReserve", byref(start), size, c_size_t(0), anywhere, c_uint64(0))
        self._start = start.value
        self._used_bytes = 0
        self._mappings: list[range] = []  # of addresses

    @property
    def num_bytes(self) -> int:
        return _round_up(self._used_bytes, self._granularity)

    def contents(self) -> Tensor:
        """Return the bytes of all tensors."""
        return device_bytes(self._start, self._used_bytes, self._device)

    def _allocate(self, size: int) -> Tensor:
        offset = self._used_bytes
        mapped_bytes = self.num_bytes
        self._used_bytes += _round_up(size, _ALIGNMENT)
        if self.num_bytes > self._reserved_bytes:
            raise torch.OutOfMemoryError(f"{self.num_bytes} bytes are more than the device has.")
        if self.num_bytes > mapped_bytes:
            self._map(range(self._start + mapped_bytes, self._start + self.num_bytes))
        return device_bytes(self._start + offset, size, self._device)

    def _map(self, addresses: range) -> None:
        start = c_uint64(addresses.start)
        size = c_size_t(len(addresses))
        handle = c_uint64()
        call_driver("cuMemCreate", byref(handle), size, byref(self._properties), c_uint64(0))
        try:
            call_driver("cuMemMap", start, size, c_size_t(0), handle, c_uint64(0))
        finally:
            call_driver("cuMemRelease", handle)  # the memory lasts for as long as it is mapped
        self._mappings.append(addresses)
        call_driver("cuMemSetAccess", start, size, byref(self._access), c_size_t(1))
        call_driver("cuMemsetD8_v2", start, c_ubyte(0), size)
        call_driver("cuCtxSynchronize")

    def release(self) -> None:
        call_driver("cuCtxSynchronize")
        while self._mappings:
            addresses = self._mappings.pop()
            call_driver("cuMemUnmap", c_uint64(addresses.start), c_size_t(len(addresses)))
        self.is_released = True

    def restore(self) -> None:
        if self.is_released and self.num_bytes:
            self._map(range(self._start, self._start + self.num_bytes))
        self.is_released = False
