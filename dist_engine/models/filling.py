"""Copies a rank's slices from a checkpoint into its weights, on several threads.

One thread copies a mapped file at about 3 GB/s, since it has to fault in each few pages.
"""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from typing import NamedTuple

import torch

from dist_engine.kernels.fp8 import BLOCK
from dist_engine.layers.source import Stored, WeightSource
from dist_engine.layers.weights import Target, Weights
from dist_engine.models.prefetch import Prefetcher

_THREADS = 4
# A larger slice is cut into runs of rows, so that a huge embedding is never mapped or converted whole.
_MAX_PIECE_ELEMENTS = 1 << 26
# A mapped file's pages count as this process's memory until it is closed, so the files are closed this often.
_MAX_MAPPED_ELEMENTS = 1 << 28


class _Copy(NamedTuple):
    stored: Stored
    target: Target

    @property
    def elements(self) -> int:
        return math.prod(self.target.data.shape)

    @property
    def mapped_elements(self) -> int:
        """Reading some columns maps their whole rows."""
        part = self.target.part
        return len(part.ranges[0]) * math.prod(part.shape[1:])


def fill_weights(
    weights: Weights,
    source: WeightSource,
    prefetcher: Prefetcher,
    close_files: Callable[[], None],
    report: Callable[[float], None],
) -> None:
    """Fill every target of `weights`, in the order of the files. `report` is told the fraction that is done."""
    copies = _list_copies(weights, source)
    total = sum(copy.elements for copy in copies)
    done = 0

    @torch.inference_mode()  # which is set for each thread
    def run(copy: _Copy) -> int:
        part, method, data = copy.target
        method.load(data, source, copy.stored, part)
        return copy.elements

    pool = ThreadPoolExecutor(_THREADS, "load", initializer=_use_device, initargs=(weights.device,))
    try:
        for batch in _batches(copies):
            prefetcher.reached(batch[-1].stored.file)
            for finished in as_completed([pool.submit(run, copy) for copy in batch]):
                done += finished.result()
                report(done / total)  # after every copy, so that a slow disk is not taken for a stalled rank
            close_files()
    finally:
        pool.shutdown(cancel_futures=True)
    report(1.0)


def _use_device(device: torch.device) -> None:
    """Select the rank's GPU. A new thread would otherwise be on the first, and could take memory there."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def _list_copies(weights: Weights, source: WeightSource) -> list[_Copy]:
    copies = []
    for target in weights.targets:
        stored = source.find(target.part.name)
        assert stored is not None
        copies += [_Copy(stored, piece) for piece in _cut_into_pieces(target)]
    return sorted(copies, key=lambda copy: (copy.stored.file, copy.stored.key))


def _cut_into_pieces(target: Target) -> Iterator[Target]:
    """Yield a slice in runs of rows, each of which is whole blocks of FP8 scales."""
    part, method, data = target
    if math.prod(data.shape) == 0:
        return
    rows = part.ranges[0]
    row_elements = math.prod(part.shape[1:])
    max_rows = max(_MAX_PIECE_ELEMENTS // row_elements // BLOCK, 1) * BLOCK
    if len(rows) <= max_rows:
        yield target
        return
    for start in range(0, len(rows), max_rows):
        piece = slice(start, start + max_rows)
        yield Target(replace(part, rows=rows[piece]), method, data[piece])


def _batches(copies: list[_Copy]) -> Iterator[list[_Copy]]:
    """Yield runs of copies that map little enough between them."""
    batch: list[_Copy] = []
    mapped = 0
    for copy in copies:
        if batch and mapped + copy.mapped_elements > _MAX_MAPPED_ELEMENTS:
            yield batch
            batch = []
            mapped = 0
        batch.append(copy)
        mapped += copy.mapped_elements
    if batch:
        yield batch
