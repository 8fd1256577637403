"""A real roster and a real agent, as threads on loopback."""

import threading
from concurrent.futures import Future

import pytest
import zmq

from dist_engine.errors import EngineFailure
from dist_engine.executors.agent import Agent
from dist_engine.executors.base import Program
from dist_engine.executors.channels import RankAddress
from dist_engine.executors.host_protocol import Host, StartRanks
from dist_engine.executors.network import LOOPBACK, tcp_endpoint
from dist_engine.executors.roster import Roster
from tests.support.processes import free_port


def join(localize=lambda program: program, rejoin=True):
    """The head's roster, once an agent has joined it, and the agent's end."""
    keys, port, ended = zmq.curve_keypair(), free_port(), Future()
    roster = Roster(Host("head", "", 0, [None], {}), tcp_endpoint(LOOPBACK, port), keys)

    def run():
        try:
            ended.set_result(Agent(Host("other", "", 1, [None], {}), (LOOPBACK, port), keys, localize).run(30, rejoin))
        except Exception as error:
            ended.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    while roster.missing([1]) and not ended.done():
        roster.turn()
    return roster, ended


def start_a_rank(roster):
    (connection,) = roster.hosts
    address = RankAddress(1, 0, tcp_endpoint(LOOPBACK, free_port()))
    roster.send(connection, StartRanks([address], Program("tests.support.hosts:report_address", b"")))


def test_an_agent_that_is_busy_when_the_head_shuts_down_still_learns_of_it():
    head_has_gone = threading.Event()
    roster, ended = join(localize=lambda program: (head_has_gone.wait(1), program)[1])
    start_a_rank(roster)
    roster.close()
    head_has_gone.set()
    assert ended.exception(30) is None


def test_an_agent_that_is_not_to_rejoin_fails_when_its_head_goes_without_a_word():
    started = threading.Event()
    roster, ended = join(localize=lambda program: (started.set(), program)[1], rejoin=False)
    start_a_rank(roster)
    assert started.wait(30)
    roster.hosts.clear()
    roster.close()
    with pytest.raises(EngineFailure, match="Lost the head"):
        ended.result(30)
