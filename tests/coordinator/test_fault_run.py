"""Overlapping faults of every kind under streaming load. The long run is FAULTS=200."""

import http.client
import itertools
import json
import math
import os
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import psutil
import pytest

from tests.support.api_processes import client_ports, ready_api_pids, send
from tests.support.checkpoints import OVERFLOWING, overflowing
from tests.support.faults import FAULTY, KILLS
from tests.support.processes import all_ready, pids_of, wait_until
from tests.support.servers import Server

pytestmark = pytest.mark.slow
FAULTS = int(os.environ.get("FAULTS", 11))  # 11 is one of each kind
# Each has a family, its flags, and the sizes that it is resized among.
LAYOUTS = {"expert groups": ("qwen3_moe", ("-dp", 4, "--expert-parallel-size", 2), range(2, 7, 2))}
if os.environ.get("FULL_SWEEP"):
    LAYOUTS["replicas"] = ("llama", ("-dp", 3), range(1, 5))
CLIENTS, TOKENS, PATIENCE = 6, 100, 300


class Cut(Exception):
    """A reply ended with its API process."""


class Clients:
    """Stream seeded replies again and again. One more client always hangs up early."""

    def __init__(self, server, prompts, pool, doomed_ports):
        self._doomed_ports = doomed_ports
        self.cuts = 0
        self._server, self._prompts, self._done = server, prompts, threading.Event()
        self._wanted = list(pool.map(self._reply, range(len(prompts))))
        assert {len(reply) for reply in self._wanted} == {TOKENS}
        self.replies, self.hang_ups = [0] * CLIENTS, 0
        self._running = [pool.submit(self._patient, n) for n in range(CLIENTS)] + [pool.submit(self._impatient)]

    @contextmanager
    def _open(self, n):
        """Raises `Cut` if the connection breaks, which only one of a killed API process may."""
        body = {"prompt": self._prompts[n], "max_tokens": TOKENS, "seed": n, "frequency_penalty": 0.2, "stream": True}
        body |= {"ignore_eos": True, "return_token_ids": True, "logprobs": 0, "logit_bias": {OVERFLOWING: -100}}
        with closing(http.client.HTTPConnection("127.0.0.1", self._server.port, timeout=120)) as connection:
            connection.connect()
            port = connection.sock.getsockname()[1]
            try:
                send(connection, "/v1/completions", body)
                yield connection
            except (ConnectionError, http.client.IncompleteRead):
                assert port in self._doomed_ports, "a connection broke that no killed API process had"
                self.cuts += 1
                raise Cut from None
            finally:
                self._doomed_ports.discard(port)

    def _reply(self, n):
        with self._open(n) as connection:
            text = connection.getresponse().read().decode()
        assert '"error"' not in text, text[-500:]
        events = [json.loads(line[5:]) for line in text.splitlines() if line.startswith("data: {")]
        choices = [choice for event in events for choice in event["choices"] if choice["token_ids"]]
        return [
            pair for each in choices for pair in zip(each["token_ids"], each["logprobs"]["token_logprobs"], strict=True)
        ]

    def _patient(self, client):
        while not self._done.is_set():
            n = (client + self.replies[client]) % len(self._prompts)
            with suppress(Cut):
                assert self._reply(n) == self._wanted[n]
                self.replies[client] += 1

    def _impatient(self):
        rng = random.Random(1)
        while not self._done.is_set():
            with suppress(Cut), self._open(rng.randrange(len(self._prompts))):
                time.sleep(rng.uniform(0, 0.5))
            self.hang_ups += 1

    def await_reply(self):
        before = sum(self.replies)
        wait_until(lambda: sum(self.replies) > before or any(each.done() for each in self._running), PATIENCE)
        for each in self._running:
            if each.done():
                each.result()  # raises what ended it

    def close(self):
        self._done.set()
        for each in self._running:
            each.result()


class Faults:
    def __init__(self, server, sizes, pool):
        self._server, self._rng, self._signalled = server, random.Random(0), set()
        self._sizes, self._pool, self._resizing = sizes, pool, None
        self.counts, self.resizes = Counter(), Counter()
        self.doomed_ports = set()  # the clients' ends of the connections that killed API processes had

    def schedule(self):
        """One of each kind, and then kinds at random."""
        weights = {self.kill_api_process: 2, self.overflowing_request: 2, self.freeze: 3, self.kill: 3, self.grow: 2}
        weights |= {self.two_at_once: 2, self.kill_during_restart: 2, self.shrink: 2, self.killing_request: 1}
        at_random = (self._rng.choices(list(weights), list(weights.values()))[0] for _ in itertools.count())
        for fault in itertools.chain(weights, at_random):
            time.sleep(self._rng.uniform(0, 0.5))
            yield fault

    def groups(self):
        """The replicas of each group that fails together."""
        replicas = self._server.status()["replicas"]
        return [list(group) for _, group in itertools.groupby(replicas, key=lambda replica: replica["group"])]

    def is_healthy(self, group):
        """Whether it is ready, and has had no signal."""
        pids = pids_of({"replicas": group})
        return all_ready({"replicas": group}) and len(pids) == len(group) and self._signalled.isdisjoint(pids)

    def _victims(self, count):
        """The rank and pid of one replica in each of so many healthy groups, or in all. Busy ones go first."""

        def find():
            groups = self.groups()
            healthy = [self._rng.choice(group) for group in groups if self.is_healthy(group)]
            healthy.sort(key=lambda replica: (not replica["running"], self._rng.random()))
            return len(healthy) >= min(count, len(groups)) and healthy[:count]

        return [(replica["rank"], replica["workers"][0]["pid"]) for replica in wait_until(find, PATIENCE, 0.2)]

    def _send(self, pid, number, kind):
        self._signalled.add(pid)
        self.counts[kind] += 1
        with suppress(ProcessLookupError):
            os.kill(pid, number)

    def kill(self):
        ((_, pid),) = self._victims(1)
        self._send(pid, signal.SIGKILL, "kill")

    def freeze(self):
        ((_, pid),) = self._victims(1)
        self._send(pid, signal.SIGSTOP, "freeze")

    def two_at_once(self):
        for _, pid in self._victims(2):
            self._send(pid, self._rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGSTOP]), "one of two at once")

    def kill_during_restart(self):
        def successor():
            found = self._server.rank_pids().get(rank)
            return found if found != pid else None

        ((rank, pid),) = self._victims(1)
        self._send(pid, signal.SIGKILL, "kill")
        wait_until(lambda: successor() or rank >= self._server.status()["layout"]["dp"])  # a resize can remove it
        time.sleep(self._rng.uniform(0, 1.5))
        if starting := successor():
            self._send(starting, signal.SIGKILL, "kill during a restart")

    def kill_api_process(self):
        """It is stopped first, so that its connections are known."""

        def find_busy():
            processes = self._server.status()["api_processes"]
            return [process["pid"] for process in processes if process["requests"] > 1]

        self.await_resize()  # whose answer could be lost too
        pid = self._rng.choice(wait_until(find_busy, PATIENCE))
        os.kill(pid, signal.SIGSTOP)
        wait_until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
        self.doomed_ports |= client_ports(pid)
        self._send(pid, signal.SIGKILL, "kill of an API process")
        wait_until(lambda: pid not in ready_api_pids(self._server))

    def grow(self):
        self._resize(self._sizes.step, "grow")

    def shrink(self):
        self._resize(-self._sizes.step, "shrink")

    def _resize(self, change, kind):
        """Begin a resize, which the next faults then overlap with."""
        self.await_resize()
        before = self._server.status()["layout"]["dp"]
        if before + change in self._sizes:
            answer = self._pool.submit(self._server.scale, before + change, drain_timeout=self._rng.choice([0, 60]))
            self._resizing = (before, before + change, answer)
            self.counts[kind] += 1

    def await_resize(self):
        """A fault may fail a resize, but then the size must be as it was."""
        if self._resizing:
            before, wanted, answer = self._resizing
            self._resizing = None
            code, body = answer.result()
            assert code in (200, 503), body
            assert len(self._server.status()["replicas"]) == (wanted if code == 200 else before)
            self.resizes["succeeded" if code == 200 else "failed"] += 1

    def overflowing_request(self):
        self._expect_error({"prompt": [1, 2, OVERFLOWING, *range(40)]}, "not finite")
        self.counts["overflowing request"] += 1

    def killing_request(self):
        # With logprobs for its prompt it takes nothing from the prefix cache.
        self._expect_error({"prompt": [7] * KILLS, "prompt_logprobs": 0}, "died 3 times")
        self.counts["killing request"] += 1

    def _expect_error(self, request, cause):
        status, body = self._server.call("/v1/completions", request)
        assert status >= 400 and cause in body["error"]["message"], body


@pytest.mark.timeout(600 + 30 * FAULTS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_only_the_guilty_requests_fail_and_every_other_reply_is_unchanged(tiny, tmp_path, layout):
    family, flags, sizes = LAYOUTS[layout]
    model = overflowing(tiny(family), tmp_path, value=math.inf)
    prompts = [[token % OVERFLOWING for token in prompt] for prompt in tiny().prompts(*range(5, 65, 5))]
    flags += (
        "--enable-elastic-ep",
        "--stall-timeout",
        4,
        "--attention-backend",
        FAULTY,
        "--disable-uvicorn-access-log",
    )
    flags += ("--api-server-count", 2)
    flags += ("--dtype", "bfloat16", "--deterministic")  # so that no near-tie and no last bit needs an allowance
    with Server(model, *flags, env={"FAULT_DIR": str(tmp_path)}) as server, ThreadPoolExecutor(CLIENTS + 2) as pool:
        faults = Faults(server, sizes, pool)
        with closing(Clients(server, prompts, pool, faults.doomed_ports)) as clients:
            for fault in faults.schedule():
                fault()
                clients.await_reply()  # but not for the replicas to be back
                if faults.counts.total() >= FAULTS:
                    break
            faults.await_resize()
            wait_until(lambda: all(map(faults.is_healthy, faults.groups())), PATIENCE, 0.2)
            wait_until(lambda: len(ready_api_pids(server)) == 2, PATIENCE)
            assert server.scale(sizes[0], drain_timeout=0)[0] == 200
            assert len(server.rank_pids()) == sizes[0]
        restarts = server.metric("dist_engine:replica_restarts_total")
        failovers = server.metric("dist_engine:request_failovers_total")
        print(f"{faults.counts.total()} faults: {dict(faults.counts)}. {restarts:g} restarts, {failovers:g} failovers.")
        print(
            f"{sum(clients.replies)} unchanged replies, {clients.hang_ups} hang-ups. Resizes: {dict(faults.resizes)}."
        )
        print(f"{clients.cuts} replies were cut with their API process.")
        api_restarts = server.metric("dist_engine:api_process_restarts_total")
        assert api_restarts == faults.counts["kill of an API process"] > 0
        assert failovers and faults.resizes["succeeded"] and "is stopped" in server.log
        guilty = faults.counts["overflowing request"] + faults.counts["killing request"]
        assert server.metric("vllm:request_success_total", finished_reason="error") == guilty
