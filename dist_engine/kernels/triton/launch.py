"""Programmatic dependent launch: on Hopper and later, a kernel starts while the one before it still runs.

A decode step is hundreds of short kernels, and this hides the gap between each two. A kernel launched this
way must call `await_inputs` before it writes anything, or reads what an earlier kernel wrote.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait, num_warps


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


@triton.jit
def prefetch_rows(
    matrix, first, N: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr, AHEAD: tl.constexpr, EARLY: tl.constexpr
):
    """Start moving the first AHEAD bytes of some rows into the L2 cache, while earlier kernels leave memory idle."""
    size: tl.constexpr = K * matrix.dtype.element_ty.primitive_bitwidth // 8
    if EARLY and AHEAD and size % 16 == 0:
        lanes = tl.arange(0, 32 * num_warps())
        sizes = tl.where((lanes < ROWS) & (first + lanes < N), min(size, AHEAD), 0)
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.u32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0; }",
            "=r,l,r",
            [matrix + (first + lanes).to(tl.int64) * K, sizes],
            tl.int32, is_pure=False, pack=1,
        )  # fmt: skip
