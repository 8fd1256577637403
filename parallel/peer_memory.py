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
from dist_engine.parallel.routed import ExpertRanges, Routed

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class Operation(StrEnum):
    ALL_REDUCE = "all-reduce"
    ADD_NORM = "all-reduce with RMSNorm"
    ALL_GATHER = "all-gather"
    GATHER_HEADS = "query gather"
    MERGE = "LSE merge"
    EXCHANGE_IN_SLOTS = "dispatch and combine in fixed slots"
    # These always go through NCCL.
    EXCHANGE_IN_COUNTS = "dispatch and combine in exact counts"
    ALL_TO_ALL = "all-to-all"
    REDUCE_SCATTER = "reduce-scatter"


_NEED_FLOATS = (Operation.ALL_REDUCE, Operation.ADD_NORM, Operation.MERGE, Operation.EXCHANGE_IN_SLOTS)
_WORD_BYTES = 4


class PeerMemory:
    """Launches the peer kernels on a mailbox. `Group` describes each collective."""

    def __init__(self, mailbox: Mailbox) -> None:
        self.mailbox = mailbox
        self._size = len(mailbox.inboxes)
        self.max_channels: dict[Operation, int] = defaultdict(int)  # of the largest call that it serves
        self._kernels = import_module("dist_engine.kernels.triton.peer")  # Triton is imported only where it runs
        self._exchange_kernels = import_module("dist_engine.kernels.triton.experts.exchange")

    def serves(self, operation: Operation, x: Tensor) -> bool:
        """Whether to make this call here. `x` is the rank's input: for a norm the update, for a merge the outputs."""
        return 0 < self._num_channels(operation, x) <= self.max_channels[operation]

    def serves_exchange(self, routed: Routed) -> bool:
        """Whether to dispatch these tokens here. Each one's ids and weights must fit in a channel's extra words."""
        return 2 * routed.ids.shape[1] <= EXTRA_WORDS and self.serves(Operation.EXCHANGE_IN_SLOTS, routed.tokens)

    def _num_channels(self, operation: Operation, x: Tensor) -> int:
        """How many channels the call needs, or 0 if the kernel cannot take this shape or type."""
        if operation in _NEED_FLOATS and x.dtype not in _FLOATS:
            return 0
        if operation is Operation.ALL_REDUCE:
            return channels_for(x.nbytes)
        if operation is Operation.ALL_GATHER:
            return channels_for(x.nbytes) if x.nbytes % _WORD_BYTES == 0 else 0

        row_bytes = x.shape[-1] * x.itemsize
        if operation is Operation.ADD_NORM:
            channels_per_row = channels_for(row_bytes)
            return len(x) * channels_per_row if channels_per_row <= EXTRA_WORDS else 0
        if row_bytes % _WORD_BYTES != 0:
            return 0
        if operation is Operation.EXCHANGE_IN_SLOTS:
            return len(x) * channels_for(row_bytes)
        if operation is Operation.GATHER_HEADS:
            return channels_for(x.nbytes)
        # In a merge, each head that a channel touches takes one of its extra words.
        has_enough_words = row_bytes * (EXTRA_WORDS - 2) >= CHANNEL_PAYLOAD
        return channels_for(x.nbytes // self._size) if has_enough_words else 0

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

    def dispatch(self, routed: Routed, ranges: ExpertRanges) -> Routed:
        return Routed(*self._exchange_kernels.dispatch(self.mailbox, *routed, ranges.bounds))

    def combine(self, outputs: Tensor, dispatched: Routed) -> Tensor:
        return self._exchange_kernels.combine(self.mailbox, outputs, dispatched.ids)
