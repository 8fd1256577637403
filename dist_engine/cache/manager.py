"""What a cache group's manager knows of a request, and what every manager does."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dist_engine.cache.block_pool import BlockPool
from dist_engine.cache.keys import PrefixKeys
from dist_engine.cache.layout import CacheLayout
from dist_engine.config.store import PAGE_TOKENS
from dist_engine.step import CacheOperation

# As `CacheUser.ready_until`: its next step must extend its blocks, whatever that step computes.
NOT_READY = 0
# A chat template rewrites a prompt's last few tokens, such as an opening <think>, once the reply follows them.
_REWRITTEN_TOKENS = 8


class PageBlocks(NamedTuple):
    """Some of a request's entries in the store, as ascending pages, each beside the block that holds it."""

    pages: list[int]
    blocks: list[int]


class Unsaved(NamedTuple):
    entries: PageBlocks
    replaced_pages: list[int]  # the entries that the store can drop for them


@dataclass(slots=True, eq=False, kw_only=True)
class CacheUser:
    """A request while it holds blocks. Positions and lengths count tokens."""

    row: int
    priority: int  # a lower one is more urgent
    keys: PrefixKeys
    prompt_len: int
    length: int  # its tokens, counting one that a step in flight is sampling
    reusable_tokens: int  # the most that it may take from the prefix cache
    writes_prefix_cache: bool
    can_rewind: bool  # whether its last token can be taken back and computed again
    computed: int = 0  # positions that are cached, or will be by a step in flight
    num_published: int = 0  # blocks that were offered to the prefix cache
    num_committed: int = 0  # blocks that it has sampled finite logits from
    num_saved: int = 0  # blocks that the store has, or has been offered
    num_copies: int = 0  # to or from the store, that hold blocks for it
    ready_until: float = NOT_READY  # a step can compute up to this position with the blocks as they are

    @property
    def near_prompt_end(self) -> int:
        """The last position at which the conversation's next turn is sure to match."""
        return max(self.prompt_len - _REWRITTEN_TOKENS, 0)

    @property
    def is_settled(self) -> bool:
        """Whether the last step that it was given is sure to count."""
        return True


class CacheManager(ABC):
    """Gives requests their blocks in one cache group. Prefixes are measured in blocks of `span` tokens."""

    def __init__(self, layout: CacheLayout, pool: BlockPool, group: int) -> None:
        self.group = group
        self.blocks = pool.groups[group]
        self._layout = layout
        self._pool = pool
        self._span = layout.tokens.span
        self._pages_per_block = self._span // PAGE_TOKENS

    # Admitting a request.

    @abstractmethod
    def longest_hit(self, keys: Sequence[bytes], limit: int) -> int:
        """Return the longest prefix, of at most `limit` blocks, from which this group lets a request continue.

        `limit` is no longer than a match.
        """

    @abstractmethod
    def longest_match(self, keys: Sequence[bytes], limit: int) -> int:
        """Return the longest prefix that other requests can have shared, as far as this group can tell."""

    def will_cache(self, keys: Sequence[bytes], priority: int) -> bool:
        """Whether a running request, at least this urgent, is about to cache a prefix that none can hit until then."""
        return False

    @abstractmethod
    def blocks_to_admit(self, user: CacheUser, token_budget: int) -> int:
        """Return the new blocks that must be free for a request to get through its prompt, from `user.computed` on."""

    @abstractmethod
    def admit(self, user: CacheUser, match: int) -> None:
        """Give a request the cached blocks that it needs to go on from `user.computed`. A load fills in the rest."""

    # Copying from and to the store.

    @abstractmethod
    def blocks_to_load(self, user: CacheUser) -> int:
        """Return the new blocks that a request gets before its load."""

    @abstractmethod
    def start_load(self, user: CacheUser, new_blocks: list[int], operations: list[CacheOperation]) -> PageBlocks:
        """Give it those blocks, and return what to load into them."""

    @abstractmethod
    def unsaved(self, user: CacheUser, has_finished: bool) -> Unsaved:
        """Return what it has committed since the last call, as far as a later request could use that."""

    # Scheduling its steps.

    def begin_step(self) -> None:  # noqa: B027
        """Called before a step's first request is scheduled."""

    def end_step(self, operations: list[CacheOperation]) -> None:  # noqa: B027
        """Called after a step's last request is scheduled."""

    def chunk_limit(self, user: CacheUser) -> float:
        """Return the position that a prefill's next chunk must not pass."""
        return math.inf

    def draft_limit(self, user: CacheUser) -> float:
        """Return the position that the next step's drafts must not pass."""
        return math.inf

    @abstractmethod
    def prepare_extension(self, user: CacheUser, end: int, operations: list[CacheOperation]) -> int:
        """Release what the request no longer reads. Return the new blocks that it needs to compute up to `end`."""

    @abstractmethod
    def extend(self, user: CacheUser, end: int, new_blocks: list[int], operations: list[CacheOperation]) -> float:
        """Give it those blocks. Return the position up to which it can compute with no further call."""

    def publish(self, user: CacheUser, num_blocks: int) -> None:  # noqa: B027
        """Offer what it holds of its first `num_blocks` blocks to the prefix cache. Their keys are known."""

    # Taking a step's result.

    @abstractmethod
    def commit(self, user: CacheUser, num_blocks: int) -> None:
        """Commit what it holds of its first `num_blocks` blocks."""

    def reject_drafts(self, user: CacheUser, num_rejected: int) -> None:  # noqa: B027
        """Forget the last tokens of its last step."""

    def rewind(self, user: CacheUser) -> None:  # noqa: B027
        """Go back to before its last step, which computed one token and any drafts."""

    @abstractmethod
    def free(self, user: CacheUser) -> None:
        """Release its blocks. Those that are published stay in the prefix cache."""
