"""Plans a step for the layers that keep a recurrent state. That is split by head, so no layout moves it."""

import numpy as np
import torch

from dist_engine.attention.contract import starts_of, unroll
from dist_engine.attention.metadata import MetadataBuilder, Planner, Sequences
from dist_engine.buffers import Buffers
from dist_engine.kernels.states import CHUNK, StateBatch
from dist_engine.parallel.layout import ceil_div


def state_batch(
    query_lens: np.ndarray, entries: np.ndarray, buffers: Buffers, verifying: np.ndarray | None = None
) -> StateBatch:
    """Sort a step's requests into decodes, prefills and verifications.

    `entries` is [requests, 2]: the state that each reads, and the one that it writes. `verifying` marks the requests
    whose tokens after the first are drafts. If it is given with a graph's buffers, every request goes that way, and
    the shapes depend on the number of tokens alone.
    """
    name = "states"
    min_verification_rows = 0
    if verifying is None:
        verifying = np.zeros(len(query_lens), dtype=bool)
    elif buffers.persistent:
        verifying = np.ones(len(query_lens), dtype=bool)
        name = "verified states"
        min_verification_rows = int(query_lens.sum())
    # The columns are the first token, the number of tokens, the source and the target.
    requests = np.column_stack([starts_of(query_lens)[:-1], query_lens, entries])

    num_verifications = int(np.count_nonzero(verifying))
    verifications = np.zeros((max(min_verification_rows, num_verifications), 4), dtype=np.int32)
    verifications[:num_verifications] = requests[verifying]
    decodes = requests[(query_lens == 1) & ~verifying][:, [0, 2, 3]]
    prefills, chunks = _chunked(requests[(query_lens > 1) & ~verifying])
    return StateBatch(*buffers.upload(name, decodes, prefills, chunks, verifications, np.array([num_verifications])))


def _chunked(requests: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a `StateBatch`'s `prefills` and `chunks`."""
    if len(requests) == 0:
        return np.empty((0, 5), dtype=np.int64), np.empty((0, 3), dtype=np.int64)
    first_tokens, num_tokens, sources, _ = requests.T
    num_chunks = ceil_div(num_tokens, CHUNK)
    prefills = np.column_stack([requests, starts_of(num_chunks)[:-1]])
    owners, chunk_indices = unroll(num_chunks)
    offsets = chunk_indices * CHUNK
    chunk_lens = np.minimum(num_tokens[owners] - offsets, CHUNK)
    chunk_sources = np.where(chunk_indices == 0, sources[owners], -1)
    return prefills, np.column_stack([first_tokens[owners] + offsets, chunk_lens, chunk_sources])


def invariant_state_batch(query_lens: np.ndarray, entries: np.ndarray, buffers: Buffers) -> StateBatch:
    """For `--deterministic`: every request goes as a verification, so that all take one kernel's recurrent form."""
    return state_batch(query_lens, entries, buffers, verifying=np.ones(len(query_lens), dtype=bool))


class RecurrentPlanner(Planner):
    writes_slots = False
    verifies_as_decodes = False

    def __init__(self, output_width: int, dtype: torch.dtype, batch_invariant: bool) -> None:
        self._batch_invariant = batch_invariant
        self.output_shape = (output_width,)
        self.output_dtype = dtype

    def plan(self, sequences: Sequences, builder: MetadataBuilder) -> StateBatch:
        assert builder.host_block_tables is not None
        entries = builder.host_block_tables[sequences.rows]
        if self._batch_invariant:
            return invariant_state_batch(sequences.query_lens, entries, builder.buffers)
        return state_batch(sequences.query_lens, entries, builder.buffers, sequences.verifying)
