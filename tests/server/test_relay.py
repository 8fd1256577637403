"""The hand-over of outputs from the coordinator's thread to the API processes."""

import asyncio
import socket
from unittest.mock import Mock

from dist_engine.engine.starter import Start
from dist_engine.protocol import Output
from dist_engine.server.processes import relay
from dist_engine.server.processes.messages import MessageStream, Updates

STEPS = 2000


def test_a_coordinator_that_is_never_idle_lets_outputs_go_out_in_small_batches(monkeypatch):
    monkeypatch.setattr(relay, "_MAX_WAIT_SECONDS", 60)

    async def received_batches():
        front, api_process = [await MessageStream.open(end, Updates) for end in socket.socketpair()]
        handing = relay.Relay()
        handing.connect(Mock())
        handing.handle(front, Start([Mock(ids=[7])], replica=None))
        running = asyncio.create_task(handing.run())

        def coordinate():
            for token in range(STEPS):
                handing.put_outputs([Output(7, [token])])

        await asyncio.to_thread(coordinate)
        batches = []
        while sum(map(len, batches)) < STEPS:
            batches.append([output.tokens[0] for output in (await anext(api_process)).outputs])
        running.cancel()
        front.close()
        api_process.close()
        return batches

    batches = asyncio.run(received_batches())
    assert [token for batch in batches for token in batch] == list(range(STEPS))
    assert max(map(len, batches)) < 100
