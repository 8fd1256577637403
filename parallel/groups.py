"""Collectives over some of the ranks. No default process group exists, so engines and ranks can share a process."""

import itertools
from dataclasses import dataclass, field, fields
from datetime import timedelta
from typing import TypeVar, cast

import torch
import torch.distributed as dist
from msgspec import msgpack
from torch import Tensor

from dist_engine.config.engine import EngineConfig
from dist_engine.kernels.norm import AddNorm
from dist_engine.parallel.communicator import C10dCommunicator, Communicator, PendingSend
from dist_engine.parallel.in_memory import InMemoryCommunicator
from dist_engine.parallel.layout import ParallelRank
from dist_engine.parallel.merge import merge_shards
from dist_engine.parallel.peer_memory import Operation, PeerMemory

T = TypeVar("T")
# Added to a collective's timeout. The coordinator notices a dead or stalled rank first, and says which.
_GRACE = timedelta(seconds=30)


class Group:
    """One rank's view of a set of ranks that run collectives together. A group of one rank does nothing.

    Tensors are split and joined on their first dimension. `peers` serves the sizes at which it was proven and found
    faster, and the communicator serves the others.
    """

    def __init__(
        self,
        rank: int = 0,
        ranks: range = range(1),
        communicator: Communicator | None = None,
        store: dist.Store | None = None,
    ) -> None:
        """`rank` is this one's place in `ranks`."""
        self.rank = rank
        self.ranks = ranks
        self.size = len(ranks)
        self.peers: PeerMemory | None = None
        self.max_slot_tokens = 0  # up to which an eager step reaches its experts sooner in fixed slots
        self._communicator = cast(Communicator, communicator)  # a group of one rank has none, and calls none
        self._store = store
        self._share_ids = itertools.count()

    def __str__(self) -> str:
        ranks = self.ranks
        if self.size > 2 and ranks.step == 1:
            return f"ranks {ranks[0]} to {ranks[-1]}"
        return f"ranks {', '.join(map(str, ranks[:-1]))} and {ranks[-1]}"

    @property
    def communicator_name(self) -> str:
        return self._communicator.name

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum in place."""
        if self.peers and self.peers.serves(Operation.ALL_REDUCE, x):
            return self.peers.all_reduce(x)
        if self.size > 1:
            self._communicator.all_reduce(x)
        return x

    def all_reduce_update(self, norm: AddNorm, may_normalize: bool = True) -> AddNorm:
        """Sum `norm.update` over the ranks. Peer memory may also add and normalize, and then sets `normalized`."""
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
        if out is None:
            if self.peers and self.peers.serves(Operation.ALL_GATHER, x):
                return self.peers.all_gather(x)
            out = x.new_empty(self.size, *x.shape)
        self._communicator.all_gather(out.view(-1), x.contiguous().view(-1))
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
        # Each LSE travels as one more column of its output, so that one exchange carries both.
        packed = torch.cat([outputs, lses.unsqueeze(-1)], dim=-1)
        heads = packed.shape[1] // self.size
        by_owner = packed.unflatten(1, (self.size, heads)).transpose(0, 1)
        shards = self.all_to_all(by_owner)  # [ranks, tokens, heads, dim + 1]
        shard_lses = shards[..., -1]
        merged = merge_shards(shards[..., :-1], shard_lses)
        lse = shard_lses.logsumexp(dim=0) if return_lse else None
        return merged, lse

    def all_to_all(self, x: Tensor) -> Tensor:
        """Send `x[n]` to rank n, and return what each rank sent here."""
        if self.size == 1:
            return x
        out = x.new_empty(x.shape)
        self._communicator.all_to_all(out, x.contiguous(), [], [])
        return out

    def all_to_all_rows(self, x: Tensor, send_counts: list[int], receive_counts: list[int]) -> Tensor:
        """Send each rank so many consecutive rows of `x`, and return the rows that arrive, in the ranks' order."""
        if self.size == 1:
            return x
        out = x.new_empty(sum(receive_counts), *x.shape[1:])
        self._communicator.all_to_all(out, x.contiguous(), send_counts, receive_counts)
        return out

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """The sum over the ranks of their `x[self.rank]`."""
        if self.size == 1:
            return x[0]
        out = x.new_empty(x.shape[1:])
        self._communicator.reduce_scatter(out.view(-1), x.contiguous().view(-1))
        return out

    def send(self, x: Tensor, to: int) -> PendingSend:
        """Returns at once. `x` must stay as it is until the result's `wait` has been called."""
        return self._communicator.send(x, to)

    def receive(self, out: Tensor, sender: int) -> Tensor:
        self._communicator.receive(out, sender)
        return out

    def swap(self, x: Tensor, first: int, second: int) -> Tensor:
        """These two ranks get each other's flat `x`, and the others nothing. All must call it.

        Unlike `send`, this needs no further NCCL communicator for the pair.
        """
        partner = {first: second, second: first}.get(self.rank)
        counts = [len(x) if rank == partner else 0 for rank in range(self.size)]
        return self.all_to_all_rows(x[: sum(counts)], counts, counts)

    def share(self, value: T, kind: type[T]) -> list[T]:
        """During start-up: every rank's value. They go by the store, so this works where collectives do not."""
        assert self._store is not None
        key = f"share {next(self._share_ids)} of"
        self._store.set(f"{key} {self.rank}", cast(str, msgpack.encode(value)))  # it takes bytes, unlike its stub
        return [msgpack.decode(self._store.get(f"{key} {rank}"), type=kind) for rank in range(self.size)]

    def close(self) -> None:
        """Drop the connections, which fails any peer that still waits on this rank."""
        if self.size > 1:
            self._communicator.close()


@dataclass(frozen=True)
class Groups:
    """The groups that one rank is in."""

    tp: Group = field(default_factory=Group)
    dcp: Group = field(default_factory=Group)
    # These two span the replicas of an expert group, and so have one rank without expert parallelism.
    dp: Group = field(default_factory=Group)
    leaders: Group = field(default_factory=Group)  # always on the CPU
    # Under pipeline parallelism: this rank and its counterpart in a neighbouring stage. The later stage is rank 0.
    previous_stage: Group = field(default_factory=Group)
    next_stage: Group = field(default_factory=Group)

    @classmethod
    def connect(cls, config: EngineConfig, rank: ParallelRank, store: dist.Store, address: str) -> "Groups":
        """All ranks call this together. `address` is where this rank's peers can reach its host."""

        def join(name: str, ranks: range, device: str = config.device) -> Group:
            if len(ranks) == 1:
                return Group()
            index = ranks.index(rank.rank)
            group_store = dist.PrefixStore(f"{name}{ranks.start}", store)
            communicator = _connect(config, group_store, index, len(ranks), device, address)
            return Group(index, ranks, communicator, group_store)

        def stage_pair(later: int) -> range:
            return range(later, later + 2 * rank.tp, rank.tp)

        tp = join("tp", rank.tp_ranks)
        return cls(
            tp=tp,
            dcp=tp if rank.dcp == rank.tp else join("dcp", rank.dcp_ranks),
            dp=join("dp", rank.dp_ranks) if config.lockstep else Group(),
            leaders=join("leaders", rank.dp_ranks, "cpu") if config.lockstep and rank.is_leader else Group(),
            previous_stage=join("pp", stage_pair(rank.rank)) if rank.stage > 0 else Group(),
            next_stage=Group() if rank.in_last_stage else join("pp", stage_pair(rank.rank - rank.tp)),
        )

    def named(self) -> list[tuple[str, Group]]:
        """Each group that runs collectives on the devices, once, with its name."""
        if self.dcp is self.tp:
            named = [("TP and DCP", self.tp), ("DP", self.dp)]
        else:
            named = [("TP", self.tp), ("DCP", self.dcp), ("DP", self.dp)]
        return [(name, group) for name, group in named if group.size > 1]

    @property
    def stage_pairs(self) -> list[Group]:
        return [group for group in (self.previous_stage, self.next_stage) if group.size > 1]

    def close(self) -> None:
        for item in fields(self):
            getattr(self, item.name).close()


def _connect(config: EngineConfig, store: dist.Store, rank: int, size: int, device: str, address: str) -> Communicator:
    """NCCL on GPUs. On CPUs, memory between threads and gloo between processes."""
    settings = config.settings
    timeout = timedelta(seconds=max(settings.startup_timeout, settings.stall_timeout)) + _GRACE
    if device == "cuda":
        return C10dCommunicator.nccl(store, rank, size, timeout)
    if settings.distributed_executor_backend in ("inline", "uni"):
        return InMemoryCommunicator(store, rank, size, timeout)
    return C10dCommunicator.gloo(store, rank, size, timeout, address)
