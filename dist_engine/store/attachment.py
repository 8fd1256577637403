"""How a rank finds its host's store, or starts it.

The store listens on a Unix socket with an abstract name, which only one process can bind. The rank that binds it starts
the store. So every executor has a store on each host, and one that has died is replaced when a rank next starts there.
"""

import errno
import hashlib
import os
import socket
import struct
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass

from msgspec import msgpack

from dist_engine.child_process import python_path
from dist_engine.config.engine import EngineConfig
from dist_engine.errors import EngineFailure, Refusal
from dist_engine.executors.channels import RankAddress
from dist_engine.host_memory import free_host_memory
from dist_engine.parallel.layout import ParallelRank
from dist_engine.store.entries import EntryForm, whole_forms
from dist_engine.store.files import EntryFiles
from dist_engine.store.memory import slab_bytes_for
from dist_engine.store.messages import Attach, Attached, StoreSetup
from dist_engine.store.peer.requirements import check_requirements, side_channel_endpoint

MAX_MESSAGE_BYTES = 1 << 16
_MIN_SLABS = 4
_PEER_CREDENTIALS = struct.Struct("3i")  # pid, uid, gid
_SIZE_FLAGS = "--kv-offloading-size, or cpu_bytes_to_use in --kv-transfer-config"


@dataclass(frozen=True)
class Attachment:
    """A rank's hold on its host's store."""

    connection: socket.socket  # the store takes its closing for the rank's end
    memory_descriptor: int
    store: Attached

    def wait(self) -> None:
        """Block until the store ends, or until `stop_waiting`."""
        with suppress(ConnectionError):
            self.connection.recv(1)

    def stop_waiting(self) -> None:
        """End a `wait`. The store sees nothing of this, so what it has lent to the rank's copies stays theirs."""
        self.connection.shutdown(socket.SHUT_RD)


def is_same_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER_CREDENTIALS.size)
    _, uid, _ = _PEER_CREDENTIALS.unpack(credentials)
    return uid == os.geteuid()


def host_share(config: EngineConfig, total: int, ranks_on_host: int) -> int:
    return total * ranks_on_host // config.settings.ranks


def check_memory(config: EngineConfig, ranks_on_host: int) -> None:
    """Refuse a store that this host, or its container, has no memory for."""
    assert config.store
    needed = host_share(config, config.store.memory_bytes, ranks_on_host)
    free = free_host_memory()
    if needed > free:
        raise Refusal(
            f"The store needs {needed / 2**30:.1f} GiB of this host's memory, and {free / 2**30:.1f} GiB are free.",
            f"Lower {_SIZE_FLAGS}, or give the container more memory.",
        )


def attach(config: EngineConfig, address: RankAddress, forms: list[EntryForm]) -> Attachment:
    """Connect to this host's store. `forms` are those of the rank's replica on this host."""
    name = "\0dist-engine-store-" + hashlib.sha256(address.host.encode()).hexdigest()[:32]
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    while connection.connect_ex(name):
        _start_unless_taken(name, config, address, forms)
    if not is_same_user(connection):
        raise EngineFailure("Another user's process listens under the name of this engine's store.")
    replica = ParallelRank.of(config, address.rank).replica
    connection.send(msgpack.encode(Attach(f"{replica}.{address.attempt}", forms, address)))
    reply, descriptors, _, _ = socket.recv_fds(connection, MAX_MESSAGE_BYTES, maxfds=1)
    if reply and not descriptors:
        raise Refusal(reply.decode())
    if not descriptors:
        raise EngineFailure("This host's store ended while it was starting.")
    os.set_inheritable(descriptors[0], False)
    return Attachment(connection, descriptors[0], msgpack.decode(reply, type=Attached))


def _start_unless_taken(name: str, config: EngineConfig, address: RankAddress, forms: list[EntryForm]) -> None:
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        setup = _checked_setup(config, address, forms, listener.fileno())
        try:
            listener.bind(name)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:  # another rank was first
                return
            raise
        listener.listen(socket.SOMAXCONN)
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "dist_engine.store"],
            env=os.environ | python_path(),
            stdin=subprocess.PIPE,
            stdout=2,  # standard output is kept for results
            pass_fds=[listener.fileno()],
            start_new_session=True,  # a rank is killed with its process group
        )
    threading.Thread(target=process.communicate, args=(msgpack.encode(setup),), daemon=True).start()


def _checked_setup(config: EngineConfig, address: RankAddress, forms: list[EntryForm], listener: int) -> StoreSetup:
    store = config.store
    assert store
    check_memory(config, address.ranks_on_host)
    memory_bytes = host_share(config, store.memory_bytes, address.ranks_on_host)
    slab_bytes = slab_bytes_for(whole_forms(config), forms[0].is_whole)
    if memory_bytes < _MIN_SLABS * slab_bytes:
        raise Refusal(
            f"This host's store has {memory_bytes:,} bytes, and this model needs {_MIN_SLABS * slab_bytes:,} or more.",
            f"Raise {_SIZE_FLAGS}.",
        )
    if store.disk_folder:
        EntryFiles(store.disk_folder).prepare()
    check_requirements(config.settings)
    return StoreSetup(
        address=address,
        listener=listener,
        memory_bytes=memory_bytes,
        slab_bytes=slab_bytes,
        disk_folder=store.disk_folder,
        disk_bytes=host_share(config, store.disk_bytes, address.ranks_on_host),
        transfer=store.transfer,
        side_channel=side_channel_endpoint(address.ip) if store.transfer and store.transfer.lends else "",
        largest_entry_bytes=max(form.entry_bytes for form in whole_forms(config)),
    )
