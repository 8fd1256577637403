"""Attention and the delta net for `--deterministic`, compared bit for bit across the ways to cut up the work."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from dist_engine.attention import LayerShape
from dist_engine.attention.backends import triton_items
from dist_engine.attention.backends.torch_backend import ReferenceBackend
from dist_engine.attention.backends.triton_backend import TritonBackend
from dist_engine.attention.checker.diagnoses import judge_lse, judge_output
from dist_engine.attention.checker.probes import Bench
from dist_engine.attention.recurrent import invariant_state_batch
from dist_engine.buffers import Buffers, upload
from dist_engine.kernels import delta_net, fixed_order, sinks
from dist_engine.kernels.states import LayerStates, reject_drafts
from dist_engine.kernels.triton.recurrences import delta_net_drafts, delta_net_recurrent
from tests.kernels.test_delta_net_kernels import SHAPES, batch, operands, run
from tests.support.devices import DEVICE, DTYPES, assert_close, randn

pytestmark = pytest.mark.usefixtures("interpreter_sums_as_tensor_cores_do")

# Query heads, KV heads, head size, value size, window, block size, type and whether the cache is FP8.
LAYERS = {
    "grouped": (6, 2, 24, 24, None, 16, DTYPES[-1], False),
    "window and FP8": (2, 1, 32, 32, 1070, 3, DTYPES[-1], True),
    "latent": (3, 1, 48, 32, None, 32, DTYPES[-1], False),
    "short window": (2, 1, 16, 16, 20, 16, torch.float32, False),
}


def bench_of(name, lengths):
    heads, kv_heads, dim, value_dim, *rest = LAYERS[name]
    return Bench(
        LayerShape(heads, kv_heads, dim, value_dim, dim**-0.5, *rest, latent=value_dim < dim, batch_invariant=True),
        lengths,
        DEVICE,
    )


def part(case, start, stop):
    return replace(case, q=case.q[start:stop], kv_len=case.kv_len - len(case.q) + stop)


def attend(backend, bench, cases, plan=None):
    plan = plan or backend.plan(bench.batch(cases))
    out, lse = backend.attend(bench.queries(cases), bench.cache, plan, return_lse=True)
    return torch.cat([out, lse.unsqueeze(-1)], dim=-1)


@pytest.mark.parametrize("kind", [ReferenceBackend, TritonBackend])
@pytest.mark.parametrize("name", LAYERS)
def test_a_query_has_the_same_bits_in_a_prefill_a_chunk_and_a_decode(kind, name):
    backend, bench = kind(), bench_of(name, [(1, 0), (70, 70), (12, 2054)])
    (empty, short, long), whole = bench.cases, attend(backend, bench, bench.cases)
    q, nothing = bench.queries(bench.cases), torch.arange(len(whole)) == 0
    assert not judge_output(whole[..., :-1].to(q.dtype), torch.cat([x.out for x in bench.cases]), q, nothing).wrong
    assert not judge_lse(whole[..., -1], torch.cat([x.lse for x in bench.cases]), q, nothing).wrong
    steps = [part(long, 11, 12), part(short, 64, 65), empty, part(short, 3, 67), part(long, 5, 6)]
    assert attend(backend, bench, steps).equal(whole[[82, 65, 0, *range(4, 68), 76]])
    assert attend(backend, bench, [part(long, 6, 7)]).equal(whole[77:78])


def test_a_graphs_decodes_have_the_same_bits_however_their_ranges_are_dealt(monkeypatch):
    """Here two ranges go to an item, and the scratch holds the parts of only one request."""
    bench = bench_of("latent", [(1, 5), (1, 2100), (1, 2050)])
    backend, buffers = TritonBackend(), Buffers(DEVICE, persistent=True)
    wanted = attend(backend, bench, bench.cases[1:])
    monkeypatch.setattr(triton_items, "multiprocessors", lambda _: 1)
    monkeypatch.setattr(triton_items, "_INVARIANT_SCRATCH_BYTES", 4 * (4 * 3 * 32))
    plan = backend.plan(bench.batch(bench.cases[:1] * 2, buffers))
    backend.refresh(plan, bench.batch(bench.cases[1:], buffers))
    assert plan.work[0][1].split_ranges.tolist() == [[0, 3], [3, 3]]
    assert attend(backend, bench, bench.cases[1:], plan).equal(wanted)


def test_zeros_around_the_terms_change_no_bit_of_a_sum():
    x = randn(50, 37)
    torch.testing.assert_close(fixed_order.fixed_sum(x), x.sum(dim=1))
    for padding in ((0, 1), (5, 0), (100, 300)):
        assert fixed_order.fixed_sum(torch.nn.functional.pad(x, padding)).equal(fixed_order.fixed_sum(x))


@pytest.mark.parametrize(
    "function",
    [fixed_order.silu, fixed_order.softplus, lambda x: sinks.apply_sinks_invariant(x[:, None] * 0 + 1, x, 0.5)],
    ids=["silu", "softplus", "sinks"],
)
def test_an_activation_ignores_an_elements_place(function):
    x = randn(1000) * 4
    assert torch.cat([function(piece) for piece in x.split(3)]).equal(function(x))


RECURRENT = {
    "reference": (delta_net.recurrent_delta_net, reject_drafts),
    "triton": (delta_net_recurrent.recurrent_delta_net, delta_net_drafts.reject_drafts),
}


def recurrent(counts, states, graph=False):
    return invariant_state_batch(np.array(counts), np.array(states), Buffers(DEVICE, graph))


@pytest.mark.parametrize(("drafts", "dtype"), [(0, DTYPES[-1]), (3, torch.float32)], ids=str)
@pytest.mark.parametrize("name", RECURRENT)
def test_the_delta_net_has_the_same_bits_through_decodes_snapshots_and_rejected_drafts(name, drafts, dtype):
    (kernel, reject), (x, weights, cache) = RECURRENT[name], operands(SHAPES[0], dtype, 24, drafts)
    whole = run(kernel, x, weights, cache, recurrent([24], [(0, 0)]))
    assert_close(whole, run(delta_net.gated_delta_net, x, weights, cache, batch([24], [(0, 0)])))
    steps, seen, start = [(6, 0, 1), *[(1, 1, 1)] * 5, (2, 1, 2), (3, 2, 2), (1, 2, 3), (6, 3, 3), (1, 3, 3)], [], 0
    for nth, (count, source, target) in enumerate(steps):
        # Behind a neighbour, and followed by drafts that are not finite.
        rejected = min(nth % 3, max(1 + drafts - count, 0))
        tokens = torch.cat([x[-1:], x[start : (start := start + count)], x[:rejected] * torch.nan])
        step = recurrent([1, count + rejected], [(4, 4), (source, target)], graph=nth == 7)
        seen.append(run(kernel, tokens, weights, cache, step)[1 : 1 + count])
        reject(upload(DEVICE, np.array([[target, rejected]]))[0], LayerStates.of([cache]))
    assert torch.cat(seen).equal(whole) and not any(part[0].any() for part in vars(cache).values())
