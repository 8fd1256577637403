"""For `--deterministic`: the same tokens by every route that serving takes, compared bit for bit."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from dist_engine.attention.checker.diagnoses import judge_output
from dist_engine.attention.checker.probes import Bench, Case, with_window_at_most
from dist_engine.attention.checker.requirements import INVARIANCE, Requirements, Use
from dist_engine.attention.checker.verdict import Verdict
from dist_engine.attention.contract import AttentionBackend, Batch, KVCache
from dist_engine.attention.kv_format import KVFormat
from dist_engine.buffers import Buffers
from dist_engine.errors import quote

NOT_DETERMINISTIC = {"deterministic": False}
# The queries lie on both sides of a power of two, where tiles and key ranges end, and see three such ranges.
_QUERIES = 24
_KEYS = 2060
_LONGEST_WINDOW = 1100
_ADVICE = "Sum over a query's keys in an order that depends on their positions alone, or declare no `batch_invariant`."


@torch.inference_mode()
def prove_invariance(backend: AttentionBackend, use: Use, needs: Requirements, verdict: Verdict) -> None:
    try:
        wrong = _RouteComparison(backend, use, needs).difference()
        if wrong:
            verdict.fail(INVARIANCE, wrong, NOT_DETERMINISTIC)
    except Exception as error:
        verdict.fail(INVARIANCE, f"It raised {quote(error)}", NOT_DETERMINISTIC)
    verdict.meet(INVARIANCE)


def _part(case: Case, start: int, stop: int) -> Case:
    """Some of a request's queries, as a step that ends with them."""
    return replace(case, q=case.q[start:stop], kv_len=case.kv_len - len(case.q) + stop)


class _RouteComparison:
    """Computes one request's last tokens as a batch of decodes, and then by every other route."""

    def __init__(self, backend: AttentionBackend, use: Use, needs: Requirements) -> None:
        self._backend = backend
        self._has_prefills = use.prefill
        self._needs = needs
        layer = with_window_at_most(use.layer, _LONGEST_WINDOW)
        self._bench = Bench(layer, [(_QUERIES, _KEYS), (5, 70)], needs.device)
        self._request, self._neighbour = self._bench.cases
        self._decodes = [_part(self._request, query, query + 1) for query in range(_QUERIES)]

    def difference(self) -> str | None:
        """What is wrong with the decodes, or the first route that gives other bits than they do."""
        wanted = self._attend(self._decodes)
        out = wanted[..., : self._bench.layer.value_dim].to(self._request.q.dtype)
        wrong = judge_output(out, self._request.out, out, empty=torch.zeros(_QUERIES, dtype=torch.bool)).wrong
        if wrong:
            return f"On decodes over {_KEYS} keys: {wrong}"
        for route, seen in self._routes():
            queries, heads, _ = seen.shape
            differing = int((seen != wanted[-queries:, -heads:]).sum())
            if differing:
                count = f"{differing} of {seen.numel()} values"
                return f"{count} have other bits {route} than in a batch of decodes.\n{_ADVICE}"
        return None

    def _routes(self) -> Iterator[tuple[str, Tensor]]:
        """Each route's description and results. Those can be of only the last queries, or only the last heads."""
        bench = self._bench
        decodes = self._decodes
        yield "in decodes that run alone", torch.cat([self._attend([decode]) for decode in decodes[-4:]])
        if self._has_prefills:
            yield "in a prefill", self._attend([self._request])
            others = [_part(self._neighbour, 0, 1), self._neighbour]
            chunks = [_part(self._request, 0, 7), _part(self._request, 7, _QUERIES)]
            yield "in two chunks beside other requests", self._attend(others + chunks)[-_QUERIES:]

        batch = bench.batch(decodes)
        q = bench.queries(decodes)
        if self._needs.graphs and self._backend.capabilities.graphs:
            static = bench.batch(decodes, Buffers(q.device, persistent=True))
            yield "in a batch for a CUDA graph", self._run(q, bench.cache, static)

        kv_format = KVFormat(bench.layer)
        stored = kv_format.stored(bench.cache)
        # Block 0 stays, and the others go in reverse.
        moved_cache = kv_format.view([tensor.flip(0).roll(1, 0) for tensor in stored])
        moved_table = -batch.block_table % len(bench.cache.keys)
        yield "in other blocks", self._run(q, moved_cache, replace(batch, block_table=moved_table))

        one_head = replace(batch, layer=replace(bench.layer, num_heads=1, num_kv_heads=1))
        last_heads_cache = kv_format.view([tensor[:, :, -1:].contiguous() for tensor in stored])
        yield "on a rank with one head", self._run(q[:, -1:].contiguous(), last_heads_cache, one_head)

    def _attend(self, cases: list[Case]) -> Tensor:
        return self._run(self._bench.queries(cases), self._bench.cache, self._bench.batch(cases))

    def _run(self, q: Tensor, cache: KVCache, batch: Batch) -> Tensor:
        """The output, with the LSE as one more column where the engine uses it."""
        options = {"return_lse": True} if self._needs.lse else {}
        out, lse = self._backend.attend(q, cache, self._backend.plan(batch), **options)
        if lse is not None:
            out = torch.cat([out, lse.unsqueeze(-1)], dim=-1)
        return out.cpu()
