"""The managers of caches with an entry for each token. A rejected or rewound token is simply overwritten."""

import math
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from dist_engine.cache.block_pool import BlockPool
from dist_engine.cache.keys import BlockRange
from dist_engine.cache.layout import CacheLayout
from dist_engine.cache.manager import CacheManager, CacheUser, PageBlocks, Unsaved
from dist_engine.config.store import PAGE_TOKENS
from dist_engine.step import NULL_BLOCK, CacheOperation, SetBlocks, ZeroBlocks


@dataclass(slots=True, eq=False)
class BlockTable:
    """A request's blocks in one cache group."""

    blocks: "array[int]"
    first: int  # the ones before it have left the window
    num_sent: int  # how many the ranks have been told of
    first_whole: int = 0  # a load has filled only the end of the one before it, which the window reaches
    num_loaded: int = 0  # these must not be zeroed


def _null_blocks(count: int) -> "array[int]":
    return array("i", [NULL_BLOCK]) * count


class FullAttentionManager(CacheManager):
    """Holds every token."""

    def __init__(self, layout: CacheLayout, pool: BlockPool, group: int) -> None:
        super().__init__(layout, pool, group)
        self._tables: dict[CacheUser, BlockTable] = {}

    def _first_position(self, position: int) -> int:
        """Return the first position that the query at this one reads."""
        return 0

    def _first_block(self, position: int) -> int:
        return self._first_position(position) // self._span

    def _next_release(self, table: BlockTable) -> float:
        """Return the position from which the table's first block is no longer read."""
        return math.inf

    def longest_hit(self, keys: Sequence[bytes], limit: int) -> int:
        return limit  # every prefix of a match is cached

    def longest_match(self, keys: Sequence[bytes], limit: int) -> int:
        return len(self.blocks.cached_blocks(keys, 0, limit))

    def blocks_to_admit(self, user: CacheUser, token_budget: int) -> int:
        first = self._first_block(user.computed)
        retention = self._layout.retentions[self.group]
        peak = retention.peak_blocks(self._layout.tokens, user.length - first * self._span, token_budget)
        return peak - len(self._cached_blocks(user))

    def _cached_blocks(self, user: CacheUser) -> "array[int]":
        """Return the cached ones among the blocks that a request reads first, up to the first that is not."""
        return self.blocks.cached_blocks(user.keys.known, self._first_block(user.computed), user.computed // self._span)

    def admit(self, user: CacheUser, match: int) -> None:
        first = self._first_block(user.computed)
        cached = self._cached_blocks(user)
        self._pool.share(self.blocks, cached)
        self._tables[user] = BlockTable(_null_blocks(first) + cached, first, num_sent=first)

    def blocks_to_load(self, user: CacheUser) -> int:
        return self.prepare_extension(user, user.computed, operations=[])

    def start_load(self, user: CacheUser, new_blocks: list[int], operations: list[CacheOperation]) -> PageBlocks:
        table = self._tables[user]
        first_page = max(len(table.blocks) * self._span, self._first_position(user.computed)) // PAGE_TOKENS
        pages = range(first_page, user.computed // PAGE_TOKENS)
        table.blocks.fromlist(new_blocks)
        table.num_loaded = self._layout.tokens.blocks_for(user.computed)
        blocks = [table.blocks[page // self._pages_per_block] for page in pages]
        # Kernels read whole blocks, and the writer's can have ended elsewhere than this layout's.
        partly_filled = set()
        if pages and pages.start % self._pages_per_block:
            partly_filled.add(blocks[0])
            table.first_whole = table.first + 1
        if pages and pages.stop % self._pages_per_block:
            partly_filled.add(blocks[-1])
        if partly_filled:
            operations.append(ZeroBlocks(self.group, sorted(partly_filled)))
        return PageBlocks(list(pages), blocks)

    def _blocks_to_save(self, user: CacheUser, has_finished: bool) -> Iterable[int]:
        """Return their places in the request, in rising order."""
        # Of a window, the prompt's earlier blocks would serve only prompts that branch off there.
        last_safe_hit = user.near_prompt_end // self._span * self._span
        return range(max(user.num_saved, self._first_block(last_safe_hit)), user.num_committed)

    def unsaved(self, user: CacheUser, has_finished: bool) -> Unsaved:
        table = self._tables[user]
        first_held = max(table.first, table.first_whole)
        entries = PageBlocks([], [])
        for index in self._blocks_to_save(user, has_finished):
            block = table.blocks[index] if index >= first_held else self.blocks.block_of.get(user.keys.known[index])
            if block:
                entries.pages.extend(range(index * self._pages_per_block, (index + 1) * self._pages_per_block))
                entries.blocks.extend([block] * self._pages_per_block)
        return Unsaved(entries, replaced_pages=[])

    def prepare_extension(self, user: CacheUser, end: int, operations: list[CacheOperation]) -> int:
        # The whole prompt at once, so that two long ones cannot starve each other halfway.
        return self._missing_blocks(user, max(end, user.length))

    def _missing_blocks(self, user: CacheUser, end: int) -> int:
        return max(self._layout.tokens.blocks_for(end) - len(self._tables[user].blocks), 0)

    def extend(self, user: CacheUser, end: int, new_blocks: list[int], operations: list[CacheOperation]) -> float:
        table = self._tables[user]
        table.blocks.fromlist(new_blocks)
        num_blocks = self._layout.tokens.blocks_for(end)
        if num_blocks > table.num_sent:
            operations.append(
                SetBlocks.of(self.group, user.row, table.num_sent, table.blocks[table.num_sent : num_blocks])
            )
            # Kernels read a block's tail too, where the last owner may have left a NaN.
            num_filled = min(end, user.length) // self._span  # drafts may be rejected, so they fill nothing
            unfilled = table.blocks[max(table.num_sent, table.num_loaded, num_filled) : num_blocks]
            if unfilled:
                operations.append(ZeroBlocks(self.group, unfilled.tolist()))
            table.num_sent = num_blocks
        return min(num_blocks * self._span, self._next_release(table))

    def publish(self, user: CacheUser, num_blocks: int) -> None:
        table = self._tables[user]
        offered = range(max(user.num_published, table.first, table.first_whole), num_blocks)
        for index in offered:
            self.blocks.publish(table.blocks[index], user.keys.known[index])
        if self.blocks.offers is not None:
            self.blocks.offers.append(BlockRange(user.keys, offered))

    def commit(self, user: CacheUser, num_blocks: int) -> None:
        self.blocks.commit(self._tables[user].blocks[user.num_committed : num_blocks])

    def free(self, user: CacheUser) -> None:
        table = self._tables.pop(user)
        # Last block first, so that a prefix's tail is evicted before its more widely shared head.
        self._pool.release(self.blocks, table.blocks[table.first :][::-1])


class SlidingWindowManager(FullAttentionManager):
    """Holds the window. Older blocks are released as the request moves on, and a hit needs only the last ones.

    A block that is released before its request samples stays pending, since those logits did not read it.
    """

    def __init__(self, layout: CacheLayout, pool: BlockPool, group: int, window: int) -> None:
        super().__init__(layout, pool, group)
        self._window = window

    def _first_position(self, position: int) -> int:
        return max(position - self._window + 1, 0)

    def _next_release(self, table: BlockTable) -> float:
        return (table.first + 1) * self._span + self._window - 1

    def longest_hit(self, keys: Sequence[bytes], limit: int) -> int:
        hit = limit
        for block in reversed(range(limit)):
            if block < self._first_block(hit * self._span):
                break
            if keys[block] not in self.blocks.block_of:
                hit = block
        return hit

    def longest_match(self, keys: Sequence[bytes], limit: int) -> int:
        return self.longest_hit(keys, limit)

    def prepare_extension(self, user: CacheUser, end: int, operations: list[CacheOperation]) -> int:
        table = self._tables[user]
        first = self._first_block(user.computed)
        if first > table.first:
            self._pool.release(self.blocks, table.blocks[table.first : first])
            null_blocks = _null_blocks(first - table.first)
            table.blocks[table.first : first] = null_blocks
            operations.append(SetBlocks.of(self.group, user.row, table.first, null_blocks))
            table.first = first
        return self._missing_blocks(user, end)
