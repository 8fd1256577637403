"""Puts this host's entries together from a peer's, whose hosts may hold other layers, heads and tokens of them."""

from collections.abc import Sequence

import numpy as np

from dist_engine.store.entries import EntryForm, Interval, Part
from dist_engine.store.peer.nixl_process import TransferFailed


def choose_shards(ours: EntryForm, theirs: Sequence[EntryForm]) -> list[int]:
    """Return which of a peer's shards to read, so as to have all that this host's ranks hold of a cache group.

    Shards can be copies of each other, as MLA's are under TP. Only the first of those is read.
    """
    if any((form.retention, form.row_bytes) != (ours.retention, ours.row_bytes) for form in theirs):
        raise TransferFailed("it caches another model, or in another type")
    their_dcp = max((part.tokens.dcp for form in theirs for part in form.parts), default=1)
    is_lacking = np.zeros((ours.layers.stop, ours.heads.stop, their_dcp), dtype=bool)  # [layer, head, their DCP rank]
    for part in ours.parts:
        is_lacking[slice(*part.layers), slice(*part.heads)] = True
    chosen = []
    for index, form in enumerate(theirs):
        num_lacking = is_lacking.sum()
        for part in form.parts:
            is_lacking[slice(*part.layers), slice(*part.heads), part.dcp_rank] = False
        if is_lacking.sum() < num_lacking:
            chosen.append(index)
    if is_lacking.any():
        raise TransferFailed("its hosts lack some of the layers or heads")
    return chosen


def copy_overlap(source: memoryview, theirs: EntryForm, target: memoryview, ours: EntryForm, page: int) -> None:
    """Copy what a peer's entry has of ours. `page` is their place in the request, which decides DCP's tokens."""
    if theirs.is_whole and ours.is_whole:
        np.frombuffer(target, np.uint8)[:] = np.frombuffer(source, np.uint8)  # NumPy releases the GIL
        return
    tensors = list(zip(_tensors(source, theirs), _tensors(target, ours), strict=True))
    for part in theirs.parts:
        layers = _intersection(part.layers, ours.layers)
        heads = _intersection(part.heads, ours.heads)
        if layers.size <= 0 or heads.size <= 0:
            continue
        tokens = _tokens_of(theirs, part, page)
        in_source = (_within(layers, theirs.layers), _within(heads, theirs.heads), tokens)
        in_target = (_within(layers, ours.layers), _within(heads, ours.heads), tokens)
        for source_tensor, target_tensor in tensors:
            target_tensor[in_target] = source_tensor[in_source]


def _tensors(entry: memoryview, form: EntryForm) -> list[np.ndarray]:
    """Views of an entry's tensors, each [layer, head, token, row bytes]."""
    return [
        np.ndarray((form.layers.size, form.heads.size, form.num_tokens, row_bytes), np.uint8, entry, offset=start)
        for start, row_bytes in zip(form.tensor_starts[:-1], form.row_bytes, strict=True)
    ]


def _tokens_of(form: EntryForm, part: Part, page: int) -> slice | np.ndarray:
    """The places in a page that a part holds."""
    if part.tokens.dcp == 1:
        return slice(None)
    return np.flatnonzero(form.is_held(part, form.row_positions(np.array([page]))))


def _intersection(first: Interval, second: Interval) -> Interval:
    return Interval(max(first.start, second.start), min(first.stop, second.stop))


def _within(inner: Interval, outer: Interval) -> slice:
    return slice(inner.start - outer.start, inner.stop - outer.start)
