"""What NixlConnector needs of a host: NIXL, the cluster's secret, and an address for the side channel."""

import ipaddress
import os
import socket
from importlib.util import find_spec

from dist_engine.config.hosts import SECRET
from dist_engine.config.settings import Settings
from dist_engine.config.store import read_store
from dist_engine.config.transfer import SIDE_CHANNEL_HOST, SIDE_CHANNEL_PORT
from dist_engine.errors import Refusal
from dist_engine.executors.network import tcp_endpoint


def check_requirements(settings: Settings) -> None:
    """Refuse if the settings ask for NixlConnector, and this host lacks NIXL or the secret."""
    store = read_store(settings)
    if store is None or store.transfer is None:
        return
    if find_spec("nixl") is None:
        raise Refusal("NixlConnector needs NIXL, which is not installed.", "pip install 'dist-engine[nixl]'")
    if not os.environ.get(SECRET, "").strip():
        raise Refusal(
            f"NixlConnector needs a secret that the servers share, and {SECRET} is not set.",
            "Set it to the same value on every prefill and decode host. To make one: openssl rand -hex 32",
        )


def side_channel_endpoint(default_address: str) -> str:
    """Return where this host's side channel listens. Tickets carry it, so by default any free port serves."""
    host = os.environ.get(SIDE_CHANNEL_HOST) or default_address
    port = os.environ.get(SIDE_CHANNEL_PORT) or "0"
    if not (port.isdecimal() and int(port) < 2**16):
        raise Refusal(f"{SIDE_CHANNEL_PORT} must be a port number, and is {port!r}.")
    hint = "Set it to the address at which decode servers reach this host."
    try:
        candidates = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise Refusal(f"{SIDE_CHANNEL_HOST} is {host!r}, which has no address: {error}.", hint) from None
    *_, socket_address = min(candidates, key=lambda candidate: candidate[0] != socket.AF_INET)
    address = str(socket_address[0])
    if ipaddress.ip_address(address).is_unspecified:
        raise Refusal(f"{SIDE_CHANNEL_HOST} is {host}, which no other host can connect to.", hint)
    return tcp_endpoint(address, int(port))
