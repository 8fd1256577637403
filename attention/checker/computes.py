"""The last stage: run the probes in one shape, and blame each failure on the need that brings it about."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dist_engine.attention.checker.diagnoses import judge_empty_rows, judge_lse, judge_output
from dist_engine.attention.checker.probes import Bench, Case
from dist_engine.attention.checker.requirements import (
    CALLS,
    EXPANDED,
    KEY_RANGES,
    RESULTS,
    SHARED_PREFIXES,
    Requirements,
    Use,
)
from dist_engine.attention.checker.sharing import after_a_long_prefix, sharing_decodes, sharing_nothing
from dist_engine.attention.checker.verdict import Need, Verdict
from dist_engine.attention.contract import AttentionBackend, TokensAcrossDP
from dist_engine.buffers import Buffers
from dist_engine.errors import quote
from dist_engine.parallel.merge import merge_shards

NO_DCP: dict[str, Any] = {"decode_context_parallel_size": 1}
NO_DP: dict[str, Any] = {"data_parallel_size": 1}

_ARGUMENT_SIGNS = re.compile(r"TypeError.*argument|expected at most \d+ argument|incompatible function", re.IGNORECASE)


def library_advice(backend: AttentionBackend, verdict: Verdict) -> str:
    """What to do when a backend's calls do not fit its kernel library."""
    library = backend.library
    if library is None:
        return "The kernel library's arguments differ from the call. Install the version that the backend is for."
    return (
        f"{library.distribution} {verdict.versions.get(library.distribution)} takes other arguments than the backend "
        f"passes. Versions {library.versions} work: {library.install}"
    )


@dataclass
class Outcome:
    """What one call of the backend returned, and what is wrong with that."""

    wrong: str | None = None  # with the call or its output
    wrong_lse: str | None = None
    out: Any = None
    lse: Any = None


class Trial:
    """Runs the probes for one `Use`, and records in `verdict` which needs they show to be met or not."""

    def __init__(self, backend: AttentionBackend, use: Use, needs: Requirements, verdict: Verdict) -> None:
        self._backend = backend
        self._use = use
        self._needs = needs
        self._verdict = verdict

        layer = use.probed_layer
        size = layer.block_size
        # Each request's number of queries and of keys.
        short_decodes = [(1, 1), (1, size), (1, size + 1), (1, 37)]
        long_decode = (1, max(1100, 3 * size + 5))
        prefills = [(3, 3), (140, 140)]
        chunks = [(19, 2 * size + 24), (33, 300)]
        lengths = [] if use.need == EXPANDED else [*short_decodes, long_decode]
        if use.prefill:
            lengths += prefills + chunks
        self._bench = Bench(layer, lengths, needs.device)

        # The needs behind the two optional arguments, or None to leave one out. One that is known not to bind is left
        # out, so that the other needs can still be tried.
        self._lse = self._unless_failed(needs.lse)
        self._dp = self._unless_failed(needs.dp_metadata)
        if use.need in (EXPANDED, KEY_RANGES):  # the LSE is part of those claims
            self._lse = use.need

    def _unless_failed(self, need: Need | None) -> Need | None:
        return None if need is None or self._verdict.fails(need) else need

    @torch.inference_mode()
    def run(self) -> None:
        if self._use.need == EXPANDED:
            self._expanded()
        elif self._use.need == KEY_RANGES:
            self._key_ranges()
        elif self._use.need == SHARED_PREFIXES:
            self._shared_prefixes()
        else:
            self._paged()
        for need in (self._use.need, self._dp, self._lse):
            if need:
                self._verdict.meet(need)

    def _expanded(self) -> None:
        bench = self._bench
        for case in bench.cases:
            self._probe(f"{len(case.q)} queries over {case.kv_len} keys", [case])
        self._probe("a batch of prefills", bench.cases)
        # What comes before a long request's last pass: more keys than queries, or fewer.
        _, longest, over_whole_blocks, chunk = bench.cases
        for q, keys in ((chunk.q, chunk.kv_len), (longest.q, bench.layer.block_size)):
            case = bench.case(q, keys, chunk.blocks, causal=False)
            self._probe(f"{len(q)} queries that see all of {keys} keys", [case])
        self._long_prefix(over_whole_blocks)

    def _long_prefix(self, case: Case) -> None:
        """A GPU's backend may split the keys of a short chunk after a long prefix, in another kernel."""
        if self._needs.device.type == "cuda":
            chunk = after_a_long_prefix(self._bench, case)
            self._probe(f"a chunk after {chunk.kv_len} keys", [chunk])

    def _shared_prefixes(self) -> None:
        decodes = sharing_decodes(self._bench, self._bench.cases[-1])
        self._probe("decodes that share nested prefixes, and drafts", decodes)
        if self._should_try_graph():
            self._graph(sharing_nothing(decodes[::-1]), decodes)

    def _key_ranges(self) -> None:
        bench = self._bench
        size = bench.layer.block_size
        decode = bench.cases[-1]
        end = decode.kv_len
        ranges = [
            (0, end),  # all keys
            (size, end),  # from a block's start
            (size + size // 2, end),  # from its middle
            (2 * size - 1, 2 * size + 3),  # from its end
            (1, max(size - 1, 1)),  # within one block
            (end - 1, end),  # one key
            (end, end),  # none, after the last key
            (size, size),  # none, at a block's start
        ]
        items = [bench.key_range(decode, start, stop) for start, stop in ranges]
        for item in items:
            self._probe(f"a decode over keys {item.key_start} to {item.kv_len}", [item])
        self._probe("a batch of key ranges", items)
        if self._should_try_graph():
            self._graph(items[:3], [items[2], items[5], items[0]])  # only the starts differ

    def _paged(self) -> None:
        cases = self._bench.cases
        short = cases[:4]
        long = cases[4]
        prefills = cases[5:7]
        chunks = cases[7:]
        mixed = [long, *short[1:], *chunks, short[0], *prefills]
        for case in cases:
            self._probe(f"a {_kind_of(case)} over {case.kv_len} keys", [case])
        for name, batch in (("short decodes", short), ("prefills", prefills + chunks), ("ragged requests", mixed)):
            if batch:
                self._probe(f"a batch of {name}", batch)
        self._probe("decodes that share their blocks, as drafts do", self._drafts(long))
        if self._use.prefill:
            self._long_prefix(long)
        if self._dp:
            tokens = sum(len(case.q) for case in mixed)
            for counts in ((tokens, 3 * tokens + 5), (1, tokens), (tokens, 0)):
                self._probe(f"a batch with token counts {counts} across DP", mixed, counts)
        if self._lse and not self._use.prefill:
            self._shards(long)
        if self._should_try_graph():
            self._graph(short[:3], [long, short[3], short[0]])

    def _should_try_graph(self) -> bool:
        return bool(self._needs.graphs) and self._backend.capabilities.graphs and not self._verdict.failures

    def _drafts(self, case: Case) -> list[Case]:
        """One request's last tokens as a row each, across the end of a block. The later rows' keys are cached."""
        first = max(2 * self._bench.layer.block_size - 1, 1)
        return [self._bench.case(case.q.roll(nth, dims=2), first + nth, case.blocks) for nth in range(4)]

    def _probe(self, name: str, cases: list[Case], counts: tuple[int, ...] | None = None) -> Outcome:
        """Try one batch, and record any failure. `counts` are the tokens of each DP replica."""
        if counts is None and self._dp:
            counts = (sum(len(case.q) for case in cases),)
        outcome = self._attempt(cases, counts, lse=bool(self._lse))
        if outcome.wrong_lse and self._lse:
            self._verdict.fail(self._lse, outcome.wrong_lse, NO_DCP)
        if outcome.wrong:
            self._blame(name, outcome.wrong, cases, counts)
        return outcome

    def _blame(self, name: str, wrong: str, cases: list[Case], counts: tuple[int, ...] | None) -> None:
        """Find the need that a failed batch is due to, by trying it again without each optional argument."""
        verdict = self._verdict
        seen = f"On {name}{self._in_shape()}: {wrong}"
        dp_seen = f"{seen}\nIt passes without `tokens_across_dp` (num_tokens_across_dp, max_num_tokens_across_dp)."
        lse_seen = f"{seen}\nIt passes without `return_lse=True`."
        if self._use.need != RESULTS:  # it has passed all else by now
            verdict.fail(self._use.need, seen)
        elif self._lse and not all(case.kv_len for case in cases):
            verdict.fail(self._lse, f"{seen}\nFor a row with no keys, return output 0 and LSE -inf.", NO_DCP)
        elif self._dp and not self._attempt(cases, None, lse=bool(self._lse)).wrong:
            verdict.fail(self._dp, dp_seen, NO_DP)
        elif self._lse and not self._attempt(cases, counts, lse=False).wrong:
            verdict.fail(self._lse, lse_seen, NO_DCP)
        elif self._dp and self._lse and not self._attempt(cases, None, lse=False).wrong:
            verdict.fail(self._dp, dp_seen, NO_DP)
            verdict.fail(self._lse, lse_seen, NO_DCP)
        elif _ARGUMENT_SIGNS.search(wrong):
            verdict.fail(CALLS, f"{seen}\n{library_advice(self._backend, verdict)}")
        elif len(cases) > 1:  # each has passed alone by now, or that failure is the one that is kept
            verdict.fail(RESULTS, f"{seen}\nEach passes alone, so a result depends on the other requests in the batch.")
        else:
            verdict.fail(RESULTS, seen)

    def _in_shape(self) -> str:
        """Which of the model's layer shapes this is, if it has several."""
        layer = self._use.layer
        window = f" and a window of {layer.window}" if layer.window else ""
        shape = f", with {layer.num_heads} query and {layer.num_kv_heads} KV heads of {layer.head_dim}{window}"
        return shape if len(self._needs.uses_for(self._use.need)) > 1 else ""

    def _attempt(self, cases: list[Case], counts: tuple[int, ...] | None, lse: bool) -> Outcome:
        """Plan and attend once, and compare the result with the reference."""
        q = self._bench.queries(cases)
        try:
            with self._bench.planning(cases) as batch:
                plan = self._backend.plan(batch, **_plan_options(counts))
            result = self._backend.attend(q, self._bench.cache, plan, **_attend_options(lse))
            return self._judge(result, cases, q, lse)
        except Exception as error:
            return Outcome(f"It raised {quote(error)}")

    def _judge(self, result: Any, cases: list[Case], q: Tensor, lse: bool) -> Outcome:
        if not (isinstance(result, tuple | list) and len(result) == 2):
            return Outcome(f"`attend` returned a {type(result).__name__}. Return the pair (output, LSE or None).")
        seen_out, seen_lse = result
        empty = torch.tensor([not case.has_keys for case in cases for _ in case.q])
        finding = judge_output(seen_out, torch.cat([case.out for case in cases]), q, empty)
        self._verdict.measure(self._use.need, finding.error)
        outcome = Outcome(wrong=finding.wrong, out=seen_out, lse=seen_lse)
        if lse and self._lse and not finding.wrong:
            lse_finding = judge_lse(seen_lse, torch.cat([case.lse for case in cases]), q, empty)
            self._verdict.measure(self._lse, lse_finding.error)
            outcome.wrong_lse = lse_finding.wrong or judge_empty_rows(seen_out, seen_lse, empty)
        return outcome

    def _shards(self, whole: Case) -> None:
        """One request's keys as an empty shard and two others, as DCP would attend and merge them."""
        if self._verdict.fails(RESULTS) or self._verdict.fails(CALLS):
            return
        bench = self._bench
        first_blocks = len(whole.blocks) // 3
        first_keys = first_blocks * bench.layer.block_size
        nothing = bench.case(whole.q, 0, [])
        first = bench.case(whole.q, first_keys, whole.blocks[:first_blocks])
        second = bench.case(whole.q, whole.kv_len - first_keys, whole.blocks[first_blocks:])
        self._probe("an empty shard", [nothing])
        shards = self._probe("an empty shard beside others", [first, nothing, second])
        if self._lse and not (shards.wrong or shards.wrong_lse):
            merged = merge_shards(shards.out.unsqueeze(1), shards.lse.unsqueeze(1)).to(shards.out.dtype)
            wrong = judge_output(merged, whole.out, shards.out, empty=torch.tensor([False])).wrong
            if wrong:
                self._verdict.fail(self._lse, f"On shards merged by their LSE: {wrong}", NO_DCP)

    def _graph(self, captured: list[Case], replayed: list[Case]) -> None:
        """Capture one decode batch, and replay it as another."""
        assert self._needs.graphs
        bench = self._bench
        backend = self._backend
        lse = bool(self._lse)
        options = _plan_options((len(captured),) if self._dp else None)
        buffers = Buffers(self._needs.device, persistent=True)
        graph = torch.cuda.CUDAGraph()
        try:
            with bench.planning(captured, buffers) as batch:
                q = bench.queries(captured)
                plan = backend.plan(batch, **options)
            backend.attend(q, bench.cache, plan, **_attend_options(lse))
            with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
                result = backend.attend(q, bench.cache, plan, **_attend_options(lse))
            q.copy_(bench.queries(replayed))
            with bench.planning(replayed, buffers) as batch:
                backend.refresh(plan, batch, **options)
            graph.replay()
            outcome = self._judge(result, replayed, q, lse)
        except Exception as error:
            outcome = Outcome(f"It raised {quote(error)}")
        wrong = outcome.wrong or outcome.wrong_lse
        if wrong:
            seen = (
                f"On a graph replayed with other lengths: {wrong}\nUpdate the plan in `refresh`, or declare no graphs."
            )
            self._verdict.fail(self._needs.graphs, seen, {"enforce_eager": True})
        self._verdict.meet(self._needs.graphs)


def _kind_of(case: Case) -> str:
    if len(case.q) == 1:
        return "decode"
    return "prefill" if len(case.q) == case.kv_len else "chunk after a prefix"


def _plan_options(counts: tuple[int, ...] | None) -> dict[str, Any]:
    return {"tokens_across_dp": TokensAcrossDP(counts)} if counts else {}


def _attend_options(lse: bool) -> dict[str, Any]:
    return {"return_lse": True} if lse else {}
