"""Which adapters each replica has.

A replica is sent an adapter just before the first request that needs it. So one that restarts or is added has nothing
to catch up on, and no rank reads an adapter's files, which may since have changed or be on another host.
"""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from dist_engine.config.lora import LoraConfig
from dist_engine.coordinator.fleet import Fleet
from dist_engine.coordinator.replicas import Replica
from dist_engine.protocol import Adapter, DropAdapter, KeepAdapter

# The router's estimates, in tokens of work, of filling a slot from host memory and of sending an adapter first.
_FILL_WORK = 128
_SEND_WORK = 512


class AdapterPlacement:
    def __init__(self, config: LoraConfig, fleet: Fleet) -> None:
        self._config = config
        self._fleet = fleet
        # By replica: the digests in its host memory, the least recently used first.
        self._kept: defaultdict[int, list[str]] = defaultdict(list)

    def loading_work(self, adapter: Adapter, num_replicas: int) -> np.ndarray:
        """Return each replica's work before it can run the adapter. Its latest ones are taken to be in its slots."""
        work = np.full(num_replicas, _SEND_WORK)
        for index, kept in self._kept.items():
            if adapter.digest in kept:
                work[index] = 0 if adapter.digest in kept[-self._config.max_loras :] else _FILL_WORK
        return work

    def provide(self, adapter: Adapter, replica: Replica) -> None:
        """Call this before a request with the adapter is sent to the replica."""
        kept = self._kept[replica.index]
        if adapter.digest in kept:
            kept.remove(adapter.digest)
        else:
            self._fleet.send(replica.leader, KeepAdapter(adapter))
        kept.append(adapter.digest)

    def trim(self, replica: Replica, in_use: Iterable[str]) -> None:
        """Drop the oldest adapters beyond --max-cpu-loras, but none that one of the replica's requests uses."""
        kept = self._kept[replica.index]
        excess = len(kept) - self._config.max_cpu_loras
        if excess <= 0:
            return
        needed = set(in_use)
        unused = [digest for digest in kept if digest not in needed]
        for digest in unused[:excess]:
            kept.remove(digest)
            self._fleet.send(replica.leader, DropAdapter(digest))

    def forget(self, replica: Replica) -> None:
        """The replica's processes have ended."""
        self._kept.pop(replica.index, None)
