"""All that a forward pass reads beside the weights."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dist_engine.cache.spec import CacheId
from dist_engine.kernels.rotary import Rotary

# The part of a layer that mixes tokens. It is called with its group's metadata, its cache and tensors [tokens, ...].
Mixer = Callable[..., Tensor]
# Graphs pad a step, even past a smaller token budget. Larger steps gain nothing from graphs: the GPU idles for under
# 1% of an eager step of thousands of tokens.
LARGEST_GRAPH = 512


class ExchangeShape(NamedTuple):
    """How a step's tokens reach the experts of other replicas. All replicas of an expert group take the same form."""

    padding_mask: Tensor  # int32 [tokens, 1]: 1 for a real token, and 0 for padding
    slot_tokens: int  # what every replica pads its tokens to. With 0, they send exact counts.
    busiest_tokens: int  # of any replica
    is_dummy: bool  # the step is one of start-up's, whose result no one reads


class ImageEmbeddings(NamedTuple):
    """What a tower gives a step's image tokens."""

    rows: Tensor  # int64 [image tokens]: their places in the step
    values: Tensor  # [image tokens, 1 + deepstack outputs, hidden]


@dataclass(frozen=True)
class ForwardBatch:
    token_table: Tensor  # int32 [rows * (context + 1)]: every running request's tokens
    token_index: Tensor  # int64 [tokens]: this step's, in that table
    positions: Tensor  # int32 [tokens]: rows of the RoPE table
    places: Tensor  # int32 [tokens]: in their requests. Under M-RoPE and LongRoPE those are not the positions.
    caches: Mapping[CacheId, Any]
    # These three are by cache group.
    slots: dict[int, Tensor]  # int32 [tokens]: where each token's entry goes in this rank's cache, or -1
    metadata: dict[int, Any]  # from the group's planner
    # For kernels that find their own slots: each group's int32 [rows, blocks], and each token's row, or -1 for padding.
    block_tables: Sequence[Tensor]
    rows: Tensor
    graph_breaks: Mapping[int, Callable[..., Tensor]] | None = None  # in a piecewise graph: called in a mixer's place
    exchange: ExchangeShape | None = None  # where experts are spread over several replicas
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
    images: ImageEmbeddings | None = None
    # int64 [tokens, rotary columns], where images have M-RoPE: each column's own row of the RoPE table.
    positions_by_column: Tensor | None = None

    @property
    def token_ids(self) -> Tensor:
        return self.token_table.index_select(0, self.token_index)

    @property
    def has_queries(self) -> bool:
        """False for a drafter that only keeps its cache up to date."""
        return self.query_rows is None or len(self.query_rows) > 0

    def rotation(self, rotary: Rotary) -> tuple[Rotary, Tensor]:
        """Return the RoPE to apply, and each token's row of its table. Under M-RoPE each gets a row of its own."""
        positions = self.positions
        if self.positions_by_column is None:
            return rotary, positions
        own_rows = torch.arange(len(positions), dtype=positions.dtype, device=positions.device)
        return replace(rotary, table=rotary.table.gather(0, self.positions_by_column)), own_rows

    def mix(self, group: int, mixer: Mixer, cache: Any, *per_token: Tensor) -> Tensor:
        """Run a layer's mixer. Its shapes differ from step to step, so a piecewise graph leaves it out."""
        if self.graph_breaks is None:
            return mixer(self.metadata[group], cache, *per_token)
        return self.graph_breaks[group](mixer, cache, *per_token)
