"""One step, as a replica's leader sends it to its followers, and the step's result."""

from array import array
from collections.abc import Sequence
from functools import cached_property

from msgspec import Struct

from dist_engine.protocol import Call, DropAdapter, Image, KeepAdapter, Sampling, TokenLogprobs

# Stands for every block that a request does not hold. It is all zeros, in every cache group.
NULL_BLOCK = 0
# The adapter slot of a request that has no adapter.
NO_SLOT = -1


class Admission(Struct):
    """A request takes a row. Later steps name only the row."""

    row: int
    tokens: bytes  # int32: its prompt, and its output so far
    prompt_len: int
    sampling: Sampling
    long_rope: bool
    adapter_slot: int = NO_SLOT
    images: list[Image] = []  # without their pixels


class ScheduledRequest(Struct, array_like=True, omit_defaults=True, gc=False):
    """The tokens of one request that a step computes, and what becomes of their logits."""

    row: int
    start: int  # the position of the first of them
    num_tokens: int  # drafts included
    samples: bool = False  # they reach its last token, so it samples after that and after each draft
    is_masked: bool = False  # it samples under the mask of a grammar or a thinking budget
    scores_prompt: bool = False  # it wants the log-probabilities of these tokens of its prompt
    wants_drafts: bool = False  # the drafter continues it after the step
    drafts: list[int] | None = None  # the last of the tokens, which are guesses. None if it verifies nothing.
    last_token: int | None = None  # before the drafts, for a first pipeline stage, which has not seen it sampled

    @property
    def end(self) -> int:
        return self.start + self.num_tokens

    @property
    def num_drafts(self) -> int:
        return len(self.drafts) if self.drafts else 0


class SetBlocks(Struct, tag=True, array_like=True):
    """Put blocks into a row's block table, from entry `first` on."""

    group: int
    row: int
    first: int
    blocks: bytes  # int32, since a long history has thousands

    @classmethod
    def of(cls, group: int, row: int, first: int, blocks: Sequence[int]) -> "SetBlocks":
        return cls(group, row, first, array("i", blocks).tobytes())


class ZeroBlocks(Struct, tag=True, array_like=True):
    """Zero some blocks of a cache group."""

    group: int
    blocks: list[int]


class ZeroSlabs(Struct, tag=True, array_like=True):
    """Zero the slabs that pass from one cache group to another."""

    slabs: list[int]


class MoveState(Struct, tag=True, array_like=True):
    """Have the step read a row's recurrent state from one block, and keep it in another from then on."""

    group: int
    row: int
    source: int
    target: int


class RollBackState(Struct, tag=True, array_like=True):
    """Take the last drafts that a block of recurrent states has verified back out of it."""

    group: int
    block: int
    num_rejected: int


CacheOperation = SetBlocks | ZeroBlocks | ZeroSlabs | MoveState | RollBackState


class FillSlot(Struct, tag=True):
    """Copy an adapter from host memory into a slot."""

    slot: int
    digest: str


AdapterOperation = KeepAdapter | DropAdapter | FillSlot


class CopiedEntries(Struct, array_like=True):
    """Entries of the store, each beside the block of a cache group that it is copied from or to."""

    group: int
    pages: bytes  # int32: each one's page in its request
    blocks: bytes  # int32
    offsets: list[bytes]  # for each of the replica's hosts, int64: where they are in its store

    @classmethod
    def of(cls, group: int, pages: list[int], blocks: list[int], offsets: list[bytes]) -> "CopiedEntries":
        return cls(group, array("i", pages).tobytes(), array("i", blocks).tobytes(), offsets)


class StoreCopy(Struct, array_like=True):
    """A save or a load. It starts after its step's operations, and runs beside that step and the later ones."""

    number: int
    to_store: bool
    entries: list[CopiedEntries]


class Copied(Struct, array_like=True):
    """Each rank tells its leader when its part of a `StoreCopy` has ended."""

    number: int
    has_failed: bool


class ImageSlice(Struct, array_like=True):
    """Consecutive tokens of a step that are consecutive tokens of an image."""

    key: bytes
    first_in_step: int
    first_in_image: int
    num_tokens: int

    @property
    def in_step(self) -> range:
        return range(self.first_in_step, self.first_in_step + self.num_tokens)


class StepImages(Struct):
    """The ranks drop some encoded images, encode others, and then embed the slices."""

    dropped: list[bytes] = []
    encodes: list[Image] = []
    slices: list[ImageSlice] = []


class StepSize(Struct, frozen=True, array_like=True):
    """What replicas that step together must know of each other's step, to run the same collectives."""

    num_tokens: int
    only_decodes: bool = True
    num_drafting: int = 0
    draft_length: int = 0


class SchedulerOutput(Struct, frozen=True, tag=True, dict=True):
    """One step. The ranks admit its new requests, apply its cache operations, and then compute its requests.

    It can hold only operations, copies or a call, and then has no result.

    Its properties are cached, so its requests must not change once it is made.
    """

    requests: list[ScheduledRequest] = []
    admitted: list[Admission] = []
    operations: list[CacheOperation] = []
    draft_length: int = 0  # for each request that wants drafts
    across_dp: list[StepSize] | None = None  # each replica's, where they step together
    call: Call | None = None  # only in a step that computes nothing
    copies: list[StoreCopy] = []
    adapters: list[AdapterOperation] = []
    images: StepImages | None = None  # if any of its tokens is an image's. Such a step runs in no graph.

    @property
    def computes(self) -> bool:
        """Whether the ranks run a forward pass. Under expert parallelism they do so for any replica's tokens."""
        return bool(self.requests) or any(size.num_tokens for size in self.across_dp or ())

    @property
    def is_empty(self) -> bool:
        return not (self.computes or self.admitted or self.operations or self.copies or self.adapters or self.call)

    @cached_property
    def rows(self) -> list[int]:
        return [request.row for request in self.requests]

    @cached_property
    def starts(self) -> list[int]:
        return [request.start for request in self.requests]

    @cached_property
    def counts(self) -> list[int]:
        """Each request's number of tokens."""
        return [request.num_tokens for request in self.requests]

    @cached_property
    def sampled(self) -> list[ScheduledRequest]:
        return [request for request in self.requests if request.samples]

    @cached_property
    def masked(self) -> list[ScheduledRequest]:
        return [request for request in self.requests if request.is_masked]

    @cached_property
    def scored(self) -> list[ScheduledRequest]:
        return [request for request in self.requests if request.scores_prompt]

    @cached_property
    def drafting(self) -> list[ScheduledRequest]:
        return [request for request in self.requests if request.wants_drafts]

    @cached_property
    def verifying(self) -> list[ScheduledRequest]:
        return [request for request in self.requests if request.drafts is not None]

    @cached_property
    def num_tokens(self) -> int:
        return sum(self.counts)

    @cached_property
    def num_drafts(self) -> int:
        return sum(request.num_drafts for request in self.verifying)

    @property
    def only_decodes(self) -> bool:
        """Whether each request brings one token, beside its drafts."""
        return self.num_tokens == len(self.requests) + self.num_drafts

    @property
    def size(self) -> StepSize:
        fits_graph = self.only_decodes and self.images is None
        return StepSize(self.num_tokens, fits_graph, len(self.drafting), self.draft_length)


class Masks(Struct, tag=True):
    """Which tokens may be sampled: for each masked request of a step, and again after each of its drafts.

    No mask is empty. Each already obeys `allowed_token_ids` and `min_tokens`.
    """

    bits: bytes  # one for each token, in 32-bit words
    # By row: how many drafts can be accepted, for requests whose later masks were not computed.
    usable_drafts: dict[int, int] = {}


class StepResult(Struct):
    """What a step yields. Each list follows the order of the step's requests."""

    tokens: list[list[int]]  # for each request that samples: its accepted drafts, and one more token
    logprobs: dict[int, list[TokenLogprobs]] = {}  # by index in `tokens`
    prompt_logprobs: list[list[TokenLogprobs]] = []  # for each request that scores its prompt
    drafts: list[list[int]] = []  # for each request that wants drafts
    routed_experts: bytes = b""  # in `RoutingFormat`, of all the step's tokens
