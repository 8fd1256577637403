"""Collectives over some of the ranks. No default process group exists, so engines and ranks can share a process."""

import itertools
import os
from dataclasses import dataclass, field, fields
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from msgspec import msgpack
from torch import Tensor
from torch.distributed.distributed_c10d import AllgatherOptions

from dist_engine.config.engine import EngineConfig
from dist_engine.kernels.norm import AddNorm
from dist_engine.parallel.layout import ParallelRank
from dist_engine.parallel.merge import merge_shards
from dist_engine.parallel.peer_memory import Operation, PeerMemory

T = TypeVar("T")
# The coordinator notices a dead or stalled rank and says which. This is only the last resort.
_GRACE = timedelta(seconds=30)

# A backend's methods. Before torch 2.14 they have only their older names, which later releases deprecate.
if hasattr(dist.ProcessGroupGloo, "all_gather_single"):
    ALL_GATHER, ALL_TO_ALL, REDUCE_SCATTER = "all_gather_single", "all_to_all_single", "reduce_scatter_single"
else:
    ALL_GATHER, ALL_TO_ALL, REDUCE_SCATTER = "_allgather_base", "alltoall_base", "_reduce_scatter_base"


class Group:
    """Tensors are split and joined on their first dimension. A group of one rank does nothing.

    `peers` serves the sizes at which it was proven and found faster, and NCCL or gloo the others.
    """

    def __init__(
        self, rank: int = 0, ranks: range = range(1), backend: Any = None, store: dist.Store | None = None
    ) -> None:
        """`rank` is this one's place in `ranks`."""
        self.rank = rank
        self.ranks = ranks
        self.size = len(ranks)
        self.peers: PeerMemory | None = None
        self._backend = backend
        self._store = store
        self._shares = itertools.count()

    def __str__(self) -> str:
        ranks = self.ranks
        if self.size > 2 and ranks.step == 1:
            return f"ranks {ranks[0]} to {ranks[-1]}"
        return f"ranks {', '.join(map(str, ranks[:-1]))} and {ranks[-1]}"

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum in place."""
        if self.peers and self.peers.serves(Operation.ALL_REDUCE, x):
            return self.peers.all_reduce(x)
        if self.size > 1:
            _finish(self._backend.allreduce([x], _options(dist.AllreduceOptions, x)))
        return x

    def all_reduce_update(self, norm: AddNorm, may_normalize: bool = True) -> AddNorm:
        """From operands with this rank's term of the update to whole ones, which may hold their result already."""
        if self.size == 1 or norm.update is None:
            return norm
        if may_normalize and self.peers and self.peers.serves(Operation.ADD_NORM, norm.update):
            normalized, total = self.peers.all_reduce_add_norm(norm)
            return AddNorm(total, None, norm.weight, norm.eps, normalized=normalized)
        return norm._replace(update=self.all_reduce(norm.update))

    def all_gather(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        """Every rank's `x`, stacked on a new first dimension."""
        if self.size == 1:
            return x.unsqueeze(0)
        if out is None and self.peers and self.peers.serves(Operation.ALL_GATHER, x):
            return self.peers.all_gather(x)
        out = x.new_empty(self.size, *x.shape) if out is None else out
        all_gather = getattr(self._backend, ALL_GATHER)
        _finish(all_gather(out.view(-1), x.contiguous().view(-1), _options(AllgatherOptions, x)))
        return out

    def gather_heads(self, q: Tensor) -> Tensor:
        """From [tokens, heads, dim] to a contiguous [tokens, ranks * heads, dim]."""
        if self.peers and self.peers.serves(Operation.GATHER_HEADS, q):
            return self.peers.gather_heads(q)
        return self.all_gather(q).transpose(0, 1).flatten(1, 2).contiguous()

    def merge_shards(self, outputs: Tensor, lses: Tensor, return_lse: bool = False) -> tuple[Tensor, Tensor | None]:
        """From attention [tokens, ranks * heads, dim] over this rank's keys to [tokens, heads, dim] over all keys.

        `lses` is float32 [tokens, ranks * heads]. The result is in float32, or in the type of `outputs`.
        """
        if self.peers and self.peers.serves(Operation.MERGE, outputs):
            return self.peers.merge_shards(outputs, lses)
        both = torch.cat([outputs, lses.unsqueeze(-1)], dim=-1)
        both = self.all_to_all(both.unflatten(1, (self.size, both.shape[1] // self.size)).transpose(0, 1))
        return merge_shards(both[..., :-1], both[..., -1]), both[..., -1].logsumexp(dim=0) if return_lse else None

    def all_to_all(self, x: Tensor) -> Tensor:
        """Send `x[n]` to rank n, and return what each rank sent here."""
        if self.size == 1:
            return x
        out = x.new_empty(x.shape)
        all_to_all = getattr(self._backend, ALL_TO_ALL)
        _finish(all_to_all(out, x.contiguous(), [], [], _options(dist.AllToAllOptions, x)))
        return out

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """The sum over the ranks of their `x[self.rank]`."""
        if self.size == 1:
            return x[0]
        out = x.new_empty(x.shape[1:])
        reduce_scatter = getattr(self._backend, REDUCE_SCATTER)
        _finish(reduce_scatter(out.view(-1), x.contiguous().view(-1), _options(dist.ReduceScatterOptions, x)))
        return out

    def send(self, x: Tensor, to: int) -> Any:
        """Returns at once. `x` must stay as it is until the result's `wait` has been called."""
        return self._backend.send([x], to, 0)

    def receive(self, out: Tensor, sender: int) -> Tensor:
        self._backend.recv([out], sender, 0).wait()
        return out

    def swap(self, x: Tensor, first: int, second: int) -> Tensor:
        """These two ranks get each other's flat `x`, and the others nothing. All must call it.

        Unlike `send`, this needs no further NCCL communicator for the pair.
        """
        partner = {first: second, second: first}.get(self.rank)
        counts = [len(x) if rank == partner else 0 for rank in range(self.size)]
        x = x[: sum(counts)]
        out = torch.empty_like(x)
        all_to_all = getattr(self._backend, ALL_TO_ALL)
        _finish(all_to_all(out, x, counts, counts, _options(dist.AllToAllOptions, x)))
        return out

    def share(self, value: T, kind: type[T]) -> list[T]:
        """During start-up: every rank's value. They go by the store, so this works where collectives do not."""
        assert self._store is not None
        key = f"share {next(self._shares)} of"
        self._store.set(f"{key} {self.rank}", cast(str, msgpack.encode(value)))  # it takes bytes, unlike its stub
        return [msgpack.decode(self._store.get(f"{key} {rank}"), type=kind) for rank in range(self.size)]

    def close(self) -> None:
        """Drop the connections, which fails any peer that still waits on this rank."""
        self._backend = None


def _options(options_type: type, x: Tensor) -> Any:
    options = options_type()
    # NCCL then runs on the caller's stream, which saves two event waits for each collective.
    options.asyncOp = not x.is_cuda
    return options


def _finish(work: Any) -> None:
    if work is not None:
        work.wait()


@dataclass(frozen=True)
class Groups:
    tp: Group = field(default_factory=Group)
    dcp: Group = field(default_factory=Group)
    # These two have more than one rank only under expert parallelism.
    dp: Group = field(default_factory=Group)
    leaders: Group = field(default_factory=Group)  # always on the CPU
    # Under pipeline parallelism: this rank and its counterpart in a neighbouring stage. The later stage is rank 0.
    previous_stage: Group = field(default_factory=Group)
    next_stage: Group = field(default_factory=Group)

    @classmethod
    def connect(cls, config: EngineConfig, rank: ParallelRank, store: dist.Store, address: str) -> "Groups":
        """`address` is where this rank's peers can reach its host."""
        timeout = timedelta(seconds=max(config.settings.startup_timeout, config.settings.stall_timeout)) + _GRACE

        def join(name: str, ranks: range, device: str = config.device) -> Group:
            if len(ranks) == 1:
                return Group()
            index, own_store = ranks.index(rank.rank), dist.PrefixStore(f"{name}{ranks.start}", store)
            return Group(index, ranks, _connect(own_store, index, len(ranks), device, address, timeout), own_store)

        def stage_pair(later: int) -> range:
            return range(later, later + 2 * rank.tp, rank.tp)

        tp = join("tp", rank.tp_ranks)
        dcp = tp if rank.dcp == rank.tp else join("dcp", rank.dcp_ranks)
        return cls(
            tp,
            dcp,
            dp=join("dp", rank.dp_ranks) if config.lockstep else Group(),
            leaders=join("leaders", rank.dp_ranks, "cpu") if config.lockstep and rank.is_leader else Group(),
            previous_stage=join("pp", stage_pair(rank.rank)) if rank.stage else Group(),
            next_stage=Group() if rank.in_last_stage else join("pp", stage_pair(rank.rank - rank.tp)),
        )

    def named(self) -> list[tuple[str, Group]]:
        """Each group on the devices that runs collectives, once."""
        names = {self.tp: "TP and DCP"} if self.dcp is self.tp else {self.tp: "TP", self.dcp: "DCP"}
        return [(name, group) for group, name in (names | {self.dp: "DP"}).items() if group.size > 1]

    @property
    def stage_pairs(self) -> list[Group]:
        return [group for group in (self.previous_stage, self.next_stage) if group.size > 1]

    def close(self) -> None:
        for item in fields(self):
            getattr(self, item.name).close()


def _connect(store: dist.Store, rank: int, size: int, device: str, address: str, timeout: timedelta) -> Any:
    """A c10d backend that belongs to no process group: NCCL on a GPU, and else gloo."""
    if device == "cuda":
        nccl: Any = dist.ProcessGroupNCCL  # its stub lacks this constructor
        return nccl(store, rank, size, timeout=timeout)

    # Gloo's default is the host name's address: open to other machines on some hosts, and 127.0.0.1 on others.
    gloo: Any = dist.ProcessGroupGloo
    interfaces = [name for name in os.environ.get("GLOO_SOCKET_IFNAME", "").split(",") if name]
    if interfaces:
        devices = [gloo.create_device(interface=name) for name in interfaces]
    else:
        devices = [gloo.create_device(hostname=address)]
    options = gloo._Options()  # torch has no public way to choose a backend's address
    options._devices = devices
    options._timeout = timeout
    return gloo(store, rank, size, options)
