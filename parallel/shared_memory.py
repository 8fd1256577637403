"""Host memory that the processes of one user on one host share by a key, and that a GPU can read.

It is an anonymous file, which a newcomer finds among the others' open files. So it has no owner whose death would
matter, a restarted rank finds it again, and it is freed when the last process that maps it ends.
"""

import errno
import hashlib
import mmap
import os
import socket
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from glob import iglob

import torch

_PIN_PIECE_BYTES = 1 << 30
_STAT_BLOCK_BYTES = 512
# Any user can take the lock's name. A rank that waits in vain goes on, and at worst makes a second copy.
_LOCK_SECONDS = 30
_LOCK_POLL_SECONDS = 0.01


class SharedMemory:
    """It starts as zeros, and takes memory only where it is touched."""

    def __init__(self, key: str, size: int) -> None:
        name = "dist-engine-" + hashlib.sha256(f"{os.geteuid()} {size} {key}".encode()).hexdigest()[:32]
        with _host_lock(name):
            descriptor = _find(name, size)
            if descriptor is None:
                descriptor = os.memfd_create(name)
                os.ftruncate(descriptor, size)
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)
        self.bytes = torch.frombuffer(mmap.mmap(descriptor, size), dtype=torch.uint8)

    def untouched_bytes(self) -> int:
        """Return what it has yet to take of the host's memory."""
        return len(self.bytes) - os.fstat(self._descriptor).st_blocks * _STAT_BLOCK_BYTES

    def pin(self, report: Callable[[float], None]) -> None:
        """Let GPUs read it while this object lives. It takes most of a second for each GiB."""
        pieces = self.bytes.split(_PIN_PIECE_BYTES)
        for index, piece in enumerate(pieces):
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(piece.data_ptr(), len(piece), 0))
            weakref.finalize(self, _unpin, piece).atexit = False
            report((index + 1) / len(pieces))


def _unpin(piece: torch.Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(piece.data_ptr())


@contextmanager
def _host_lock(name: str) -> Iterator[None]:
    """Only one socket can bind an abstract name, and it is free again once its process has died."""
    deadline = time.monotonic() + _LOCK_SECONDS
    with socket.socket(socket.AF_UNIX) as lock:
        while not _binds(lock, name) and time.monotonic() < deadline:
            time.sleep(_LOCK_POLL_SECONDS)
        yield


def _binds(lock: socket.socket, name: str) -> bool:
    try:
        lock.bind(f"\0{name}")
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return False
    return True


def _find(name: str, size: int) -> int | None:
    """Return a new descriptor of the anonymous file of this name, if a process of this user has one open."""
    link = f"/memfd:{name} (deleted)"
    for path in iglob("/proc/[0-9]*/fd/*"):
        with suppress(OSError):  # it was closed meanwhile, or is another user's
            if os.readlink(path) != link:
                continue
            descriptor = os.open(path, os.O_RDWR)
            status = os.fstat(descriptor)
            is_still_that_file = os.readlink(f"/proc/self/fd/{descriptor}") == link
            if is_still_that_file and status.st_uid == os.geteuid() and status.st_size == size:
                return descriptor
            os.close(descriptor)
    return None
