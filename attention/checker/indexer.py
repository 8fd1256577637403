"""Proves the engine's own kernels that find sparse attention's keys: the scores, the top k and their slots."""

import torch
from torch import Tensor

from dist_engine.attention.checker.probes import Bench
from dist_engine.attention.checker.requirements import INDEXER, IndexerUse
from dist_engine.attention.checker.verdict import Verdict
from dist_engine.attention.contract import AttentionBackend
from dist_engine.attention.indexer import Searcher
from dist_engine.attention.metadata import MetadataBuilder, Sequences
from dist_engine.buffers import Buffers
from dist_engine.errors import quote
from dist_engine.kernels import registry as kernels
from dist_engine.kernels.indexer import tokens_in_tile

# Of a token's largest score. The products are exact, and only the order of the float32 sums differs.
_TOLERANCE = 1e-3


@torch.inference_mode()
def prove_indexer(backend: AttentionBackend, use: IndexerUse, device: torch.device, verdict: Verdict) -> None:
    k, tile = use.top_k, tokens_in_tile(use.layer.num_heads)
    # The longest takes the top k through more than one round.
    decodes, chunks = [(1, 0), (1, 1), (1, k), (1, 9 * k + 5)], [(tile + 1, tile + 1), (3, k + 1)]
    try:
        for lengths, each_tile in ((decodes, 1), (chunks, tile)):
            if wrong := _search(backend, use, Bench(use.layer, lengths, device), each_tile, verdict):
                verdict.fail(INDEXER, f"{wrong}\nThese are dist-engine's own kernels, whatever the backend.")
    except Exception as error:
        verdict.fail(INDEXER, f"dist-engine's own kernels raised {quote(error)}")
    verdict.meet(INDEXER)


def _search(backend: AttentionBackend, use: IndexerUse, bench: Bench, tile: int, verdict: Verdict) -> str | None:
    batch, q, k = bench.batch(bench.cases), bench.queries(bench.cases), use.top_k
    tokens = Sequences.numbered(batch.host_query_lens, batch.host_kv_lens).by_token()
    weights = torch.randn(q.shape[:2], generator=torch.Generator().manual_seed(0)).to(q)
    longest = int(tokens.kv_lens.max()) * use.shard.dcp
    searcher = Searcher(k, use.shard, longest, q.new_empty(len(q) * (longest + 1024), dtype=torch.float32))
    builder = MetadataBuilder(backend, 0, batch.block_table, Buffers(q.device))
    scores, picks = searcher.plan(tokens, batch.block_table, builder, tile).best(q, bench.cache, weights)
    slots, counts = torch.empty_like(picks), picks.new_empty(len(picks))
    rows, lengths = builder.upload("rows", tokens.rows, tokens.kv_lens)
    kernels.find_slots(picks, batch.block_table, rows, lengths, use.shard, slots, counts)

    size = use.layer.block_size
    for token, (request, length) in enumerate(zip(tokens.rows.tolist(), tokens.kv_lens.tolist(), strict=True)):
        blocks, count = bench.cases[request].blocks, min(length, k)
        keys = bench.host.keys[blocks].flatten(0, 2)[:length].double()
        wanted = weights[token].cpu().double() @ (q[token].cpu().double() @ keys.T).relu()
        index = torch.isin(use.shard.positions(torch.arange(length)), picks[token].cpu()).nonzero().squeeze(1)
        if len(index) != count or int((picks[token] >= 0).sum()) != count:
            return f"Of {length} keys, the picks are not {count} distinct ones."
        error = _error(scores[token, :count].cpu(), wanted, index) if count else 0.0
        verdict.measure(INDEXER, error)
        if not error <= _TOLERANCE:
            return f"Of {length} keys, the picks are not the top {count}: a score is off by {error:.3g} of the largest."
        places = torch.tensor(blocks, dtype=torch.int64)[index // size] * size + index % size
        if int(counts[token]) != count or slots[token, :count].tolist() != places.tolist():
            return f"Of {length} keys, the picks' slots in the cache are wrong."
    return None


def _error(seen: Tensor, wanted: Tensor, index: Tensor) -> float:
    """How far the picks' scores are off, or how far the worst of them falls short of the true top k."""
    shortfall = wanted.topk(len(index)).values[-1] - wanted[index].min()
    return float(torch.maximum((seen - wanted[index]).abs().max(), shortfall) / wanted.abs().max().clamp(min=1e-30))
