from contextlib import closing

import pytest
import zmq

from dist_engine.executors.channels import Link, RankAddress, Switchboard
from dist_engine.protocol import Progress


@pytest.mark.parametrize("stranger", [None, zmq.curve_keypair()], ids=["no keys", "other keys"])
def test_between_hosts_only_the_engines_own_processes_are_heard(stranger):
    keys = zmq.curve_keypair()
    with closing(Switchboard("tcp://127.0.0.1:0", keys)) as board, zmq.Context() as context:
        addresses = [RankAddress(rank, 0, board.endpoint, keys=each) for rank, each in enumerate((stranger, keys))]
        with closing(Link(context, addresses[0])) as outsider, closing(Link(context, addresses[1])) as own:
            outsider.send(Progress("forged"))
            board.wait(0.5)
            own.send(Progress("real"))
            board.wait(10)
            assert list(board.messages()) == [(1, 0, Progress("real"))]
