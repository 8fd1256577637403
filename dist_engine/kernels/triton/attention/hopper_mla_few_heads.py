"""MLA decode attention for Hopper, in Gluon, for so few heads that memory limits it.

The tensor cores need 64 rows on the left, so the keys go there and everything is transposed: the scores are
[keys, heads], and the weighted sums [latent, heads]. A program holds one tile of keys at a time. Two programs share
a multiprocessor, so one loads while the other computes.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from dist_engine.kernels.precompile import launch
from dist_engine.kernels.triton.attention import work_item
from dist_engine.kernels.triton.attention.hopper_prefill import mma_layout
from dist_engine.kernels.triton.attention.paged import INF, LN2, AttentionWork, merge_splits, new_split_scratch
from dist_engine.kernels.triton.gluon_names import async_load, sync_warps
from dist_engine.kernels.triton.launch import await_inputs, pdl

_KEYS = gl.constexpr(64)
# A key is the latent, and then the rotary columns.
_LATENT = gl.constexpr(512)
_ROPE = gl.constexpr(64)
_DIM = gl.constexpr(576)
_SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16, 2))
_LOADING = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


@gluon.jit
def _columns(COUNT: gl.constexpr):
    return gl.arange(0, COUNT, gl.SliceLayout(0, _LOADING))[None, :]


@gluon.jit
def _start_copy(latent_tile, rope_tile, rows):
    """Start copying the queries or keys at the pointers `rows` to shared memory."""
    async_load(latent_tile, rows[:, None] + _columns(_LATENT))
    async_load(rope_tile, rows[:, None] + _LATENT + _columns(_ROPE))
    async_copy.commit_group()


@gluon.jit
def _find_keys(keys, table, first, stop, PAGE: gl.constexpr):
    """Return pointers to a tile of keys. Past the end they repeat the last key, which is finite and gets no weight."""
    positions = first + gl.arange(0, _KEYS, gl.SliceLayout(1, _LOADING))
    positions = gl.maximum(gl.minimum(positions, stop - 1), 0)
    slots = gl.load(table + positions // PAGE).to(gl.int64) * PAGE + positions % PAGE
    return keys + slots * _DIM


@gluon.jit(do_not_specialize=["table_stride"])
def _decode(
    queries, keys, tables, kv_lens, items, out, lse, split_outs, split_lses, scale, table_stride,
    HEADS: gl.constexpr, HEAD_TILE: gl.constexpr, PAGE: gl.constexpr, LATE_LENGTHS: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    """A program takes one work item: all heads of one token, against a range of its keys."""
    item = items + gl.program_id(0) * work_item.WIDTH
    request = gl.load(item + work_item.REQUEST)
    token = gl.load(item + work_item.FIRST_TOKEN).to(gl.int64)
    is_padding = gl.load(item + work_item.QUERY_LEN) == 0
    start = gl.load(item + work_item.KEY_START)
    stop = gl.load(item + work_item.KEY_STOP)
    split = gl.load(item + work_item.SPLIT).to(gl.int64)
    if is_padding:
        return
    await_inputs(PDL and LATE_LENGTHS)
    stop = gl.minimum(stop, gl.load(kv_lens + request))
    table = tables + request.to(gl.int64) * table_stride
    key_rows = _find_keys(keys, table, start, stop, PAGE)
    await_inputs(PDL and not LATE_LENGTHS)

    dtype: gl.constexpr = queries.dtype.element_ty
    q_latent = gl.allocate_shared_memory(dtype, [HEAD_TILE, _LATENT], _SWIZZLED)
    q_rope = gl.allocate_shared_memory(dtype, [HEAD_TILE, _ROPE], _SWIZZLED)
    k_latent = gl.allocate_shared_memory(dtype, [_KEYS, _LATENT], _SWIZZLED)
    k_rope = gl.allocate_shared_memory(dtype, [_KEYS, _ROPE], _SWIZZLED)
    shared_weights = gl.allocate_shared_memory(dtype, [HEAD_TILE, _KEYS], _SWIZZLED)
    loaded_heads = gl.minimum(gl.arange(0, HEAD_TILE, gl.SliceLayout(1, _LOADING)), HEADS - 1)
    _start_copy(q_latent, q_rope, queries + (token * HEADS + loaded_heads) * _DIM)

    # A running softmax in base 2. The denominator's terms are added across the keys only at the end.
    layout: gl.constexpr = mma_layout(HEAD_TILE)
    running_max = gl.full([HEAD_TILE], -INF, gl.float32, gl.SliceLayout(0, layout))
    weight_sums = gl.zeros([_KEYS, HEAD_TILE], gl.float32, layout)
    acc = gl.zeros([_LATENT, HEAD_TILE], gl.float32, layout)
    for first in range(start, stop, _KEYS):
        sync_warps()  # every warp has read the tile before
        _start_copy(k_latent, k_rope, key_rows)
        key_rows = _find_keys(keys, table, first + _KEYS, stop, PAGE)
        async_copy.wait_group(0)
        fence_async_shared()
        sync_warps()

        unset = gl.zeros([_KEYS, HEAD_TILE], gl.float32, layout)
        pending = warpgroup_mma(k_latent, q_latent.permute([1, 0]), unset, use_acc=False, is_async=True)
        pending = warpgroup_mma(k_rope, q_rope.permute([1, 0]), pending, is_async=True)
        scores = warpgroup_mma_wait(0, [pending])
        exists = first + gl.arange(0, _KEYS, gl.SliceLayout(1, layout)) < stop
        scores = gl.where(exists[:, None], scores * scale, -INF)
        new_max = gl.maximum(running_max, gl.max(scores, 0))
        weights = gl.exp2(scores - new_max[None, :])
        rescale = gl.exp2(running_max - new_max)[None, :]
        running_max = new_max
        weight_sums = weight_sums * rescale + weights

        shared_weights.permute([1, 0]).store(weights.to(dtype))
        fence_async_shared()
        sync_warps()
        acc = warpgroup_mma(k_latent.permute([1, 0]), shared_weights.permute([1, 0]), acc * rescale)
    async_copy.wait_group(0)  # an item with no keys has not waited for its queries

    denominator = gl.sum(weight_sums, 0)
    acc *= gl.where(denominator > 0, 1 / denominator, 0.0)[None, :]
    log_denominator = (running_max + gl.log2(denominator)) * LN2
    heads = gl.arange(0, HEAD_TILE, gl.SliceLayout(0, layout))
    offsets = heads[None, :] * _LATENT + gl.arange(0, _LATENT, gl.SliceLayout(1, layout))[:, None]
    if split < 0:
        gl.store(out + token * HEADS * _LATENT + offsets, acc, (heads < HEADS)[None, :])
        gl.store(lse + token * HEADS + heads, log_denominator, heads < HEADS)
    else:
        gl.store(split_outs + split * HEADS * _LATENT + offsets, acc, (heads < HEADS)[None, :])
        gl.store(split_lses + split * HEADS + heads, log_denominator, heads < HEADS)


def attend(
    q: Tensor,
    keys: Tensor,
    values: None,
    table: Tensor,
    work: AttentionWork,
    out: Tensor,
    lse: Tensor,
    scale: float,
    window: int,
) -> None:
    """As `paged.attend`, for decode items of all heads, over a 16-bit latent of 512 and 64 rotary columns."""
    split_outs, split_lses = new_split_scratch(work.num_splits, out)
    launch(_decode, len(work.items))(
        q, keys, table, work.kv_lens, work.items, out, lse, split_outs, split_lses, scale / LN2.value, table.stride(0),
        HEADS=q.shape[1], HEAD_TILE=work.tiling.rows, PAGE=keys.shape[1], LATE_LENGTHS=work.late_lengths,
        num_warps=4, **pdl(q.device),
    )  # fmt: skip
    merge_splits(split_outs, split_lses, work.split_ranges, out, lse)
