"""Settings for prefill and decode on separate servers."""

import json
import os
from contextlib import contextmanager
from importlib.util import find_spec

import psutil
import pytest

from dist_engine.config.hosts import SECRET
from dist_engine.config.transfer import SIDE_CHANNEL_HOST, SIDE_CHANNEL_PORT
from tests.support.hosts import two_hosts
from tests.support.processes import COMMAND
from tests.support.servers import Server
from tests.support.stores import MIB, in_memory

FIRST_HALF = {"do_remote_decode": True, "do_remote_prefill": False, "remote_host": None}  # as vllm-router sends them
# The hosts are one machine, on which UCX would otherwise copy from process to process.
OVER_TCP = {"UCX_TLS": "tcp,cuda_copy" if os.path.exists("/dev/nvidiactl") else "tcp"}


def connector(role="kv_both"):
    return {"kv_connector": "NixlConnector", "kv_role": role}


def with_nixl(role="kv_both"):
    return {"kv_transfer_config": connector(role), **in_memory(64 * MIB)}


def nixl_flags(role):
    return ["--kv-transfer-config", json.dumps(connector(role)), "--kv-offloading-size", 1 / 16]


class PeerServer(Server):
    """A server with NixlConnector, on one of `two_hosts`. It starts in the background, until `await_serving`."""

    def __init__(self, hosts, address, role, model, *flags, **options):
        self.address = address
        command = (*hosts.entering(address), *COMMAND, "serve")
        flags = (*nixl_flags(role), "--host", address, *flags)
        super().__init__(model, *flags, command=command, env={SIDE_CHANNEL_HOST: address}, wait=False, **options)


@contextmanager
def hosts_with_nixl():
    """`two_hosts`, with a secret. No NIXL may run outside them, since UCX listens on every interface."""
    if not find_spec("nixl"):
        pytest.skip("needs NIXL")
    with two_hosts() as hosts, pytest.MonkeyPatch.context() as patch:
        for name, value in {SECRET: "a test's own secret", **OVER_TCP}.items():
            patch.setenv(name, value)
        for name in (SIDE_CHANNEL_HOST, SIDE_CHANNEL_PORT, "UCX_NET_DEVICES"):
            patch.delenv(name, raising=False)
        yield hosts


def nixl_process_under(pid):
    children = psutil.Process(pid).children(recursive=True)
    running = [child for child in children if child.status() != psutil.STATUS_ZOMBIE]
    (found,) = [child for child in running if "dist_engine.store.peer.nixl_main" in child.cmdline()]
    return found
