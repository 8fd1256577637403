"""Programmatic dependent launch: on Hopper and later, a kernel starts while the one before it still runs.

A decode step is hundreds of short kernels, and this hides the gap between each two. A kernel launched this
way must call `await_inputs` before it writes anything, or reads what an earlier kernel wrote.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


def cdiv(total: int, part: int) -> int:
    """Triton's own versions of this and the next take microseconds, at every launch."""
    return -(-total // part)


def next_power_of_2(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


@cache
def early(device: torch.device) -> dict[str, bool]:
    """The launch arguments for a kernel that has an EARLY parameter."""
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 9:
        return {"EARLY": True, "launch_pdl": True}
    return {"EARLY": False}


def stages(device: torch.device, wanted: int) -> int:
    """Pipeline depths are tuned for Hopper. Other GPUs can have less than half its shared memory."""
    return wanted if _is_roomy(device) else min(wanted, 2)


@cache
def _is_roomy(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] in (9, 10)


@triton.jit
def await_inputs(EARLY: tl.constexpr):
    if EARLY:
        gdc_launch_dependents()
        gdc_wait()
