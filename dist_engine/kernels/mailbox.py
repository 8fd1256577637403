"""The memory through which ranks on one host exchange small tensors. `kernels/triton/peer.py` has the protocol.

Each rank has an inbox, which all ranks have mapped:

    inbox      | channel 0 | channel 1 | ...
    channel    | half for even calls | half for odd calls |
    half       | message from rank 0 | message from rank 1 | ...
    message    | WORDS words | EXTRA_WORDS words |
    word       | tag, in the high 32 bits | payload, in the low 32 |
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

# One program uses one channel. In each call it sends every rank so many words.
WORDS = 256
# Further words, for LSEs, the terms of a sum of squares, and a token's top k.
EXTRA_WORDS = 64
CHANNELS = 1024
EXPERT_CHANNELS = 2048  # in a group that exchanges tokens between experts: 146 of DeepSeek-V3's
CHANNEL_PAYLOAD = 4 * WORDS  # in bytes


class Mailbox(NamedTuple):
    """One rank's view of the inboxes, and its own state."""

    inboxes: Tensor  # int64 [ranks]: their addresses in this process
    calls: Tensor  # int32 [channels]: how often each was used, which is the same on all ranks
    squares: Tensor  # int64 [channels, extra words]: for the programs that share a token of a norm
    timeout: Tensor  # int64 [2]: the nanoseconds that a poll may last, and whether running out of them ends the process
    gave_up_on: Tensor  # int32 [1], in host memory: 1 plus the rank that a poll gave up on, or 0
    rank: int

    @classmethod
    def of(cls, inboxes: list[int], rank: int, device: torch.device, channels: int = CHANNELS) -> "Mailbox":
        """The inboxes at these addresses must be all zeros."""
        return cls(
            inboxes=torch.tensor(inboxes, dtype=torch.int64, device=device),
            calls=torch.zeros(channels, dtype=torch.int32, device=device),
            squares=torch.zeros(channels, EXTRA_WORDS, dtype=torch.int64, device=device),
            timeout=torch.zeros(2, dtype=torch.int64, device=device),
            gave_up_on=torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda"),
            rank=rank,
        )

    def set_timeout(self, seconds: float, fatal: bool) -> None:
        """Limit how long a poll may last, also in graphs that are already captured."""
        nanoseconds = min(seconds * 1e9, 2**62)
        self.timeout.copy_(torch.tensor([nanoseconds, fatal], dtype=torch.float64))

    @property
    def late_rank(self) -> int | None:
        """The rank that a poll gave up on, if any. Reading it needs no working device."""
        return int(self.gave_up_on) - 1 if self.gave_up_on else None


def inbox_bytes(ranks: int, channels: int = CHANNELS) -> int:
    return channels * 2 * ranks * (WORDS + EXTRA_WORDS) * 8


def channels_for(nbytes: int) -> int:
    return math.ceil(nbytes / CHANNEL_PAYLOAD)
