"""The server's listening socket and its certificate. Both are checked before the engine's long start."""

import socket
import ssl
from contextlib import suppress

from dist_engine.config.server import ServerSettings
from dist_engine.console import log
from dist_engine.errors import Refusal, quote

_BACKLOG = 4096


def check_certificate(http: ServerSettings) -> None:
    if http.ssl_certfile or http.ssl_keyfile:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(http.ssl_certfile or "", http.ssl_keyfile)
        except OSError as error:
            raise Refusal(f"--ssl-certfile and --ssl-keyfile are no certificate and its key. {quote(error)}") from None


def bind(host: str, port: int) -> socket.socket:
    """Take the port, without listening yet.

    SO_REUSEADDR is only the second try, since a socket that has it does not hold its port until it listens.
    """
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        with suppress(OSError):
            listener.bind((host, port))
            return listener
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # an earlier server's connections can linger
        listener.bind((host, port))
        return listener
    except (OSError, TypeError) as error:
        listener.close()
        raise _cannot_listen(host, port, error) from None


def listen(listener: socket.socket, http: ServerSettings) -> None:
    """Start to queue connections on a socket from `bind`, and say so in the log."""
    if not (http.keys or http.is_loopback):
        log.warning(
            "Listening on %s with no API key: anyone who can reach the port can use the model. Set --api-key.",
            http.address,
        )
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # so that the next start can have the port
    try:
        listener.listen(_BACKLOG)
    except OSError as error:
        raise _cannot_listen(http.address, http.port, error) from None
    log.info("Serving on %s", _url_of(listener, http))


def _url_of(listener: socket.socket, http: ServerSettings) -> str:
    host, port = listener.getsockname()[:2]
    if ":" in host:
        host = f"[{host}]"
    scheme = "https" if http.ssl_certfile else "http"
    return f"{scheme}://{host}:{port}"


def _cannot_listen(host: str, port: int, error: Exception) -> Refusal:
    return Refusal(f"Cannot listen on {host} port {port}. {quote(error)}", "Choose another --port or --host.")
