"""Sends a caller's tensors to the ranks in chunks: through GPU memory if all can map that, and else as bytes."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack

import torch
from torch import Tensor

from dist_engine.errors import InvalidRequest
from dist_engine.parallel.cuda_ipc import DriverError, SharedBuffer, device_bytes
from dist_engine.weight_commands import TensorSpec, WriteChunk
from dist_engine.worker.tensor_chunks import Piece, as_bytes, chunk_bytes, packed_chunks

_HOST_CHUNK_BYTES = 32 << 20
_DEVICE_CHUNK_BYTES = 512 << 20  # which the caller and each rank need room for
_PROBE_BYTES = 64

Write = Callable[[WriteChunk], object]
CanReadShared = Callable[[bytes, bytes], bool]  # from a buffer's handle, and its first bytes


class TensorSender:
    def __init__(self, source: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]) -> None:
        self.specs: list[TensorSpec] = []
        self._tensors: list[Tensor] = []
        for name, tensor in source.items() if isinstance(source, Mapping) else source:
            is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_meta
            if not (isinstance(name, str) and is_plain):
                raise InvalidRequest(f"{name!r:.200} must name a whole tensor that has values. Gather a sharded one.")
            self.specs.append(TensorSpec(name, str(tensor.dtype).removeprefix("torch."), list(tensor.shape)))
            self._tensors.append(tensor)

    def send(self, write: Write, can_read_shared: CanReadShared) -> None:
        """`write` returns once every rank has taken its chunk."""
        gpu = next((tensor.device for tensor in self._tensors if tensor.is_cuda), None)
        if gpu and self._send_through(gpu, write, can_read_shared):
            return
        chunk = torch.zeros(_HOST_CHUNK_BYTES, dtype=torch.uint8)
        for pieces in packed_chunks(self.specs, _HOST_CHUNK_BYTES):
            self._pack(pieces, chunk)
            write(WriteChunk(_HOST_CHUNK_BYTES, chunk[: chunk_bytes(pieces)].numpy().tobytes()))

    def _send_through(self, gpu: torch.device, write: Write, can_read_shared: CanReadShared) -> bool:
        """Return False, having sent nothing, unless every rank reads a random probe from a shared buffer."""
        with torch.cuda.device(gpu), ExitStack() as cleanup:
            torch.cuda.synchronize()  # which also gives this thread the context that the driver's calls need
            buffer = SharedBuffer()
            cleanup.callback(buffer.free)
            try:
                handle = buffer.allocate(_DEVICE_CHUNK_BYTES)
            except DriverError:
                return False
            chunk = device_bytes(buffer.address, _DEVICE_CHUNK_BYTES, gpu)
            probe = os.urandom(_PROBE_BYTES)
            chunk[:_PROBE_BYTES] = torch.tensor(list(probe), dtype=torch.uint8, device=gpu)
            torch.cuda.synchronize()
            if not can_read_shared(handle, probe):
                return False
            for pieces in packed_chunks(self.specs, _DEVICE_CHUNK_BYTES):
                self._pack(pieces, chunk)
                torch.cuda.synchronize()
                write(WriteChunk(_DEVICE_CHUNK_BYTES, handle, is_handle=True))
        return True

    def _pack(self, pieces: list[Piece], chunk: Tensor) -> None:
        for index, in_tensor, in_chunk in pieces:
            chunk[in_chunk].copy_(as_bytes(self._tensors[index])[in_tensor])
