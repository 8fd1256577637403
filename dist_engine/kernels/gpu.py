"""What the kernels need to know of a GPU, to choose their tiles and their instructions."""

from functools import cache
from typing import Any, NamedTuple

import torch

_HOPPERS_SHARED_MEMORY = 227 << 10


class Gpu(NamedTuple):
    capability: tuple[int, int]
    shared_memory: int  # the most bytes that one program can have
    multiprocessors: int

    @property
    def has_pdl(self) -> bool:
        return self.capability >= (9, 0)

    @property
    def has_tma(self) -> bool:
        """Whether our TMA kernels serve. Later GPUs have TMA, but not Hopper's tensor cores and registers."""
        return self.capability[0] == 9

    @property
    def fits_tuned_tiles(self) -> bool:
        """Whether the tiles that were tuned on Hopper fit. Other GPUs can have less than half its shared memory."""
        return self.shared_memory >= _HOPPERS_SHARED_MEMORY


# What Triton's interpreter counts as, on the CPU.
_INTERPRETER = Gpu(capability=(0, 0), shared_memory=_HOPPERS_SHARED_MEMORY, multiprocessors=8)


@cache
def gpu_of(device: torch.device) -> Gpu:
    if device.type == "cpu":
        return _INTERPRETER
    properties: Any = torch.cuda.get_device_properties(device)  # its stub lacks the opt-in limit
    return Gpu(
        (properties.major, properties.minor), properties.shared_memory_per_block_optin, properties.multi_processor_count
    )
