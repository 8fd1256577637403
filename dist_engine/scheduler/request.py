"""The scheduler's record of a request."""

from array import array
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from dist_engine.cache.keys import PrefixKeys
from dist_engine.cache.kv_cache import StoredPrefix
from dist_engine.cache.manager import CacheUser
from dist_engine.protocol import FinishReason, PackedLogprobs, Prompt, Sampling
from dist_engine.scheduler.routed_experts import UnreportedRouting


@dataclass(slots=True, eq=False)
class Request:
    id: int
    prompt: Prompt
    sampling: Sampling
    tokens: "array[int]"  # the prompt, then the output that has reached the host
    keys: PrefixKeys
    page_keys: PrefixKeys  # at the store's pages, which can be shorter than blocks
    arrival: int = 0  # how many requests came before it
    times_overtaken: int = 0
    expected_hit: int = 0  # while it waits: the tokens of its cached prefix, when they were last looked for
    has_expected_hit: bool = False  # whether they have been
    stored: StoredPrefix | None = None  # while it waits, once the store has answered
    long_rope: bool = False
    cached_tokens: int = 0  # at its last admission
    saved_tokens: int = 0  # the fewest at any admission, since after a preemption it hits its own blocks
    admitted_at: float = 0.0
    uses_prefix_cache: bool = True
    distrusts_prefix: bool = False  # it overflowed after a cache hit, and is being computed again without one
    runs_alone: bool = False
    speculates: bool = True
    has_verified: bool = False  # whether any step has computed drafts for it
    is_done_thinking: bool = False
    text: str = ""  # its tokens as characters, for prompt lookup
    prompt_logprobs: PackedLogprobs = field(default_factory=PackedLogprobs)
    routing: UnreportedRouting | None = field(default=None, init=False)
    priority: int = field(init=False)
    prompt_len: int = field(init=False)
    max_length: int = field(init=False)  # of the prompt and the output together

    def __post_init__(self) -> None:
        self.priority = self.prompt.priority
        self.prompt_len = len(self.prompt)
        self.max_length = self.prompt_len + self.sampling.max_tokens
        routing_start = self.sampling.routed_experts_start
        if routing_start is not None:
            last = len(self.tokens) - 1
            has_output = len(self.tokens) > self.prompt_len  # from another replica, which has reported the rest
            self.routing = UnreportedRouting(last if has_output else min(routing_start, last))

    @property
    def scores_prompt(self) -> bool:
        return self.sampling.prompt_logprobs is not None and len(self.tokens) == self.prompt_len

    @property
    def reusable_tokens(self) -> int:
        """The most tokens that it can take from the prefix cache. The last is computed, since logits are not cached."""
        if self.scores_prompt or not self.uses_prefix_cache:
            return 0
        return self.routing.first if self.routing else len(self.tokens) - 1

    @property
    def num_left(self) -> int:
        """While it waits: the tokens that it is expected to compute before it samples."""
        return len(self.tokens) - max(self.expected_hit, self.stored.hit if self.stored else 0)

    @property
    def num_uncached(self) -> int:
        """While it waits: the tokens that it is expected to need new blocks for."""
        return len(self.tokens) - self.expected_hit

    @property
    def was_admitted(self) -> bool:
        return self.admitted_at > 0

    def needs_mask(self, length: int) -> bool:
        """Whether the token after so many is sampled under a mask. A thinking budget costs nothing until it is near."""
        if self.sampling.grammar:
            return True
        thinking = self.sampling.thinking
        return thinking is not None and not self.is_done_thinking and length - self.prompt_len >= thinking.max_tokens

    def append(self, token: int) -> FinishReason | None:
        self.tokens.append(token)
        if token in self.sampling.stop_ids:
            return "stop"
        return "length" if len(self.tokens) >= self.max_length else None


class Status(Enum):
    """Where a request stands that has been admitted."""

    LOADING = auto()  # its hit, from the store
    LOADED = auto()  # and in no step yet
    RUNNABLE = auto()
    AWAITING_RESULT = auto()  # of a step in flight, on which its next step depends
    PAUSED = auto()  # until its mask is ready
    LEFT = auto()  # it has finished, or has been aborted or preempted


@dataclass(slots=True, eq=False, kw_only=True)
class RunningRequest(CacheUser):
    """One stay of a request in the running batch. A step's result for one that has left is dropped."""

    request: Request
    id: int
    arrival: int
    drafts: list[int] = field(default_factory=list)  # for its next step
    status: Status = Status.RUNNABLE
    lacked_room: bool = False  # for a chunk of its prompt, which only requests already in that step could have made

    @classmethod
    def of(cls, request: Request, row: int) -> "RunningRequest":
        return cls(
            request=request,
            id=request.id,
            arrival=request.arrival,
            priority=request.priority,
            row=row,
            keys=request.keys,
            prompt_len=request.prompt_len,
            length=len(request.tokens),
            reusable_tokens=request.reusable_tokens,
            writes_prefix_cache=request.uses_prefix_cache,
            can_rewind=bool(request.sampling.grammar),  # a step whose mask is late is run again
        )

    @property
    def num_left(self) -> int:
        """The tokens that it must compute before it samples. That is 1 while it decodes."""
        return self.length - self.computed

    @property
    def is_settled(self) -> bool:
        return self.status in (Status.RUNNABLE, Status.LEFT)


class MaskedRequest(NamedTuple):
    id: int
    row: int
    drafts: list[int]
