"""The host's store, as one rank maps it and pins it for its GPU."""

import logging
import mmap
import os
import threading

import numpy as np
import torch

from dist_engine.errors import quote
from dist_engine.parallel.layout import ceil_div

log = logging.getLogger("dist_engine")

# Pinning can hold up the steps' launches, so it goes in pieces that take some milliseconds each.
_PIECE_BYTES = 32 << 20


class MappedStore:
    """Pinning takes most of a second for each GiB, so it goes on after the engine is ready.

    A copy pins the pieces that it needs first. This takes over the file descriptor.
    """

    def __init__(self, descriptor: int, size: int, device: torch.device) -> None:
        self._descriptor = descriptor
        self._device = device
        self.bytes = torch.frombuffer(mmap.mmap(descriptor, size), dtype=torch.uint8)
        self._is_pinned = np.zeros(ceil_div(size, _PIECE_BYTES), dtype=bool)
        self._lock = threading.Lock()
        self._is_closed = False

    def pin(self, offsets: np.ndarray, length: int) -> None:
        """Let the GPU reach `length` bytes at each of these offsets."""
        if self._device.type != "cuda" or self._is_pinned.all():
            return
        self._pin_piece(0)  # a launch looks up the memory's first address
        first_pieces = offsets // _PIECE_BYTES
        last_pieces = (offsets + length - 1) // _PIECE_BYTES
        for first, last in set(zip(first_pieces.tolist(), last_pieces.tolist(), strict=True)):
            for piece in range(first, last + 1):
                self._pin_piece(piece)

    def pin_in_background(self) -> None:
        if self._device.type == "cuda":
            threading.Thread(target=self._pin_all, name="pinning", daemon=True).start()

    def _pin_all(self) -> None:
        torch.cuda.set_device(self._device)
        try:
            for piece in range(len(self._is_pinned)):
                self._pin_piece(piece)
        except (OSError, RuntimeError) as error:
            log.warning("Part of the store cannot be pinned, and gives no hits: %s", quote(error))

    def _pin_piece(self, piece: int) -> None:
        if self._is_pinned[piece]:
            return
        start = piece * _PIECE_BYTES
        with self._lock:
            if self._is_pinned[piece] or self._is_closed:
                return
            size = min(_PIECE_BYTES, len(self.bytes) - start)
            # The pages are allocated and first touched outside the driver, whose lock the steps need.
            os.posix_fallocate(self._descriptor, start, size)
            self.bytes[start : start + size : mmap.PAGESIZE].max()
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(self.bytes.data_ptr() + start, size, 0))
            self._is_pinned[piece] = True

    def close(self) -> None:
        """Unpin and unmap the memory. No copy may be running. A second call does nothing."""
        with self._lock:
            if self._is_closed:
                return
            self._is_closed = True
            for piece in np.flatnonzero(self._is_pinned).tolist():
                torch.cuda.cudart().cudaHostUnregister(self.bytes.data_ptr() + piece * _PIECE_BYTES)
            self.bytes = torch.empty(0, dtype=torch.uint8)
            os.close(self._descriptor)
