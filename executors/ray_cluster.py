"""Finds or starts a Ray cluster. Importing this does not import Ray."""

import os
import socket
import sys
import tempfile
from contextlib import suppress
from importlib import import_module, util
from pathlib import Path
from typing import Any

from dist_engine.errors import Refusal, quote
from dist_engine.executors.network import LOOPBACK

# A Ray that the engine starts is for this machine alone. By default it would send usage reports, and would
# find its own address by connecting to a public DNS server.
_LOCAL_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


def _connected() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def in_placement_group() -> bool:
    return _connected() and sys.modules["ray"].util.get_current_placement_group() is not None


def cluster_is_at_hand() -> bool:
    """Whether this program is on a cluster, was told of one, or runs on a node that `ray start` began."""
    if _connected():
        return True
    if util.find_spec("ray") is None:
        return False
    address = os.environ.get("RAY_ADDRESS")
    if address:
        return address != "local"
    # The file outlives a node that was killed, so it counts only if that address answers.
    address_file = Path(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir(), "ray", "ray_current_cluster")
    with suppress(OSError, ValueError):
        host, _, port = address_file.read_text().strip().rpartition(":")
        with socket.create_connection((host.strip("[]"), int(port)), timeout=2):
            return True
    return False


def connect(ranks: int) -> bool:
    """Join the cluster at hand, or start a local Ray. Returns whether this call made the connection."""
    if _connected():
        return False
    if util.find_spec("ray") is None:
        raise Refusal("--distributed-executor-backend ray needs Ray.", "Install it with: pip install 'ray[default]'")
    options: dict[str, Any] = {"address": os.environ.get("RAY_ADDRESS") or "auto"}
    if not cluster_is_at_hand():
        os.environ.update(_LOCAL_ENVIRONMENT)
        options = {
            "address": "local",
            "include_dashboard": False,
            "num_cpus": max(os.cpu_count() or 1, ranks),  # Ray's CPUs are only a count, and each rank asks for one
            "_node_ip_address": LOOPBACK,
            "object_store_memory": 100 << 20,
        }
    ray = import_module("ray")
    if options["address"] == "local":
        # The variable above comes too late for a program that has imported Ray itself.
        import_module("ray._private.ray_constants").ENABLE_RAY_CLUSTER = False  # type: ignore[attr-defined]
    try:
        ray.init(**options, logging_level="warning")
    except Exception as error:
        raise Refusal(
            f"Cannot reach Ray. {quote(error)}", "Check RAY_ADDRESS, and that `ray status` answers."
        ) from None
    return True


def count_gpus() -> int:
    return int(sys.modules["ray"].cluster_resources().get("GPU", 0))


def disconnect() -> None:
    sys.modules["ray"].shutdown()
