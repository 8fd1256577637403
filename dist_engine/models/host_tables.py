"""Fills a table that the ranks of a host share.

Each rank goes through all of its pieces, from a different start, and fills those that no one has. Two ranks that meet
at a piece write the same bytes. So no rank waits for another, and one that dies leaves nothing half done for good.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor

from dist_engine.errors import Refusal, quote
from dist_engine.host_memory import free_host_memory
from dist_engine.kernels.fp8 import as_bytes
from dist_engine.layers.host_table import HostTable
from dist_engine.models.checksum import checksum
from dist_engine.models.prefetch import PrefetchShare
from dist_engine.models.storage import WeightFile

_THREADS = 4
_GIB = 1 << 30
# A dummy byte is below this, which in FP8 is 2 ** -4.
_DUMMY_BYTES = 24
_DUMMY_ROWS = 1021


def fill_host_table(table: HostTable, report: Callable[[float], None], share: PrefetchShare) -> None:
    """Fill what is still empty, and let the rank's GPU read it. `report` is told the fraction that is done."""
    _check_memory(table)
    count = len(table.pieces)
    first = share.nth * count // share.ranks
    order = [*range(first, count), *range(first)]
    pool = ThreadPoolExecutor(_THREADS, "load")
    try:
        for done, _ in enumerate(pool.map(partial(_fill_piece, table), order), start=1):
            report(done / count)
    finally:
        pool.shutdown(cancel_futures=True)
    if table.is_read_by_gpu:
        try:
            table.memory.pin(report)
        except RuntimeError as error:
            raise Refusal(
                f"The n-gram table cannot be pinned in host memory: {quote(error)}",
                "Give the container more memory, or raise its limit on locked memory.",
            ) from None


def _check_memory(table: HostTable) -> None:
    free = free_host_memory()
    needed = table.memory.untouched_bytes()  # second, so that what another rank fills meanwhile does not count twice
    if needed > free:
        raise Refusal(
            f"The n-gram table needs {needed / _GIB:.1f} GiB of host memory, and {free / _GIB:.1f} GiB are free.",
            "Give the container more memory, or use a checkpoint whose table is in FP8 or NVFP4.",
        )


@torch.inference_mode()  # which is set for each thread
def _fill_piece(table: HostTable, index: int) -> None:
    if table.checksums[index]:
        return
    data, shard, rows = table.pieces[index]
    if shard:
        # A file of its own, since a mapped file's pages count as this process's memory until it is closed.
        data.copy_(as_bytes(WeightFile(shard.file).read(shard, rows)))
    else:
        _fill_randomly(data)
    aligned = data.clone() if data.data_ptr() % torch.int64.itemsize else data  # as the checksum reads it
    table.checksums[index] = int(checksum([aligned]), 16) >> 1 | 1  # a positive int64


def _fill_randomly(data: Tensor) -> None:
    """Repeat a few random rows, since drawing them all would take minutes."""
    random = torch.Generator().manual_seed(0)
    shape = (_DUMMY_ROWS, data.shape[1])
    if data.is_floating_point():
        rows = 0.02 * torch.randn(shape, generator=random)
    else:
        rows = torch.randint(_DUMMY_BYTES, shape, generator=random)
    for run in data.split(_DUMMY_ROWS):
        run.copy_(rows[: len(run)])
