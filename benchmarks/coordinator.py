"""The coordinator's load with up to 256 replicas, in simulation. Needs no GPU and no weights.

python -m benchmarks.coordinator

The real coordinator reads and writes real ZeroMQ messages, and everything else is a stand-in. Time is simulated: it
passes while the coordinator waits, and by the CPU time that the coordinator uses. So the stand-ins cost nothing, and a
coordinator that cannot keep up falls behind as it would.
"""

import gc
import itertools
import json
import random
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import lru_cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import zmq
from msgspec import msgpack

from benchmarks.fake_clock import FakeClock
from dist_engine import protocol
from dist_engine.config.engine import EngineConfig, resolve
from dist_engine.config.settings import Settings
from dist_engine.coordinator.coordinator import Coordinator
from dist_engine.coordinator.requests import TrackedRequest
from dist_engine.executors.base import Executor, Program
from dist_engine.executors.channels import RouterSocket
from dist_engine.replica.collector import tune_gc
from dist_engine.server.metrics import Metrics

MODEL = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 8,
    "vocab_size": 1000,
}
TP = 8
STEP_SECONDS = 0.025
PROMPT_TOKENS = 1024  # of which the first half is common to all
OUTPUT_TOKENS = 512
CACHE_TOKENS = 500_000
GATHERS = 8  # at start-up, of 64 bytes from each rank
WARM_UP_SECONDS = 1.0
CASES = [(4, 32), (64, 32), (256, 0), (256, 1), (256, 8), (256, 16), (256, 32), (256, 64)]

_decode = lru_cache(1)(msgpack.Decoder(protocol.ToRank).decode)  # all ranks get the same answer to a gather


class SimulatedSocket(RouterSocket):
    """One in-process connection carries all ranks' frames. The stand-ins run while the coordinator is in `wait`."""

    def __init__(self, clock: FakeClock, on_message: Callable[[bytes, protocol.ToRank], None]) -> None:
        super().__init__("inproc://unused")
        self._clock = clock
        self._on_message = on_message
        self._unused = self._router
        self._router = self._pair()
        self._router.bind("inproc://ranks")
        self._poller.register(self._router, zmq.POLLIN)
        self._poller.unregister(self._unused)
        self.far_end = self._pair()
        self.far_end.connect("inproc://ranks")
        self.busy_seconds = 0.0
        self._resumed = time.thread_time()

    def _pair(self) -> zmq.Socket:
        pair = self._context.socket(zmq.PAIR)
        pair.hwm = 0
        return pair

    def wait(self, timeout: float) -> None:
        used = time.thread_time() - self._resumed
        self.busy_seconds += used
        self._clock.advance(used)
        while self.far_end.get(zmq.EVENTS) & zmq.POLLIN:
            identity, data = self.far_end.recv_multipart()
            self._on_message(identity, _decode(data))
        self._clock.advance(max(timeout - used, 0) + 0.001, until=self._has_news)
        self._resumed = time.thread_time()
        if self._has_news():
            super().wait(0)

    def _has_news(self) -> bool:
        return bool(self._router.get(zmq.EVENTS) & zmq.POLLIN) or not self._posted.empty()


class StandInRank:
    """While it has requests, it makes a token for each in every step. The token is the time, in microseconds."""

    def __init__(self, clock: FakeClock, send: Callable[[protocol.ToCoordinator], None], is_leader: bool) -> None:
        self._clock = clock
        self._send = send
        self._is_leader = is_leader
        self._gathers_left = GATHERS
        self._tokens_left: dict[int, int] = {}  # by request
        self._is_stepping = False
        self._gather()

    def _gather(self) -> None:
        message = protocol.Share(bytes(64)) if self._gathers_left else protocol.Checked("STAND_IN", [])
        self._gathers_left -= 1
        self._clock.call_later(random.uniform(0, 1), partial(self._send, message))

    def receive(self, message: protocol.ToRank) -> None:
        match message:
            case protocol.Gathered():
                self._gather()
            case protocol.LoadWeights():
                self._send(protocol.Ready(0, "host", "127.0.0.1", "cpu", CACHE_TOKENS, 0, [], 2048, 0))
            case protocol.Ping():
                self._send(protocol.Pong(self._load() if self._is_leader else None))
            case protocol.Submit(requests):
                self._admit(requests)

    def _load(self) -> protocol.Load:
        return protocol.Load(running=len(self._tokens_left))

    def _admit(self, requests: list[protocol.NewRequest]) -> None:
        self._tokens_left |= {request.request_id: request.sampling.max_tokens for request in requests}
        request_ids = [request.request_id for request in requests]
        self._send(protocol.Accepted(request_ids))
        self._send(protocol.Scheduled(request_ids))
        if not self._is_stepping:
            self._is_stepping = True
            self._clock.call_later(random.uniform(0, STEP_SECONDS), self._step)

    def _step(self) -> None:
        token = int(self._clock.now * 1e6)
        outputs = [
            protocol.Output(request_id, [token], "length" if left == 1 else None)
            for request_id, left in self._tokens_left.items()
        ]
        self._tokens_left = {request_id: left - 1 for request_id, left in self._tokens_left.items() if left > 1}
        self._send(protocol.Stepped(outputs, self._load()))
        self._is_stepping = bool(self._tokens_left)
        if self._is_stepping:
            self._clock.call_later(STEP_SECONDS, self._step)


class StandInExecutor(Executor):
    router_socket: SimulatedSocket

    def __init__(self, clock: FakeClock) -> None:
        self._clock = clock
        self._ranks: dict[bytes, StandInRank] = {}
        self.router_socket = SimulatedSocket(clock, lambda identity, message: self._ranks[identity].receive(message))

    def start(self, ranks: Sequence[int], attempt: int, program: Program) -> None:
        for rank in ranks:
            identity = b"%d.%d" % (rank, attempt)
            self._ranks[identity] = StandInRank(self._clock, partial(self._send, identity), rank % TP == 0)

    def _send(self, identity: bytes, message: protocol.ToCoordinator) -> None:
        self.router_socket.far_end.send_multipart([identity, msgpack.encode(message)])

    def stop(self, ranks: Sequence[int]) -> None:
        raise AssertionError("The coordinator has given up a replica that never failed.")

    def close(self) -> None:
        self.router_socket.close()


class SteppedCoordinator(Coordinator):
    """Its caller turns its loop."""

    def _start_thread(self) -> None:
        pass


class Result(NamedTuple):
    startup_seconds: float  # of CPU time
    tokens_per_second: float
    busy: float  # the share of one core
    delay_seconds: float  # from a step's end until the turn that delivers its tokens: the 99th percentile
    scrape_seconds: float  # of CPU time, for /metrics


class Simulation:
    """Clients that each send the next request when the last has ended."""

    def __init__(self, replicas: int) -> None:
        self._clock = FakeClock()
        self._executor = StandInExecutor(self._clock)
        self._delivered: list[tuple[float, list[protocol.Output]]] = []
        self._request_ids = itertools.count()
        self._num_tokens = 0
        self._delays: list[float] = []
        self._config = _config(replicas)
        self._coordinator = SteppedCoordinator(
            self._config, self._executor, self._on_outputs, fail=print, clock=self._clock
        )

    def measure(self, clients: int, seconds: float) -> Result:
        socket = self._executor.router_socket
        with closing(self._coordinator):
            self._coordinator.check()
            self._coordinator.load()
            self._coordinator.await_ready(on_progress=lambda: None)
            startup_seconds = socket.busy_seconds

            # They come over a while, and are at every point of their replies.
            arrival_seconds = clients * 0.001
            for _ in range(clients):
                submit = partial(self._submit, random.randint(1, OUTPUT_TOKENS))
                self._clock.call_later(random.uniform(0, arrival_seconds), submit)
            self._run(arrival_seconds + WARM_UP_SECONDS)

            self._num_tokens = 0
            self._delays.clear()
            socket.busy_seconds = 0.0
            elapsed = self._run(seconds)
        delay = float(np.percentile(self._delays or [0], 99))
        return Result(
            startup_seconds=startup_seconds,
            tokens_per_second=self._num_tokens / elapsed,
            busy=socket.busy_seconds / elapsed,
            delay_seconds=delay,
            scrape_seconds=self._time_scrape(),
        )

    def _time_scrape(self) -> float:
        replicas = self._coordinator.fleet.replicas
        engine: Any = SimpleNamespace(
            config=self._config,
            replicas=replicas,
            counted_replicas=replicas,
            waiting=self._coordinator.waiting,
            kv_cache_tokens=CACHE_TOKENS,
        )
        metrics = Metrics(engine, "model")
        started = time.thread_time()
        metrics.text()
        return time.thread_time() - started

    def _run(self, seconds: float) -> float:
        started = self._clock.now
        while self._clock.now < started + seconds:
            self._coordinator.serve_once()
        return self._clock.now - started

    def _submit(self, max_tokens: int) -> None:
        half = PROMPT_TOKENS // 2
        prompt = protocol.Prompt(bytes(4 * half) + random.randbytes(4 * half))
        request = protocol.NewRequest(next(self._request_ids), prompt, protocol.Sampling(max_tokens=max_tokens))
        self._coordinator.submit([TrackedRequest(request, arrival_time=self._clock.now)])

    def _on_outputs(self, outputs: list[protocol.Output]) -> None:
        """Leaves the clients' work for later, so that it is not counted as the coordinator's."""
        if not self._delivered:
            self._clock.call_later(0, self._read_outputs)
        self._delivered.append((self._clock.now, outputs))

    def _read_outputs(self) -> None:
        for delivered_at, outputs in self._delivered:
            self._num_tokens += len(outputs)
            self._delays.append(delivered_at - outputs[0].tokens[0] / 1e6)
            for output in outputs:
                if output.finish_reason:
                    self._submit(OUTPUT_TOKENS)
        self._delivered.clear()


def _config(replicas: int) -> EngineConfig:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(MODEL))
        return resolve(Settings(model=folder, tensor_parallel_size=TP, data_parallel_size=replicas), "cpu")


def simulate(replicas: int, requests_per_replica: int, seconds: float = 3.0) -> Result:
    random.seed(0)
    gc.collect()  # of the simulation before
    return Simulation(replicas).measure(replicas * requests_per_replica, seconds)


def main() -> None:
    tune_gc()  # as a server does
    print(f"Replicas of {TP} ranks, whose steps take {STEP_SECONDS * 1000:g} ms")
    print("replicas  requests on each  start-up, CPU s  tokens/s  busy  delay p99, ms  /metrics, CPU ms")
    for replicas, requests in CASES:
        result = simulate(replicas, requests)
        print(
            f"{replicas:8}  {requests:16}  {result.startup_seconds:15.1f}  {result.tokens_per_second:8,.0f}  "
            f"{result.busy:4.0%}  {result.delay_seconds * 1000:13.1f}  {result.scrape_seconds * 1000:16.0f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
