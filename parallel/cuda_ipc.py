"""GPU memory that other processes on this host can map, through the driver's API.

torch's own sharing opens a handle on its owner's GPU, which costs a context there and gives this GPU no access.
"""

import ctypes
from ctypes import byref, c_char_p, c_size_t, c_ubyte, c_uint, c_uint64
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

LIBRARY = "libcuda.so.1"
_LAZY_ENABLE_PEER_ACCESS = 1


class DriverError(RuntimeError):
    pass


class _Handle(ctypes.Structure):
    _fields_ = (("reserved", c_ubyte * 64),)


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL(LIBRARY)


def call_driver(function: str, *arguments: Any) -> None:
    """Call the driver, in the current context, which torch has made."""
    status = getattr(_driver(), function)(*arguments)
    if status != 0:
        text = c_char_p()
        _driver().cuGetErrorString(status, byref(text))
        cause = text.value.decode() if text.value else f"CUDA error {status}"
        raise DriverError(f"{function.removesuffix('_v2')} failed: {cause}")


class SharedBuffer:
    """One of this process's buffers, and its mappings of the others'. They last until released, or until it ends."""

    def __init__(self) -> None:
        self._address = c_uint64()
        self._mapped: list[c_uint64] = []

    @property
    def address(self) -> int:
        return self._address.value

    def allocate(self, nbytes: int) -> bytes:
        """Allocate this process's buffer, full of zeros. Returns the handle by which others map it."""
        handle = _Handle()
        call_driver("cuMemAlloc_v2", byref(self._address), c_size_t(nbytes))
        call_driver("cuMemsetD8_v2", self._address, c_ubyte(0), c_size_t(nbytes))
        call_driver("cuCtxSynchronize")
        call_driver("cuIpcGetMemHandle", byref(handle), self._address)
        return bytes(handle)

    def map(self, handles: list[bytes], rank: int) -> list[int]:
        """Map the other ranks' buffers. Returns the address of every rank's, including this `rank`'s own."""
        addresses = []
        for index, handle in enumerate(handles):
            address = self._address if index == rank else self.open(handle)
            # The driver refuses a copy from a bad address, where a kernel's access would end the CUDA context.
            call_driver("cuMemcpyDtoH_v2", byref(c_uint64()), address, c_size_t(8))
            addresses.append(address.value)
        return addresses

    def open(self, handle: bytes) -> c_uint64:
        """Map another process's buffer, and return its address here."""
        address = c_uint64()
        flags = c_uint(_LAZY_ENABLE_PEER_ACCESS)
        call_driver("cuIpcOpenMemHandle_v2", byref(address), _Handle.from_buffer_copy(handle), flags)
        self._mapped.append(address)
        return address

    def unmap(self) -> None:
        while self._mapped:
            call_driver("cuIpcCloseMemHandle", self._mapped.pop())

    def free(self) -> None:
        """Free this process's buffer. Every other process must have unmapped it."""
        if self._address.value:
            call_driver("cuMemFree_v2", self._address)
            self._address = c_uint64()


def read_shared(handle: bytes, nbytes: int, device: torch.device) -> Tensor:
    """Return a copy of the first bytes of another process's buffer."""
    copy = torch.empty(nbytes, dtype=torch.uint8, device=device)
    torch.cuda.synchronize(device)  # its memory can be that of a tensor which a running kernel still reads
    buffer = SharedBuffer()
    try:
        call_driver("cuMemcpyDtoD_v2", c_uint64(copy.data_ptr()), buffer.open(handle), c_size_t(nbytes))
        call_driver("cuCtxSynchronize")
    finally:
        buffer.unmap()
    return copy


def device_bytes(address: int, nbytes: int, device: torch.device) -> Tensor:
    """Return a tensor over GPU memory that torch did not allocate, and will not free."""
    interface = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False), "version": 2}
    tensor = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)
    assert tensor.data_ptr() == address, "torch has copied the memory"
    return tensor
