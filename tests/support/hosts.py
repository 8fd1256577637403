"""Two hosts on this machine: network namespaces, joined to each other and to nothing else."""

import ctypes
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import psutil
import pytest

from dist_engine.config.settings import Settings
from dist_engine.executors.base import Program
from dist_engine.launch.machine import set_up
from tests.support.processes import ROOT, environment, wait_until

HEAD, WORKER, SPARE = "10.77.0.1", "10.77.0.2", "10.77.0.3"  # the last two are one host's
_CLONE_NEWNET = 0x40000000


def _ip(command):
    subprocess.run(["ip", *command.split()], check=True, capture_output=True)


def _enter(namespace):
    assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0


class Hosts:
    def __init__(self, names, folder, cleanup):
        self._names, self.folder, self._cleanup = names, folder, cleanup
        # Without this file, the dashboard asks cloud metadata addresses where it runs.
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        self.ray = folder / "bin/ray"
        self.ray.parent.mkdir()
        self.ray.write_text(f'#!/bin/sh\nexec {sys.executable} -m tests.support.ray_launcher "$@"\n')
        self.ray.chmod(0o755)
        self.env = {
            "PATH": os.pathsep.join([str(self.ray.parent), str(Path(sys.executable).parent), os.environ["PATH"]]),
            **dict.fromkeys(["HOME", "RAY_TMPDIR"], str(folder)),
            **{"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "disabled"},
            **{
                "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
                "RAY_AUTH_MODE": "token",
                "RAY_AUTH_TOKEN": secrets.token_hex(),
            },
            # So that a node's death is noticed in seconds.
            **{"RAY_health_check_period_ms": "1000", "RAY_health_check_initial_delay_ms": "0"},
        }

    def entering(self, address):
        """The words that run a program on a host. It sees that host's devices in /sys too, where UCX looks."""
        return ["ip", "netns", "exec", self._names[address != HEAD]]

    def start(self, address, *words, env=None):
        """A program in a process namespace of its own, so that all it starts ends with it."""
        prefix = [*self.entering(address), "unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
        with tempfile.NamedTemporaryFile(dir=self.folder, suffix=".log", delete=False) as log:
            changes = self.env | {"POD_IP": address} | (env or {})
            process = subprocess.Popen(
                [*prefix, *map(str, words)], env=environment(**changes), stdout=log, stderr=log, cwd=ROOT
            )
        process.log = Path(log.name)
        self._cleanup.callback(self.end, process)
        return process

    def start_ray(self, address, *flags):
        role = ["--head", "--port=6379"] if address == HEAD else [f"--address={HEAD}:6379"]
        words = [
            "ray",
            "start",
            "--block",
            *role,
            f"--node-ip-address={address}",
            "--object-store-memory=80000000",
            *flags,
        ]
        node = self.start(address, *words)
        wait_until(lambda: "Ray runtime started" in node.log.read_text() or node.poll() is not None, 120)
        assert node.poll() is None, node.log.read_text()
        return node

    def set_link(self, state):
        """With the worker's end "down", the head hears nothing more, and no connection is reset."""
        _ip(f"-n {self._names[1]} link set wire {state}")

    @staticmethod
    def end(process):
        process.kill()
        process.wait()


def report_address(sockets, payload):
    """A rank that only says where it is."""
    sockets.coordinator.send(sockets.address.ip.encode())
    sockets.coordinator.recv()


def place_on_ray(stages, stage_size):
    """The address of each rank of one replica, on the GPUs of the Ray that this process has joined."""
    from dist_engine.executors.ray_executor import RayExecutor

    return _place(RayExecutor(stages, stage_size, True, 60), range(stages * stage_size))


def place_layout_on_ray(model, **layout):
    """The same for all ranks of a layout."""
    settings = Settings(model=model, device="cuda", distributed_executor_backend="ray", **layout)
    _, executor = set_up(settings, ExitStack())
    return _place(executor, range(settings.ranks))


def _place(executor, ranks):
    hosts = {}
    with closing(executor):
        executor.start(ranks, 0, Program("tests.support.hosts:report_address", b""))
        while len(hosts) < len(ranks):
            executor.router_socket.wait(1)
            assert not (events := executor.router_socket.events()), events
            hosts |= {rank: data.decode() for rank, _, data in executor.router_socket.messages()}
    return [hosts[rank] for rank in ranks]


def addresses_of(server):
    return [worker["address"] for replica in server.status()["replicas"] for worker in replica["workers"]]


def running_under(process, module):
    children = psutil.Process(process.pid).children(recursive=True)
    return [child for child in children if module in _words_of(child)]


def ranks_under(process):
    return running_under(process, "dist_engine.executors.child")


def _words_of(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []


@contextmanager
def two_hosts():
    """Meanwhile this thread, and all that it starts, is on the head host."""
    names = [f"de{secrets.token_hex(3)}{n}" for n in range(2)]
    with ExitStack() as cleanup:
        try:
            subprocess.run(["unshare", "--pid", "--fork", "--mount-proc", "true"], check=True, capture_output=True)
            for name in names:
                _ip(f"netns add {name}")
                cleanup.callback(_ip, f"netns delete {name}")
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"needs iproute2 and the right to make namespaces, for hosts with no route out: {error}")
        _ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for name, addresses in zip(names, ([HEAD], [WORKER, SPARE]), strict=True):
            for command in (
                *(f"address add {each}/24 dev wire" for each in addresses),
                "link set wire up",
                "link set lo up",
            ):
                _ip(f"-n {name} {command}")
        cleanup.callback(_enter, cleanup.enter_context(open("/proc/thread-self/ns/net")))
        with open(f"/run/netns/{names[0]}") as head:
            _enter(head)
        folder = Path(tempfile.mkdtemp(prefix="de"))  # short, for Ray's sockets
        cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        yield Hosts(names, folder, cleanup)
