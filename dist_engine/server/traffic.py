"""What the server is busy with, in memory that all its processes share. So its limits are those of one server.

    | the server's record | API process 0 | API process 1 | ...

Each field has one writer at a time, so there is no lock that a killed process could leave held.
"""

import ctypes
import mmap
import os
from collections import Counter
from typing import Literal, NamedTuple, Self

# The fields of `ProcessTraffic` that add up over the server.
Quantity = Literal["requests", "preparing", "choices", "body_bytes"]
# A process may have this much more than the mean of the connections, so that it can accept several at once.
_FAIR_SHARE = 1.1


class ServerTraffic(ctypes.Structure):
    """Written by the front process."""

    _fields_ = (("is_draining", ctypes.c_int64),)  # as wide as what follows, which it keeps aligned


class ProcessTraffic(ctypes.Structure):
    """Written by one API process while it lives, and by the front process between two lives."""

    _fields_ = (
        ("pid", ctypes.c_int64),
        ("restarts", ctypes.c_int64),
        ("is_accepting", ctypes.c_bool),
        ("connections", ctypes.c_int64),
        ("requests", ctypes.c_int64),  # POST requests that have not been answered in full
        ("preparing", ctypes.c_int64),  # those of them that are being read or prepared
        ("choices", ctypes.c_int64),  # running or waiting
        ("body_bytes", ctypes.c_int64),
    )

    def clear(self) -> None:
        """Release all that a dead process has held."""
        for name, *_ in self._fields_:
            if name != "restarts":
                setattr(self, name, 0)


class ResponseKind(NamedTuple):
    route: str
    method: str
    status: int


def _offset_of(index: int) -> int:
    return ctypes.sizeof(ServerTraffic) + index * ctypes.sizeof(ProcessTraffic)


class Traffic:
    """One process's view of the records. With no `descriptor`, it is the server's only process."""

    def __init__(self, descriptor: int = -1, num_processes: int = 1, index: int = 0) -> None:
        self.descriptor = descriptor
        memory = mmap.mmap(descriptor, _offset_of(num_processes))
        self.server = ServerTraffic.from_buffer(memory)
        self.processes = [ProcessTraffic.from_buffer(memory, _offset_of(other)) for other in range(num_processes)]
        self.local = self.processes[index]
        # Not shared. An API process sends its counts to the front process, where they outlive it.
        self.responses: Counter[ResponseKind] = Counter()

    @classmethod
    def create_shared(cls, num_processes: int) -> Self:
        """The view of the front process. The API processes make theirs from its `descriptor`."""
        descriptor = os.memfd_create("dist-engine-traffic")
        os.ftruncate(descriptor, _offset_of(num_processes))
        return cls(descriptor, num_processes)

    def total(self, quantity: Quantity) -> int:
        return sum(getattr(process, quantity) for process in self.processes)

    @property
    def has_most_body_bytes(self) -> bool:
        return self.local.body_bytes >= max(process.body_bytes for process in self.processes)

    @property
    def is_over_share(self) -> bool:
        """Whether this process, which is accepting, has more than its share of the connections."""
        counts = [process.connections for process in self.processes if process.is_accepting]
        return self.local.connections > _FAIR_SHARE * sum(counts) / len(counts)
