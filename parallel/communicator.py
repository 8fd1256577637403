"""What carries a group's tensors, and the communicator for ranks that are processes: NCCL or gloo."""

import os
from abc import ABC, abstractmethod
from datetime import timedelta
from typing import Any, Protocol

import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import AllgatherOptions

# A c10d backend's methods. Before torch 2.14 they have only their older names, which later releases deprecate.
if hasattr(dist.ProcessGroupGloo, "all_gather_single"):
    _ALL_GATHER = "all_gather_single"
    _ALL_TO_ALL = "all_to_all_single"
    _REDUCE_SCATTER = "reduce_scatter_single"
else:
    _ALL_GATHER = "_allgather_base"
    _ALL_TO_ALL = "alltoall_base"
    _REDUCE_SCATTER = "_reduce_scatter_base"


class PendingSend(Protocol):
    def wait(self) -> object: ...


class Communicator(ABC):
    """One rank's end of a group's connections. A rank is named by its place in the group. Tensors are contiguous."""

    name: str

    @abstractmethod
    def all_reduce(self, x: Tensor) -> None:
        """Sum `x` over the ranks, in place."""

    @abstractmethod
    def all_gather(self, out: Tensor, x: Tensor) -> None:
        """Join every rank's `x` [n] in `out` [ranks * n]."""

    @abstractmethod
    def all_to_all(self, out: Tensor, x: Tensor, send_counts: list[int], receive_counts: list[int]) -> None:
        """Send each rank so many rows of `x`, and receive so many from each into `out`. No counts mean equal shares."""

    @abstractmethod
    def reduce_scatter(self, out: Tensor, x: Tensor) -> None:
        """Sum `x` [ranks * n] over the ranks, and put this rank's share in `out` [n]."""

    @abstractmethod
    def send(self, x: Tensor, to: int) -> PendingSend:
        """Returns at once. `x` must stay as it is until the result's `wait` has been called."""

    @abstractmethod
    def receive(self, out: Tensor, sender: int) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """Drop the connections, which fails any peer that still waits on this rank."""


class C10dCommunicator(Communicator):
    """A torch.distributed backend that belongs to no process group, so that engines can share a process."""

    def __init__(self, name: str, backend: Any) -> None:
        self.name = name
        self._backend = backend

    @classmethod
    def nccl(cls, store: dist.Store, rank: int, size: int, timeout: timedelta) -> "C10dCommunicator":
        nccl: Any = dist.ProcessGroupNCCL  # its stub lacks this constructor
        return cls("NCCL", nccl(store, rank, size, timeout=timeout))

    @classmethod
    def gloo(cls, store: dist.Store, rank: int, size: int, timeout: timedelta, address: str) -> "C10dCommunicator":
        """Listens on `address`, unless GLOO_SOCKET_IFNAME names interfaces.

        Gloo's default is the host name's address: open to other machines on some hosts, and 127.0.0.1 on others.
        """
        gloo: Any = dist.ProcessGroupGloo
        interfaces = [name for name in os.environ.get("GLOO_SOCKET_IFNAME", "").split(",") if name]
        if interfaces:
            devices = [gloo.create_device(interface=name) for name in interfaces]
        else:
            devices = [gloo.create_device(hostname=address)]
        options = gloo._Options()  # torch has no public way to choose a backend's address
        options._devices = devices
        options._timeout = timeout
        return cls("gloo", gloo(store, rank, size, options))

    def all_reduce(self, x: Tensor) -> None:
        _finish(self._backend.allreduce([x], _options(dist.AllreduceOptions, x)))

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        all_gather = getattr(self._backend, _ALL_GATHER)
        _finish(all_gather(out, x, _options(AllgatherOptions, x)))

    def all_to_all(self, out: Tensor, x: Tensor, send_counts: list[int], receive_counts: list[int]) -> None:
        all_to_all = getattr(self._backend, _ALL_TO_ALL)
        _finish(all_to_all(out, x, receive_counts, send_counts, _options(dist.AllToAllOptions, x)))

    def reduce_scatter(self, out: Tensor, x: Tensor) -> None:
        reduce_scatter = getattr(self._backend, _REDUCE_SCATTER)
        _finish(reduce_scatter(out, x, _options(dist.ReduceScatterOptions, x)))

    def send(self, x: Tensor, to: int) -> PendingSend:
        return self._backend.send([x], to, 0)

    def receive(self, out: Tensor, sender: int) -> None:
        self._backend.recv([out], sender, 0).wait()

    def close(self) -> None:
        self._backend = None  # its destructor closes the connections


def _options(options_type: type, x: Tensor) -> Any:
    options = options_type()
    # NCCL then runs on the caller's stream, which saves two event waits for each collective.
    options.asyncOp = not x.is_cuda
    return options


def _finish(work: Any) -> None:
    """Wait for an asynchronous collective. One on the caller's stream may return no work."""
    if work is not None:
        work.wait()
