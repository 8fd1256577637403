"""Runs a collective as serving would, compares it with float32 arithmetic, and times it.

Every rank can make every rank's inputs, so the expected result depends on no communication.
"""

import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from dist_engine.config.engine import EngineConfig
from dist_engine.config.model import AttentionSpec
from dist_engine.kernels import registry as kernels
from dist_engine.kernels.norm import AddNorm, add_rms_norm
from dist_engine.parallel.groups import Group
from dist_engine.parallel.layout import ParallelRank, ceil_div
from dist_engine.parallel.merge import merge_shards
from dist_engine.parallel.peer_memory import Operation

# Back to back, each on inputs of its own. The first timed round only brings the ranks into step.
CALLS, TIMED_ROUNDS = 8, 4
_PERIOD = 65521  # a prime, so that no stride of a buffer maps the inputs onto themselves
_EPS = 1e-6
_COPIES = (Operation.ALL_GATHER, Operation.GATHER_HEADS, Operation.ALL_TO_ALL)
# Some layers give these float32, whatever the model's type.
_ALSO_IN_FLOAT32 = (Operation.ALL_REDUCE, Operation.MERGE)


@cache
def _noise(device: torch.device) -> Tensor:
    return torch.from_numpy(np.random.default_rng(0).uniform(-1, 1, _PERIOD).astype(np.float32)).to(device)


def seeded(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, *seed: int) -> Tensor:
    """The same on every device and host, which torch's generators are not."""
    count, noise = int(np.prod(shape)), _noise(device).roll(zlib.crc32(repr(seed).encode()) % _PERIOD).to(dtype)
    return noise.repeat(ceil_div(count, _PERIOD))[:count].view(shape)


class HeadShape(NamedTuple):
    heads: int  # of one rank
    key_dim: int
    value_dim: int
    sinks: bool  # which need the merged LSE too

    @classmethod
    def of(cls, spec: AttentionSpec, rank: ParallelRank) -> "HeadShape":
        heads = ceil_div(len(rank.group_heads(spec.num_heads, spec.num_kv_heads).query), rank.dcp)
        return cls(max(heads, 1), spec.head_dim, spec.mla.kv_lora_rank if spec.mla else spec.head_dim, spec.sinks)


@dataclass(frozen=True)
class CollectiveWorkload:
    """The shapes that a model gives the collectives, and how it runs them."""

    hidden: int
    attention: tuple[HeadShape, ...]  # each distinct one. A case runs the first.
    dtype: torch.dtype
    device: torch.device
    graphs: bool

    @classmethod
    def of(cls, config: EngineConfig, rank: ParallelRank, device: torch.device) -> "CollectiveWorkload":
        layers = config.model.layers + config.model.draft_layers
        shapes = dict.fromkeys(HeadShape.of(layer.attention, rank) for layer in layers if not layer.delta_net)
        return cls(
            hidden=config.model.hidden_size,
            attention=tuple(shapes),
            dtype=getattr(torch, config.dtype),
            device=device,
            graphs=device.type == "cuda" and not config.settings.enforce_eager,
        )

    def token_bytes(self, operation: Operation) -> int:
        """What a rank sends to each other rank for one token."""
        heads, key_dim, value_dim, _ = self.attention[0]
        widths = {Operation.GATHER_HEADS: heads * key_dim, Operation.MERGE: heads * value_dim}
        return widths.get(operation, self.hidden) * self.dtype.itemsize

    def variants(self, operation: Operation) -> list["CollectiveWorkload"]:
        """The other shapes and types in which the layers can call it. Each is a kernel of its own."""
        shapes = self.attention if operation is Operation.MERGE else self.attention[:1]
        dtypes = (self.dtype, torch.float32) if operation in _ALSO_IN_FLOAT32 else (self.dtype,)
        every = dict.fromkeys(replace(self, attention=(shape,), dtype=dtype) for shape in shapes for dtype in dtypes)
        return list(every)[1:]


@dataclass(frozen=True)
class CollectiveCall:
    operation: Operation
    tokens: int
    workload: CollectiveWorkload

    def inputs(self, rank: int, ranks: int, seed: int) -> list[Tensor]:
        load, tokens = self.workload, self.tokens
        heads, key_dim, value_dim, _ = load.attention[0]

        def values(*shape: int, owner: int = rank, dtype: torch.dtype = load.dtype) -> Tensor:
            return seeded(shape, dtype, load.device, seed, owner, len(shape))

        match self.operation:
            case Operation.ADD_NORM:
                residual, weight = values(tokens, load.hidden, owner=-1), values(load.hidden, owner=-1)
                return [values(tokens, load.hidden), residual, weight]
            case Operation.GATHER_HEADS:
                return [values(tokens, heads, key_dim)]
            case Operation.MERGE:
                lses = 3 * values(tokens, ranks * heads, dtype=torch.float32)
                lses[1:2] = -torch.inf  # a padding row, which is empty on every shard
                return [values(tokens, ranks * heads, value_dim), lses]
            case Operation.ALL_TO_ALL | Operation.REDUCE_SCATTER:
                return [values(ranks, tokens, load.hidden)]
        return [values(tokens, load.hidden)]

    def run(self, group: Group, inputs: list[Tensor]) -> list[Tensor]:
        x = inputs[0]
        match self.operation:
            case Operation.ALL_REDUCE:
                return [group.all_reduce(x)]
            case Operation.ADD_NORM:
                return list(kernels.add_rms_norm(group.all_reduce_update(AddNorm(inputs[1], x, inputs[2], _EPS))))
            case Operation.ALL_GATHER:
                return [group.all_gather(x)]
            case Operation.GATHER_HEADS:
                return [group.gather_heads(x)]
            case Operation.MERGE:
                sinks = self.workload.attention[0].sinks
                out, lse = group.merge_shards(x, inputs[1], return_lse=sinks)
                return [out.to(x.dtype), lse] if sinks and lse is not None else [out.to(x.dtype)]
            case Operation.ALL_TO_ALL:
                return [group.all_to_all(x)]
            case Operation.REDUCE_SCATTER:
                return [group.reduce_scatter(x)]

    def expected(self, rank: int, ranks: int, seed: int) -> list[Tensor]:
        x, *more = (
            torch.stack(each).float() for each in zip(*(self.inputs(n, ranks, seed) for n in range(ranks)), strict=True)
        )
        match self.operation:
            case Operation.ALL_REDUCE:
                return [x.sum(dim=0)]
            case Operation.ADD_NORM:
                return list(add_rms_norm(AddNorm(more[0][0], x.sum(dim=0), more[1][0], _EPS)))
            case Operation.ALL_GATHER:
                return [x]
            case Operation.GATHER_HEADS:
                return [torch.cat(list(x), dim=1)]
            case Operation.MERGE:
                outputs, lses = (each.chunk(ranks, dim=2)[rank] for each in (x, more[0]))
                return [merge_shards(outputs, lses), *[lses.logsumexp(dim=0)] * self.workload.attention[0].sinks]
            case Operation.ALL_TO_ALL:
                return [x[:, rank]]
            case Operation.REDUCE_SCATTER:
                return [x[:, rank].sum(dim=0)]

    def is_right(self, results: list[Tensor], rank: int, ranks: int, seed: int) -> bool:
        # NCCL rounds after each rank's term. Inputs are at most 1, so a lost or stale term is far outside this.
        room = 0.0 if self.operation in _COPIES else max(torch.finfo(self.workload.dtype).eps, 1e-5)
        return all(
            seen.shape == wanted.shape and torch.allclose(seen.float(), wanted, 2 * room, min(ranks * room, 0.25))
            for seen, wanted in zip(results, self.expected(rank, ranks, seed), strict=True)
        )


class CollectiveTrial(Struct):
    """Of one rank."""

    wrong: str | None  # how the calls ran that gave a wrong result
    seconds: float  # for one call
    digest: int  # of a result that must be the same on every rank, or 0


def run_trial(case: CollectiveCall, group: Group) -> CollectiveTrial:
    """All ranks of the group must call this together."""
    graphs, rank, ranks = case.workload.graphs, group.rank, group.size
    inputs = [case.inputs(rank, ranks, seed) for seed in range(CALLS)]

    def calls() -> list[list[Tensor]]:
        return [case.run(group, each) for each in inputs]

    def all_right(results: list[list[Tensor]], first_seed: int) -> bool:
        return all(case.is_right(each, rank, ranks, seed) for seed, each in enumerate(results, first_seed))

    results = calls()
    wrong = None if all_right(results, 0) else "eagerly"
    if graphs:
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread polls events meanwhile, which the default mode forbids.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            results = calls()
        for seed, each in enumerate(inputs, CALLS):
            for buffer, fresh in zip(each, case.inputs(rank, ranks, seed), strict=True):
                buffer.copy_(fresh)
        graph.replay()
        wrong = wrong or (None if all_right(results, CALLS) else "in a CUDA graph")
    is_shared = case.operation in (Operation.ALL_REDUCE, Operation.ADD_NORM)
    digest = zlib.crc32(results[-1][0].float().cpu().numpy().tobytes()) if is_shared else 0
    return CollectiveTrial(wrong, best_seconds(graph.replay if graphs else calls, case.workload.device) / CALLS, digest)


def best_seconds(work: Callable[[], object], device: torch.device) -> float:
    """The shortest of some rounds. On a GPU they are queued together, so that the host does not pace them."""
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


def describe_fault(outcomes: list[CollectiveTrial], case: CollectiveCall, group: Group) -> str | None:
    """What went wrong in a trial, from the outcomes of all its ranks."""
    what = f"the {case.operation} of {case.tokens} token{'s' * (case.tokens > 1)}"
    if wrong := {rank: each.wrong for rank, each in zip(group.ranks, outcomes, strict=True) if each.wrong}:
        who = f"rank{'s' * (len(wrong) > 1)} {', '.join(map(str, wrong))}"
        return f"{what}, run {next(iter(wrong.values()))}, gave wrong results on {who}"
    if len({each.digest for each in outcomes}) > 1:
        return f"{what} did not give every rank the same bits"
    return None
