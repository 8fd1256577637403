"""GPU memory that other processes on this host can map, through the driver's API.

torch's own sharing opens a handle on its owner's GPU, which costs a context there and gives this GPU no access.
"""

import ctypes
from ctypes import byref, c_char_p, c_size_t, c_ubyte, c_uint, c_uint64
from functools import cache
from typing import Any

LIBRARY = "libcuda.so.1"
_LAZY_ENABLE_PEER_ACCESS = 1


class DriverError(RuntimeError):
    pass


class _Handle(ctypes.Structure):
    _fields_ = (("reserved", c_ubyte * 64),)


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL(LIBRARY)


def _call(function: str, *arguments: Any) -> None:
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

    def allocate(self, nbytes: int) -> bytes:
        """Allocate this process's buffer, full of zeros. Returns the handle by which others map it."""
        handle = _Handle()
        _call("cuMemAlloc_v2", byref(self._address), c_size_t(nbytes))
        _call("cuMemsetD8_v2", self._address, c_ubyte(0), c_size_t(nbytes))
        _call("cuCtxSynchronize")
        _call("cuIpcGetMemHandle", byref(handle), self._address)
        return bytes(handle)

    def map(self, handles: list[bytes], rank: int) -> list[int]:
        """Map the other ranks' buffers. Returns the address of every rank's, including this `rank`'s own."""
        addresses = []
        for index, handle in enumerate(handles):
            address = self._address if index == rank else self._open(handle)
            # The driver refuses a copy from a bad address, where a kernel's access would end the CUDA context.
            _call("cuMemcpyDtoH_v2", byref(c_uint64()), address, c_size_t(8))
            addresses.append(address.value)
        return addresses

    def _open(self, handle: bytes) -> c_uint64:
        address = c_uint64()
        flags = c_uint(_LAZY_ENABLE_PEER_ACCESS)
        _call("cuIpcOpenMemHandle_v2", byref(address), _Handle.from_buffer_copy(handle), flags)
        self._mapped.append(address)
        return address

    def unmap(self) -> None:
        while self._mapped:
            _call("cuIpcCloseMemHandle", self._mapped.pop())

    def free(self) -> None:
        """Free this process's buffer. Every other process must have unmapped it."""
        if self._address.value:
            _call("cuMemFree_v2", self._address)
            self._address = c_uint64()
