"""What the kernels' launches share: integer helpers, the GPU's limits, prefetches and PDL.

With programmatic dependent launch (PDL), on Hopper and later, a kernel starts while the one before it still runs.
A decode step is hundreds of short kernels, and this hides the gaps between them. A kernel launched this way must call
`await_inputs` before it writes anything, or reads what an earlier kernel wrote.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from dist_engine.kernels.gpu import gpu_of

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
# Gluon still changes between Triton's releases.
GLUON_RELEASES = ("3.6", "3.7", "3.8", "3.9")
# The bucket of steps with more tokens than a kernel's last bucket.
_LONG_STEP = 8192


# Triton has its own `cdiv` and `next_power_of_2`, but they would take microseconds at every launch.
def cdiv(total: int, part: int) -> int:
    return -(-total // part)


def next_power_of_2(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def previous_power_of_2(number: int) -> int:
    """Return the largest power of two that is at most `number`."""
    return 1 << (number.bit_length() - 1)


def round_up_to_bucket(tokens: int, buckets: tuple[int, ...]) -> int:
    """Return the first of the ascending `buckets` that holds `tokens`. Steps in one bucket share their kernels."""
    for bucket in buckets:
        if tokens <= bucket:
            return bucket
    return _LONG_STEP


@cache
def pdl(device: torch.device) -> dict[str, bool]:
    """Return the launch arguments for a kernel that has a PDL parameter."""
    if gpu_of(device).has_pdl:
        return {"PDL": True, "launch_pdl": True}
    return {"PDL": False}


def triton_release() -> str:
    """Return the installed version without its patch number, such as "3.7"."""
    return ".".join(triton.__version__.split(".")[:2])


def runs_gluon(device: torch.device) -> bool:
    """Whether the kernels that are written in Gluon serve here."""
    return gpu_of(device).capability[0] == 9 and triton_release() in GLUON_RELEASES


def stages(device: torch.device, wanted: int) -> int:
    """Return the stages of a pipelined loop that fit this GPU. Each holds its tiles in shared memory."""
    return wanted if gpu_of(device).fits_tuned_tiles else min(wanted, 2)


@triton.jit
def await_inputs(PDL: tl.constexpr):
    """Let the next kernel start, and wait until the kernel before this one has ended."""
    if PDL:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def release_after_inputs(PDL: tl.constexpr):
    """As `await_inputs`, but the next kernel starts later, and may then read this one's inputs before it waits."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(pointers):
    """Bring the 64 bytes at each pointer into L2. No address can fault."""
    code: tl.constexpr = "prefetch.global.L2 [$1]; mov.b32 $0, 0;"
    tl.inline_asm_elementwise(code, "=r,l", [pointers.to(tl.int64)], tl.int32, is_pure=False, pack=1)


@triton.jit
def prefetch_rows(weight, rows, start, K: tl.constexpr, COLUMNS: tl.constexpr):
    """Bring COLUMNS columns of these rows of a matrix into L2, from column `start` on."""
    per_prefetch: tl.constexpr = 512 // weight.dtype.element_ty.primitive_bitwidth
    columns = tl.minimum(start + tl.arange(0, COLUMNS // per_prefetch) * per_prefetch, K - 1)
    prefetch(weight + rows[:, None].to(tl.int64) * K + columns[None, :])


def multiprocessors(device: torch.device) -> int:
    return gpu_of(device).multiprocessors
