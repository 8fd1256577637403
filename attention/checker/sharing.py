"""Probes in which many queries read the same keys: shared prefixes, drafts, and a chunk after a long prefix."""

from dataclasses import replace
from itertools import cycle, islice

import numpy as np
import torch

from dist_engine.attention.checker.probes import Bench, Case
from dist_engine.attention.shared_prefixes import NO_PREFIXES, PrefixNode, PrefixTree, shared_keys
from dist_engine.parallel.layout import ceil_div

# Of each part of a request: a prefix, a longer one, and its own keys. It is no multiple of any tile.
_PART_KEYS = 200
# The shortest prefix has more query rows than a kernel for few of them takes.
_MIN_ROWS = 40
_NUM_DRAFTS = 2
_LONG_PREFIX = 4200


def _blocks(source: Case, first: int, count: int) -> list[int]:
    """Return some of a request's blocks, going round them. Its last is left out, since that ends in filler."""
    return list(islice(cycle(source.blocks[:-1]), first, first + count))


def sharing_decodes(bench: Bench, source: Case) -> list[Case]:
    """Return a batch that is made of the blocks of the long request `source`.

    Request 0 shares nothing. All others share a prefix, and the odd ones a longer one too. Request 1 has drafts.
    """
    layer = bench.layer
    part_blocks = ceil_div(_PART_KEYS, layer.block_size)
    part = part_blocks * layer.block_size
    num_requests = 4 + ceil_div(_MIN_ROWS * layer.num_kv_heads, layer.num_heads)
    rows = np.array([0, *[1] * _NUM_DRAFTS, *range(1, num_requests)])

    cases = []
    for index, row in enumerate(rows.tolist()):
        blocks = _blocks(source, 0 if row else 1, part_blocks)
        if row % 2:
            blocks += _blocks(source, part_blocks, part_blocks)
        own_keys = part - 1 - _NUM_DRAFTS + index if row == 1 else 1 + 37 * row % part
        kv_len = len(blocks) * layer.block_size + own_keys
        blocks += _blocks(source, 2 * part_blocks + row, part_blocks)
        cases.append(bench.case(source.q.roll(index, dims=2), kv_len, blocks))

    odd = list(range(1, num_requests, 2))
    even = list(range(2, num_requests, 2))
    nodes = [PrefixNode(0, num_requests - 1, 0, part), PrefixNode(0, len(odd), part, 2 * part)]
    return _with_sharing(cases, PrefixTree(odd + even, nodes), rows, layer.window)


def sharing_nothing(cases: list[Case]) -> list[Case]:
    """Return the decodes as a batch in which no two are known to share a key."""
    return _with_sharing(cases, NO_PREFIXES, np.arange(len(cases)), window=None)


def _with_sharing(cases: list[Case], tree: PrefixTree, rows: np.ndarray, window: int | None) -> list[Case]:
    first, *others = cases
    kv_lens = np.array([case.kv_len for case in cases])
    return [replace(first, shared_keys=shared_keys(tree, rows, kv_lens, window)), *others]


def after_a_long_prefix(bench: Bench, source: Case) -> Case:
    """Return a chunk of three queries after thousands of keys, which repeat those of `source`."""
    q = torch.cat([source.q[:1].roll(shift, dims=2) for shift in range(3)])
    return bench.case(q, _LONG_PREFIX, _blocks(source, 0, ceil_div(_LONG_PREFIX, bench.layer.block_size)))
