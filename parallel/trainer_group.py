"""A rank's place in a trainer's NCCL group. The trainer calls NCCL itself, so torch's process groups cannot join it."""

import ctypes
import os
import pickletools
from ctypes import byref, c_char_p, c_int, c_size_t, c_ubyte, c_void_p
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dist_engine.errors import Refusal, quote
from dist_engine.weight_commands import TrainerGroup

_LIBRARY_VARIABLE = "VLLM_NCCL_SO_PATH"
_ID_BYTES = 128
_ID_KEY = "broadcast_from/0/0"  # of the first object that rank 0 shares through its store
_CONNECT_TIMEOUT = timedelta(seconds=60)
# From nccl.h.
_UINT8 = 1
_FLOAT32 = 7
_SUM = 0


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", c_ubyte * _ID_BYTES),)


def _read_id(group: TrainerGroup) -> bytes:
    """Return the group's NCCL id. It lies pickled in the trainer's store, and the pickle is read but never run."""
    if group.nccl_unique_id_b64:
        candidates: list[Any] = [group.nccl_unique_id_b64]
    else:
        assert group.master_address and group.master_port
        try:
            # With the size, this rank counts among those that the trainer's store waits for.
            store = dist.TCPStore(group.master_address, group.master_port, group.world_size, timeout=_CONNECT_TIMEOUT)
            candidates = [argument for _, argument, _ in pickletools.genops(store.get(_ID_KEY))]
        except (RuntimeError, ValueError) as error:
            where = f"{group.master_address!r:.100}, port {group.master_port}"
            raise Refusal(f"The trainer's store at {where} gave no NCCL id. {quote(error).splitlines()[0]}") from None
    ids = [candidate for candidate in candidates if isinstance(candidate, bytes) and len(candidate) == _ID_BYTES]
    if len(ids) != 1:
        raise Refusal(f"The trainer gave no NCCL id of {_ID_BYTES} bytes.")
    return ids[0]


class TrainerCommunicator:
    """Making one blocks until all ranks of the group have joined."""

    def __init__(self, group: TrainerGroup, engine_rank: int, device: torch.device) -> None:
        if device.type != "cuda" and _LIBRARY_VARIABLE not in os.environ:
            raise Refusal("NCCL needs a GPU, and this engine runs on a CPU.", "Update its weights from a folder.")
        self.group = group
        self._device = device
        self._nccl = ctypes.CDLL(os.environ.get(_LIBRARY_VARIABLE, "libnccl.so.2"))  # the one that torch has loaded
        self._nccl.ncclGetErrorString.restype = c_char_p
        self._communicator = c_void_p()
        unique_id = _UniqueId.from_buffer_copy(_read_id(group))
        rank = c_int(group.rank_offset + engine_rank)
        self._call("ncclCommInitRank", byref(self._communicator), c_int(group.world_size), unique_id, rank)
        # The trainer warms its communicator up with this sum, and waits for it.
        self._run_in_place("ncclAllReduce", torch.zeros(1, device=device), _FLOAT32, _SUM)

    def receive(self, num_bytes: int, source_rank: int) -> Tensor:
        """Return the bytes of the next broadcast."""
        data = torch.empty(num_bytes, dtype=torch.uint8, device=self._device)
        self._run_in_place("ncclBroadcast", data, _UINT8, source_rank)
        return data

    def close(self) -> None:
        """Leave the group, without waiting for its other ranks, which may be gone."""
        self._call("ncclCommAbort", self._communicator)

    def _run_in_place(self, collective: str, data: Tensor, data_type: int, operation_or_root: int) -> None:
        stream = torch.cuda.current_stream(self._device) if data.is_cuda else None
        address = c_void_p(data.data_ptr())
        counts = (c_size_t(data.numel()), c_int(data_type), c_int(operation_or_root))
        stream_handle = c_void_p(stream.cuda_stream if stream else None)
        self._call(collective, address, address, *counts, self._communicator, stream_handle)
        if stream:
            stream.synchronize()

    def _call(self, function: str, *arguments: Any) -> None:
        status = getattr(self._nccl, function)(*arguments)
        if status != 0:
            cause = self._nccl.ncclGetErrorString(status).decode()
            raise Refusal(f"{function} failed in the trainer's group: {cause}.", "NCCL_DEBUG=WARN logs the reason.")
