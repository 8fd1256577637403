"""Keeps web pages from using the server through a visitor's browser."""

import ipaddress
from urllib.parse import urlsplit

from dist_engine.config.server import ServerSettings
from dist_engine.server.errors import ApiError


class OriginPolicy:
    """Decides which web pages may call the server.

    A browser names the page behind a request in `Origin`, and the address that the page asked for in `Host`.
    """

    def __init__(self, settings: ServerSettings) -> None:
        self._origins = frozenset(settings.allowed_origins)
        self._allows_all = "*" in self._origins
        self._checks_host = settings.is_loopback and not settings.keys and not self._allows_all
        self._host_names = {"", "localhost", settings.address.lower()}  # HTTP/1.0 needs no `Host`
        self._host_names.update(_host_name(origin.partition("://")[2]) for origin in self._origins)

    def check_origin(self, origin: str, host: str) -> None:
        """Refuse a foreign page. CORS alone would only hide the reply from it, after the request had run."""
        is_own_page = origin.lower() in (f"http://{host.lower()}", f"https://{host.lower()}")
        if not (is_own_page or self._allows_all or origin in self._origins):
            message = f"Pages of the origin {origin!r:.200} may not call this server. --allowed-origins can name it."
            raise ApiError(403, message, code="origin_not_allowed")

    def check_host(self, host: str) -> None:
        """Refuse DNS rebinding, where only loopback protects the server.

        A foreign page can point its own name at 127.0.0.1, and is then of the same origin as the server.
        """
        if not self._checks_host:
            return
        name = _host_name(host)
        if not (name in self._host_names or name.endswith(".localhost") or _is_ip_address(name)):
            raise ApiError(
                403,
                f"This server has no API key, so it answers only to localhost, and not to the host {host!r:.200}. "
                "Set --api-key, or name that host's origin in --allowed-origins.",
                code="host_not_allowed",
            )


def _host_name(host_and_port: str) -> str:
    try:
        return urlsplit(f"//{host_and_port}").hostname or host_and_port
    except ValueError:
        return host_and_port


def _is_ip_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
