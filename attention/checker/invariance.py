"""For `--deterministic`: the same tokens by every route that serving takes, compared bit for bit."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from dist_engine.attention.checker.diagnoses import judge_output
from dist_engine.attention.checker.probes import Bench, Case
from dist_engine.attention.checker.requirements import INVARIANCE, Requirements, Use
from dist_engine.attention.checker.verdict import Verdict
from dist_engine.attention.contract import AttentionBackend, Batch, KVCache
from dist_engine.attention.kv_format import KVFormat
from dist_engine.buffers import Buffers
from dist_engine.errors import quote

NOT_DETERMINISTIC = {"deterministic": False}
# The queries lie on both sides of a power of two, where tiles and key ranges end, and see three such ranges.
_QUERIES, _KEYS, _LONGEST_WINDOW = 24, 2060, 1100
_ADVICE = "Sum over a query's keys in an order that depends on their positions alone, or declare no `batch_invariant`."


@torch.inference_mode()
def prove_invariance(backend: AttentionBackend, use: Use, needs: Requirements, verdict: Verdict) -> None:
    try:
        if wrong := _Probe(backend, use, needs).difference():
            verdict.fail(INVARIANCE, wrong, NOT_DETERMINISTIC)
    except Exception as error:
        verdict.fail(INVARIANCE, f"It raised {quote(error)}", NOT_DETERMINISTIC)
    verdict.meet(INVARIANCE)


def _part(case: Case, start: int, stop: int) -> Case:
    """Some of a request's queries, as a step that ends with them."""
    return replace(case, q=case.q[start:stop], kv_len=case.kv_len - len(case.q) + stop)


class _Probe:
    def __init__(self, backend: AttentionBackend, use: Use, needs: Requirements) -> None:
        layer = replace(use.layer, window=use.layer.window and min(use.layer.window, _LONGEST_WINDOW))
        self._backend, self._prefill, self._needs = backend, use.prefill, needs
        self._bench = Bench(layer, [(_QUERIES, _KEYS), (5, 70)], needs.device)
        self._decodes = [_part(self._bench.cases[0], nth, nth + 1) for nth in range(_QUERIES)]

    def difference(self) -> str | None:
        case, wanted = self._bench.cases[0], self._attend(self._decodes)
        out = wanted[..., : self._bench.layer.value_dim].to(case.q.dtype)
        if wrong := judge_output(out, case.out, out, torch.zeros(_QUERIES, dtype=torch.bool)).wrong:
            return f"On decodes over {_KEYS} keys: {wrong}"
        for route, seen in self._routes():
            if differing := int((seen != wanted[-len(seen) :, -seen.shape[1] :]).sum()):
                count = f"{differing} of {seen.numel()} values"
                return f"{count} have other bits {route} than in a batch of decodes.\n{_ADVICE}"
        return None

    def _routes(self) -> Iterator[tuple[str, Tensor]]:
        """Each gives the results of the last queries, for the last heads."""
        bench, decodes, (case, other) = self._bench, self._decodes, self._bench.cases
        yield "in decodes that run alone", torch.cat([self._attend([each]) for each in decodes[-4:]])
        if self._prefill:
            yield "in a prefill", self._attend([case])
            chunks = [_part(other, 0, 1), other, _part(case, 0, 7), _part(case, 7, _QUERIES)]
            yield "in two chunks beside other requests", self._attend(chunks)[-_QUERIES:]
        batch, q, spec = bench.batch(decodes), bench.queries(decodes), KVFormat(bench.layer)
        if self._needs.graphs and self._backend.capabilities.graphs:
            static = bench.batch(decodes, Buffers(q.device, persistent=True))
            yield "in a batch for a CUDA graph", self._run(q, bench.cache, static)
        # Block 0 stays, and the others go in reverse.
        stored, blocks = spec.stored(bench.cache), len(bench.cache.keys)
        moved = spec.view([x.flip(0).roll(1, 0) for x in stored])
        yield "in other blocks", self._run(q, moved, replace(batch, block_table=-batch.block_table % blocks))
        one_head = replace(batch, layer=replace(bench.layer, num_heads=1, num_kv_heads=1))
        own = spec.view([x[:, :, -1:].contiguous() for x in stored])
        yield "on a rank with one head", self._run(q[:, -1:].contiguous(), own, one_head)

    def _attend(self, cases: list[Case]) -> Tensor:
        return self._run(self._bench.queries(cases), self._bench.cache, self._bench.batch(cases))

    def _run(self, q: Tensor, cache: KVCache, batch: Batch) -> Tensor:
        """The output, with the LSE as one more column where the engine uses it."""
        options = {"return_lse": True} if self._needs.lse else {}
        out, lse = self._backend.attend(q, cache, self._backend.plan(batch), **options)
        return (out if lse is None else torch.cat([out, lse.unsqueeze(-1)], dim=-1)).cpu()
