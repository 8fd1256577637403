"""`dist-engine` with replicas that have no model: every 20 ms, each request repeats its prompt's last token.

python benchmarks/stand_in_replica.py serve MODEL --load-format dummy -dp 8
"""

import os
import time
from dataclasses import dataclass

from msgspec import msgpack

from dist_engine.config.engine import EngineConfig
from dist_engine.executors.channels import RankSockets
from dist_engine.protocol import (
    Abort,
    Accepted,
    Checked,
    GroupCapacity,
    Load,
    Output,
    Ping,
    Pong,
    Ready,
    Scheduled,
    Stepped,
    Submit,
    ToRank,
)
from dist_engine.replica.link import Link

STEP_SECONDS = 0.02
CACHE_TOKENS = 1 << 20


@dataclass(slots=True)
class Running:
    token: int
    num_left: int


class StandIn:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._running: dict[int, Running] = {}

    def serve(self) -> None:
        while True:
            step_end = time.monotonic() + STEP_SECONDS
            while self._link.has_message(timeout=0):
                self._handle(self._link.receive())
            if self._running:
                self._step()
            time.sleep(max(step_end - time.monotonic(), 0))

    def _handle(self, message: ToRank) -> None:
        match message:
            case Ping():
                self._link.send(Pong(Load(running=len(self._running))))
            case Submit(requests):
                for request in requests:
                    num_left = request.sampling.max_tokens - len(request.output)
                    self._running[request.request_id] = Running(request.prompt.token_ids()[-1], num_left)
                ids = [request.request_id for request in requests]
                self._link.send(Accepted(ids))
                self._link.send(Scheduled(ids))
            case Abort(request_ids):
                for request_id in request_ids:
                    self._running.pop(request_id, None)

    def _step(self) -> None:
        outputs = []
        for request_id, running in list(self._running.items()):
            running.num_left -= 1
            outputs.append(Output(request_id, [running.token], None if running.num_left else "length"))
            if not running.num_left:
                del self._running[request_id]
        self._link.send(Stepped(outputs, Load(running=len(self._running))))


def run_rank(sockets: RankSockets, payload: bytes) -> None:
    link = Link(sockets)
    link.send(Checked("STAND_IN", notes=[]))
    link.receive()  # the order to load the weights
    ready = Ready(
        pid=os.getpid(),
        host="localhost",
        address="127.0.0.1",
        device="cpu",
        kv_cache_tokens=CACHE_TOKENS,
        kv_cache_bytes=0,
        kv_cache_groups=[GroupCapacity(layers=1, window=None, tokens=CACHE_TOKENS)],
        max_model_len=msgpack.decode(payload, type=EngineConfig).max_model_len,
        graphs=0,
    )
    link.send(ready)
    StandIn(link).serve()


if __name__ == "__main__":
    from dist_engine.cli.main import main
    from dist_engine.coordinator import coordinator

    coordinator.RANK_ENTRY = "stand_in_replica:run_rank"
    main()
