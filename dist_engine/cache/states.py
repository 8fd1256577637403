"""The manager of recurrent states: one block for each running request, and snapshots for the prefix cache.

A step reads a state from one block and can write it to another. So a snapshot is never copied: a request that is at
the right position moves on to a new block, and leaves its old one in the prefix cache. It does so

- where its cached keys and values ended with no snapshot, since other prompts branch there too;
- near the end of its prompt, where the conversation's next turn still matches;
- at each later block, in place of the snapshot before, so that one is left at the end of its reply.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dist_engine.cache.block_pool import BlockPool
from dist_engine.cache.keys import BlockRange
from dist_engine.cache.layout import CacheLayout
from dist_engine.cache.manager import NOT_READY, CacheManager, CacheUser, PageBlocks, Unsaved
from dist_engine.cache.retention import State
from dist_engine.config.store import PAGE_TOKENS
from dist_engine.step import NULL_BLOCK, CacheOperation, MoveState, RollBackState

# Drafts would jump over the positions where a snapshot can be taken, so they are cut short about this often.
_DRAFTING_PERIOD = 64
# A snapshot is taken only if the tokens that it saves have this share of its bytes in keys and values.
_SNAPSHOT_WORTH = 1 / 8
# A reply's snapshots go to the store only this often, and at its end. Every block's would fill the host link.
_TOKENS_BETWEEN_SAVES = 256


class _Snapshot(NamedTuple):
    num_blocks: int  # of the prefix that it stands for
    block: int
    is_replaceable: bool = False  # by the request's next one


@dataclass(slots=True, eq=False)
class _RequestState:
    block: int  # holds its state after the steps that are scheduled
    next_snapshot: float  # from this position on, it takes one at every block
    owns_block: bool = False  # else that is a snapshot or the null block, which must not be overwritten
    stops: list[int] = field(default_factory=list)  # the positions at which a step must end
    planned: dict[int, bytes] = field(default_factory=dict)  # the keys of its prompt's snapshots, by position
    replaceable: bytes = b""  # the key of the snapshot that its next one replaces
    uncommitted: list[_Snapshot] = field(default_factory=list)  # those that it has continued from
    unsaved: list[_Snapshot] = field(default_factory=list)  # the committed ones that the store has not been offered
    last_saved: _Snapshot | None = None
    num_rejected: int = 0  # the drafts that its block has yet to forget


class StateManager(CacheManager):
    def __init__(self, layout: CacheLayout, pool: BlockPool, group: int) -> None:
        super().__init__(layout, pool, group)
        self._spacing = self._snapshot_spacing()
        self._drafting_period = math.ceil(_DRAFTING_PERIOD / self._span) * self._span
        self._one_block = [0] * len(pool.groups)
        self._one_block[group] = 1
        self._states: dict[CacheUser, _RequestState] = {}
        self._planned: dict[bytes, int] = {}  # the snapshots that prefills will leave, with their priorities
        self._due: list[tuple[CacheUser, int]] = []  # who starts this step at a snapshot's position
        self._source_blocks: dict[CacheUser, int] = {}  # the blocks that the last step only read

    def _snapshot_spacing(self) -> int:
        """Return the fewest tokens that a snapshot must save to be worth its memory.

        A hit needs a snapshot in every group of states, so all go by the largest state.
        """
        layout = self._layout
        groups = list(zip(layout.retentions, layout.blocks_per_slab, strict=True))
        states_per_slab = min(per_slab for retention, per_slab in groups if isinstance(retention, State))
        states_per_token_block = sum(
            states_per_slab / per_slab for retention, per_slab in groups if not isinstance(retention, State)
        )
        return math.ceil(self._span / states_per_token_block * _SNAPSHOT_WORTH)

    def longest_hit(self, keys: Sequence[bytes], limit: int) -> int:
        return next((count for count in range(limit, 0, -1) if keys[count - 1] in self.blocks.block_of), 0)

    def longest_match(self, keys: Sequence[bytes], limit: int) -> int:
        return limit  # most shared prefixes have no snapshot

    def will_cache(self, keys: Sequence[bytes], priority: int) -> bool:
        if not self._planned:
            return False
        return any(self._planned[key] <= priority for key in self._planned.keys() & keys)

    def blocks_to_admit(self, user: CacheUser, token_budget: int) -> int:
        needs_load = user.computed > 0 and self._cached_state(user) == NULL_BLOCK
        return 2 if user.can_rewind or needs_load else 1

    def _cached_state(self, user: CacheUser) -> int:
        """Return the snapshot from which a new request goes on, or the null block."""
        num_blocks, rest = divmod(user.computed, self._span)
        if rest or not num_blocks:
            return NULL_BLOCK
        return self.blocks.block_of.get(user.keys.known[num_blocks - 1], NULL_BLOCK)

    def admit(self, user: CacheUser, match: int) -> None:
        span = self._span
        first_snapshot = user.computed + self._spacing if user.writes_prefix_cache else math.inf
        state = self._states[user] = _RequestState(self._cached_state(user), first_snapshot)
        if state.block != NULL_BLOCK:
            state.uncommitted.append(_Snapshot(user.computed // span, state.block))
            self._pool.share(self.blocks, [state.block])
        for num_blocks in sorted((match, user.near_prompt_end // span)):
            position = num_blocks * span
            if position >= state.next_snapshot:
                state.planned[position] = user.keys.up_to(num_blocks)[num_blocks - 1]
                state.next_snapshot = position + self._spacing
        self._planned.update(dict.fromkeys(state.planned.values(), user.priority))
        state.stops = list(state.planned)
        if user.can_rewind:  # `rewind` undoes a whole step, which must then be the last token alone
            state.stops.append(user.length - 1)

    def blocks_to_load(self, user: CacheUser) -> int:
        return 1 if self._states[user].block == NULL_BLOCK else 0

    def start_load(self, user: CacheUser, new_blocks: list[int], operations: list[CacheOperation]) -> PageBlocks:
        if not new_blocks:
            return PageBlocks([], [])
        (self._states[user].block,) = new_blocks
        return PageBlocks([user.computed // PAGE_TOKENS - 1], new_blocks)

    def unsaved(self, user: CacheUser, has_finished: bool) -> Unsaved:
        state = self._states[user]
        unsaved = Unsaved(PageBlocks([], []), replaced_pages=[])
        for snapshot in list(state.unsaved):
            last_saved = state.last_saved
            tokens_since = (snapshot.num_blocks - (last_saved.num_blocks if last_saved else 0)) * self._span
            if snapshot.is_replaceable and not has_finished and tokens_since < _TOKENS_BETWEEN_SAVES:
                continue
            state.unsaved.remove(snapshot)
            if self._is_cached(user, snapshot):
                unsaved.entries.pages.append(self._page_of(snapshot))
                unsaved.entries.blocks.append(snapshot.block)
                if last_saved and last_saved.is_replaceable:
                    unsaved.replaced_pages.append(self._page_of(last_saved))
                state.last_saved = snapshot
        return unsaved

    def _page_of(self, snapshot: _Snapshot) -> int:
        return snapshot.num_blocks * self._pages_per_block - 1

    def _is_cached(self, user: CacheUser, snapshot: _Snapshot) -> bool:
        return self.blocks.key_of.get(snapshot.block) == user.keys.known[snapshot.num_blocks - 1]

    def chunk_limit(self, user: CacheUser) -> float:
        return min((stop for stop in self._states[user].stops if stop > user.computed), default=math.inf)

    def draft_limit(self, user: CacheUser) -> float:
        earliest = max(self._states[user].next_snapshot, user.computed + 1)
        if earliest == math.inf:
            return earliest
        return math.ceil(earliest / self._drafting_period) * self._drafting_period

    def prepare_extension(self, user: CacheUser, end: int, operations: list[CacheOperation]) -> int:
        # A request that can rewind never overwrites its state.
        may_overwrite = self._states[user].owns_block and not user.can_rewind
        return 0 if may_overwrite else 1

    def extend(self, user: CacheUser, end: int, new_blocks: list[int], operations: list[CacheOperation]) -> float:
        state = self._states[user]
        start = user.computed
        if state.num_rejected:
            operations.append(RollBackState(self.group, state.block, state.num_rejected))
            state.num_rejected = 0
        if new_blocks:
            self._move(user, new_blocks[0], operations)
        if start in state.planned or (start >= state.next_snapshot and start % self._span == 0):
            self._due.append((user, start))
        # It must come here again at each block boundary. With room for drafts, its next step could already be there.
        if user.can_rewind or end > user.length:
            return NOT_READY
        return self._layout.tokens.blocks_for(end) * self._span

    def _move(self, user: CacheUser, block: int, operations: list[CacheOperation]) -> None:
        """Have this step write the request's state to another block."""
        state = self._states[user]
        operations.append(MoveState(self.group, user.row, state.block, block))
        self._source_blocks[user] = state.block
        state.block = block
        state.owns_block = True

    def begin_step(self) -> None:
        """Free the previous step's source states. Freed earlier, they could be reused in the step that reads them."""
        for user in list(self._source_blocks):
            # Under pipeline parallelism, later steps are scheduled before a step is known to need rewinding.
            if user.is_settled or not user.can_rewind:
                self._release(self._source_blocks.pop(user))

    def end_step(self, operations: list[CacheOperation]) -> None:
        """Take the step's snapshots with the room that is left, so that none causes a preemption."""
        for user, position in self._due:
            self._take_snapshot(user, position, operations)
        self._due.clear()

    def _take_snapshot(self, user: CacheUser, position: int, operations: list[CacheOperation]) -> None:
        state = self._states[user]
        num_blocks = position // self._span
        key = user.keys.up_to(num_blocks)[num_blocks - 1]
        is_in_prompt = position in state.planned  # those are never replaced
        state.planned.pop(position, None)
        self._planned.pop(key, None)
        if key in self.blocks.block_of:
            return
        if state.replaceable in self.blocks.block_of:
            self._pool.evict(self.blocks, self.blocks.block_of[state.replaceable])
        if user not in self._source_blocks:
            if not self._pool.has_room(self._one_block):
                return
            (block,) = self._pool.allocate(self._one_block, operations)[self.group]
            self._move(user, block, operations)
        self.blocks.publish(self._source_blocks[user], key)
        if self.blocks.offers is not None:
            self.blocks.offers.append(BlockRange(user.keys, range(num_blocks - 1, num_blocks)))
        state.uncommitted.append(_Snapshot(num_blocks, self._source_blocks[user], is_replaceable=not is_in_prompt))
        state.replaceable = b"" if is_in_prompt else key

    def commit(self, user: CacheUser, num_blocks: int) -> None:
        state = self._states[user]
        while state.uncommitted and state.uncommitted[0].num_blocks <= num_blocks:
            snapshot = state.uncommitted.pop(0)
            if self._is_cached(user, snapshot):
                self.blocks.commit([snapshot.block])
                state.unsaved = [earlier for earlier in state.unsaved if not earlier.is_replaceable] + [snapshot]

    def reject_drafts(self, user: CacheUser, num_rejected: int) -> None:
        self._states[user].num_rejected = num_rejected
        user.ready_until = NOT_READY  # so that its next step rolls them back

    def rewind(self, user: CacheUser) -> None:
        state = self._states[user]
        written_block = state.block
        state.block = self._source_blocks[user]
        self._source_blocks[user] = written_block

    def free(self, user: CacheUser) -> None:
        state = self._states.pop(user)
        for key in state.planned.values():
            self._planned.pop(key, None)
        self._release(state.block)

    def _release(self, block: int) -> None:
        if block != NULL_BLOCK:
            self._pool.release(self.blocks, [block])
