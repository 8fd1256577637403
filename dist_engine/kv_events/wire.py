"""The events and their batches, as subscribers get them. An event is a msgpack map, with its class as `type`."""

from typing import Literal

from msgspec import Raw, Struct

Medium = Literal["GPU", "CPU", "STORAGE"]
GroupKind = Literal["full_attention", "sliding_window", "mamba"]
ExtraKey = str | tuple[str, int]  # a `cache_salt`, or an image's name and its start relative to the block's


class BlockStored(Struct, tag=True, omit_defaults=True, kw_only=True, gc=False):
    """Consecutive blocks. With no `token_ids`, they are any blocks that are already known in another medium."""

    block_hashes: list[int]
    parent_block_hash: int | None
    token_ids: list[int]
    block_size: int
    lora_id: None
    medium: Medium
    lora_name: str | None
    extra_keys: list[list[ExtraKey] | None] | None = None  # for each block: what names it besides its tokens
    group_idx: int | None = None
    kv_cache_spec_kind: GroupKind | None = None
    kv_cache_spec_sliding_window: int | None = None


class BlockRemoved(Struct, tag=True, omit_defaults=True, kw_only=True, gc=False):
    block_hashes: list[int]
    medium: Medium
    group_idx: int | None = None


class AllBlocksCleared(Struct, tag=True):
    """The subscriber forgets the replica's blocks in every medium."""


Event = BlockStored | BlockRemoved | AllBlocksCleared


class EventBatch(Struct, array_like=True):
    time: float
    events: Raw  # a list of `Event`, which the replica's leader has encoded
    data_parallel_rank: int
