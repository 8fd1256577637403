"""The peer-memory kernels in Triton's interpreter, with ranks as processes that are delayed at random."""

import json
import operator
import os
import pickle
import random
import subprocess
import sys
import time

import pytest
import torch

from dist_engine.kernels.mailbox import Mailbox, inbox_bytes
from dist_engine.kernels.norm import AddNorm
from dist_engine.parallel.cuda_ipc import SharedBuffer
from dist_engine.parallel.peer_memory import Operation, PeerMemory
from tests.support.peer_memory import build_driver, fork_server, interpret_peer_kernels
from tests.support.processes import environment

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu runs these kernels for real")
ROUNDS = 10 if "FULL_SWEEP" in os.environ else 1
TOLERANCES = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}  # one rounding of the result


@pytest.fixture(scope="module")
def on_ranks(tmp_path_factory):
    """Runs `work(peers, *arguments)` in a process for each rank, and returns their results."""
    driver, context = build_driver(tmp_path_factory.mktemp("driver")), fork_server()

    def run(ranks, work, *arguments):
        with context.Manager() as manager, context.Pool(ranks) as pool:
            shared = (driver, manager.list([b""] * ranks), manager.Barrier(ranks), work, arguments)
            results = pool.starmap_async(rank_main, [(rank, *shared) for rank in range(ranks)], chunksize=1)
            return [pickle.loads(each) for each in results.get(300 * ROUNDS)]

    return run


def rank_main(rank, driver, handles, barrier, work, arguments):
    interpret_peer_kernels(driver, most_delay=0.03)
    buffer = SharedBuffer()
    handles[rank] = buffer.allocate(inbox_bytes(len(handles)))
    barrier.wait()
    peers = PeerMemory(Mailbox.of(buffer.map(list(handles), rank), rank, torch.device("cpu")))
    peers.mailbox.set_timeout(100, fatal=True)
    barrier.wait()
    return pickle.dumps(work(peers, *arguments))  # torch's own pickling would need this process to live on


def run_calls(peers, calls):
    """Every other channel's counter comes round after two calls."""
    peers.mailbox.calls[::2] = 2**30 - 2
    rank, results = peers.mailbox.rank, []
    for name, arguments in calls:
        time.sleep(0.1 * random.random() ** 4)
        results.append(getattr(peers, name)(*arguments[rank]))
    return results


def all_reduce(ranks, dtype, count):
    x = torch.randn(ranks, count).to(dtype)
    return [(own.clone(),) for own in x], [[x.double().sum(dim=0)]] * ranks


def all_reduce_add_norm(ranks, dtype, tokens, width, scale):
    updates, weight = torch.randn(ranks, tokens, width).to(dtype), torch.rand(width)
    residual = torch.randn(tokens, width + 8).to(dtype)[:, :width] * torch.linspace(0, 4, width).to(dtype)
    total = residual.double() + scale * updates.double().sum(dim=0)
    normalized = torch.nn.functional.rms_norm(total, (width,), weight.double(), 1e-2)
    return [(AddNorm(residual, own.clone(), weight, 1e-2, scale),) for own in updates], [[normalized, total]] * ranks


def all_gather(ranks, dtype, *shape):
    x = torch.randint(-(2**62), 2**62, (ranks, *shape))
    return [(own.clone(),) for own in x], [[x]] * ranks


def gather_heads(ranks, dtype, tokens, heads, dim, offset):
    """The queries are columns of a wider tensor. An odd offset leaves 16-bit ones across two words."""
    wide = [torch.randn(tokens, heads * dim + 6).to(dtype) for _ in range(ranks)]
    queries = [each[:, offset : offset + heads * dim].unflatten(1, (heads, dim)) for each in wide]
    return [(q,) for q in queries], [[torch.cat(queries, dim=1)]] * ranks


def merge_shards(ranks, dtype, tokens, heads, dim):
    """Against attention over all keys, of which each shard has one. Some shards are empty, and one head is on all."""
    values, scores = torch.randn(ranks, tokens, ranks * heads, dim).to(dtype), torch.randn(ranks, ranks * heads, tokens)
    scores = (scores * 2 + 200).transpose(1, 2)
    scores[0, :, ::3] = scores[:, -1, 1] = -torch.inf
    values[scores.isinf()] = 0
    out = torch.einsum("rth,rthd->thd", scores.double().softmax(dim=0).nan_to_num(), values.double())
    wanted = zip(out.chunk(ranks, dim=1), scores.logsumexp(dim=0).chunk(ranks, dim=1), strict=True)
    return list(zip(values, scores, strict=True)), list(wanted)


CALLS = [
    (all_reduce, 1),
    (all_reduce, 777),
    (all_reduce_add_norm, 3, 72, 1.0),
    (all_reduce_add_norm, 2, 600, 0.25),
    (all_gather, 3, 50),
    (gather_heads, 3, 5, 40, 2),
    (gather_heads, 1, 2, 8, 1),
    (merge_shards, 3, 2, 96),
    (merge_shards, 9, 6, 10),
    (merge_shards, 1, 2, 600),
]


@pytest.mark.parametrize(
    ("ranks", "dtype"),
    [
        (2, torch.float32),
        pytest.param(3, torch.float16, marks=pytest.mark.slow),
        pytest.param(8, torch.bfloat16, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_calls_in_any_order_equal_float64_and_give_every_rank_the_same_bits(on_ranks, ranks, dtype):
    torch.manual_seed(ranks)
    chosen = (CALLS[1::2] + CALLS[4:5] if ranks == 8 else CALLS) * ROUNDS
    random.Random(ranks).shuffle(chosen)
    made = [(make.__name__, *make(ranks, dtype, *shape)) for make, *shape in chosen]
    results = on_ranks(ranks, run_calls, [(name, arguments) for name, arguments, _ in made])
    for (name, _, wanted), *seen in zip(made, *results, strict=True):
        seen = [each if isinstance(each, tuple) else (each,) for each in seen]
        tolerance = 0 if "gather" in name else TOLERANCES[dtype]
        for own, expected in zip(seen, wanted, strict=True):
            for x, y in zip(own, expected, strict=True):
                torch.testing.assert_close(x.to(y.dtype), y, rtol=tolerance, atol=tolerance / 8)
            assert name == "merge_shards" or all(map(torch.equal, own, seen[0]))


def go_on_without_rank_1(peers, fatal):
    peers.all_reduce(torch.ones(8))
    if peers.mailbox.rank == 1:
        return None
    peers.mailbox.set_timeout(0.5, fatal)
    before = peers.mailbox.late_rank
    try:
        peers.all_reduce_add_norm(AddNorm(torch.ones(1, 300), torch.ones(1, 300), torch.ones(300), 0.0))
    except Exception as error:
        return before, "launch failure" in str(error), None
    return before, False, peers.mailbox.late_rank


@pytest.mark.parametrize(("fatal", "outcome"), [(False, (None, False, 1)), (True, (None, True, None))])
def test_a_poll_for_a_rank_that_has_left_ends_and_names_it(on_ranks, fatal, outcome):
    assert on_ranks(2, go_on_without_rank_1, fatal) == [outcome, None]


@pytest.mark.parametrize(
    ("operation", "shape", "dtype", "served"),
    [
        (Operation.ALL_REDUCE, (64, 8192), torch.bfloat16, True),
        (Operation.ALL_REDUCE, (65, 8192), torch.bfloat16, False),
        (Operation.ALL_REDUCE, (0, 8192), torch.bfloat16, False),
        (Operation.ALL_REDUCE, (4,), torch.int32, False),
        (Operation.ADD_NORM, (1, 8), torch.int64, False),
        (Operation.ADD_NORM, (1025, 8), torch.bfloat16, False),
        (Operation.ADD_NORM, (1, 16385), torch.float32, False),
        (Operation.ALL_GATHER, (3,), torch.float16, False),
        (Operation.GATHER_HEADS, (2, 2, 3), torch.float16, False),
        (Operation.MERGE, (64, 32, 512), torch.float16, True),
        (Operation.MERGE, (64, 2, 8), torch.float16, False),
    ],
)
def test_a_call_that_would_overrun_the_inbox_is_left_to_nccl(operation, shape, dtype, served):
    peers = PeerMemory(Mailbox.of([0, 0], 0, torch.device("cpu")))
    peers.max_channels[operation] = 1024
    assert peers.serves(operation, torch.empty(shape, dtype=dtype)) == served


@pytest.mark.slow
def test_no_two_threads_of_a_compiled_poll_hold_the_same_word():
    """One could then leave the loop with a word that only the other has seen arrive. The interpreter has no threads."""
    command = [sys.executable, "-m", "tests.support.peer_launches"]
    polls = json.loads(subprocess.check_output(command, env=environment()).splitlines()[-1])
    assert len({kernel for kernel, _, _ in polls}) == 6
    assert not [poll for poll in polls if any(map(operator.lt, poll[1], poll[2]))]
