"""Collectives over some of the ranks. No default process group exists, so engines and ranks can share a process."""

import os
from dataclasses import dataclass, field, fields
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dist_engine.config.engine import EngineConfig
from dist_engine.parallel.layout import ParallelRank

# The coordinator notices a dead or stalled rank and says which. This is only the last resort.
_GRACE = timedelta(seconds=30)


class Group:
    """Tensors are split and joined on their first dimension. A group of one rank does nothing."""

    def __init__(self, rank: int = 0, size: int = 1, backend: Any = None) -> None:
        self.rank, self.size, self._backend = rank, size, backend

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum in rank."""
        if self.size > 1:
            _finish(self._backend.allreduce([x], _options("Allreduce", x)))
        return x

    def all_gather(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        """Every rank's `x`, stacked on a new first dimension."""
        if self.size == 1:
            return x.unsqueeze(0)
        out = x.new_empty(self.size, *x.shape) if out is None else out
        _finish(self._backend._allgather_base(out.view(-1), x.contiguous().view(-1), _options("Allgather", x)))
        return out

    def all_to_all(self, x: Tensor) -> Tensor:
        """Send `x[n]` to rank n, and return what each rank sent here."""
        if self.size == 1:
            return x
        out = x.new_empty(x.shape)
        _finish(self._backend.alltoall_base(out, x.contiguous(), [], [], _options("AllToAll", x)))
        return out

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """The sum over the ranks of their `x[self.rank]`."""
        if self.size == 1:
            return x[0]
        out = x.new_empty(x.shape[1:])
        _finish(self._backend._reduce_scatter_base(out.view(-1), x.contiguous().view(-1), _options("ReduceScatter", x)))
        return out

    def send(self, x: Tensor, to: int) -> Any:
        """Returns at once. `x` must stay as it is until the result's `wait` has been called."""
        return self._backend.send([x], to, 0)

    def receive(self, out: Tensor, sender: int) -> Tensor:
        self._backend.recv([out], sender, 0).wait()
        return out

    def close(self) -> None:
        """Drop the connections, which fails any peer that still waits on this rank."""
        self._backend = None


def _options(collective: str, x: Tensor) -> Any:
    options = getattr(torch._C._distributed_c10d, f"{collective}Options")()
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
            return Group(index, len(ranks), _connect(own_store, index, len(ranks), device, address, timeout))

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

    def close(self) -> None:
        for item in fields(self):
            getattr(self, item.name).close()


def _connect(store: dist.Store, rank: int, size: int, device: str, address: str, timeout: timedelta) -> Any:
    if device == "cuda":
        nccl: Any = dist.ProcessGroupNCCL
        options = nccl.Options()
        options._timeout = timeout
        return nccl(store, rank, size, options)
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    # Gloo's default is the host name's address: open to other machines on some hosts, and 127.0.0.1 on others.
    interfaces = filter(None, os.environ.get("GLOO_SOCKET_IFNAME", "").split(","))
    options._devices = [gloo.create_device(interface=name) for name in interfaces] or [
        gloo.create_device(hostname=address)
    ]
    options._timeout = timeout
    return gloo(store, rank, size, options)
