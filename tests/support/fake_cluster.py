"""The real coordinator on a fake clock and a fake executor, so that minutes of failover take milliseconds.

One thread runs everything. Time passes only while the coordinator waits, and messages take a seeded random time.
"""

import random
from collections import defaultdict, deque
from functools import partial

from msgspec import msgpack

from benchmarks.fake_clock import FakeClock
from dist_engine.coordinator.coordinator import Coordinator
from dist_engine.coordinator.requests import TrackedRequest
from dist_engine.executors.base import Executor, Exited
from dist_engine.protocol import (
    Abort,
    Accepted,
    Call,
    Checked,
    Done,
    Failed,
    Load,
    LoadWeights,
    NewRequest,
    Output,
    Ping,
    Pong,
    Prompt,
    Ready,
    Sampling,
    Scheduled,
    Stepped,
    Submit,
    ToRank,
)
from tests.support.processes import all_ready

START_SECONDS = 1.0  # for the checks, and again for the weights
STEP_SECONDS = 0.05
MAX_LATENCY = 0.02
MAX_RUNNING = 4
STALL_SECONDS = 4
# A prompt that starts with one of these tokens does that to the leader that steps on it.
KILLS, RAISES, HANGS = 1001, 1002, 1003


def next_token(tokens):
    """The fake model. Every earlier token matters, so a lost or repeated one shows."""
    return hash(tuple(tokens)) % 1000


def undisturbed(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


class FakeRouterSocket:
    """Each connection keeps its messages in order, and no order holds between connections."""

    def __init__(self, clock, seed, receivers):
        self._clock = clock
        self._rng = random.Random(seed)
        self._receivers = receivers
        self._last_arrival = defaultdict(float)
        self._messages = []
        self._events = []

    def carry(self, connection, arrive):
        time = max(self._clock.now + self._rng.uniform(0, MAX_LATENCY), self._last_arrival[connection])
        self._last_arrival[connection] = time
        self._clock.call_at(time, arrive)

    def send(self, rank, attempt, data):
        if receiver := self._receivers.get((rank, attempt)):
            self.carry(("to", rank, attempt), partial(receiver.receive, msgpack.decode(data, type=ToRank)))

    def send_to_all(self, attempts, data):
        for rank, attempt in attempts.items():
            self.send(rank, attempt, data)

    def send_from(self, rank, attempt, message):
        data = msgpack.encode(message)
        self.carry(("from", rank, attempt), lambda: self._messages.append((rank, attempt, data)))

    def post(self, event):
        self._events.append(event)

    def wait(self, timeout):
        self._clock.advance(max(timeout, 0) + 0.001, until=lambda: self._messages or self._events)

    def messages(self):
        messages, self._messages = self._messages, []
        return messages

    def events(self):
        events, self._events = self._events, []
        return events


class FakeRank:
    """One start of one rank. Like a real one, it reads its messages only between steps."""

    def __init__(self, executor, rank, attempt):
        self.rank = rank
        self.attempt = attempt
        self.state = "starting"  # then "serving", and at last "stuck", "frozen" or "ended"
        self.requests = {}
        self._executor = executor
        self._is_leader = rank % executor.config.settings.replica_size == 0
        self._inbox = deque()
        self._scheduled = set()
        self._in_step = False
        self._later(START_SECONDS, self._check)

    @property
    def is_responsive(self):
        return self.state in ("starting", "serving")

    def exit(self, how="was killed", crashed=False):
        if self.state != "ended":
            self.state = "ended"
            socket = self._executor.router_socket
            socket.carry(
                ("exit", self.rank), partial(socket.post, Exited(self.rank, self.attempt, how, crashed=crashed))
            )

    def freeze(self):
        if self.state != "ended":
            self.state = "frozen"

    def fail(self, message="an illegal memory access"):
        """Report an error, and wait to be ended."""
        if self.is_responsive:
            self._send(Failed(message, refusal=False))
            self.state = "stuck"

    def receive(self, message):
        self._inbox.append(message)
        if self.is_responsive and not self._in_step:
            self._turn()

    def _send(self, message):
        self._executor.router_socket.send_from(self.rank, self.attempt, message)

    def _later(self, seconds, function):
        self._executor.clock.call_later(seconds, lambda: self.is_responsive and function())

    def _check(self):
        if self.rank in self._executor.cannot_start:
            self.fail("the library has gone")
        else:
            self._send(Checked("FAKE", []))

    def _become_ready(self):
        self.state = "serving"
        self._send(
            Ready(
                pid=0,
                host="fake",
                address="127.0.0.1",
                device="cpu",
                kv_cache_tokens=4096,
                kv_cache_bytes=0,
                kv_cache_groups=[],
                max_model_len=self._executor.config.max_model_len,
                graphs=0,
            )
        )

    def _load(self):
        running = min(len(self.requests), MAX_RUNNING)
        return Load(running=running, waiting=len(self.requests) - running)

    def _turn(self):
        while self._inbox:
            self._handle(self._inbox.popleft())
        if self.requests:
            self._begin_step()

    def _handle(self, message):
        match message:
            case LoadWeights():
                self._later(START_SECONDS, self._become_ready)
            case Ping():
                assert self.state == "serving", "a rank that is starting cannot answer a ping"
                self._send(Pong(self._load() if self._is_leader else None))
            case Submit(requests):
                assert self.state == "serving" and self._is_leader
                self.requests |= {request.request_id: request for request in requests}
                self._send(Accepted([request.request_id for request in requests]))
            case Call(call_id):
                self._send(Done(call_id))
            case Abort(request_ids):
                for request_id in request_ids:
                    self.requests.pop(request_id, None)

    def _begin_step(self):
        self._in_step = True
        batch = list(self.requests.values())[:MAX_RUNNING]
        admitted = [request.request_id for request in batch if request.request_id not in self._scheduled]
        if admitted:
            self._scheduled.update(admitted)
            self._send(Scheduled(admitted))
        self._later(STEP_SECONDS, partial(self._finish_step, batch))

    def _finish_step(self, batch):
        first_tokens = {request.prompt.token_ids()[0] for request in batch}
        peers = self._executor.group_of(self.rank)
        if KILLS in first_tokens:
            self.exit("was killed by signal 11", crashed=True)
        elif RAISES in first_tokens or self._executor.cannot_step:
            self.fail()
        elif any(peer.state == "ended" for peer in peers):
            self.fail("a peer has closed its connection")
        elif HANGS in first_tokens or not all(peer.is_responsive for peer in peers):
            self.state = "stuck"
        else:
            outputs = [self._generate(request) for request in batch]
            self._send(Stepped(outputs, self._load()))
            self._in_step = False
            self._turn()

    def _generate(self, request):
        token = next_token([*request.prompt.token_ids(), *request.output])
        request.output.append(token)
        if len(request.output) < request.sampling.max_tokens:
            return Output(request.request_id, [token])
        del self.requests[request.request_id]
        return Output(request.request_id, [token], "length")


class FakeExecutor(Executor):
    def __init__(self, config, clock, seed):
        self.config = config
        self.clock = clock
        self.ranks = {}  # the latest start of each
        self.cannot_start = set()  # ranks
        self.cannot_step = False
        self.deaths = []  # for each time that ranks were stopped: the prompts that they held
        self._starts = {}
        self.router_socket = FakeRouterSocket(clock, seed, self._starts)

    def group_of(self, rank):
        """The ranks that a step of this one waits for."""
        size = self.config.ep_replicas * self.config.settings.replica_size
        return [other for other in self.ranks.values() if other.rank // size == rank // size]

    def start(self, ranks, attempt, program):
        for rank in ranks:
            assert (rank, attempt) not in self._starts, "an earlier process's messages would pass for the new one's"
            assert rank not in self.ranks or self.ranks[rank].state == "ended", "two processes would share a GPU"
            self.ranks[rank] = self._starts[rank, attempt] = FakeRank(self, rank, attempt)

    def stop(self, ranks):
        requests = [request for rank in ranks for request in self.ranks[rank].requests.values()]
        self.deaths.append([request.prompt.token_ids().tolist() for request in requests])
        for rank in ranks:
            self.ranks[rank].exit()

    def have_ended(self, ranks):
        return all(self.ranks[rank].state == "ended" for rank in ranks)

    def frozen_ranks(self):
        return [rank for rank, process in self.ranks.items() if process.state == "frozen"]

    def close(self):
        pass


class Reply:
    """What a client has received."""

    def __init__(self, request_id, prompt, max_tokens):
        self.request_id = request_id
        self.prompt = prompt
        self.wanted = undisturbed(prompt, max_tokens)
        self.tokens = []
        self.finish_reason = None
        self.error = None

    @property
    def is_complete(self):
        return self.finish_reason == "length" and self.tokens == self.wanted


class _CoordinatorWithoutThread(Coordinator):
    def _start_thread(self):
        pass


class FakeCluster:
    """An engine that has started. An error that ends it is raised from `run` or `run_until`."""

    def __init__(self, config, seed=0):
        self.clock = FakeClock()
        self.executor = FakeExecutor(config, self.clock, seed)
        self.ranks = self.executor.ranks
        self.replies = []
        self.resizes = []
        self._coordinator = _CoordinatorWithoutThread(config, self.executor, self._deliver, None, self.clock)
        self._coordinator.check()
        self._coordinator.load()
        self._coordinator.await_ready(on_progress=lambda: None)

    def submit(self, prompt, max_tokens=20, replica=None, priority=0):
        reply = Reply(len(self.replies), prompt, max_tokens)
        self.replies.append(reply)
        request = NewRequest(reply.request_id, Prompt.of(prompt), Sampling(max_tokens=max_tokens))
        request.prompt.priority = priority
        self._coordinator.submit([TrackedRequest(request, replica, arrival_time=self.clock.now)])
        return reply

    def abort(self, reply):
        """As a client that hangs up: whatever is on its way is still delivered."""

        def mark_aborted():
            reply.finish_reason = reply.finish_reason or "abort"

        self._coordinator.end([reply.request_id], "abort")
        self.executor.router_socket.post(mark_aborted)

    def reset_prefix_cache(self):
        return self._coordinator.reset_prefix_cache()

    def resize(self, size, drain_timeout=120):
        """Returns a future."""
        done = self._coordinator.resize(size, drain_timeout)
        self.resizes.append((size, done))
        return done

    @property
    def size(self):
        return self._coordinator.resizer.size

    @property
    def live_ranks(self):
        return sorted(rank for rank, process in self.ranks.items() if process.state != "ended")

    def _deliver(self, outputs):
        for output in outputs:
            reply = self.replies[output.request_id]
            assert reply.finish_reason is None, "an output came after the request's end"
            reply.tokens += output.tokens
            reply.finish_reason = output.finish_reason
            reply.error = output.error

    def status(self):
        return {"replicas": self._coordinator.status()}

    def replica(self, index):
        return self._coordinator.status()[index]

    def run(self, seconds):
        deadline = self.clock.now + seconds
        self.clock.call_at(deadline, lambda: self.executor.router_socket.post(lambda: None))
        self.run_until(lambda: self.clock.now >= deadline, seconds + 1)

    def run_until(self, condition, seconds=600):
        """Returns how long that took."""
        started = self.clock.now
        while not condition():
            assert self.clock.now < started + seconds, f"not within {seconds} s: {self.status()}"
            self._coordinator.serve_once()
        return self.clock.now - started

    def finish_requests(self):
        return self.run_until(lambda: all(reply.finish_reason for reply in self.replies))

    def recover(self):
        """Run until the coordinator has noticed every fault, and has all replicas ready again."""

        def has_recovered():
            ranks = range(self.size * self.executor.config.settings.replica_size)
            return all(self.ranks[rank].state == "serving" for rank in ranks) and all_ready(self.status())

        self.run_until(has_recovered)
