"""This host's network interfaces."""

import os
import socket

import psutil

from dist_engine.errors import Refusal

LOOPBACK = "127.0.0.1"


def tcp_endpoint(address: str, port: int = 0) -> str:
    """An address and a port as ZeroMQ spells them. Port 0 is any free one."""
    return f"tcp://[{address}]:{port}" if ":" in address else f"tcp://{address}:{port}"


def every_interface() -> str:
    """The address to bind in order to listen on all interfaces."""
    return "::" if socket.has_dualstack_ipv6() else "0.0.0.0"


def source_address(peer: str) -> str:
    """This host's address on the route to a peer. Connecting a UDP socket sends nothing."""
    with socket.socket(socket.AF_INET6 if ":" in peer else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((peer, 9))
        return probe.getsockname()[0]


def interface_of(address: str) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return name
    return None


def _nccl_finds_interface(setting: str, present: list[str]) -> bool:
    """NCCL_SOCKET_IFNAME holds prefixes, or exact names after =, or exclusions after ^."""
    if setting.startswith("^"):
        return True
    prefixes = tuple(setting.removeprefix("=").split(","))
    return any(name.startswith(prefixes) for name in present)


def check_interfaces(device: str) -> None:
    """Refuse a variable that names no interface. It would show only later, as a hang or as an obscure error."""
    present = sorted(psutil.net_if_addrs())
    gloo = os.environ.get("GLOO_SOCKET_IFNAME", "")
    nccl = os.environ.get("NCCL_SOCKET_IFNAME", "")
    wrong = None
    if gloo and not set(gloo.split(",")) <= set(present):
        wrong = f"GLOO_SOCKET_IFNAME={gloo}"
    if device == "cuda" and not _nccl_finds_interface(nccl, present):
        wrong = f"NCCL_SOCKET_IFNAME={nccl}"
    if wrong:
        raise Refusal(
            f"{wrong} names a network interface that this host lacks. It has: {', '.join(present)}.",
            "Unset it, and the engine finds the interface itself.",
        )
