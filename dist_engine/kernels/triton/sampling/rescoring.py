import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.precompile import launch
from dist_engine.kernels.rescoring import CLASSES
from dist_engine.kernels.triton.launch import await_inputs, cdiv, next_power_of_2, pdl

_CLASSES_IN_A_PROGRAM = 8


@triton.jit
def _rescore_best(
    logits, x, weight,
    STRIDE: tl.constexpr, N: tl.constexpr, K: tl.constexpr, CLASSES: tl.constexpr, OWN: tl.constexpr,
    MEMBERS: tl.constexpr, DEPTH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token, classes = tl.program_id(0).to(tl.int64), tl.program_id(1) * OWN + tl.arange(0, OWN)
    row, ids = logits + token * STRIDE, tl.arange(0, MEMBERS)[:, None] * CLASSES + classes[None, :]
    await_inputs(PDL)
    scores = tl.load(row + ids, ids < N, -float("inf")).to(tl.float32)
    # Among NaNs any entry could win, one past the row's end too. Of equals the first wins.
    best = tl.argmax(tl.where(scores == scores, scores, -float("inf")), 0) * CLASSES + classes
    sums = tl.zeros([OWN, DEPTH], tl.float32)
    for start in range(0, K, DEPTH):
        columns = start + tl.arange(0, DEPTH)[None, :]
        rows = tl.load(weight + best[:, None].to(tl.int64) * K + columns, columns < K, 0.0)
        sums += rows.to(tl.float32) * tl.load(x + token * K + columns, columns < K, 0.0).to(tl.float32)
    tl.store(row + best, tl.sum(sums, 1))


def rescore_best(logits: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    height, depth = weight.shape
    launch(_rescore_best, len(x), CLASSES // _CLASSES_IN_A_PROGRAM)(
        logits, x.contiguous(), weight, logits.stride(0), height, depth, CLASSES, _CLASSES_IN_A_PROGRAM,
        next_power_of_2(cdiv(height, CLASSES)), min(next_power_of_2(depth), 2048), num_warps=8, **pdl(x.device),
    )  # fmt: skip
    return logits
