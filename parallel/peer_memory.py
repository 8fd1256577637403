"""A group's collectives through peer memory, and which calls they take.

Whether a call is taken follows from its shape and type alone, so all ranks decide alike.
"""

from collections import defaultdict
from enum import StrEnum
from importlib import import_module

import torch
from torch import Tensor

from dist_engine.kernels.mailbox import CHANNEL_PAYLOAD, EXTRA_WORDS, Mailbox, channels_for
from dist_engine.kernels.norm import AddNorm

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class Operation(StrEnum):
    ALL_REDUCE = "all-reduce"
    ADD_NORM = "all-reduce with RMSNorm"
    ALL_GATHER = "all-gather"
    GATHER_HEADS = "query gather"
    MERGE = "LSE merge"
    # These two always go through NCCL.
    ALL_TO_ALL = "all-to-all"
    REDUCE_SCATTER = "reduce-scatter"


_SUMS = (Operation.ALL_REDUCE, Operation.ADD_NORM, Operation.MERGE)


class PeerMemory:
    def __init__(self, mailbox: Mailbox) -> None:
        self.mailbox, self._size = mailbox, len(mailbox.inboxes)
        self.limits: dict[Operation, int] = defaultdict(int)  # the most channels of a call that it takes
        self._kernels = import_module("dist_engine.kernels.triton.peer")  # Triton is imported only where it runs

    def serves(self, operation: Operation, x: Tensor) -> bool:
        """`x` is this rank's input: for a norm the update, and for a merge the outputs."""
        return 0 < self._channels(operation, x) <= self.limits[operation]

    def _channels(self, operation: Operation, x: Tensor) -> int:
        """0 if the kernel cannot take this shape or type."""
        if operation in _SUMS and x.dtype not in _FLOATS:
            return 0
        if operation is Operation.ALL_REDUCE:
            return channels_for(x.nbytes)
        if operation is Operation.ALL_GATHER:
            return channels_for(x.nbytes) if x.nbytes % 4 == 0 else 0
        row_bytes = x.shape[-1] * x.itemsize
        if operation is Operation.ADD_NORM:
            return len(x) * channels_for(row_bytes) if channels_for(row_bytes) <= EXTRA_WORDS else 0
        if operation is Operation.GATHER_HEADS:
            return channels_for(x.nbytes) if row_bytes % 4 == 0 else 0
        # In a merge, each head that a program touches takes one of its extra words.
        fits = row_bytes % 4 == 0 and row_bytes * (EXTRA_WORDS - 2) >= CHANNEL_PAYLOAD
        return channels_for(x.nbytes // self._size) if fits else 0

    def all_reduce(self, x: Tensor) -> Tensor:
        return self._kernels.all_reduce(self.mailbox, x)

    def all_reduce_add_norm(self, norm: AddNorm) -> tuple[Tensor, Tensor]:
        return self._kernels.all_reduce_add_norm(self.mailbox, norm)

    def all_gather(self, x: Tensor) -> Tensor:
        return self._kernels.all_gather(self.mailbox, x.reshape(1, -1)).view(self._size, *x.shape)

    def gather_heads(self, q: Tensor) -> Tensor:
        return self._kernels.all_gather(self.mailbox, q.flatten(1)).view(len(q), -1, q.shape[2])

    def merge_shards(self, outputs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
        return self._kernels.merge_shards(self.mailbox, outputs, lses)
