"""The messages between the coordinator and the ranks. `step` has those between a replica's ranks."""

from array import array
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, TypeAlias

from msgspec import Struct, msgpack

from dist_engine.config.store import Tier
from dist_engine.errors import counted
from dist_engine.weight_commands import WeightCommand

FinishReason = Literal["stop", "length", "error", "repetition", "abort"]
# An array has int32 ids. It is checked, packed and pickled at once, where a list costs time for each id.
TokenIds: TypeAlias = "list[int] | array[int]"

# Sampled in place of a token from logits that hold NaN or +inf, or in which every legal token has -inf.
NOT_FINITE = -1
# In place of a draft token that the drafter has left in the token table, and that no host has read.
ON_DEVICE = -2
FIRST_VERSION = "default"  # the name of the weights that an engine starts with
_CHUNK = 256  # entries of `PackedLogprobs`


class Image(Struct):
    """An image in a prompt, resized for the model's tower."""

    key: bytes  # a digest of all but its runs, with the request's salt
    runs: list[tuple[int, int]]  # where each run of its tokens starts and stops in the prompt. Text lies between them.
    shape: tuple[int, ...]  # [patches or tiles, 3, height, width]
    grid: tuple[int, int]  # its rows and columns of tokens, or its tiles and each one's tokens
    # By channel: the tower takes a pixel times its scale, plus its shift.
    scales: tuple[float, ...]
    shifts: tuple[float, ...]
    pixels: bytes  # uint8, padded to whole words. Empty where the receiver has them, or needs none.
    name: str = ""  # for routers: a digest with no salt, since `key` could confirm a guess at an API key

    @property
    def start(self) -> int:
        return self.runs[0][0]

    @property
    def stop(self) -> int:
        return self.runs[-1][1]

    @property
    def num_tokens(self) -> int:
        return self.grid[0] * self.grid[1]


class Prompt(Struct):
    """What a request is to continue. It can have 100,000 tokens, so no process handles them one by one."""

    tokens: bytes  # int32
    salt: bytes = b""  # only prompts with equal salts share cached prefixes
    keys: list[bytes] = []  # of its full blocks, if the router has computed them. See `cache.keys`.
    priority: int = 0  # a lower one is more urgent
    cache_salt: str = ""  # as KV events show it. `salt` is its digest, with the API key's.
    is_private: bool = False  # no other request has its salt, so KV events leave it out
    hands_over: bool = False  # another server will go on with it, so its last output waits until its cache is stored
    peer: list[str] = []  # the addresses of the stores that have its cache, from such an output
    adapter_name: str = ""  # empty for the model's own name
    adapter: str = ""  # the digest of its `Adapter`, if it has one. It is set as the request starts.
    images: list[Image] = []  # in their order

    @classmethod
    def of(cls, token_ids: Sequence[int], salt: bytes = b"") -> "Prompt":
        if isinstance(token_ids, array):
            return cls(array("i", token_ids).tobytes(), salt)
        packed = array("I")  # no id is negative, and unsigned ones convert three times as fast
        packed.fromlist(token_ids if isinstance(token_ids, list) else list(token_ids))
        return cls(packed.tobytes(), salt)

    def __len__(self) -> int:
        return len(self.tokens) // 4

    def token_ids(self) -> "array[int]":
        """Return a copy that can grow."""
        return array("i", self.tokens)


class ThinkingBudget(Struct, frozen=True, kw_only=True):
    """How many tokens of reasoning a reply may have, and how to tell and to close that reasoning."""

    max_tokens: int
    is_open: bool  # the prompt has opened the reasoning
    openings: list[bytes]
    closings: list[bytes]
    closing_ids: list[int]  # forced once the budget is spent
    # For a format in which reasoning can follow reasoning: the first two tokens of its opening.
    reopening_ids: list[int] = []


class Sampling(Struct, frozen=True, kw_only=True):
    """Validated sampling settings. Every value is safe to put in a 32-bit tensor."""

    seed: int = 0  # unsigned, 64 bits
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    max_tokens: int = 1
    min_tokens: int = 0
    stop_ids: frozenset[int] = frozenset()
    logit_bias: dict[int, float] = {}
    allowed_ids: list[int] = []  # empty allows all
    grammar: str | None = None  # in llguidance's format
    thinking: ThinkingBudget | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    routed_experts_start: int | None = None  # the first position whose experts are reported, if any are

    @property
    def num_listed_ids(self) -> int:
        return len(self.logit_bias) + len(self.allowed_ids) + len(self.stop_ids)

    @property
    def size(self) -> int:
        """About how many numbers it holds, which is what carrying it costs."""
        return self.num_listed_ids + len(self.grammar or "") // 8


class TokenLogprobs(Struct, array_like=True, gc=False):
    """One token's log-probability and rank, and the likeliest tokens at its position."""

    logprob: float
    rank: int
    top_ids: list[int]
    top_logprobs: list[float]


class PackedLogprobs(Struct, array_like=True):
    """A prompt's entries, decoded only as they are read. Decoding millions of numbers at once would stall a process."""

    chunks: list[bytes] = []

    def extend(self, entries: list[TokenLogprobs]) -> None:
        for start in range(0, len(entries), _CHUNK):
            self.chunks.append(msgpack.encode(entries[start : start + _CHUNK]))

    def __iter__(self) -> Iterator[TokenLogprobs]:
        for chunk in self.chunks:
            yield from msgpack.decode(chunk, type=list[TokenLogprobs])


class Output(Struct, array_like=True, gc=False):
    """What one step adds to a request."""

    request_id: int
    tokens: list[int]
    finish_reason: FinishReason | None = None
    logprobs: list[TokenLogprobs] | None = None
    # These three come with a request's first token only.
    prompt_logprobs: PackedLogprobs | None = None
    cached_tokens: int = 0
    prefill_seconds: float = 0.0  # since the scheduler first admitted the request
    error: str | None = None
    invalid: bool = False  # the error is the request's fault, and a retry would meet it again
    stores: list[str] | None = None  # with the last token of a prompt that `hands_over`: where its cache is
    weight_version: str | None = None  # if it is not that of the request's tokens so far, or else `FIRST_VERSION`
    routed_experts: bytes | None = None  # in `RoutingFormat`, of the positions up to the one before its last token


class TierUsage(NamedTuple):
    used_bytes: int
    max_bytes: int


class StoreLoad(Struct):
    """A replica's use of its hosts' stores. The counts are since it started."""

    is_awaited: bool = False  # a request waits for a lookup or a load, which is no stall
    num_holds: int = 0  # pins and reservations
    usage: dict[Tier, TierUsage] = {}  # with that of the other replicas on its hosts
    hit_tokens: dict[Tier, int] = {}
    failures: dict[Tier, int] = {}
    saved_bytes: int = 0
    loaded_bytes: int = 0


class ExpertBalance(Struct):
    """What load balancing has seen and done in a leader's stage, since its expert group started."""

    imbalance: float | None = None  # the busiest rank's load over the mean in the last window, averaged over the layers
    moved: int = 0  # slots that got another expert


class Load(Struct):
    """How busy a replica is."""

    running: int = 0
    waiting: int = 0
    kv_cache_usage: float = 0.0
    preemptions: int = 0
    # Since the replica started: how often a request verified drafts, their tokens, and the accepted ones at each place.
    drafts: int = 0
    draft_tokens: int = 0
    accepted_per_position: list[int] = []
    store: StoreLoad | None = None
    experts: ExpertBalance | None = None
    encoded_images: int = 0  # since the replica started


# From the coordinator to a rank.


class Gathered(Struct, tag=True):
    """Every rank's `Share`, in rank order."""

    payloads: list[bytes]


class Fetched(Struct, tag=True):
    value: bytes


class LoadWeights(Struct, tag=True):
    pass


class Vocabulary(Struct, tag=True):
    """What grammars are matched against. A leader gets it when it is ready, before any request."""

    tokens: list[bytes]  # by id, at least as many as the model has
    special: list[int]  # the tokens that a grammar can name only by id
    end_token: int


class NewRequest(Struct):
    request_id: int
    prompt: Prompt
    sampling: Sampling
    output: list[int] = []  # what another replica generated before it died


class Adapter(Struct):
    """A LoRA adapter that fits the model."""

    digest: str  # of its contents
    modules: dict[str, bytes]  # by the name that the layers know: `a` and the scaled `b`, as safetensors


class KeepAdapter(Struct, tag=True):
    """Every rank of the replica takes its part of an adapter into host memory. Later requests may use it."""

    adapter: Adapter


class DropAdapter(Struct, tag=True):
    """No request of the replica uses this adapter any more."""

    digest: str


class Submit(Struct, tag=True):
    requests: list[NewRequest]


class Abort(Struct, tag=True):
    request_ids: list[int]


class Ping(Struct, tag=True):
    """Every rank answers with `Pong` between two steps, or at once if it is idle."""


class ResetPrefixCache(Struct, tag=True):
    """No later request finds what is cached now."""


class FlushStore(Struct, tag=True):
    """The disk tier gets all that is committed now."""


class Drain(Struct, tag=True):
    """It is done once the replica has no request, and neither it nor its expert group is in a step."""


Command = ResetPrefixCache | FlushStore | Drain | WeightCommand


class Call(Struct, tag=True):
    """A command for every rank of a replica. Its leader passes it on in order with the steps, and answers `Done`."""

    call_id: int
    command: Command


class Wake(Struct, tag=True):
    """Under expert parallelism, all replicas must step. A leader sends it, and the coordinator passes it on."""

    wave: int


# From a rank to the coordinator.


class Progress(Struct, tag=True):
    phase: str
    done: float = 0.0


class Share(Struct, tag=True):
    """A rank's part of a gather. `Gathered` answers it."""

    payload: bytes


class Publish(Struct, tag=True):
    """A value for the ranks that start together with this one."""

    key: str
    value: bytes


class Fetch(Struct, tag=True):
    """Asks for a published value. `Fetched` answers it, once there is one."""

    key: str


class Checked(Struct, tag=True):
    """The rank has passed its checks, and waits for `LoadWeights`."""

    backend: str
    notes: list[str]


class GroupCapacity(Struct, frozen=True):
    """What a cache group holds when the cache is full of the longest requests."""

    layers: int
    window: int | None
    tokens: int
    states: int | None = None  # in place of tokens, for layers with a recurrent state

    def __str__(self) -> str:
        layers = counted(self.layers, "layer")
        if self.states is not None:
            return f"{self.states:,} recurrent states in {layers}"
        kind = f"a window of {self.window:,}" if self.window else "full attention"
        return f"{self.tokens:,} tokens in {layers} with {kind}"


class StoreInfo(Struct, frozen=True):
    """A rank's host's store."""

    pid: int
    memory_bytes: int
    tokens: int  # about how many it holds
    forms: str  # replicas with one store and equal forms of entries can read each other's


class Ready(Struct, tag=True):
    pid: int
    host: str
    address: str
    device: str
    kv_cache_tokens: int
    kv_cache_bytes: int
    kv_cache_groups: list[GroupCapacity]
    max_model_len: int  # under `--max-model-len auto`, the longest that fits
    graphs: int
    weights_checksum: str | None = None  # of what the rank loaded. Dummy weights have none.
    key_seed: bytes = b""  # see `cache.keys.engine_seed`
    store: StoreInfo | None = None


class Accepted(Struct, tag=True):
    """The leader has queued the requests of a `Submit`."""

    request_ids: list[int]


class Scheduled(Struct, tag=True):
    """These requests enter a step. It is sent before any rank runs that step, which may kill the replica."""

    request_ids: list[int]


class Stepped(Struct, tag=True):
    outputs: list[Output]
    load: Load


class CacheEvents(Struct, tag=True):
    """A leader's next batch of KV events. It comes before the outputs of the step that caused them."""

    encoded: bytes


class Pong(Struct, tag=True):
    load: Load | None = None  # only a leader has one


class Busy(Struct, tag=True):
    """The rank is making progress in a long `Call`, during which it answers no ping."""


class RankReply(Struct, array_like=True):
    """What came of a `WeightCommand` on one rank."""

    value: bytes = b""
    error: str | None = None  # why the rank refused it


class Done(Struct, tag=True):
    """A follower tells its leader that it has run a `Call`, and the leader the coordinator that all ranks have."""

    call_id: int
    replies: dict[int, RankReply] = {}  # by rank


class Failed(Struct, tag=True):
    message: str
    refusal: bool


ToRank = Gathered | Fetched | LoadWeights | Vocabulary | Submit | Abort | Ping | Call | Wake | KeepAdapter | DropAdapter
StartupMessage = Progress | Share | Publish | Fetch | Checked | Ready
ToCoordinator = StartupMessage | Accepted | Scheduled | Stepped | CacheEvents | Pong | Wake | Busy | Done | Failed
