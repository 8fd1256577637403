"""Proves the engine's own kernels that find sparse attention's keys: the scores, the top k and their slots."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_engine.attention.checker.probes import Bench
from dist_engine.attention.checker.requirements import INDEXER, IndexerUse
from dist_engine.attention.checker.verdict import Verdict
from dist_engine.attention.contract import AttentionBackend, KVCache
from dist_engine.attention.indexer import Searcher
from dist_engine.attention.metadata import MetadataBuilder, Sequences
from dist_engine.buffers import Buffers
from dist_engine.errors import quote
from dist_engine.kernels import registry as kernels
from dist_engine.kernels.indexer import pooled_keys, tokens_in_tile

# As a share of a token's largest score. The products are exact, and only the order of the float32 sums differs.
_TOLERANCE = 1e-3


@torch.inference_mode()
def prove_indexer(backend: AttentionBackend, use: IndexerUse, device: torch.device, verdict: Verdict) -> None:
    k = use.top_k
    tile = tokens_in_tile(use.layer.num_heads)
    # Each request's number of queries and of keys. The longest takes the top k through more than one round.
    decodes = [(1, 0), (1, 1), (1, k), (1, 9 * k + 5)]
    chunks = [(tile + 1, tile + 1), (3, k + 1)]
    try:
        for lengths, tile_tokens in ((decodes, 1), (chunks, tile)):
            wrong = _problem_of(backend, use, Bench(use.layer, lengths, device), tile_tokens, verdict)
            if wrong:
                verdict.fail(INDEXER, f"{wrong}\nThese are dist-engine's own kernels, whatever the backend.")
    except Exception as error:
        verdict.fail(INDEXER, f"dist-engine's own kernels raised {quote(error)}")
    verdict.meet(INDEXER)


def _problem_of(backend: AttentionBackend, use: IndexerUse, bench: Bench, tile: int, verdict: Verdict) -> str | None:
    """Run the kernels on all of a bench's requests, and say what is wrong with the first token that is."""
    batch = bench.batch(bench.cases)
    q = bench.queries(bench.cases)
    tokens = Sequences.numbered(batch.host_query_lens, batch.host_kv_lens).by_token()
    weights = torch.randn(q.shape[:2], generator=torch.Generator().manual_seed(0)).to(q)  # of each token's heads
    longest = int(tokens.kv_lens.max()) * use.shard.dcp
    scratch = q.new_empty(len(q) * (longest + 1024), dtype=torch.float32)
    builder = MetadataBuilder(backend, 0, batch.block_table, Buffers(q.device))
    search = Searcher(use.top_k, use.shard, longest, scratch).plan(tokens, batch.block_table, builder, tile)
    scores, top_k_indices = search.best(q, _spread_out(bench.cache, use), weights)

    slots = torch.empty_like(top_k_indices)
    counts = top_k_indices.new_empty(len(top_k_indices))
    rows, lengths = builder.upload("rows", tokens.rows, tokens.kv_lens)
    kernels.find_slots(top_k_indices, batch.block_table, rows, lengths, use.shard, slots, counts)

    block_size = use.layer.block_size
    for token, (request, length) in enumerate(zip(tokens.rows.tolist(), tokens.kv_lens.tolist(), strict=True)):
        blocks = bench.cases[request].blocks
        count = min(length, use.top_k)
        keys = bench.host.keys[blocks].flatten(0, 2)[:length].double()
        head_scores = (q[token].cpu().double() @ keys.T).relu()
        wanted_scores = weights[token].cpu().double() @ head_scores

        # The indices are positions in the whole request. These are the same keys, counted within the shard.
        is_selected = torch.isin(use.shard.positions(torch.arange(length)), top_k_indices[token].cpu())
        selected = is_selected.nonzero().squeeze(1)
        if len(selected) != count or int((top_k_indices[token] >= 0).sum()) != count:
            return f"Of {length} keys, those selected are not {count} distinct ones."

        error = _error(scores[token, :count].cpu(), wanted_scores, selected) if count else 0.0
        verdict.measure(INDEXER, error)
        if not error <= _TOLERANCE:  # negated, so that NaN fails too
            return (
                f"Of {length} keys, those selected are not the top {count}: "
                f"a score is off by {error:.3g} of the largest."
            )

        selected_blocks = torch.tensor(blocks, dtype=torch.int64)[selected // block_size]
        wanted_slots = selected_blocks * block_size + selected % block_size
        if int(counts[token]) != count or slots[token, :count].tolist() != wanted_slots.tolist():
            return f"Of {length} keys, the selected ones' slots in the cache are wrong."
    return None


def _spread_out(cache: KVCache, use: IndexerUse) -> KVCache:
    """Return the same keys, as far apart in memory as pooled keys lie."""
    if use.entries_per_key == 1:
        return cache
    dim = cache.keys.shape[3]
    entries = F.pad(cache.keys, (0, use.entry_dim - dim)).repeat_interleave(use.entries_per_key, dim=1)
    return KVCache(pooled_keys(entries, use.entries_per_key, dim), cache.values)


def _error(seen: Tensor, wanted: Tensor, selected: Tensor) -> float:
    """How far the selected keys' scores are off, or how far the worst of them falls short of the true top k."""
    difference = (seen - wanted[selected]).abs().max()
    shortfall = wanted.topk(len(selected)).values[-1] - wanted[selected].min()
    largest = wanted.abs().max().clamp(min=1e-30)
    return float(torch.maximum(difference, shortfall) / largest)
