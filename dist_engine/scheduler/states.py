"""The cache group of recurrent states: one block for each running request, and snapshots for the prefix cache.

A step reads a state from one block and can write it to another. So a snapshot is never copied: a request that is at
the right position moves on to a new block, and leaves its old one in the prefix cache. It does so

- where its cached keys and values ended with no snapshot, since other prompts branch there too;
- near the end of its prompt, where the conversation's next turn still matches;
- at each later block, in place of the snapshot before, so that one is left at the end of its reply.
"""

import math
from collections.abc import Sequence

from dist_engine.cache.block_pool import BlockPool
from dist_engine.parallel.cache_layout import NULL_BLOCK
from dist_engine.scheduler.request import NOT_READY, RecurrentState, RunningRequest, Status
from dist_engine.step import CacheOperation, MoveState, RollBackState

# A chat template rewrites a prompt's last few tokens, such as an opening <think>, once the reply follows them.
_REWRITTEN_TOKENS = 8
# Drafts would jump over the positions where a snapshot can be taken, so they are cut short about this often.
_DRAFTING_PERIOD = 64


class StateManager:
    def __init__(self, pool: BlockPool, span: int, spacing: int) -> None:
        """A snapshot that would save fewer than `spacing` tokens is not worth its memory."""
        self._pool, self.blocks, self._span, self._spacing = pool, pool.groups[-1], span, spacing
        self._drafting_period = math.ceil(_DRAFTING_PERIOD / span) * span
        self._one_block = [0] * (len(pool.groups) - 1) + [1]
        self._coming: set[bytes] = set()  # the snapshots that running prefills will leave
        self._due: list[tuple[RunningRequest, int]] = []  # who starts this step at a snapshot's position
        self._source_blocks: dict[RunningRequest, int] = {}  # the blocks that the last step only read

    def longest_hit(self, hashes: Sequence[bytes], most: int) -> int:
        return next((count for count in range(most, 0, -1) if hashes[count - 1] in self.blocks.block_of), 0)

    def is_coming(self, hashes: Sequence[bytes]) -> bool:
        return bool(self._coming) and not self._coming.isdisjoint(hashes)

    def admit(self, running: RunningRequest, matched: int, snapshots: bool) -> None:
        """`matched` is how many of the request's blocks of keys and values were cached."""
        request, start, span = running.request, running.computed, self._span
        block = self.blocks.block_of[request.keys.known[start // span - 1]] if start else NULL_BLOCK
        self._pool.share(self.blocks, [block] if block else [])
        state = running.state = RecurrentState(block, next_snapshot=start + self._spacing if snapshots else math.inf)
        for position in sorted((matched * span, (request.prompt_len - _REWRITTEN_TOKENS) // span * span)):
            if position >= state.next_snapshot:
                request.keys.up_to(position // span)
                state.coming[position] = request.keys.known[position // span - 1]
                state.next_snapshot = position + self._spacing
        self._coming.update(state.coming.values())
        # `rewind` undoes a whole step, which must then be the one token that a pause takes back.
        state.stops = [*state.coming, running.length - 1] if request.sampling.grammar else [*state.coming]

    def next_stop(self, running: RunningRequest) -> float:
        """The position that its drafts must not pass."""
        assert running.state is not None
        earliest, period = max(running.state.next_snapshot, running.computed + 1), self._drafting_period
        return earliest if earliest == math.inf else math.ceil(earliest / period) * period

    def needs_block(self, running: RunningRequest) -> bool:
        """A request with a grammar never overwrites its state, since a step whose mask is late is run again."""
        assert running.state is not None
        return not running.state.is_own or bool(running.request.sampling.grammar)

    def advance(self, running: RunningRequest, new: list[int], operations: list[CacheOperation]) -> None:
        """`new` holds a block if `needs_block` asked for one."""
        state, position = running.state, running.computed
        assert state is not None
        if state.rejected:
            operations.append(RollBackState(state.block, state.rejected))
            state.rejected = 0
        if new:
            self._move(running, new[0], operations)
        if position in state.coming or (position >= state.next_snapshot and position % self._span == 0):
            self._due.append((running, position))
        if running.request.sampling.grammar:
            running.ready_until = NOT_READY

    def _move(self, running: RunningRequest, block: int, operations: list[CacheOperation]) -> None:
        assert running.state is not None
        operations.append(MoveState(running.row, running.state.block, block))
        self._source_blocks[running] = running.state.block
        running.state.block = block
        running.state.is_own = True

    def begin_step(self) -> None:
        """Release the states that the last step only read. Released earlier, they could be reused in that step."""
        for running in [each for each in self._source_blocks if not self._may_rewind(each)]:
            self._pool.release(self.blocks, filter(None, [self._source_blocks.pop(running)]))

    def _may_rewind(self, running: RunningRequest) -> bool:
        """Under pipeline parallelism, later steps are scheduled before a step's mask is known to be late."""
        is_unsettled = running.status in (Status.AWAITING_RESULT, Status.PAUSED)
        return is_unsettled and bool(running.request.sampling.grammar)

    def end_step(self, operations: list[CacheOperation]) -> None:
        """Take the step's snapshots with the room that is left, so that none causes a preemption."""
        for running, position in self._due:
            request, state = running.request, running.state
            assert state is not None
            request.keys.up_to(position // self._span)
            name = request.keys.known[position // self._span - 1]
            is_in_prompt = position in state.coming  # those are never replaced
            state.coming.pop(position, None)
            self._coming.discard(name)
            if name in self.blocks.block_of:
                continue
            if state.latest in self.blocks.block_of:
                self._pool.evict(self.blocks, self.blocks.block_of[state.latest])
            if running not in self._source_blocks and self._pool.has_room(self._one_block):
                self._move(running, self._pool.allocate(self._one_block, operations)[-1][0], operations)
            if running in self._source_blocks:
                self.blocks.publish(self._source_blocks[running], name)
                state.latest = b"" if is_in_prompt else name
        self._due.clear()

    def rewind(self, running: RunningRequest) -> None:
        """Go back to the state before the last step that was scheduled."""
        assert running.state is not None
        self._source_blocks[running], running.state.block = running.state.block, self._source_blocks[running]

    def free(self, running: RunningRequest) -> None:
        assert running.state is not None
        self._coming.difference_update(running.state.coming.values())
        self._pool.release(self.blocks, [running.state.block] if running.state.block else [])
