"""The scheduler's one door to the caches: it asks every group's manager, and the groups must all agree."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto
from functools import partial
from itertools import cycle
from typing import NamedTuple

from dist_engine.cache.block_pool import BlockPool, GroupBlocks
from dist_engine.cache.keys import PrefixKeys
from dist_engine.cache.layout import CacheLayout
from dist_engine.cache.manager import CacheManager, CacheUser, PageBlocks, Unsaved
from dist_engine.cache.paged import FullAttentionManager, SlidingWindowManager
from dist_engine.cache.retention import SnapshotWindow, State, Window
from dist_engine.cache.snapshot_windows import SnapshotWindowManager
from dist_engine.cache.states import StateManager
from dist_engine.step import CacheOperation

# From a request's keys and a limit to a prefix's length, both in blocks.
_PrefixSearch = Callable[[Sequence[bytes], int], int]


class Obstacle(Enum):
    """Why a request cannot be admitted now."""

    NO_ROOM = auto()
    NO_ADAPTER_SLOT = auto()
    AWAITS_PREFIX = auto()  # another request is about to cache what this one would compute


class StoredPrefix(NamedTuple):
    """What the store has pinned for a request, in tokens."""

    hit: int = 0
    match: int = 0


class CopiedBlocks(NamedTuple):
    """The blocks that a copy to or from the store holds. It can outlast its request."""

    user: CacheUser
    groups: list[PageBlocks]
    loaded_key: bytes | None = None  # of the first whole block that a load brings


def _manager_for(layout: CacheLayout, pool: BlockPool, group: int) -> CacheManager:
    match layout.retentions[group]:
        case SnapshotWindow(size):
            return SnapshotWindowManager(layout, pool, group, size)
        case Window(size):
            return SlidingWindowManager(layout, pool, group, size)
        case State():
            return StateManager(layout, pool, group)
        case _:
            return FullAttentionManager(layout, pool, group)


def _agreed_prefix(searches: list[_PrefixSearch], keys: Sequence[bytes], limit: int) -> int:
    """Return the longest prefix that every search accepts."""
    prefix = limit
    num_agreed = 0
    next_searches = cycle(searches)
    while num_agreed < len(searches):
        accepted = next(next_searches)(keys, prefix)
        # The others must look again at a shorter prefix, which can need blocks of a window that a longer one did not.
        num_agreed = num_agreed + 1 if accepted == prefix else 1
        prefix = accepted
    return prefix


class KVCacheManager:
    """A method with no docstring does for all groups what `CacheManager`'s does for one."""

    def __init__(self, layout: CacheLayout, num_slabs: int, token_budget: int) -> None:
        self._layout = layout
        self._span = layout.tokens.span
        self._token_budget = token_budget
        self._pool = BlockPool(num_slabs, layout.blocks_per_slab)
        self._managers = [_manager_for(layout, self._pool, group) for group in range(len(layout.retentions))]
        self._full_groups = [  # those of which a hit needs every block
            blocks for blocks, retention in zip(self._pool.groups, layout.retentions, strict=True) if retention.grows
        ]
        self._loading: set[bytes] = set()  # the `loaded_key` of each load
        self.num_copies = 0

    @property
    def span(self) -> int:
        return self._span

    @property
    def max_tokens(self) -> int:
        """About how many tokens it holds."""
        groups = self._full_groups or self._pool.groups
        return self._pool.num_slabs * min(group.per_slab for group in groups) * self._span

    @property
    def groups(self) -> list[GroupBlocks]:
        return self._pool.groups

    @property
    def usage(self) -> float:
        """The share of the slabs that running requests hold."""
        return self._pool.usage

    # What the policy asks about waiting requests. The answers are cheap, and decide only the order of admission.

    def estimate_hit(self, keys: PrefixKeys, reusable_tokens: int, last_estimate: int | None) -> int:
        """Return about how many tokens a request would find cached. While that stays the same, it takes two lookups."""
        limit = reusable_tokens // self._span
        hit = min((last_estimate or 0) // self._span, limit)
        if last_estimate is None or (hit > 0 and self._lacks(keys, hit - 1)):
            bound = self._bound_on_hit(keys, limit)
            hit, _ = self._find_hit(keys.up_to(bound), bound)
        elif hit < limit and not self._lacks(keys, hit):
            bound = self._bound_on_hit(keys, limit)
            hit = bisect_left(range(bound), True, lo=min(hit, bound), key=partial(self._lacks, keys))
        return hit * self._span

    def _lacks(self, keys: PrefixKeys, block: int) -> bool:
        """Whether any group does not cache this block."""
        key = keys.up_to(block + 1)[block]
        return any(key not in group.block_of for group in self._pool.groups)

    def _bound_on_hit(self, keys: PrefixKeys, limit: int) -> int:
        """Return a number of blocks that no hit exceeds. It doubles, so that a new prompt is not hashed to its end."""
        bound = 1
        while bound < limit:
            key = keys.up_to(bound)[bound - 1]
            if any(key not in group.block_of for group in self._full_groups):
                break
            bound *= 2
        return min(bound, limit)

    def caches_next(self, user: CacheUser, keys: PrefixKeys, position: int) -> bool:
        """Whether the next block that a running request will publish is the one that `keys` have at this position."""
        block = position // self._span
        is_full_in_both = (block + 1) * self._span < min(user.length, len(keys.tokens))
        if not (user.writes_prefix_cache and user.num_published == block and is_full_in_both):
            return False
        return user.keys.up_to(block + 1)[block] == keys.up_to(block + 1)[block]

    def fits_without_evicting(self, num_tokens: int) -> bool:
        return self._slabs_for(num_tokens) <= self._pool.num_empty_slabs

    def might_fit_without(self, num_tokens: int, users: Iterable[CacheUser]) -> bool:
        """Whether so many new tokens would fit once these requests are gone, if they share no block with the others."""
        freed_slabs = sum(self._slabs_for(user.length) for user in users)
        return self._slabs_for(num_tokens) <= self._pool.num_idle_slabs + freed_slabs

    def _slabs_for(self, num_tokens: int) -> int:
        return self._layout.slabs_for(num_tokens, self._token_budget)

    # Running requests.

    def admit(self, user: CacheUser, stored: StoredPrefix | None = None) -> Obstacle | None:
        """Give a request its cached prefix, if there is room for the rest of its prompt. Otherwise, say why not.

        If the store's prefix is the longer, the request goes on from there, and needs `start_load` at once.
        """
        managers = self._managers
        limit = user.reusable_tokens // self._span
        keys = user.keys.up_to(limit)
        hit, match = self._find_hit(keys, limit)
        user.computed = hit * self._span
        user.num_published = hit
        if stored:
            user.num_saved = stored.hit // self._span
            if user.computed < stored.hit <= user.reusable_tokens:
                user.computed = stored.hit
                match = max(match, stored.match // self._span)
                if self._first_lacking_key(user) in self._loading:
                    return Obstacle.AWAITS_PREFIX
        if any(manager.will_cache(keys[user.computed // self._span : limit], user.priority) for manager in managers):
            return Obstacle.AWAITS_PREFIX
        missing = [manager.blocks_to_admit(user, self._token_budget) for manager in managers]
        if not self._pool.has_room(missing):
            return Obstacle.NO_ROOM
        for manager in managers:
            manager.admit(user, match)
        if not self._pool.has_room(missing):  # the cached blocks were part of the room
            self.free(user)
            return Obstacle.NO_ROOM
        return None

    def _find_hit(self, keys: Sequence[bytes], limit: int) -> tuple[int, int]:
        """Return the blocks of the longest hit, and of the longest match, which can lack a snapshot."""
        match = _agreed_prefix([manager.longest_match for manager in self._managers], keys, limit)
        hit = _agreed_prefix([manager.longest_hit for manager in self._managers], keys, match)
        return hit, match

    def begin_step(self) -> None:
        for manager in self._managers:
            manager.begin_step()

    def end_step(self, operations: list[CacheOperation]) -> None:
        for manager in self._managers:
            manager.end_step(operations)

    def chunk_limit(self, user: CacheUser) -> float:
        return min([manager.chunk_limit(user) for manager in self._managers])

    def draft_limit(self, user: CacheUser) -> float:
        return min([manager.draft_limit(user) for manager in self._managers])

    def extend(self, user: CacheUser, end: int, operations: list[CacheOperation]) -> bool:
        """Ready the request's blocks for a step that computes up to `end`. Returns whether there was room."""
        missing = [manager.prepare_extension(user, end, operations) for manager in self._managers]
        if not self._pool.has_room(missing):
            return False
        allocated = self._pool.allocate(missing, operations)
        limits = [manager.extend(user, end, allocated[manager.group], operations) for manager in self._managers]
        user.ready_until = min(limits)
        return True

    def publish(self, user: CacheUser) -> None:
        """Offer full blocks for reuse, even to this same step: each layer writes all its keys before it attends."""
        num_blocks = min(user.computed, len(user.keys.tokens)) // self._span
        if num_blocks > user.num_published and user.writes_prefix_cache:
            user.keys.up_to(num_blocks)
            for manager in self._managers:
                manager.publish(user, num_blocks)
        user.num_published = num_blocks

    def commit(self, user: CacheUser) -> None:
        """Commit the published blocks from which the request's last token was sampled."""
        num_blocks = min((len(user.keys.tokens) - 1) // self._span, user.num_published)
        for manager in self._managers:
            manager.commit(user, num_blocks)
        user.num_committed = num_blocks

    def reject_drafts(self, user: CacheUser, num_rejected: int) -> None:
        for manager in self._managers:
            manager.reject_drafts(user, num_rejected)

    def rewind(self, user: CacheUser) -> None:
        for manager in self._managers:
            manager.rewind(user)

    def free(self, user: CacheUser) -> None:
        for manager in self._managers:
            manager.free(user)

    def evict(self, user: CacheUser, committed_too: bool) -> None:
        """Take the pending blocks of this request's tokens out of the prefix cache, whoever computed them."""
        for group in self._pool.groups:
            for key in group.block_of.keys() & user.keys.known:
                block = group.block_of[key]
                if committed_too or group.is_pending[block]:
                    self._pool.evict(group, block)

    def evict_all(self) -> None:
        self._pool.evict_all()

    # Copies from and to the store.

    def _first_lacking_key(self, user: CacheUser) -> bytes | None:
        """Return the key of the first whole block that a request would load for full attention.

        Another request with that prefix waits for the load, and then shares the blocks.
        """
        limit = user.computed // self._span
        cached = [group.cached_blocks(user.keys.known, 0, limit) for group in self._full_groups]
        num_cached = min(map(len, cached), default=limit)
        return user.keys.known[num_cached] if num_cached < limit else None

    def start_load(self, user: CacheUser, operations: list[CacheOperation]) -> CopiedBlocks:
        """Give a request blocks up to the store's hit. Its admission has made sure of the room."""
        key = self._first_lacking_key(user)
        if key:
            self._loading.add(key)
        counts = [manager.blocks_to_load(user) for manager in self._managers]
        allocated = self._pool.allocate(counts, operations)
        groups = [manager.start_load(user, allocated[manager.group], operations) for manager in self._managers]
        return self._hold(CopiedBlocks(user, groups, key))

    def unsaved(self, user: CacheUser, has_finished: bool) -> list[Unsaved]:
        unsaved = [manager.unsaved(user, has_finished) for manager in self._managers]
        user.num_saved = max(user.num_saved, user.num_committed)
        return unsaved

    def start_save(self, user: CacheUser, groups: list[PageBlocks]) -> CopiedBlocks:
        return self._hold(CopiedBlocks(user, groups))

    def _hold(self, copied: CopiedBlocks) -> CopiedBlocks:
        self.num_copies += 1
        copied.user.num_copies += 1
        for group, entries in zip(self._pool.groups, copied.groups, strict=True):
            self._pool.share(group, list(dict.fromkeys(entries.blocks)))
        return copied

    def end_copy(self, copied: CopiedBlocks) -> None:
        self.num_copies -= 1
        copied.user.num_copies -= 1
        self._loading.discard(copied.loaded_key)
        for group, entries in zip(self._pool.groups, copied.groups, strict=True):
            self._pool.release(group, list(dict.fromkeys(reversed(entries.blocks))))
