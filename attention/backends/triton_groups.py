"""Cuts groups of tokens that read the same keys into work items, for the kernels of `paged_groups.py`'s kind.

Decodes that share keys form such groups. So does a short chunk after a long prefix, whose few tiles of rows would
otherwise each walk all its keys while most of the GPU idles.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dist_engine.attention.backends.triton_items import as_ranges, longest_first
from dist_engine.attention.contract import Batch, LayerShape, SharedKeys, starts_of, unroll
from dist_engine.kernels.triton.attention.paged import AttentionTiling
from dist_engine.kernels.triton.launch import multiprocessors
from dist_engine.parallel.layout import ceil_div

# A group goes to a kernel with wider tiles if it would need more than so many of a narrower one's.
_MAX_NARROW_TILES = 2
# While a kernel waits for so many bytes, it can read this share of them again from L2. That costs less than a wider
# kernel's launch and its further KV splits.
_MEMORY_BOUND_BYTES = 64 << 20
_HIDDEN_SHARE = 1 / 8
# A KV split is a whole number of any kernel's tiles of keys.
_SPLIT_ALIGNMENT = 128
# A shorter prefill is done before the host has launched a merge.
_MIN_SPLIT_PREFILL_KEYS = 4096
# A prefill is split if one of its tiles takes so much longer than an even share of all the tiles.
_MAX_IMBALANCE = 1.5
# Tiles of one length run in *waves*, and the last wave can leave most of the GPU idle. Where tiles have so many keys,
# and more than this share of the waves' time would be idle, the last wave's tiles are split.
_MIN_WAVE_KEYS = 16384
_MAX_IDLE_SHARE = 0.1
# The most waves that those splits make, which bounds their scratch.
_MAX_SPLIT_WAVES = 4
# Starting an item and merging its result take about as long as so many keys.
_ITEM_OVERHEAD_KEYS = 512


class TokenGroups(NamedTuple):
    """Each array but `order` has an entry for each group. A token's groups must not overlap in their keys."""

    order: np.ndarray  # tokens of the batch, of which each group is a run
    firsts: np.ndarray
    counts: np.ndarray
    requests: np.ndarray  # whose block table has the keys
    key_starts: np.ndarray
    key_stops: np.ndarray
    are_prefills: bool = False


class GroupItems(NamedTuple):
    items: list[np.ndarray]  # for each kernel, [items, work_item.WIDTH]
    counts: list[np.ndarray]  # for each kernel, [1]: how many of its items are not padding
    split_ranges: np.ndarray  # [tokens up to the last in a group, 2]: each one's KV splits, which are none if unsplit
    num_splits: int  # that the scratch must hold, in a graph for any later batch too


def decode_groups(shared: SharedKeys, rounded_lens: np.ndarray) -> TokenGroups:
    """Return the groups that share keys, and one more for each decode's own keys."""
    places = np.arange(len(shared.order))
    firsts = np.concatenate([shared.firsts, places])
    return TokenGroups(
        order=shared.order,
        firsts=firsts,
        counts=np.concatenate([shared.counts, np.ones_like(places)]),
        requests=shared.order[firsts],
        key_starts=np.concatenate([shared.key_starts, shared.own_starts]),
        key_stops=np.concatenate([shared.key_stops, rounded_lens[shared.order]]),
    )


def prefills_to_split(batch: Batch, tile_rows: int) -> np.ndarray:
    """Return the requests whose keys are worth splitting, beside a kernel that takes `tile_rows` rows at a time."""
    layer = batch.layer
    requests = np.arange(batch.num_decodes, batch.num_requests)
    kv_lens = batch.host_kv_lens[requests]
    if layer.batch_invariant or kv_lens.max() < _MIN_SPLIT_PREFILL_KEYS:
        return requests[:0]
    query_lens = batch.host_query_lens[requests]
    mean_keys = kv_lens - query_lens // 2 if batch.causal else kv_lens
    if layer.window:
        mean_keys = np.minimum(mean_keys, layer.window)
    programs = ceil_div(query_lens * (layer.num_heads // layer.num_kv_heads), tile_rows) * layer.num_kv_heads
    wave = multiprocessors(batch.kv_lens.device)
    even_share = (programs * mean_keys).sum() / wave
    is_split = mean_keys >= max(_MIN_SPLIT_PREFILL_KEYS, _MAX_IMBALANCE * even_share)
    is_long = mean_keys >= _MIN_WAVE_KEYS
    long_programs = programs[is_long].sum()
    if long_programs < (1 - _MAX_IDLE_SHARE) * ceil_div(long_programs, wave) * wave:
        is_split |= is_long
    return requests[is_split]


def prefill_groups(batch: Batch, requests: np.ndarray, tile_rows: int) -> tuple[TokenGroups, np.ndarray]:
    """Return the groups of these prefills, and how many keys each token of the batch sees, up to their last.

    A group has at most `tile_rows` tokens. Those fill whole tiles, and some of a prefill's can be split further.
    """
    counts = batch.host_query_lens[requests]
    kv_lens = batch.host_kv_lens[requests]
    window = batch.layer.window
    prefills, offsets = unroll(counts)
    order = batch.host_query_starts[requests][prefills] + offsets
    token_lens = np.zeros(order[-1] + 1, dtype=np.int64)
    token_lens[order] = (kv_lens - counts)[prefills] + offsets + 1 if batch.causal else kv_lens[prefills]
    firsts = np.flatnonzero(offsets % tile_rows == 0)
    sizes = np.diff(firsts, append=len(order))
    first_lens = (kv_lens - counts)[prefills[firsts]] + offsets[firsts] + 1
    groups = TokenGroups(
        order=order,
        firsts=firsts,
        counts=sizes,
        requests=requests[prefills[firsts]],
        key_starts=np.maximum(first_lens - window, 0) if window else np.zeros_like(firsts),
        key_stops=token_lens[order[firsts + sizes - 1]],
        are_prefills=True,
    )
    return groups, token_lens


def group_items(batch: Batch, groups: TokenGroups, tilings: Sequence[AttentionTiling]) -> GroupItems:
    """Give each group to a kernel, whose `tilings` ascend in rows, and split keys until each kernel fills the GPU."""
    heads = batch.layer.num_heads // batch.layer.num_kv_heads
    kernels = _choose_kernels(batch.layer, groups, tilings)
    keys = groups.key_stops - groups.key_starts
    row_tiles = np.zeros_like(keys)
    split_counts = np.zeros_like(keys)
    for kernel, tiling in enumerate(tilings):
        chosen = kernels == kernel
        row_tiles[chosen] = ceil_div(groups.counts[chosen] * heads, tiling.rows)
        split_counts[chosen] = _count_splits(keys[chosen], row_tiles[chosen], _wanted_items(batch, tiling), tiling)
    if groups.are_prefills:  # which have one kernel
        wave = _wanted_items(batch, tilings[0])
        split_counts *= _last_wave_factors(keys // split_counts, split_counts * row_tiles, wave)
    keys_per_split = np.maximum(ceil_div(keys, split_counts * _SPLIT_ALIGNMENT), 1) * _SPLIT_ALIGNMENT
    split_counts = np.maximum(ceil_div(keys, keys_per_split), 1)  # so that the rounding leaves no split empty
    first_splits, token_splits = _number_splits(groups, split_counts)
    is_whole = token_splits[groups.firsts] == 1

    tables = []
    counts = []
    for kernel, tiling in enumerate(tilings):
        # These arrays have an entry for each item. A split's tiles of rows are neighbours, and find its keys in L2.
        group, index_in_group = unroll(np.where(kernels == kernel, split_counts * row_tiles, 0))
        split, row_tile = np.divmod(index_in_group, row_tiles[group])
        key_start = groups.key_starts[group] + split * keys_per_split[group]
        table = longest_first(
            groups.requests[group],
            first_token=groups.firsts[group],
            query_len=groups.counts[group],
            first_row=row_tile * tiling.rows,
            key_start=key_start,
            key_stop=np.minimum(key_start + keys_per_split[group], groups.key_stops[group]),
            split=np.where(is_whole[group], -1, first_splits[group] + split),
            min_items=_max_items(batch, tilings, kernel),
        )
        tables.append(table)
        counts.append(np.array([len(group)]))

    scratch_counts = np.zeros(groups.order.max() + 1, dtype=np.int64)
    scratch_counts[groups.order] = np.where(token_splits > 1, token_splits, 0)
    scratch_starts = starts_of(scratch_counts)
    num_splits = _max_splits(batch, tilings) if batch.static else max(int(scratch_starts[-1]), 1)
    return GroupItems(tables, counts, as_ranges(scratch_starts), num_splits)


def _choose_kernels(layer: LayerShape, groups: TokenGroups, tilings: Sequence[AttentionTiling]) -> np.ndarray:
    """Return each group's kernel. The narrowest takes all, unless its tiles would read many keys again."""
    rows = groups.counts * (layer.num_heads // layer.num_kv_heads)
    kernels = np.searchsorted(_min_rows(tilings), rows, side="right") - 1
    keys = groups.key_stops - groups.key_starts
    repeated_keys = (ceil_div(rows, tilings[0].rows) - 1) * keys
    waits_for_memory = keys.sum() * layer.key_bytes >= _MEMORY_BOUND_BYTES
    if waits_for_memory and repeated_keys[kernels > 0].sum() <= _HIDDEN_SHARE * keys.sum():
        return np.zeros_like(kernels)
    return kernels


def _min_rows(tilings: Sequence[AttentionTiling]) -> list[int]:
    """Return the fewest query rows of a group that each kernel gets."""
    return [1, *(_MAX_NARROW_TILES * tiling.rows + 1 for tiling in tilings[:-1])]


def _wanted_items(batch: Batch, tiling: AttentionTiling) -> int:
    """Return how many items run at once."""
    return max(multiprocessors(batch.kv_lens.device) * tiling.programs // batch.layer.num_kv_heads, 1)


def _count_splits(keys: np.ndarray, row_tiles: np.ndarray, wanted_items: int, tiling: AttentionTiling) -> np.ndarray:
    """Share the wanted items out by work. Rounding down avoids a second wave of a few items."""
    shares = keys * wanted_items // max(int((keys * row_tiles).sum()), 1)
    shortest_split = max(_SPLIT_ALIGNMENT, 2 * tiling.rows)  # which reads about as much as it writes
    return np.maximum(np.minimum(shares, keys // shortest_split), 1)


def _last_wave_factors(item_keys: np.ndarray, item_counts: np.ndarray, wave: int) -> np.ndarray:
    """Return into how many parts to cut each group's items, so that the last wave ends soonest.

    `item_keys` is the length of each group's items, and `wave` how many items run at once. The shortest run last.
    """
    factors = np.ones_like(item_counts)
    num_last = int(item_counts.sum()) % wave
    if num_last == 0:
        return factors
    shortest_first = np.argsort(item_keys, kind="stable")
    last = shortest_first[: np.searchsorted(item_counts[shortest_first].cumsum(), num_last) + 1]
    num_cut = int(item_counts[last].sum())
    candidates = np.arange(1, max(_MAX_SPLIT_WAVES * wave // num_cut, 1) + 1)
    num_parts = num_cut * candidates - (num_cut - num_last)  # but for those that fill up the wave before
    times = ceil_div(num_parts, wave) * (item_keys[last].max() / candidates + _ITEM_OVERHEAD_KEYS)
    factors[last] = candidates[times.argmin()]
    return factors


def _number_splits(groups: TokenGroups, split_counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each group's first split among those of any of its tokens, and the splits of each token in `order`.

    Groups nest like brackets. A group's splits follow those of the groups that have opened and not closed before it.
    """
    num_tokens = len(groups.order)
    opened = np.bincount(groups.firsts, split_counts, num_tokens).cumsum().astype(np.int64)
    closed = np.bincount(groups.firsts + groups.counts, split_counts, num_tokens + 1).cumsum().astype(np.int64)
    outer_first = np.lexsort((-groups.counts, groups.firsts))
    opened_before = np.empty_like(split_counts)
    opened_before[outer_first] = starts_of(split_counts[outer_first])[:-1]
    return opened_before - closed[groups.firsts], opened - closed[:num_tokens]


def _max_items(batch: Batch, tilings: Sequence[AttentionTiling], kernel: int) -> int:
    """Return the most items that a graph can need for one kernel, whatever its decodes share. Outside one it is 0."""
    rows = batch.num_decodes * batch.layer.num_heads // batch.layer.num_kv_heads
    min_rows = _min_rows(tilings)[kernel]
    if not batch.static or rows < min_rows:
        return 0
    rows_of_all_groups = (SharedKeys.MAX_DEPTH + 1) * rows
    max_groups = min(2 * batch.num_decodes, rows_of_all_groups // min_rows)  # a tree has fewer nodes than leaves
    return max_groups + rows_of_all_groups // tilings[kernel].rows + _wanted_items(batch, tilings[kernel])


def _max_splits(batch: Batch, tilings: Sequence[AttentionTiling]) -> int:
    """Return the most KV splits that a graph can need: one for each group of a token, and those of the wanted items."""
    heads = batch.layer.num_heads // batch.layer.num_kv_heads
    num_splits = (SharedKeys.MAX_DEPTH + 1) * batch.num_decodes
    for tiling in tilings:
        num_splits += _wanted_items(batch, tiling) * min(ceil_div(tiling.rows, heads), batch.num_decodes)
    return num_splits
