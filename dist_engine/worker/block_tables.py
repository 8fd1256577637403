"""The running requests' block tables, and the cache operations that change them and the cache."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from dist_engine.attention.contract import starts_of, unroll
from dist_engine.buffers import as_int64, upload
from dist_engine.cache.layout import CacheLayout
from dist_engine.config.engine import EngineConfig
from dist_engine.parallel.layout import ceil_div
from dist_engine.step import NULL_BLOCK, CacheOperation, MoveState, RollBackState, SetBlocks, ZeroBlocks, ZeroSlabs
from dist_engine.worker.cache_memory import CacheMemory

OperationT = TypeVar("OperationT", ZeroBlocks, RollBackState)

# Each group's columns start at a multiple of 16 bytes, which the fastest copies of rows need.
_ALIGNMENT = 4
# A run of 2,048 blocks is quicker as a copy of its own than with an index for each entry.
_LONG_RUN_BYTES = 8192


class BlockTables:
    """One int32 matrix, on the device and mirrored on the host. Each group has some of its columns:

        row 0   | group 0: a block for each span of tokens ... | group 1: ... |
        row 1   | ...

    An entry that a request does not use names the null block. The two entries that `MoveState` sets are only on the
    host.
    """

    def __init__(self, config: EngineConfig, memory: CacheMemory, num_rows: int, device: torch.device) -> None:
        layout = CacheLayout.of(config)
        self._memory = memory
        self._device = device
        self._tokens = layout.tokens
        widths = np.array(
            [retention.table_width(layout.tokens, config.max_model_len) for retention in layout.retentions]
        )
        self._first_columns = starts_of(ceil_div(widths, _ALIGNMENT) * _ALIGNMENT)
        self._on_host = np.zeros((num_rows, self._first_columns[-1]), dtype=np.int32)
        self._on_device = torch.zeros(self._on_host.shape, dtype=torch.int32, device=device)
        columns = [slice(first, first + width) for first, width in zip(self._first_columns, widths, strict=False)]
        # By group, [rows, width].
        self.on_host = [self._on_host[:, group_columns] for group_columns in columns]
        self.on_device = [self._on_device[:, group_columns] for group_columns in columns]
        self._last_moves: list[MoveState] = []

    def slots(self, groups: list[int], rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Return [groups, tokens]: where each token lies in the cache of the DCP rank that owns it."""
        columns, offsets = np.divmod(self._tokens.local_index(positions), self._tokens.block_size)
        blocks = self._on_host[rows, self._first_columns[groups, None] + columns]
        return blocks * self._tokens.block_size + offsets

    def clear(self, rows: list[int]) -> None:
        (index,) = upload(self._device, np.array(rows))
        self._on_device.index_fill_(0, index.long(), NULL_BLOCK)

    def apply(self, operations: Sequence[CacheOperation]) -> None:
        """Apply a step's operations. All of a kind go together, so that each kind costs one upload."""
        for move in self._last_moves:  # from now on, the row reads its state where it wrote it
            entries = self.on_host[move.group][move.row]
            entries[0] = entries[1]
        self._last_moves = []
        if not operations:
            return
        by_kind: defaultdict[type, list[Any]] = defaultdict(list)
        for operation in operations:
            by_kind[type(operation)].append(operation)
        appliers: dict[type, Callable[[list[Any]], None]] = {
            RollBackState: self._roll_back_states,
            SetBlocks: self._set_blocks,
            MoveState: self._move_states,
            ZeroSlabs: self._zero_slabs,
            ZeroBlocks: self._zero_blocks,
        }
        for kind, apply in appliers.items():
            if kind in by_kind:
                apply(by_kind[kind])

    def _roll_back_states(self, operations: list[RollBackState]) -> None:
        for group, in_group in _by_group(operations).items():
            blocks = np.array([operation.block for operation in in_group])
            num_rejected = np.array([operation.num_rejected for operation in in_group])
            self._memory.roll_back(group, blocks, num_rejected)

    def _set_blocks(self, operations: list[SetBlocks]) -> None:
        short_runs = []
        for run in operations:
            if len(run.blocks) >= _LONG_RUN_BYTES:
                self._copy_run(run)
            else:
                short_runs.append(run)
        if short_runs:
            self._scatter_runs(short_runs)

    def _copy_run(self, run: SetBlocks) -> None:
        entries = self._memory.table_entries(run.group, np.frombuffer(run.blocks, dtype=np.int32))
        columns = slice(run.first, run.first + len(entries))
        on_host = self.on_host[run.group][run.row, columns]
        on_host[:] = entries
        (values,) = upload(self._device, on_host)
        self.on_device[run.group][run.row, columns] = values

    def _scatter_runs(self, operations: list[SetBlocks]) -> None:
        runs = np.array([(run.group, run.row, run.first, len(run.blocks)) for run in operations])
        groups, rows, firsts, num_bytes = runs.T
        blocks = np.frombuffer(b"".join([run.blocks for run in operations]), dtype=np.int32)
        owners, offsets = unroll(num_bytes // blocks.itemsize)
        run_starts = rows * self._on_host.shape[1] + self._first_columns[groups] + firsts
        flat_indices = run_starts[owners] + offsets
        entries = self._memory.table_entries(groups[owners], blocks.astype(np.int64))
        self._on_host.reshape(-1)[flat_indices] = entries
        places, values = upload(self._device, as_int64(flat_indices), entries)
        self._on_device.view(-1).index_put_((places,), values)

    def _move_states(self, operations: list[MoveState]) -> None:
        groups, rows, sources, targets = np.array([(op.group, op.row, op.source, op.target) for op in operations]).T
        columns = self._first_columns[groups]
        self._on_host[rows, columns] = self._memory.table_entries(groups, sources)
        self._on_host[rows, columns + 1] = self._memory.table_entries(groups, targets)
        self._last_moves = operations

    def _zero_slabs(self, operations: list[ZeroSlabs]) -> None:
        self._memory.zero_slabs(np.array([slab for operation in operations for slab in operation.slabs]))

    def _zero_blocks(self, operations: list[ZeroBlocks]) -> None:
        for group, in_group in _by_group(operations).items():
            self._memory.zero_blocks(group, np.array([block for operation in in_group for block in operation.blocks]))


def _by_group(operations: list[OperationT]) -> dict[int, list[OperationT]]:
    by_group = defaultdict(list)
    for operation in operations:
        by_group[operation.group].append(operation)
    return by_group
