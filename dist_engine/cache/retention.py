"""How long a cache keeps what a request has written, and how many blocks that takes."""

from typing import ClassVar

import numpy as np
from msgspec import Struct

from dist_engine.config.store import PAGE_TOKENS
from dist_engine.parallel.layout import TokenLayout
from dist_engine.protocol import GroupCapacity
from dist_engine.step import NULL_BLOCK, CacheOperation, MoveState, RollBackState, SetBlocks, ZeroBlocks


class Full(Struct, frozen=True, tag=True):
    """An entry for every token."""

    grows: ClassVar[bool] = True  # with a request's length, without a bound

    def entries_per_block(self, block_size: int) -> int:
        """On one rank."""
        return block_size

    def table_width(self, tokens: TokenLayout, max_len: int) -> int:
        """Return the entries of a request's block table."""
        return tokens.blocks_for(max_len)

    def peak_blocks(self, tokens: TokenLayout, length: int, chunk: int) -> int:
        """Return the most blocks that a request of this length holds, if a step computes `chunk` of its tokens."""
        return tokens.blocks_for(length)

    def decode_blocks(self, tokens: TokenLayout, length: int) -> int:
        """Return the blocks that a request of this length holds while it decodes."""
        return self.peak_blocks(tokens, length, chunk=1)

    def capacity(self, num_layers: int, num_blocks: int, tokens: TokenLayout) -> GroupCapacity:
        return GroupCapacity(num_layers, window=None, tokens=num_blocks * tokens.span)

    def first_page(self, num_pages: np.ndarray) -> np.ndarray:
        """Return the first of the store's pages that a request reads to go on after so many."""
        return np.zeros_like(num_pages)

    def lend_block(self, group: int, block: int, writer: int, reader: int) -> list[CacheOperation]:
        """For start-up: return the operations that let one row fill a block, and another read it."""
        return [SetBlocks.of(group, row, 0, [block]) for row in (writer, reader)]

    def harmless_operations(self, group: int) -> list[CacheOperation]:
        """For start-up: return operations that change nothing, and launch the kernels that real ones do."""
        return [ZeroBlocks(group, [NULL_BLOCK])]


class Window(Full, frozen=True):
    """An entry for each of the last `size` tokens."""

    grows: ClassVar[bool] = False
    size: int

    def peak_blocks(self, tokens: TokenLayout, length: int, chunk: int) -> int:
        visible = self.size - 1 + chunk
        return min(tokens.blocks_for(length), tokens.blocks_for(visible) + 1)  # the window can start inside a block

    def capacity(self, num_layers: int, num_blocks: int, tokens: TokenLayout) -> GroupCapacity:
        return GroupCapacity(num_layers, window=self.size, tokens=num_blocks * tokens.span)

    def first_page(self, num_pages: np.ndarray) -> np.ndarray:
        return np.maximum(num_pages * PAGE_TOKENS - self.size + 1, 0) // PAGE_TOKENS


class SnapshotWindow(Window, frozen=True):
    """A window whose entries dwarf what the model keeps of a token for good.

    The prefix cache keeps it only at a few positions, as it does a state. Otherwise one long prompt would evict all.
    """


class State(Struct, frozen=True, tag=True):
    """One entry for the whole request, which every step updates. Its methods are those of `Full`."""

    grows: ClassVar[bool] = False

    def entries_per_block(self, block_size: int) -> int:
        return 1

    def table_width(self, tokens: TokenLayout, max_len: int) -> int:
        return 2  # the block that a step reads, and the one that it writes

    def peak_blocks(self, tokens: TokenLayout, length: int, chunk: int) -> int:
        return 2

    def decode_blocks(self, tokens: TokenLayout, length: int) -> int:
        return 1

    def capacity(self, num_layers: int, num_blocks: int, tokens: TokenLayout) -> GroupCapacity:
        return GroupCapacity(num_layers, window=None, tokens=0, states=num_blocks)

    def first_page(self, num_pages: np.ndarray) -> np.ndarray:
        return np.maximum(num_pages - 1, 0)  # a state is stored as the page that it follows

    def lend_block(self, group: int, block: int, writer: int, reader: int) -> list[CacheOperation]:
        return [MoveState(group, writer, NULL_BLOCK, block), MoveState(group, reader, block, NULL_BLOCK)]

    def harmless_operations(self, group: int) -> list[CacheOperation]:
        return [RollBackState(group, NULL_BLOCK, num_rejected=1)]


Retention = Full | Window | SnapshotWindow | State
