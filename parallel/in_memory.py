"""Collectives for ranks that are threads of one process. They pass tensors through queues, and open no socket.

A rank sends a copy, so it never waits for the receiver. Every rank adds in rank order, so all get the same bits.
"""

import queue
import uuid
import weakref
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from dist_engine.parallel.communicator import Communicator, PendingSend

_Queue = queue.SimpleQueue[Tensor | None]  # None says that the sender has closed


class _Mesh:
    """A group's queues, by sender and then by receiver."""

    def __init__(self, size: int) -> None:
        self.queues = [[_Queue() for _ in range(size)] for _ in range(size)]


# A store carries only bytes, so a group's first rank publishes the key under which the others find its mesh here.
_meshes: weakref.WeakValueDictionary[str, _Mesh] = weakref.WeakValueDictionary()


def _join_mesh(store: dist.Store, rank: int, size: int) -> _Mesh:
    if rank != 0:
        return _meshes[store.get("mesh").decode()]
    mesh = _Mesh(size)
    key = uuid.uuid4().hex
    _meshes[key] = mesh
    store.set("mesh", key)
    return mesh


def _hang_up(outboxes: list[_Queue]) -> None:
    for outbox in outboxes:
        outbox.put(None)


class _FinishedSend:
    def wait(self) -> None:
        pass


class InMemoryCommunicator(Communicator):
    """As under NCCL, two ranks must make their calls in the same order."""

    name = "memory"

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        self._size = size
        self._timeout = timeout.total_seconds()
        self._mesh = _join_mesh(store, rank, size)
        self._outboxes = self._mesh.queues[rank]
        self._inboxes = [outboxes[rank] for outboxes in self._mesh.queues]
        # A rank that fails while it connects its other groups never calls `close`.
        self._hang_up = weakref.finalize(self, _hang_up, self._outboxes)

    def all_reduce(self, x: Tensor) -> None:
        self._scatter([x.clone()] * self._size)
        self._receive_sum(x)

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        self._scatter([x.clone()] * self._size)
        torch.cat([self._take(sender, like=x) for sender in range(self._size)], out=out)

    def all_to_all(self, out: Tensor, x: Tensor, send_counts: list[int], receive_counts: list[int]) -> None:
        equal_shares = [len(x) // self._size] * self._size
        self._scatter(x.clone().split(send_counts or equal_shares))
        for sender, share in enumerate(out.split(receive_counts or equal_shares)):
            self.receive(share, sender)

    def reduce_scatter(self, out: Tensor, x: Tensor) -> None:
        self._scatter(x.clone().split([len(out)] * self._size))
        self._receive_sum(out)

    def send(self, x: Tensor, to: int) -> PendingSend:
        self._outboxes[to].put(x.clone())
        return _FinishedSend()

    def receive(self, out: Tensor, sender: int) -> None:
        out.copy_(self._take(sender, like=out))

    def close(self) -> None:
        self._hang_up()

    def _scatter(self, shares: Sequence[Tensor]) -> None:
        """Give each rank its share, this one included. Nothing may write to a share afterwards."""
        for outbox, share in zip(self._outboxes, shares, strict=True):
            outbox.put(share)

    def _receive_sum(self, out: Tensor) -> None:
        first, second, *rest = [self._take(sender, like=out) for sender in range(self._size)]
        torch.add(first, second, out=out)
        for term in rest:
            out += term

    def _take(self, sender: int, like: Tensor) -> Tensor:
        """The sender's next tensor, which must have this shape and type. Ranks that disagree would hang under NCCL."""
        try:
            received = self._inboxes[sender].get(timeout=self._timeout)
        except queue.Empty:
            raise TimeoutError(f"The group's rank {sender} sent nothing within {self._timeout:g} s.") from None
        if received is None:
            raise ConnectionError(f"The group's rank {sender} has closed its connections.")
        if received.shape != like.shape or received.dtype != like.dtype:
            raise RuntimeError(
                f"The group's rank {sender} sent {received.dtype} {list(received.shape)}, "
                f"where {like.dtype} {list(like.shape)} was expected."
            )
        return received
