"""torch.distributed's rendezvous, carried by the coordinator's socket, so that it needs no port or file of its own."""

import threading
from typing import Any

import torch.distributed as dist

from dist_engine.replica.link import Link


class LinkStore(dist.Store):
    def __init__(self, link: Link) -> None:
        super().__init__()
        self._link = link
        self._owner_thread = threading.get_ident()
        self._known: dict[str, bytes] = {}

    def set(self, key: str, value: Any) -> None:
        self._known[key] = value.encode() if isinstance(value, str) else bytes(value)
        if threading.get_ident() == self._owner_thread:  # NCCL's watchdog also sets keys, but must not use the socket
            self._link.publish(key, self._known[key])

    def get(self, key: str) -> bytes:
        if key not in self._known:
            self._known[key] = self._link.fetch(key)
        return self._known[key]

    def wait(self, keys: list[str], timeout: Any = None) -> None:
        for key in keys:
            self.get(key)

    def check(self, keys: list[str]) -> bool:
        return all(key in self._known for key in keys)
