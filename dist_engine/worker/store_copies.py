"""A rank's part of the copies between its cache and its host's store.

Each direction has a thread and a CUDA stream of its own, so that no step waits for a copy, and no load for a save.
"""

import logging
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_engine.buffers import as_int64, upload
from dist_engine.errors import quote
from dist_engine.kernels import registry as kernels
from dist_engine.kernels.proof import Proof, count_differences
from dist_engine.step import Copied, CopiedEntries, StoreCopy
from dist_engine.store.entries import EntryForm, Part
from dist_engine.store.messages import NO_OFFSET
from dist_engine.worker.cache_memory import CacheMemory
from dist_engine.worker.store_memory import MappedStore

log = logging.getLogger("dist_engine")


class GroupShare(NamedTuple):
    """What a rank copies of one cache group."""

    form: EntryForm  # of its host's entries
    part: Part
    saves: bool  # of the host's ranks with equal parts, only one does


class _Rows(NamedTuple):
    """The rows of one tensor to copy. The offsets are [offsets, cache | store], as for `copy_rows`."""

    tokens: np.ndarray
    heads: np.ndarray  # in every layer
    row_bytes: int


class StoreCopier:
    """`host` is this rank's place among its replica's hosts. `report` sends the leader each copy's outcome."""

    def __init__(
        self,
        cache: CacheMemory,
        store: MappedStore,
        shares: Sequence[GroupShare],
        host: int,
        report: Callable[[Copied], None],
    ) -> None:
        self._cache = cache
        self._store = store
        self._shares = shares
        self._host = host
        self._report = report
        self._report_lock = threading.Lock()
        self._device = cache.bytes.device
        self._is_detached = False
        # By `to_store`.
        self._threads = {
            to_store: ThreadPoolExecutor(1, initializer=self._use_own_stream) for to_store in (False, True)
        }

    def _use_own_stream(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
            torch.cuda.set_stream(torch.cuda.Stream(priority=-1))

    def start(self, copies: list[StoreCopy]) -> None:
        """Start copies that come after all the work that has been launched so far."""
        earlier_work = torch.cuda.current_stream().record_event() if self._device.type == "cuda" else None
        for copy in copies:
            self._threads[copy.to_store].submit(self._run, copy, earlier_work)

    def detach(self) -> None:
        """Let go of the memory of a store that has ended, so that its successor has room. All later copies fail."""
        self._is_detached = True
        for thread in self._threads.values():
            thread.submit(lambda: None).result()  # it runs after any copy that has begun
        self._store.close()

    def close(self) -> None:
        for thread in self._threads.values():
            thread.shutdown(cancel_futures=True)

    def _run(self, copy: StoreCopy, earlier_work: torch.cuda.Event | None) -> None:
        has_failed = self._is_detached
        try:
            if not has_failed:
                self._copy(copy, earlier_work)
        except Exception as error:
            has_failed = True
            log.warning("A copy %s the store failed: %s", "to" if copy.to_store else "from", quote(error))
        with self._report_lock:
            self._report(Copied(copy.number, has_failed))

    def _copy(self, copy: StoreCopy, earlier_work: torch.cuda.Event | None) -> None:
        """Return only when the device has ended all that was launched, also after an error."""
        if earlier_work:
            earlier_work.wait()
        try:
            for entries in copy.entries:
                share = self._shares[entries.group]
                if not share.part.is_empty and (share.saves or not copy.to_store):
                    for rows in self._rows(share, entries):
                        _copy_rows(rows, self._cache.bytes, self._store.bytes, copy.to_store)
        finally:
            if earlier_work:
                done = torch.cuda.Event(blocking=True)  # or the wait would spin on a core
                done.record()
                done.synchronize()

    def _rows(self, share: GroupShare, entries: CopiedEntries) -> Iterator[_Rows]:
        """Yield the rows that this rank holds of some entries, for each of the group's tensors."""
        form, part, _ = share
        offsets = np.frombuffer(entries.offsets[self._host], dtype=np.int64)
        has_place = offsets != NO_OFFSET
        if not has_place.any():
            return
        offsets = offsets[has_place]
        self._store.pin(offsets, form.entry_bytes)
        blocks = np.frombuffer(entries.blocks, dtype=np.int32)[has_place].astype(np.int64)
        pages = np.frombuffer(entries.pages, dtype=np.int32)[has_place].astype(np.int64)

        # These are by token that this rank owns.
        positions = form.row_positions(pages)
        entry, place_in_page = np.nonzero(form.is_held(part, positions))
        if not len(entry):
            return
        block_size = part.tokens.block_size
        token_in_block = part.tokens.local_index(positions[entry, place_in_page]) % block_size
        place_in_block = token_in_block // math.gcd(block_size, form.tokens_per_entry)
        block_starts = self._cache.block_starts(form.group, blocks)[entry]
        entry_starts = offsets[entry]

        # These are [layers, heads].
        heads = np.arange(part.heads.size)
        layers_in_entry = np.arange(*part.layers)[:, None] - form.layers.start
        heads_in_entry = layers_in_entry * form.heads.size + part.heads.start - form.heads.start + heads

        for tensor, row_bytes in enumerate(form.row_bytes):
            tokens_in_cache = block_starts + place_in_block * (part.heads.size * row_bytes)
            tokens_in_store = entry_starts + place_in_page * row_bytes
            heads_in_cache = self._cache.tensor_starts(form.group, tensor)[:, None] + heads * row_bytes
            heads_in_store = form.tensor_starts[tensor] + heads_in_entry * (form.num_tokens * row_bytes)
            yield _Rows(
                tokens=np.column_stack([tokens_in_cache, tokens_in_store]),
                heads=np.column_stack([heads_in_cache.ravel(), heads_in_store.ravel()]),
                row_bytes=row_bytes,
            )


def _copy_rows(rows: _Rows, cache: Tensor, store: Tensor, to_store: bool) -> None:
    columns = slice(None, None, 1 if to_store else -1)  # the source's offset comes first
    outer, inner = upload(cache.device, as_int64(rows.tokens[:, columns]), as_int64(rows.heads[:, columns]))
    source, target = (cache, store) if to_store else (store, cache)
    kernels.copy_rows(outer, inner, source, target, rows.row_bytes)


def prove_copies(forms: Sequence[EntryForm], device: torch.device) -> None:
    """Copy rows of each size to memory that is shared and pinned as the store's is, and back. Refuses if any differ."""
    for row_bytes in sorted({size for form in forms for size in form.row_bytes}):
        _prove_rows(row_bytes, device)


def _prove_rows(row_bytes: int, device: torch.device) -> None:
    num_tokens = 5
    num_heads = 3
    tokens = np.arange(num_tokens)[:, None] * [num_heads, 1] * row_bytes
    heads = np.arange(num_heads)[:, None] * [1, num_tokens] * row_bytes
    rows = _Rows(tokens, heads, row_bytes)
    cached = torch.randint(256, (num_tokens, num_heads, row_bytes), dtype=torch.uint8, generator=torch.Generator())

    def round_trip() -> Tensor:
        descriptor = os.memfd_create("dist-engine-proof")
        os.ftruncate(descriptor, cached.numel())
        with closing(MappedStore(descriptor, cached.numel(), device)) as store:
            store.pin(np.array([0]), cached.numel())
            loaded = torch.zeros(cached.numel(), dtype=torch.uint8, device=device)
            _copy_rows(rows, cached.flatten().to(device), store.bytes, to_store=True)
            _copy_rows(rows, loaded, store.bytes, to_store=False)
            return torch.cat([loaded.cpu(), store.bytes])

    Proof(
        name=f"Copying rows of {row_bytes} bytes to host memory and back",
        run=round_trip,
        reference=lambda: torch.cat([cached.flatten(), cached.transpose(0, 1).flatten()]),
        tolerance=0,
        measure=count_differences,
        if_wrong="changes {error:.0f} of them",
        remedy="Drop --kv-offloading-size and --kv-transfer-config.",
    ).check()
