"""Runs a collective as serving would, compares it with float32 arithmetic, and times it.

Every rank can make every rank's inputs, so the expected result depends on no communication.
"""

import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from dist_engine.errors import counted
from dist_engine.kernels import registry as kernels
from dist_engine.kernels.norm import AddNorm, add_rms_norm
from dist_engine.parallel.groups import Group
from dist_engine.parallel.layout import ceil_div
from dist_engine.parallel.merge import merge_shards
from dist_engine.parallel.peer_memory import Operation
from dist_engine.parallel.workload import CollectiveWorkload

CALLS = 8  # in a round: back to back, each on inputs of its own
TIMED_ROUNDS = 4  # the first only brings the ranks into step
_PERIOD = 65521  # a prime, so that no stride of a buffer maps the inputs onto themselves
_EPS = 1e-6
_COPIES = (Operation.ALL_GATHER, Operation.GATHER_HEADS, Operation.ALL_TO_ALL)
_ALL_RANKS = -1  # as the owner of an input that is the same on every rank


@cache
def _noise(device: torch.device) -> Tensor:
    return torch.from_numpy(np.random.default_rng(0).uniform(-1, 1, _PERIOD).astype(np.float32)).to(device)


def seeded(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, *seed: int) -> Tensor:
    """Random values in [-1, 1] that are the same on every device and host, which torch's generators are not."""
    count = int(np.prod(shape))
    offset = zlib.crc32(repr(seed).encode()) % _PERIOD
    period = _noise(device).roll(offset).to(dtype)
    return period.repeat(ceil_div(count, _PERIOD))[:count].view(shape)


@dataclass(frozen=True)
class CollectiveCall:
    """One operation at one size: its inputs, how to run it, and its reference."""

    operation: Operation
    tokens: int
    workload: CollectiveWorkload

    def inputs(self, rank: int, num_ranks: int, seed: int) -> list[Tensor]:
        """A rank's inputs. The first is the one whose size decides the transport."""
        workload = self.workload
        tokens = self.tokens
        hidden = workload.hidden
        heads, key_dim, value_dim, _ = workload.attention[0]

        def values(*shape: int, owner: int = rank, dtype: torch.dtype = workload.dtype) -> Tensor:
            return seeded(shape, dtype, workload.device, seed, owner, len(shape))

        match self.operation:
            case Operation.ADD_NORM:
                residual = values(tokens, hidden, owner=_ALL_RANKS)
                weight = values(hidden, owner=_ALL_RANKS)
                return [values(tokens, hidden), residual, weight]
            case Operation.GATHER_HEADS:
                return [values(tokens, heads, key_dim)]
            case Operation.MERGE:
                lses = 3 * values(tokens, num_ranks * heads, dtype=torch.float32)
                lses[1:2] = -torch.inf  # a padding row, which is empty on every shard
                return [values(tokens, num_ranks * heads, value_dim), lses]
            case Operation.ALL_TO_ALL | Operation.REDUCE_SCATTER:
                return [values(num_ranks, tokens, hidden)]
        return [values(tokens, hidden)]

    def is_served_by_peers(self, group: Group) -> bool:
        if group.peers is None:
            return False
        x = self.inputs(group.rank, group.size, seed=0)[0]
        return group.peers.serves(self.operation, x)

    def run(self, group: Group, inputs: list[Tensor]) -> list[Tensor]:
        x = inputs[0]
        match self.operation:
            case Operation.ALL_REDUCE:
                return [group.all_reduce(x)]
            case Operation.ADD_NORM:
                _, residual, weight = inputs
                reduced = group.all_reduce_update(AddNorm(residual, x, weight, _EPS))
                return list(kernels.add_rms_norm(reduced))
            case Operation.ALL_GATHER:
                return [group.all_gather(x)]
            case Operation.GATHER_HEADS:
                return [group.gather_heads(x)]
            case Operation.MERGE:
                sinks = self.workload.attention[0].sinks
                out, lse = group.merge_shards(x, inputs[1], return_lse=sinks)
                if sinks and lse is not None:
                    return [out.to(x.dtype), lse]
                return [out.to(x.dtype)]
            case Operation.ALL_TO_ALL:
                return [group.all_to_all(x)]
            case Operation.REDUCE_SCATTER:
                return [group.reduce_scatter(x)]
        raise NotImplementedError(self.operation)

    def expected(self, rank: int, num_ranks: int, seed: int) -> list[Tensor]:
        """What `run` should return on a rank, in float32."""
        inputs_by_rank = [self.inputs(sender, num_ranks, seed) for sender in range(num_ranks)]
        stacked = [torch.stack(versions).float() for versions in zip(*inputs_by_rank, strict=True)]  # each [ranks, ...]
        x = stacked[0]
        match self.operation:
            case Operation.ALL_REDUCE:
                return [x.sum(dim=0)]
            case Operation.ADD_NORM:
                _, residuals, weights = stacked
                return list(add_rms_norm(AddNorm(residuals[0], x.sum(dim=0), weights[0], _EPS)))
            case Operation.ALL_GATHER:
                return [x]
            case Operation.GATHER_HEADS:
                return [torch.cat(list(x), dim=1)]
            case Operation.MERGE:
                outputs = x.chunk(num_ranks, dim=2)[rank]  # this rank's heads
                lses = stacked[1].chunk(num_ranks, dim=2)[rank]
                merged = merge_shards(outputs, lses)
                return [merged, lses.logsumexp(dim=0)] if self.workload.attention[0].sinks else [merged]
            case Operation.ALL_TO_ALL:
                return [x[:, rank]]
            case Operation.REDUCE_SCATTER:
                return [x[:, rank].sum(dim=0)]
        raise NotImplementedError(self.operation)

    def is_right(self, results: list[Tensor], rank: int, num_ranks: int, seed: int) -> bool:
        # NCCL rounds after each rank's term. Inputs are at most 1, so a lost or stale term is far outside this.
        rounding = 0.0 if self.operation in _COPIES else max(torch.finfo(self.workload.dtype).eps, 1e-5)
        rtol = 2 * rounding
        atol = min(num_ranks * rounding, 0.25)
        return all(
            seen.shape == wanted.shape and torch.allclose(seen.float(), wanted, rtol=rtol, atol=atol)
            for seen, wanted in zip(results, self.expected(rank, num_ranks, seed), strict=True)
        )


class CollectiveTrial(Struct):
    """What one rank saw of a collective."""

    wrong_mode: str | None  # how the calls ran that gave a wrong result, if any did
    seconds: float  # for one call
    digest: int  # of a result that must be the same on every rank, or 0


def run_trial(call: CollectiveCall, group: Group) -> CollectiveTrial:
    """Check a collective eagerly and in a CUDA graph, and time it. All ranks of the group call this together."""
    inputs = [call.inputs(group.rank, group.size, seed) for seed in range(CALLS)]

    def run_round() -> list[list[Tensor]]:
        return [call.run(group, call_inputs) for call_inputs in inputs]

    def all_right(results: list[list[Tensor]], first_seed: int) -> bool:
        seeded_results = enumerate(results, first_seed)
        return all(call.is_right(result, group.rank, group.size, seed) for seed, result in seeded_results)

    results = run_round()
    wrong_mode = None if all_right(results, 0) else "eagerly"
    timed: Callable[[], object] = run_round
    if call.workload.graphs:
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread polls events meanwhile, which the default mode forbids.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            results = run_round()
        # Replay on new inputs, so that a stale result shows.
        for seed, buffers in enumerate(inputs, CALLS):
            for buffer, fresh in zip(buffers, call.inputs(group.rank, group.size, seed), strict=True):
                buffer.copy_(fresh)
        graph.replay()
        if wrong_mode is None and not all_right(results, CALLS):
            wrong_mode = "in a CUDA graph"
        timed = graph.replay

    digest = 0
    if call.operation in (Operation.ALL_REDUCE, Operation.ADD_NORM):
        digest = zlib.crc32(results[-1][0].float().cpu().numpy().tobytes())
    seconds = best_seconds(timed, call.workload.device) / CALLS
    return CollectiveTrial(wrong_mode, seconds, digest)


def best_seconds(work: Callable[[], object], device: torch.device) -> float:
    """The shortest time of `work`, over some rounds. On a GPU they are queued, so the host does not pace them."""
    if device.type != "cuda":
        times = [time.perf_counter()]
        for _ in range(TIMED_ROUNDS):
            work()
            times.append(time.perf_counter())
        return float(np.diff(times)[1:].min())
    events = [torch.cuda.Event(enable_timing=True) for _ in range(TIMED_ROUNDS)]
    for event in events:
        work()
        event.record()
    events[-1].synchronize()
    return min(start.elapsed_time(end) for start, end in pairwise(events)) / 1e3


def describe_fault(trials: list[CollectiveTrial], call: CollectiveCall, group: Group) -> str | None:
    """Say what went wrong with a call, from every rank's trial of it. None if nothing did."""
    what = f"the {call.operation} of {counted(call.tokens, 'token')}"
    wrong_modes = {rank: trial.wrong_mode for rank, trial in zip(group.ranks, trials, strict=True) if trial.wrong_mode}
    if wrong_modes:
        noun = "rank" if len(wrong_modes) == 1 else "ranks"
        ranks = ", ".join(map(str, wrong_modes))
        first_mode = next(iter(wrong_modes.values()))
        return f"{what}, run {first_mode}, gave wrong results on {noun} {ranks}"
    if len({trial.digest for trial in trials}) > 1:
        return f"{what} did not give every rank the same bits"
    return None


def slowest_seconds(trials: list[CollectiveTrial]) -> float:
    return max(trial.seconds for trial in trials)
