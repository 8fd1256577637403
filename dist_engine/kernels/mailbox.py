"""The memory through which ranks on one host exchange small tensors. `kernels/triton/peer.py` has the protocol."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

# One program uses one channel. In each call it sends every rank these 64-bit words, of which half is payload.
WORDS = 256
# Further words, for LSEs and for the parts of a sum of squares.
EXTRA_WORDS = 64
CHANNELS = 1024
CHANNEL_PAYLOAD = 4 * WORDS  # in bytes


class Mailbox(NamedTuple):
    """One rank's view. Each rank has an inbox of [channel, half, sender, word], which all ranks have mapped."""

    inboxes: Tensor  # int64 [ranks]: their addresses in this process
    calls: Tensor  # int32 [channel]: how often each was used, which is the same on all ranks
    squares: Tensor  # int64 [channel, extra word]: for programs that share a row of a norm
    rules: Tensor  # int64: the nanoseconds that a poll may last, and whether running out of them ends the process
    late: Tensor  # int32 [1], in host memory: 1 plus the rank that a poll gave up on, or 0
    rank: int

    @classmethod
    def of(cls, inboxes: list[int], rank: int, device: torch.device) -> "Mailbox":
        """The inboxes must be all zeros."""
        return cls(
            inboxes=torch.tensor(inboxes, dtype=torch.int64, device=device),
            calls=torch.zeros(CHANNELS, dtype=torch.int32, device=device),
            squares=torch.zeros(CHANNELS, EXTRA_WORDS, dtype=torch.int64, device=device),
            rules=torch.zeros(2, dtype=torch.int64, device=device),
            late=torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda"),
            rank=rank,
        )

    def set_timeout(self, seconds: float, fatal: bool) -> None:
        """Graphs that are already captured follow this too."""
        self.rules.copy_(torch.tensor([min(seconds * 1e9, 2**62), fatal], dtype=torch.float64))

    @property
    def late_rank(self) -> int | None:
        """Needs no working device."""
        return int(self.late) - 1 if self.late else None


def inbox_bytes(ranks: int) -> int:
    return CHANNELS * 2 * ranks * (WORDS + EXTRA_WORDS) * 8


def channels_for(nbytes: int) -> int:
    return math.ceil(nbytes / CHANNEL_PAYLOAD)
