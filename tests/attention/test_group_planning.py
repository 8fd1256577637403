"""Which kernel gets a group, and which prefills are split, at real shapes on an H100's count of multiprocessors."""

import numpy as np
import pytest
import torch

from benchmarks import long_histories
from benchmarks.long_histories import HISTORY, SHAPES, block_table, chunk_after_history, decodes, make_batch
from dist_engine.attention.backends import triton_groups
from dist_engine.attention.backends.triton_groups import decode_groups, group_items, prefill_groups, prefills_to_split
from dist_engine.attention.backends.triton_items import rounded_decode_lens
from dist_engine.kernels.triton.attention import work_item
from dist_engine.kernels.triton.attention.paged import AttentionTiling

NARROW = AttentionTiling(rows=16, keys=64, warps=4, stages=3)
WIDE = AttentionTiling(rows=128, keys=128, warps=4, stages=6, programs=1)


@pytest.fixture(autouse=True)
def planning_for_an_h100(monkeypatch):
    monkeypatch.setattr(long_histories, "DEVICE", torch.device("cpu"))
    monkeypatch.setattr(triton_groups, "multiprocessors", lambda device: 132)


def uses_the_wide_kernel(requests, shared_tokens, own_tokens):
    batch = decodes(SHAPES["llama-70b-rank"], requests, shared_tokens, own_tokens)
    groups = decode_groups(batch.shared_keys, rounded_decode_lens(batch))
    _, wide_count = group_items(batch, groups, [NARROW, WIDE]).counts
    return bool(np.any(wide_count))


def test_a_prefix_that_is_a_small_part_of_a_long_read_stays_in_the_narrow_kernel():
    assert not uses_the_wide_kernel(requests=8, shared_tokens=20_000, own_tokens=90_000)


def test_a_prefix_that_the_narrow_kernel_would_mostly_read_again_goes_to_the_wide_one():
    assert uses_the_wide_kernel(requests=8, shared_tokens=110_000, own_tokens=20_000)


def test_a_short_read_hides_no_repeated_keys():
    assert uses_the_wide_kernel(requests=8, shared_tokens=1024, own_tokens=8000)


@pytest.mark.parametrize(
    ("shape", "new_tokens", "is_split"),
    [
        ("llama-70b-rank", 16, True),
        ("llama-70b-rank", 800, True),
        ("llama-70b-rank", 2000, False),
        ("qwen3.5-9b", 200, True),
        ("qwen3.5-9b", 1000, False),
        ("qwen2.5-7b", 200, True),
        ("qwen2.5-7b", 800, True),
        ("qwen2.5-7b", 1150, False),
    ],
)
def test_a_chunk_is_split_only_if_its_tiles_leave_much_of_the_gpu_idle(shape, new_tokens, is_split):
    batch = chunk_after_history(SHAPES[shape], new_tokens)
    assert prefills_to_split(batch, WIDE.rows).tolist() == ([0] if is_split else [])


@pytest.mark.parametrize("shape", ["llama-70b-rank", "qwen2.5-7b"])
@pytest.mark.parametrize("turns", [[800], [800] * 2, [800] * 3, [800] * 8, [2000], [300, 1700, 450]], ids=str)
def test_turns_after_long_histories_keep_the_gpu_busy_to_their_end_in_a_bounded_scratch(shape, turns):
    """Simulates the launch: Hopper's kernel deals its jobs to the multiprocessors back and forth."""
    layer = SHAPES[shape]
    batch = make_batch(layer, block_table(len(turns), 0, HISTORY + 2000), np.array(turns), np.array(turns) + HISTORY)
    groups, _ = prefill_groups(batch, np.arange(len(turns)), WIDE.rows)
    cut = group_items(batch, groups, [WIDE])
    (items,) = cut.items
    lengths = (items[:, work_item.KEY_STOP.value] - items[:, work_item.KEY_START.value]).repeat(layer.num_kv_heads)
    turn, place = np.divmod(np.arange(len(lengths)), 132)
    loads = np.bincount(np.where(turn % 2, 131 - place, place), lengths)
    assert lengths.sum() / 132 >= 0.85 * loads.max()
    assert cut.num_splits * layer.num_heads <= 4 * 132 * WIDE.rows
