"""Key ranges, which a window's decodes take under DCP, and the merge of partial results."""

from dataclasses import replace

import pytest
import torch

from dist_engine.attention import LayerShape, dcp
from dist_engine.attention.backends.triton_backend import TritonBackend
from dist_engine.attention.checker.probes import Bench
from dist_engine.attention.checker.requirements import Requirements
from dist_engine.attention.checker.stages import check_backend
from dist_engine.attention.plans import AttentionState, merge
from dist_engine.buffers import Buffers
from dist_engine.config.engine import resolve
from dist_engine.config.settings import Settings
from tests.support.devices import DEVICE
from tests.support.engines import assert_equal_to_reference, generate, start
from tests.support.simulated_graphs import simulate_graphs

SHARDED = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}


def needs_of(model, **settings):
    return Requirements.of(resolve(Settings(model=str(model.path), **settings), DEVICE.type), 0, DEVICE)


@pytest.mark.usefixtures("without_interpreter")
@pytest.mark.parametrize("in_graphs", [False, True], ids=["eager", "in graphs"])
@pytest.mark.parametrize(
    ("backend", "copies_a_block"), [("TORCH", False), ("tests.support.backends:NoKeyRanges", True)]
)
def test_a_window_under_dcp_equals_transformers_with_and_without_them(
    tiny, monkeypatch, caplog, backend, copies_a_block, in_graphs
):
    copied, attend = [], dcp.CopiedEdgePlan.attend
    monkeypatch.setattr(dcp.CopiedEdgePlan, "attend", lambda *given: copied.append(True) or attend(*given))
    if in_graphs:
        simulate_graphs(monkeypatch)
    model = tiny("gpt_oss")
    small = {"block_size": 4, "max_num_seqs": 4, "max_num_batched_tokens": 32, "max_model_len": 128}
    with caplog.at_level("INFO"), start(model, attention_backend=backend, **small, **SHARDED) as llm:
        assert_equal_to_reference(model, generate(llm, model.prompts(1, 14, 51), max_tokens=12))
    assert bool(copied) == ("declares no `key_ranges`" in caplog.text) == copies_a_block


@pytest.mark.parametrize("backend", ["TORCH", "TRITON"])
def test_our_backends_prove_them(tiny, backend):
    needs = needs_of(tiny("mistral", num_attention_heads=2, num_key_value_heads=1), **SHARDED)
    only_ranges = replace(needs, uses=tuple(use for use in needs.uses if use.need.what == "key ranges"))
    _, verdict = check_backend(backend, only_ranges)
    assert not verdict.failures and "key ranges" in verdict.proven


def test_triton_refreshes_a_graphs_plan_when_only_the_starts_have_moved():
    bench = Bench(LayerShape(2, 1, 16, 16, 0.25, None, 16, torch.float32), [(1, 200)], DEVICE)
    captured, replayed = ([bench.key_range(bench.cases[0], start, 200)] for start in (70, 181))
    backend, buffers = TritonBackend(), Buffers(DEVICE, persistent=True)
    plan = backend.plan(bench.batch(captured, buffers))
    backend.refresh(plan, bench.batch(replayed, buffers))
    output, _ = backend.attend(bench.queries(replayed), bench.cache, plan)
    torch.testing.assert_close(output.cpu().double(), replayed[0].out, atol=1e-4, rtol=0)


def test_a_backend_that_starts_at_the_block_is_refused_only_where_they_are_used(tiny):
    name = "tests.support.backends:RoundsKeyStartsDown"
    assert not check_backend(name, needs_of(tiny("mistral")))[1].failures
    (failure,) = check_backend(name, needs_of(tiny("mistral"), **SHARDED))[1].failures
    assert failure.need.what == "key ranges" and "a decode over keys 24 to" in failure.seen


@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize("cut", [0, 3, 9])
def test_two_parts_merge_into_attention_over_all_keys(cut, batch_invariant):
    random = torch.Generator().manual_seed(0)
    scores, values = 3 * torch.randn(2, 4, 9, generator=random), torch.randn(9, 8, generator=random)

    def over(keys):
        return AttentionState(scores[..., keys].softmax(-1) @ values[keys], scores[..., keys].logsumexp(-1))

    torch.testing.assert_close(merge(over(slice(cut)), over(slice(cut, 9)), batch_invariant), over(slice(9)))
    torch.testing.assert_close(merge(over(slice(0)), over(slice(0)), batch_invariant), over(slice(0)))
