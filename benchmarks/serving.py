"""A server for the length of a benchmark."""

import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from urllib.request import urlopen


@contextmanager
def serving(command: list[str]) -> Iterator[tuple[str, int]]:
    """Start a server on a free port, and yield its URL and its process id once it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)]) as server:
        try:
            while not _answers(f"{url}/health"):
                if server.poll() is not None:
                    raise SystemExit(f"{command[0]} exited with status {server.returncode}")
                time.sleep(0.2)
            yield url, server.pid
        finally:
            server.terminate()


def _answers(url: str) -> bool:
    with suppress(OSError), urlopen(url):
        return True
    return False
