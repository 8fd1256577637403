"""The commands that change a rank's weights, or put it to sleep. `replica/weight_calls.py` runs them.

An update is `BeginUpdate`, then a folder or some lists of tensors, and then `FinishUpdate`.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from dist_engine.config.files import ModelFiles

MemoryTag = Literal["weights", "kv_cache"]
MEMORY_TAGS: frozenset[MemoryTag] = frozenset(("weights", "kv_cache"))


class TensorSpec(Struct, frozen=True, array_like=True):
    name: str  # as a checkpoint or transformers has it
    dtype: str  # as torch spells it, such as "bfloat16"
    shape: list[int]


class TrainerGroup(Struct, frozen=True, kw_only=True):
    """A trainer's NCCL group, as vLLM's `init_info` describes it. The engine's ranks follow `rank_offset` others."""

    rank_offset: Annotated[int, Meta(ge=1, lt=2**20)]
    world_size: Annotated[int, Meta(ge=2, lt=2**20)]
    master_address: str | None = None
    master_port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    nccl_unique_id_b64: bytes | None = None  # in place of the address and the port
    packed: bool = False  # tensors come in chunks, and not one by one
    packed_buffer_size_bytes: Annotated[int, Meta(ge=16, le=2**40)] = 1 << 30


class BeginUpdate(Struct, tag=True):
    """Forget any update that was not finished."""


class CheckFolder(Struct, tag=True):
    """Refuse a checkpoint that does not fit the model. It changes nothing."""

    files: ModelFiles


class LoadFolder(Struct, tag=True):
    """With `needs_digest`, a leader replies with the digest of the files."""

    files: ModelFiles
    needs_digest: bool = False


class ExpectTensors(Struct, tag=True):
    """Announce the tensors whose bytes come next, and refuse those that do not fit. It changes nothing."""

    tensors: list[TensorSpec]
    is_whole: bool  # no others will follow


class WriteChunk(Struct, tag=True):
    """The next chunk of the expected tensors. See `worker/tensor_chunks.py`."""

    capacity: int
    data: bytes
    is_handle: bool = False  # `data` is the CUDA IPC handle of a buffer that has the chunk


class ReadSharedBuffer(Struct, tag=True):
    """Reply with the first bytes of a GPU buffer. That proves that chunks can come this way."""

    handle: bytes
    num_bytes: int


class JoinTrainer(Struct, tag=True):
    """Leave any trainer's group, and join this one."""

    group: TrainerGroup | None


class ReceiveBroadcast(Struct, tag=True):
    """Take the tensors that a trainer broadcasts. Refused ones are received too, or the trainer would hang."""

    tensors: list[TensorSpec]
    source_rank: int
    discards: bool


class FinishUpdate(Struct, tag=True):
    """Refuse unless every weight was written. Rebuild the derived copies, and reply with the weights' checksum."""


class OpenInbox(Struct, tag=True):
    """Reply with an endpoint for `CopyWeights`."""


class CopyWeights(Struct, tag=True):
    """Send or receive all weights, as they lie in memory. Reply with their checksum."""

    sender_ranks: list[int]
    peers: dict[int, str]  # by rank: the inbox of its counterpart in the other replica


class SetWeightsDigest(Struct, tag=True):
    """Derive the cache's keys from this digest from now on. A leader replies with their seed."""

    digest: bytes


class Sleep(Struct, tag=True):
    """Free the memory of the cache and the weights."""

    keeps_weights: bool  # in host memory


class WakeUp(Struct, tag=True):
    tags: frozenset[MemoryTag]


WeightCommand = (
    BeginUpdate
    | CheckFolder
    | LoadFolder
    | ExpectTensors
    | WriteChunk
    | ReadSharedBuffer
    | JoinTrainer
    | ReceiveBroadcast
    | FinishUpdate
    | OpenInbox
    | CopyWeights
    | SetWeightsDigest
    | Sleep
    | WakeUp
)
