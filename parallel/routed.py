"""What an exchange of tokens between experts' ranks carries, and how it lays that out in bytes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dist_engine.kernels import registry as kernels
from dist_engine.kernels.fp8 import BLOCK, FP8

NO_EXPERT = -1


class Routed(NamedTuple):
    """Tokens, each with its top k."""

    tokens: Tensor  # [tokens, hidden]
    ids: Tensor  # int32 [tokens, top k]
    weights: Tensor  # float32 [tokens, top k]


# Runs a rank's experts, and returns each token's weighted sum [tokens, hidden]. The ids count from the rank's first
# expert, and it ignores those that name none of its own.
Experts = Callable[[Routed], Tensor]


class ExpertRanges(NamedTuple):
    """The experts that each rank of a group holds."""

    by_rank: Sequence[range]
    bounds: Tensor  # int32 [ranks, 2]: each range's start and stop, on the device

    @classmethod
    def of(cls, by_rank: Sequence[range], device: torch.device) -> "ExpertRanges":
        bounds = [[experts.start, experts.stop] for experts in by_rank]
        return cls(by_rank, torch.tensor(bounds, dtype=torch.int32, device=device))

    def destinations(self, ids: Tensor) -> Tensor:
        """Return bool [ranks, tokens]: whether a rank holds one of a token's experts."""
        starts, stops = self.bounds[:, None, None].unbind(dim=-1)
        return ((ids >= starts) & (ids < stops)).any(dim=2)


class WireFormat(NamedTuple):
    """A routed token as one row of bytes, so that one collective carries all of it.

    | hidden states                              | ids | weights |
    | hidden states in FP8 | a scale for each 128 | ids | weights |
    """

    hidden: int
    top_k: int
    dtype: torch.dtype
    in_fp8: bool

    @classmethod
    def of(cls, routed: Routed, in_fp8: bool = False) -> "WireFormat":
        return cls(routed.tokens.shape[1], routed.ids.shape[1], routed.tokens.dtype, in_fp8)

    def pack(self, routed: Routed) -> Tensor:
        """Return uint8 [tokens, bytes]."""
        states = [routed.tokens]
        if self.in_fp8:
            rounded = kernels.round_to_fp8(routed.tokens)
            states = [rounded.values, rounded.scales]
        fields = [*states, routed.ids, routed.weights]
        return torch.cat([field.contiguous().view(torch.uint8) for field in fields], dim=1)

    def unpack(self, rows: Tensor, first_expert: int) -> Routed:
        """Undo `pack`, and count the ids from `first_expert`.

        FP8 returns to the model's type, which every expert kernel reads. Rounding it again gives the same values.
        """
        states = [(self.hidden, self.dtype)]
        if self.in_fp8:
            states = [(self.hidden, FP8), (self.hidden // BLOCK, torch.float32)]
        fields = [*states, (self.top_k, torch.int32), (self.top_k, torch.float32)]
        pieces = rows.split([count * dtype.itemsize for count, dtype in fields], dim=1)
        tokens, *scales, ids, weights = [
            piece.clone(memory_format=torch.contiguous_format).view(dtype)
            for piece, (_, dtype) in zip(pieces, fields, strict=True)
        ]
        if self.in_fp8:
            tokens = tokens.to(self.dtype)
            tokens.unflatten(1, (-1, BLOCK)).mul_(scales[0][..., None])
        return Routed(tokens, ids.sub_(first_expert), weights)
