"""A real roster and a real agent, as threads on loopback."""

import threading

import zmq

from dist_engine.executors.agent import Agent
from dist_engine.executors.base import Program
from dist_engine.executors.channels import RankAddress
from dist_engine.executors.host_protocol import Host, Start
from dist_engine.executors.network import LOOPBACK, tcp_endpoint
from dist_engine.executors.roster import Roster
from tests.support.processes import free_port


def test_an_agent_that_is_busy_when_the_head_shuts_down_still_learns_of_it():
    keys, port, head_has_gone = zmq.curve_keypair(), free_port(), threading.Event()

    def localize_slowly(program):
        head_has_gone.wait(1)
        return program

    roster = Roster(Host("head", "", 0, [None], {}), tcp_endpoint(LOOPBACK, port), keys)
    agent = Agent(Host("other", "", 1, [None], {}), (LOOPBACK, port), keys, localize_slowly)
    thread = threading.Thread(target=agent.run, args=(30,), daemon=True)
    thread.start()
    while roster.missing([1]) and thread.is_alive():
        roster.turn()
    (connection,) = roster.hosts
    address = RankAddress(1, 0, tcp_endpoint(LOOPBACK, port))
    roster.send(connection, Start([address], Program("tests.support.hosts:report_address", b"")))
    roster.close()
    head_has_gone.set()
    thread.join(30)
    assert not thread.is_alive()
