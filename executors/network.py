"""This host's network interfaces."""

import os

import psutil

from dist_engine.errors import Refusal

LOOPBACK = "127.0.0.1"


def tcp_endpoint(address: str) -> str:
    """For ZeroMQ, on a free port."""
    return f"tcp://[{address}]:0" if ":" in address else f"tcp://{address}:0"


def interface_of(address: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, entries in interfaces if any(each.address == address for each in entries)), None)


def check_interfaces(device: str) -> None:
    """A name that matches no interface would show only later, as a hang or as a message that names nothing."""
    present = sorted(psutil.net_if_addrs())
    gloo, nccl = (os.environ.get(f"{library}_SOCKET_IFNAME", "") for library in ("GLOO", "NCCL"))
    wrong = None
    if gloo and not set(gloo.split(",")) <= set(present):
        wrong = f"GLOO_SOCKET_IFNAME={gloo}"
    # NCCL takes prefixes, or exact names after =, or exclusions after ^.
    prefixes = tuple(nccl.removeprefix("=").split(","))
    if device == "cuda" and not nccl.startswith("^") and not any(name.startswith(prefixes) for name in present):
        wrong = f"NCCL_SOCKET_IFNAME={nccl}"
    if wrong:
        raise Refusal(
            f"{wrong} names a network interface that this host lacks. It has: {', '.join(present)}.",
            "Unset it, and the engine finds the interface itself.",
        )
