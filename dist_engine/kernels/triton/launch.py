"""Programmatic dependent launch (PDL): on Hopper and later, a kernel starts while the one before it still runs.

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
def pdl(device: torch.device) -> dict[str, bool]:
    """The launch arguments for a kernel that has a PDL parameter."""
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 9:
        return {"PDL": True, "launch_pdl": True}
    return {"PDL": False}


def runs_gluon(device: torch.device) -> bool:
    """Our Gluon is for Hopper alone, and the language still changes between Triton's releases."""
    known = triton.__version__.startswith(("3.6.", "3.7."))
    return known and device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


def stages(device: torch.device, wanted: int) -> int:
    """Pipeline depths are tuned for Hopper. Other GPUs can have less than half its shared memory."""
    return wanted if _is_roomy(device) else min(wanted, 2)


@cache
def _is_roomy(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] in (9, 10)


@triton.jit
def await_inputs(PDL: tl.constexpr):
    if PDL:
        gdc_launch_dependents()
        gdc_wait()


@cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 8
