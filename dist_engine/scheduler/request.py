"""The scheduler's record of a request."""

from array import array
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from dist_engine.cache.keys import PrefixKeys
from dist_engine.protocol import FinishReason, PackedLogprobs, Prompt, Sampling

# As `RunningRequest.ready_until`: its next step must extend its tables, whatever that step computes.
NOT_READY = 0


@dataclass(slots=True, eq=False)
class Request:
    id: int
    prompt: Prompt
    sampling: Sampling
    tokens: "array[int]"  # the prompt, then the output that has reached the host
    keys: PrefixKeys
    long_rope: bool = False
    cached_tokens: int = 0
    admitted_at: float = 0.0
    uses_prefix_cache: bool = True
    runs_alone: bool = False
    speculates: bool = True
    has_verified: bool = False  # whether any step has computed drafts for it
    is_done_thinking: bool = False
    text: str = ""  # its tokens as characters, for prompt lookup
    prompt_logprobs: PackedLogprobs = field(default_factory=PackedLogprobs)
    prompt_len: int = field(init=False)
    max_length: int = field(init=False)  # of the prompt and the output together

    def __post_init__(self) -> None:
        self.prompt_len = len(self.prompt)
        self.max_length = self.prompt_len + self.sampling.max_tokens

    @property
    def scores_prompt(self) -> bool:
        return self.sampling.prompt_logprobs is not None and len(self.tokens) == self.prompt_len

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


@dataclass(slots=True, eq=False)
class BlockTable:
    """A request's blocks in one cache group."""

    blocks: list[int]
    first: int  # the ones before it have left the window
    sent: int  # how many the ranks have been told of


@dataclass(slots=True, eq=False)
class RecurrentState:
    """A request's block in the cache group of recurrent states."""

    block: int  # holds its state after the steps that are scheduled
    next_snapshot: float  # from this position on, it takes one at every block
    is_own: bool = False  # else it is a snapshot or the null block, which must not be overwritten
    stops: list[int] = field(default_factory=list)  # the positions at which a step must end
    coming: dict[int, bytes] = field(default_factory=dict)  # the snapshots to take in its prompt, by position
    latest: bytes = b""  # the snapshot that its next one replaces
    rejected: int = 0  # the drafts that its block has yet to forget


class Status(Enum):
    """Where a request stands that has been admitted."""

    RUNNABLE = auto()
    AWAITING_RESULT = auto()  # of a step in flight, on which its next step depends
    PAUSED = auto()  # until its mask is ready
    LEFT = auto()  # it has finished, or has been aborted or preempted


@dataclass(slots=True, eq=False)
class RunningRequest:
    """One stay of a request in the running batch. A step's result for one that has left is dropped."""

    request: Request
    row: int
    computed: int  # positions whose keys are cached, or will be by a step in flight
    length: int  # the request's tokens, counting one that a step in flight is sampling
    published: int  # blocks offered to the prefix cache
    tables: list[BlockTable] = field(default_factory=list)
    state: RecurrentState | None = None
    ready_until: float = NOT_READY  # a step can compute up to this position with the tables as they are
    drafts: list[int] = field(default_factory=list)  # for its next step
    status: Status = Status.RUNNABLE


class MaskedRequest(NamedTuple):
    id: int
    row: int
    drafts: list[int]
