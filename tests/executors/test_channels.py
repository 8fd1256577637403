import socket
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
import zmq

from dist_engine.executors.channels import RankAddress, RankSockets, RouterSocket
from dist_engine.executors.network import tcp_endpoint
from tests.support.processes import environment


@pytest.mark.parametrize("stranger", [None, zmq.curve_keypair()], ids=["no keys", "other keys"])
def test_between_hosts_only_the_engines_own_processes_are_heard(stranger):
    keys = zmq.curve_keypair()
    with closing(RouterSocket("tcp://127.0.0.1:0", keys)) as board, zmq.Context() as context:
        addresses = [RankAddress(rank, 0, board.endpoint, keys=each) for rank, each in enumerate((stranger, keys))]
        with closing(RankSockets(context, addresses[0])) as other, closing(RankSockets(context, addresses[1])) as own:
            other.coordinator.send(b"forged")
            board.wait(0.5)
            own.coordinator.send(b"real")
            board.wait(10)
            assert list(board.messages()) == [(1, 0, b"real")]


def test_ranks_reach_the_coordinator_and_each_other_over_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("needs IPv6 on loopback")
    keys = zmq.curve_keypair()
    with closing(RouterSocket(tcp_endpoint("::1"), keys)) as board, zmq.Context() as context:
        addresses = [RankAddress(rank, 0, board.endpoint, ip="::1", keys=keys) for rank in range(2)]
        with closing(RankSockets(context, addresses[0])) as one, closing(RankSockets(context, addresses[1])) as other:
            inbox, endpoint = other.open_inbox()
            one.connect_to(endpoint).send(b"plan")
            one.coordinator.send(b"step")
            board.wait(10)
            assert inbox.poll(10_000) and inbox.recv() == b"plan"
            assert list(board.messages()) == [(0, 0, b"step")]


@pytest.mark.parametrize("name", ["é" * 100, "一時" * 15, "\udcff"], ids=["long", "long in bytes", "not UTF-8"])
def test_any_tmpdir_leaves_room_for_the_sockets(name):
    code = "from dist_engine.executors.multiprocess import ProcessExecutor; ProcessExecutor([None]).close()"
    with tempfile.TemporaryDirectory(dir="/tmp") as parent:
        (folder := Path(parent, name)).mkdir()
        done = subprocess.run([sys.executable, "-c", code], env=environment(TMPDIR=str(folder)), capture_output=True)
    assert done.returncode == 0, done.stderr
