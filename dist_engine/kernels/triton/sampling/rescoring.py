"""Makes the largest of some approximate logits exact."""

import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.precompile import launch
from dist_engine.kernels.rescoring import CLASSES
from dist_engine.kernels.triton.launch import await_inputs, cdiv, next_power_of_2, pdl

_TILE_CLASSES = 8
_INF = tl.constexpr(float("inf"))


@triton.jit
def _rescore_best(
    logits, x, weight,
    STRIDE: tl.constexpr, VOCAB: tl.constexpr, K: tl.constexpr, CLASSES: tl.constexpr, TILE_CLASSES: tl.constexpr,
    CLASS_SIZE: tl.constexpr, TILE_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program takes some classes of one token. CLASS_SIZE is rounded up to a power of two."""
    token = tl.program_id(0).to(tl.int64)
    classes = tl.program_id(1) * TILE_CLASSES + tl.arange(0, TILE_CLASSES)
    logits += token * STRIDE
    ids = tl.arange(0, CLASS_SIZE)[:, None] * CLASSES + classes[None, :]
    await_inputs(PDL)
    scores = tl.load(logits + ids, ids < VOCAB, -_INF).to(tl.float32)
    # Among NaNs any entry could win, one past the vocabulary too. Of equal entries the first wins.
    best_ids = tl.argmax(tl.where(scores == scores, scores, -_INF), 0) * CLASSES + classes
    acc = tl.zeros([TILE_CLASSES, TILE_K], tl.float32)
    for k_start in range(0, K, TILE_K):
        k = k_start + tl.arange(0, TILE_K)[None, :]
        w = tl.load(weight + best_ids[:, None].to(tl.int64) * K + k, k < K, 0.0)
        acc += w.to(tl.float32) * tl.load(x + token * K + k, k < K, 0.0).to(tl.float32)
    tl.store(logits + best_ids, tl.sum(acc, 1))


def rescore_best(logits: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    vocab, k = weight.shape
    class_size = next_power_of_2(cdiv(vocab, CLASSES))
    tile_k = min(next_power_of_2(k), 2048)
    launch(_rescore_best, len(x), CLASSES // _TILE_CLASSES)(
        logits, x.contiguous(), weight, logits.stride(0), vocab, k, CLASSES, _TILE_CLASSES, class_size, tile_k,
        num_warps=8, **pdl(x.device),
    )  # fmt: skip
    return logits
