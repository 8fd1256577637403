"""Finds the keys that a step's decodes share, so that a backend can read them once.

Requests share the blocks of a common prefix, and those prefixes form a tree. A request's drafts share all its earlier
keys. For three requests, of which the last verifies two drafts:

    keys        0              2,048           6,144
    decode 0    | system prompt | own ...
    decode 1    |               | a repository  | own ...
    decode 2    |               |               | its history | own
    decode 3    |               |               |             | own
    decode 4    |               |               |             | own
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from dist_engine.attention.contract import LayerShape, SharedKeys
from dist_engine.parallel.layout import ceil_div
from dist_engine.step import NULL_BLOCK

# Block tables are compared about once in so many tokens.
_COMPARED_TOKENS = 256
# A shorter run of keys is not worth the partial result that it adds for each decode.
_MIN_PREFIX_TOKENS = 512
_MIN_DRAFT_KEYS = 128
# The keys that drafts share end at a multiple of this, so that a backend's plan serves many steps.
KEY_ALIGNMENT = 64
# The drafts of a request are one more group.
_MAX_DEPTH = SharedKeys.MAX_DEPTH - 1
# With more, one decode fills a tile of the tensor cores, and arithmetic sets its time.
_MAX_HEADS_PER_KV_HEAD = 32
_MIN_WINDOW = 1024
# What one layer must be spared reading, to pay for the planning, one more launch and a longer merge. L2 serves many
# of the repeated reads, so less gains nothing on an H100.
MIN_SAVED_BYTES = 128 << 20


def gains_from_sharing(layer: LayerShape) -> bool:
    """Whether decodes of this shape can be faster for reading keys once. That would change a batch-invariant's bits."""
    if layer.batch_invariant or layer.sparse or layer.num_heads == 0:
        return False
    if layer.window is not None and layer.window < _MIN_WINDOW:
        return False
    return layer.num_heads <= _MAX_HEADS_PER_KV_HEAD * layer.num_kv_heads


class PrefixNode(NamedTuple):
    """The requests `first` to `stop` of a tree's rows have the same tokens from `token_start` to `token_stop`."""

    first: int
    stop: int
    token_start: int
    token_stop: int


class PrefixTree(NamedTuple):
    rows: list[int]  # of the block table, so ordered that each node's are consecutive
    nodes: list[PrefixNode]  # each after its parent

    @property
    def saved_tokens(self) -> int:
        """How many fewer keys are read if each node's are read once."""
        return sum((node.stop - node.first - 1) * (node.token_stop - node.token_start) for node in self.nodes)


NO_PREFIXES = PrefixTree(rows=[], nodes=[])


def find_prefixes(rows: np.ndarray, prefix_lens: np.ndarray, block_table: np.ndarray, span: int) -> PrefixTree:
    """Return the prefixes that some requests share, within the first `prefix_lens` tokens of each.

    A block of `span` tokens is cached under its whole prefix. So two requests that have the same block have the same
    tokens before it, and only some columns of the table need comparing.
    """
    stride = ceil_div(_COMPARED_TOKENS, span)
    piece_tokens = stride * span
    rows, prefix_lens = _sharing_the_shortest_prefix(rows, prefix_lens, block_table, span)
    if len(rows) == 0:
        return NO_PREFIXES

    # Each piece's last block, and then one more column. Where a request has no piece, it equals no other request.
    num_pieces = prefix_lens // piece_tokens
    width = int(num_pieces.max())
    pieces = np.empty((len(rows), width + 1), dtype=np.int32)
    pieces[:, :width] = block_table[rows, stride - 1 : width * stride : stride]
    np.copyto(
        pieces, -1 - np.arange(len(rows), dtype=np.int32)[:, None], where=np.arange(width + 1) >= num_pieces[:, None]
    )

    order = sorted(range(len(rows)), key=lambda index: pieces[index].tobytes())
    pieces = pieces[order]
    common_with_next = (pieces[:-1] != pieces[1:]).argmax(axis=1) * piece_tokens
    return PrefixTree(rows[order].tolist(), _nodes(common_with_next.tolist()))


def _sharing_the_shortest_prefix(
    rows: np.ndarray, prefix_lens: np.ndarray, block_table: np.ndarray, span: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the requests that share anything worth a node. This is all that a step with no sharing pays."""
    num_blocks = ceil_div(_MIN_PREFIX_TOKENS, span)
    is_long = prefix_lens >= num_blocks * span
    rows = rows[is_long]
    if len(rows) < 2:
        return rows[:0], prefix_lens[:0]
    blocks = block_table[rows, num_blocks - 1]
    if len(set(blocks.tolist())) == len(blocks):
        return rows[:0], prefix_lens[:0]
    _, kinds, counts = np.unique(blocks, return_inverse=True, return_counts=True)
    is_sharing = (counts[kinds] > 1) & (blocks != NULL_BLOCK)
    return rows[is_sharing], prefix_lens[is_long][is_sharing]


def _nodes(common_with_next: list[int]) -> list[PrefixNode]:
    """Return the tree of sorted requests, given how many tokens each has in common with the next."""
    nodes = []
    # Runs of at least two requests, each with the tokens that its ancestors cover, and the number of those.
    runs = [(0, len(common_with_next) + 1, 0, 0)]
    while runs:
        first, stop, covered, depth = runs.pop()
        common = min(common_with_next[first : stop - 1])
        if common - covered >= _MIN_PREFIX_TOKENS:
            nodes.append(PrefixNode(first, stop, covered, common))
            covered = common
            depth += 1
        if depth == _MAX_DEPTH:
            continue
        branches = [index + 1 for index in range(first, stop - 1) if common_with_next[index] == common]
        for branch_first, branch_stop in pairwise([first, *branches, stop]):
            if branch_stop - branch_first > 1:
                runs.append((branch_first, branch_stop, covered, depth))
    return nodes


def shared_keys(
    tree: PrefixTree, rows: np.ndarray, kv_lens: np.ndarray, window: int | None = None, dcp: int = 1
) -> SharedKeys:
    """Return the groups of some decodes. Those with the same row are a token and its drafts.

    Under DCP, `kv_lens` counts this rank's keys, and so does the result. A window shares no prefix with other requests.
    """
    place_of_row = len(tree.rows) + np.arange(max([int(rows.max()), *tree.rows]) + 1)
    place_of_row[tree.rows] = np.arange(len(tree.rows))
    order = np.argsort(place_of_row[rows], kind="stable")
    places = place_of_row[rows[order]]

    # From here on, decodes are counted in that order.
    nodes = np.array([] if window else tree.nodes, dtype=np.int64).reshape(-1, 4)
    firsts, stops = np.searchsorted(places, nodes[:, :2].T)
    key_starts, key_stops = nodes[:, 2:].T // dcp
    covered = np.zeros(len(rows), dtype=np.int64)
    for first, stop, key_stop in zip(firsts.tolist(), stops.tolist(), key_stops.tolist(), strict=True):
        covered[first:stop] = key_stop

    # Each request's decodes share the keys before its first, and never see a later draft's, which could be NaN.
    request_firsts = np.flatnonzero(np.diff(places, prepend=-1))
    request_counts = np.diff(request_firsts, append=len(rows))
    shortest = np.minimum.reduceat(kv_lens[order], request_firsts)
    request_starts = _aligned(np.maximum(shortest - window, 0)) if window else covered[request_firsts]
    request_stops = _aligned(shortest)
    has_group = (request_counts > 1) & (request_stops - request_starts >= _MIN_DRAFT_KEYS)

    has_decodes = stops > firsts
    return SharedKeys(
        order=order,
        firsts=np.concatenate([firsts[has_decodes], request_firsts[has_group]]),
        counts=np.concatenate([(stops - firsts)[has_decodes], request_counts[has_group]]),
        key_starts=np.concatenate([key_starts[has_decodes], request_starts[has_group]]),
        key_stops=np.concatenate([key_stops[has_decodes], request_stops[has_group]]),
        own_starts=np.repeat(np.where(has_group, request_stops, request_starts), request_counts),
    )


def _aligned(keys: np.ndarray) -> np.ndarray:
    return keys // KEY_ALIGNMENT * KEY_ALIGNMENT
