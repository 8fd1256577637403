"""This host's network interfaces."""

import os
import socket

import psutil

from dist_engine.errors import Refusal

LOOPBACK = "127.0.0.1"


def tcp_endpoint(address: str, port: int = 0) -> str:
    """For ZeroMQ. Port 0 is any free one."""
    return f"tcp://[{address}]:{port}" if ":" in address else f"tcp://{address}:{port}"


def every_interface() -> str:
    return "::" if socket.has_dualstack_ipv6() else "0.0.0.0"


def source_address(peer: str) -> str:
    """This host's address on the route to a peer. Connecting a UDP socket sends nothing."""
    with socket.socket(socket.AF_INET6 if ":" in peer else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((peer, 9))
        return probe.getsockname()[0]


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
