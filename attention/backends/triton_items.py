"""Cuts a batch into work items for our attention kernels, so that a ragged batch loads the GPU evenly.

`kernels/triton/attention/work_item.py` has an item's layout.
"""

from typing import NamedTuple

import numpy as np

from dist_engine.attention.contract import Batch, starts_of, unroll
from dist_engine.kernels.triton.attention import work_item
from dist_engine.kernels.triton.attention.paged import AttentionTiling
from dist_engine.kernels.triton.attention.paged_invariant import RANGE
from dist_engine.kernels.triton.launch import multiprocessors
from dist_engine.parallel.layout import ceil_div

_MIN_SPLIT_KEYS = 64
# For the KV splits of batch-invariant decodes. A request whose ranges do not fit is not split.
_INVARIANT_SCRATCH_BYTES = 64 << 20
_ITEM_WIDTH = work_item.WIDTH.value


class DecodeItems(NamedTuple):
    items: np.ndarray  # [items, work_item.WIDTH]
    split_ranges: np.ndarray  # [decodes, 2]: each one's range of KV splits, which is empty if its keys are not split
    num_splits: int  # that the scratch must hold, in a graph for any later batch too


def rounded_decode_lens(batch: Batch) -> np.ndarray:
    """Return the decodes' lengths, rounded up so that the same items serve many steps.

    The kernel stops at the real lengths.
    """
    return ceil_div(batch.host_kv_lens[: batch.num_decodes], _MIN_SPLIT_KEYS) * _MIN_SPLIT_KEYS


def decode_items(batch: Batch, lens: np.ndarray, tiling: AttentionTiling) -> DecodeItems:
    """Split the decodes' keys until there are enough programs to fill the GPU. `lens` are their rounded lengths."""
    layer = batch.layer
    row_tiles = ceil_div(layer.num_heads // layer.num_kv_heads, tiling.rows)
    programs = multiprocessors(batch.kv_lens.device) * tiling.programs
    wanted_splits = max(programs // (layer.num_kv_heads * row_tiles), 1)
    visible_keys = lens if layer.window is None else np.minimum(lens, layer.window + _MIN_SPLIT_KEYS - 1)
    if batch.host_key_starts is not None:
        visible_keys = lens - batch.host_key_starts
    if layer.batch_invariant:
        return _invariant_decode_items(batch, lens - visible_keys, lens, tiling.rows, row_tiles, wanted_splits)

    key_tiles_per_split = ceil_div(int(visible_keys.sum()), wanted_splits * tiling.keys)
    keys_per_split = max(key_tiles_per_split * tiling.keys, _MIN_SPLIT_KEYS)
    split_counts = np.maximum(ceil_div(visible_keys, keys_per_split), 1)
    is_split = split_counts > 1
    first_splits = starts_of(np.where(is_split, split_counts, 0))

    # From here on, arrays have an entry for each item.
    requests, index_in_request = unroll(split_counts * row_tiles)
    split_in_request, row_tile = np.divmod(index_in_request, row_tiles)
    request_stop = lens[requests]
    key_start = request_stop - visible_keys[requests] + split_in_request * keys_per_split
    items = longest_first(
        requests,
        first_token=requests,
        query_len=1,
        first_row=row_tile * tiling.rows,
        key_start=key_start,
        key_stop=np.minimum(key_start + keys_per_split, request_stop),
        split=np.where(is_split[requests], first_splits[requests] + split_in_request, -1),
        min_items=_max_items(batch, row_tiles, wanted_splits),
    )
    # A request that is split has fewer than twice its share of the wanted splits.
    max_splits = wanted_splits + min(wanted_splits, len(lens))
    return DecodeItems(items, as_ranges(first_splits), max_splits)


def _invariant_decode_items(
    batch: Batch, starts: np.ndarray, stops: np.ndarray, tile_rows: int, row_tiles: int, wanted_splits: int
) -> DecodeItems:
    """An item is some whole ranges of keys. A request that is split has a KV split for each range."""
    scratch_splits = _INVARIANT_SCRATCH_BYTES // (4 * batch.layer.num_heads * batch.layer.value_dim)
    first_ranges = starts // RANGE
    range_counts = ceil_div(stops, RANGE) - first_ranges
    ranges_per_item = max(ceil_div(int(range_counts.sum()), wanted_splits), 1)
    is_long = range_counts > ranges_per_item
    fits_scratch = np.cumsum(np.where(is_long, range_counts, 0)) <= scratch_splits
    is_split = is_long & fits_scratch
    item_counts = np.where(is_split, ceil_div(range_counts, ranges_per_item), 1)
    first_splits = starts_of(np.where(is_split, range_counts, 0))

    # From here on, arrays have an entry for each item.
    requests, index_in_request = unroll(item_counts * row_tiles)
    item_in_request, row_tile = np.divmod(index_in_request, row_tiles)
    range_in_request = item_in_request * ranges_per_item
    range_start = (first_ranges[requests] + range_in_request) * RANGE
    request_stop = stops[requests]
    item_is_split = is_split[requests]
    items = longest_first(
        requests,
        first_token=requests,
        query_len=1,
        first_row=row_tile * tile_rows,
        key_start=np.maximum(range_start, starts[requests]),
        key_stop=np.where(item_is_split, np.minimum(range_start + ranges_per_item * RANGE, request_stop), request_stop),
        split=np.where(item_is_split, first_splits[requests] + range_in_request, -1),
        min_items=_max_items(batch, row_tiles, wanted_splits),
    )
    return DecodeItems(items, as_ranges(first_splits), scratch_splits if batch.static else int(first_splits[-1]))


def prefill_items(batch: Batch, prefills: np.ndarray, kv_lens: np.ndarray, tile_rows: int) -> np.ndarray:
    """Return an item for each tile of some prefills' query rows. `kv_lens` places them, as in `AttentionWork`."""
    layer = batch.layer
    group = layer.num_heads // layer.num_kv_heads
    prefill, row_tile = unroll(ceil_div(batch.host_query_lens[prefills] * group, tile_rows))
    requests = prefills[prefill]
    query_len = batch.host_query_lens[requests]
    first_position = kv_lens[requests] - query_len
    first_row = row_tile * tile_rows
    key_start = 0 if layer.window is None else np.maximum(first_position + first_row // group - layer.window + 1, 0)
    tokens_through_tile = np.minimum(ceil_div(first_row + tile_rows, group), query_len)
    return longest_first(
        requests,
        first_token=batch.host_query_starts[requests],
        query_len=query_len,
        first_row=first_row,
        key_start=key_start,
        key_stop=np.minimum(first_position + tokens_through_tile, batch.host_kv_lens[requests]),
        split=-1,
    )


def _max_items(batch: Batch, row_tiles: int, wanted_splits: int) -> int:
    """Return the most items that a graph's decodes can need, whatever their lengths. Outside a graph it is 0."""
    return (batch.num_decodes + wanted_splits) * row_tiles if batch.static else 0


def as_ranges(starts: np.ndarray) -> np.ndarray:
    """From the starts of consecutive runs, and then their end, to [runs, 2]."""
    return np.stack([starts[:-1], starts[1:]], axis=1)


def longest_first(
    requests: np.ndarray,
    first_token: np.ndarray,
    query_len: np.ndarray | int,
    first_row: np.ndarray,
    key_start: np.ndarray | int,
    key_stop: np.ndarray,
    split: np.ndarray | int,
    min_items: int = 0,
) -> np.ndarray:
    """Return the table of items in the order of launch, padded to `min_items`.

    The longest come first, so that short ones fill the gaps that long ones leave.
    """
    count = len(requests)
    items = np.zeros((max(min_items, count), _ITEM_WIDTH), dtype=np.int32)
    for index, column in enumerate((requests, first_token, query_len, first_row, key_start, key_stop, split)):
        items[:count, index] = column
    items[:count] = items[np.argsort(key_start - key_stop, kind="stable")]
    return items
