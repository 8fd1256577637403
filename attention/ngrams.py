"""Plans a step for the convolution of an n-gram embedding, whose history is a state that every rank holds."""

import numpy as np
import torch
from torch import Tensor

from dist_engine.attention.contract import unroll
from dist_engine.attention.metadata import MetadataBuilder, Planner, Sequences


def token_table(sequences: Sequences, entries: np.ndarray) -> np.ndarray:
    """Return [tokens, TOKEN_FIELDS]. `entries` is [requests, 2]: the history that each reads, and the one it writes."""
    requests, num_earlier = unroll(sequences.query_lens)
    places = sequences.prefix_lens[requests] + num_earlier
    num_later = sequences.query_lens[requests] - 1 - num_earlier
    return np.column_stack([places, num_earlier, num_later, entries[requests]])


class NgramPlanner(Planner):
    writes_slots = False

    def __init__(self, channels: int, dtype: torch.dtype) -> None:
        self.output_shape = (channels,)
        self.output_dtype = dtype

    def plan(self, sequences: Sequences, builder: MetadataBuilder) -> Tensor:
        assert builder.host_block_tables is not None
        (tokens,) = builder.upload("n-grams", token_table(sequences, builder.host_block_tables[sequences.rows]))
        return tokens
