"""The manager of a `SnapshotWindow`. A snapshot is the window's blocks before a position, which a hit there needs."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from dist_engine.cache.block_pool import BlockPool
from dist_engine.cache.layout import CacheLayout
from dist_engine.cache.manager import CacheUser
from dist_engine.cache.paged import SlidingWindowManager
from dist_engine.step import CacheOperation

# Drafts and steps in flight can run so far past the token that ends a reply.
_RUN_AHEAD_TOKENS = 32


@dataclass(slots=True)
class _Snapshots:
    places: set[int]  # of the request's blocks that are in one
    # Its other released blocks, each after its place. The last few stay cached, in case the reply ends now.
    released: deque[tuple[int, int]] = field(default_factory=deque)


class SnapshotWindowManager(SlidingWindowManager):
    """Evicts the blocks that leave the window, unless they are in a snapshot.

    A request leaves snapshots at its hit, where the other groups' cached blocks ended, and at the ends of its prompt
    and of its reply.
    """

    def __init__(self, layout: CacheLayout, pool: BlockPool, group: int, window: int) -> None:
        super().__init__(layout, pool, group, window)
        self._snapshots: dict[CacheUser, _Snapshots] = {}

    def _places_before(self, position: int) -> range:
        """Return the blocks that a hit needs at the last block boundary up to this position."""
        num_blocks = position // self._span
        return range(self._first_block(num_blocks * self._span), num_blocks)

    def longest_match(self, keys: Sequence[bytes], limit: int) -> int:
        return limit  # most shared prefixes have no snapshot

    def admit(self, user: CacheUser, match: int) -> None:
        super().admit(user, match)
        at_prompt_end = range(self._places_before(user.near_prompt_end).start, user.prompt_len // self._span)
        places = {*self._places_before(user.computed), *self._places_before(match * self._span), *at_prompt_end}
        self._snapshots[user] = _Snapshots(places)

    def _blocks_to_save(self, user: CacheUser, has_finished: bool) -> Iterable[int]:
        places = self._snapshots[user].places.intersection(range(user.num_saved, user.num_committed))
        if has_finished:
            places.update(self._places_before(user.num_committed * self._span))
        return sorted(places)

    def prepare_extension(self, user: CacheUser, end: int, operations: list[CacheOperation]) -> int:
        table = self._tables[user]
        snapshots = self._snapshots[user]
        leaving = range(table.first, min(self._first_block(user.computed), user.num_published))
        snapshots.released.extend((place, table.blocks[place]) for place in leaving if place not in snapshots.places)
        num_missing = super().prepare_extension(user, end, operations)
        first_needed = self._places_before(max(user.computed - _RUN_AHEAD_TOKENS, 0)).start
        while snapshots.released and snapshots.released[0][0] < first_needed:
            self._evict(user, *snapshots.released.popleft())
        return num_missing

    def _evict(self, user: CacheUser, place: int, block: int) -> None:
        """Evict a block that the request has released, unless another has taken it since."""
        key = self.blocks.key_of.get(block)
        if user.writes_prefix_cache and key == user.keys.known[place] and not self.blocks.users[block]:
            self._pool.evict(self.blocks, block)

    def free(self, user: CacheUser) -> None:
        del self._snapshots[user]
        super().free(user)
