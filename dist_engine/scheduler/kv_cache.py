"""Gives requests their blocks, with one manager for each cache group, and keeps the prefix cache."""

import math
from collections.abc import Sequence

from dist_engine.cache.block_pool import BlockPool, GroupBlocks
from dist_engine.parallel.cache_layout import NULL_BLOCK, CacheLayout
from dist_engine.scheduler.request import BlockTable, Request, RunningRequest
from dist_engine.scheduler.states import StateManager
from dist_engine.step import CacheOperation, SetBlocks, ZeroBlocks


class FullAttentionManager:
    """Holds every token. Positions are counted in tokens, and hits in blocks of `span` tokens."""

    def __init__(self, blocks: GroupBlocks, span: int) -> None:
        self.blocks, self.span = blocks, span

    def first_block(self, position: int) -> int:
        """The first that the query at this position reads."""
        return 0

    def next_release(self, first: int) -> float:
        """The position from which block `first` is no longer read."""
        return math.inf

    def reach(self, end: int, length: int) -> int:
        """The position up to which a request needs blocks, to compute up to `end` of its `length` tokens."""
        return max(end, length)  # the whole prompt at once, so that two long ones cannot starve each other halfway

    def longest_hit(self, hashes: Sequence[bytes], most: int) -> int:
        return next((n for n in range(most) if hashes[n] not in self.blocks.block_of), most)


class SlidingWindowManager(FullAttentionManager):
    """Holds the window. Older blocks are released as the request moves on, and a hit needs only the last ones."""

    def __init__(self, blocks: GroupBlocks, span: int, window: int) -> None:
        super().__init__(blocks, span)
        self._window = window

    def first_block(self, position: int) -> int:
        return max(position - self._window + 1, 0) // self.span

    def next_release(self, first: int) -> float:
        return (first + 1) * self.span + self._window - 1

    def reach(self, end: int, length: int) -> int:
        return end

    def longest_hit(self, hashes: Sequence[bytes], most: int) -> int:
        for block in reversed(range(most)):
            if block < self.first_block(most * self.span):
                break
            if hashes[block] not in self.blocks.block_of:
                most = block
        return most


def _longest_hit(managers: Sequence[FullAttentionManager | StateManager], hashes: Sequence[bytes], most: int) -> int:
    agreed = -1
    while most != agreed:  # a shorter hit can need blocks of a window that a longer one did not
        agreed = most
        for manager in managers:
            most = manager.longest_hit(hashes, most)
    return most


class KVCacheManager:
    def __init__(self, layout: CacheLayout, slabs: int, token_budget: int, prefix_caching: bool) -> None:
        self._layout, self._span, self._token_budget = layout, layout.tokens.span, token_budget
        self._prefix_caching, self.pool = prefix_caching, BlockPool(slabs, layout.blocks_per_slab)
        self._managers = [
            SlidingWindowManager(blocks, self._span, window) if window else FullAttentionManager(blocks, self._span)
            for blocks, window in zip(self.pool.groups, layout.windows, strict=False)
        ]
        self.states = StateManager(self.pool, self._span, layout.snapshot_spacing) if layout.has_states else None

    def admit(self, request: Request, row: int) -> RunningRequest | None:
        """The request with the blocks of its cached prefix, if there is room for the rest of its prompt."""
        caches, length = self._prefix_caching and request.uses_prefix_cache, len(request.tokens)
        # The last token is always computed, since its logits are not cached.
        most = (length - 1) // self._span if caches and not request.scores_prompt else 0
        request.keys.up_to(most)
        hit = matched = _longest_hit(self._managers, request.keys.known, most)
        if self.states:
            hit = _longest_hit([self.states, *self._managers], request.keys.known, matched)
            if self.states.is_coming(request.keys.known[hit:most]):
                return None  # rather than compute the same prefix beside another request
        firsts = [manager.first_block(hit * self._span) for manager in self._managers]
        missing = [
            self._layout.peak_blocks(group, length - first * self._span, self._token_budget) - (hit - first)
            for group, first in enumerate(firsts)
        ]
        missing += [2 if request.sampling.grammar else 1] if self.states else []
        if not self.pool.has_room(missing):
            return None
        running = RunningRequest(request, row, computed=hit * self._span, length=length, published=hit)
        for manager, first in zip(self._managers, firsts, strict=True):
            cached = [manager.blocks.block_of[name] for name in request.keys.known[first:hit]]
            self.pool.share(manager.blocks, cached)
            running.tables.append(BlockTable([NULL_BLOCK] * first + cached, first, sent=first))
        if self.states:
            self.states.admit(running, matched, caches)
        if not self.pool.has_room(missing):  # the cached blocks were part of the room
            self.free(running)
            return None
        return running

    def extend(self, running: RunningRequest, end: int, operations: list[CacheOperation]) -> bool:
        """Ready the request's tables for a step that computes up to `end`. Returns whether there was room.

        That also releases the blocks that have left a window, and readies a recurrent state for the step.
        """
        blocks_for = self._layout.tokens.blocks_for
        missing = []
        for group, table in enumerate(running.tables):
            self._release_behind(running, group, operations)
            needed = blocks_for(self._managers[group].reach(end, running.length))
            missing.append(max(needed - len(table.blocks), 0))
        if self.states:
            missing.append(self.states.needs_block(running))
        if not self.pool.has_room(missing):
            return False
        allocated = self.pool.allocate(missing, operations)
        num_blocks = blocks_for(end)
        running.ready_until = num_blocks * self._span
        num_filled = min(end, running.length) // self._span  # drafts may be rejected, so they fill nothing
        for group, table in enumerate(running.tables):
            table.blocks += allocated[group]
            if num_blocks > table.sent:
                operations.append(SetBlocks(group, running.row, table.sent, table.blocks[table.sent : num_blocks]))
                # Kernels read a block's tail too, where the last owner may have left a NaN.
                unfilled = table.blocks[max(table.sent, num_filled) : num_blocks]
                if unfilled:
                    operations.append(ZeroBlocks(group, unfilled))
                table.sent = num_blocks
            running.ready_until = min(running.ready_until, self._managers[group].next_release(table.first))
        if self.states:
            self.states.advance(running, allocated[-1], operations)
        return True

    def _release_behind(self, running: RunningRequest, group: int, operations: list[CacheOperation]) -> None:
        """Release the blocks that have left the request's window."""
        manager = self._managers[group]
        table = running.tables[group]
        first = manager.first_block(running.computed)
        if first > table.first:
            self.pool.release(manager.blocks, table.blocks[table.first : first])
            null_blocks = [NULL_BLOCK] * (first - table.first)
            table.blocks[table.first : first] = null_blocks
            operations.append(SetBlocks(group, running.row, table.first, null_blocks))
            table.first = first

    def publish(self, running: RunningRequest) -> None:
        """Offer full blocks for reuse, even to this same step: each layer writes all its keys before it attends."""
        request = running.request
        full = min(running.computed, len(request.tokens)) // self._span
        if self._prefix_caching and request.uses_prefix_cache:
            request.keys.up_to(full)
            for manager, table in zip(self._managers, running.tables, strict=True):
                for index in range(max(running.published, table.first), full):
                    manager.blocks.publish(table.blocks[index], request.keys.known[index])
        running.published = full

    def evict(self, request: Request) -> None:
        """Take every block of this request's tokens out of the prefix cache, whoever computed it."""
        for blocks in self.pool.groups:
            for name in blocks.block_of.keys() & request.keys.known:
                self.pool.evict(blocks, blocks.block_of[name])

    def free(self, running: RunningRequest) -> None:
        for manager, table in zip(self._managers, running.tables, strict=True):
            # Last block first, so that a prefix's tail is evicted before its more widely shared head.
            self.pool.release(manager.blocks, reversed(table.blocks[table.first :]))
        if self.states:
            self.states.free(running)
