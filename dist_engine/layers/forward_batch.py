"""All that a forward pass reads beside the weights."""

from dataclasses import dataclass, field

from torch import Tensor

from dist_engine.attention.contract import KVCache
from dist_engine.attention.metadata import AttentionMetadata
from dist_engine.attention.state import StateMetadata
from dist_engine.kernels.delta_net import StateCache


@dataclass(frozen=True)
class GroupBatch:
    """A step, as the layers of one cache group see it."""

    slots: Tensor  # int32 [tokens]: where each token's key goes in this rank's cache, or -1
    attention: AttentionMetadata


@dataclass(frozen=True)
class ForwardBatch:
    token_table: Tensor  # int32 [rows * (context + 1)]: every running request's tokens
    token_index: Tensor  # int64 [tokens]: this step's, in that table
    positions: Tensor  # int32 [tokens]: rows of the RoPE table
    caches: dict[int, KVCache]  # by layer
    groups: dict[int, GroupBatch]  # by cache group
    # For the layers with a recurrent state.
    state_caches: dict[int, StateCache]
    states: StateMetadata | None
    # Under expert parallelism: which rows of [replicas, padded tokens] are real tokens.
    real_across_dp: Tensor | None = None
    # The tokens that attend and go on. The others only leave their keys and values. None is all.
    query_rows: Tensor | None = None
    # The batch for the last layer, if it needs fewer queries: those of the tokens that are sampled from.
    last_layer: "ForwardBatch | None" = None
    # Which rows of the last layer's output need logits. None is all.
    logits_rows: Tensor | None = None
    # Each [tokens, ...], by name: what the stage before sent, and where to put what the next one or a drafter reads.
    received: dict[str, Tensor] = field(default_factory=dict)
    passed_on: dict[str, Tensor] = field(default_factory=dict)
    # For a draft head, [tokens, hidden]: the states at these positions. Its tokens are the ones after them.
    target_hidden: Tensor | None = None

    @property
    def token_ids(self) -> Tensor:
        return self.token_table.index_select(0, self.token_index)
