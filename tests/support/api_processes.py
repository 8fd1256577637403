"""Finding a server's API processes, and talking to a chosen one."""

import http.client
import json
from contextlib import ExitStack

import psutil

from tests.support.processes import wait_until


def ready_api_pids(server):
    return [process["pid"] for process in server.status()["api_processes"] if process["state"] == "ready"]


def client_ports(pid):
    """The clients' ports of the connections that a process has accepted."""
    return {connection.raddr.port for connection in psutil.Process(pid).net_connections("tcp") if connection.raddr}


def connect_to(server, pid):
    """A connection that this API process has accepted. Those that miss stay open meanwhile, so that its turn comes."""
    with ExitStack() as missed:

        def attempt():
            connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=120)
            call(connection, "/live")
            if connection.sock.getsockname()[1] in client_ports(pid):
                return connection
            missed.callback(connection.close)

        return wait_until(attempt, pause=0)


def send(connection, path, body=None, headers=None):
    method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
    connection.request(method, path, data, headers or {})


def call(connection, path, body=None, headers=None):
    """The status, and the body as JSON if it is JSON."""
    send(connection, path, body, headers)
    response = connection.getresponse()
    text = response.read().decode()
    return response.status, json.loads(text) if "json" in response.headers.get("content-type", "") else text
