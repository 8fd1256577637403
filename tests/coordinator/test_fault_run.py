"""Overlapping faults of every kind under streaming load. The long run is FAULTS=200."""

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
from contextlib import closing, suppress

import psutil
import pytest

from tests.support.checkpoints import OVERFLOWING, overflowing
from tests.support.faults import FAULTY, KILLS
from tests.support.processes import wait_until
from tests.support.servers import Server

pytestmark = pytest.mark.slow
FAULTS = int(os.environ.get("FAULTS", 8))  # 8 is one of each kind
CLIENTS, TOKENS, PATIENCE = 6, 100, 300


class Clients:
    """Stream seeded replies again and again. One more client always hangs up early."""

    def __init__(self, server, prompts, pool):
        self._server, self._prompts, self._done = server, prompts, threading.Event()
        self._wanted = list(pool.map(self._reply, range(len(prompts))))
        assert {len(reply) for reply in self._wanted} == {TOKENS}
        self.replies, self.hang_ups = [0] * CLIENTS, 0
        self._running = [pool.submit(self._patient, n) for n in range(CLIENTS)] + [pool.submit(self._impatient)]

    def _open(self, n):
        body = {"prompt": self._prompts[n], "max_tokens": TOKENS, "seed": n, "frequency_penalty": 0.2, "stream": True}
        body |= {"ignore_eos": True, "return_token_ids": True, "logprobs": 0, "logit_bias": {OVERFLOWING: -100}}
        return closing(self._server.open("/v1/completions", body))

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
            assert self._reply(n) == self._wanted[n]
            self.replies[client] += 1

    def _impatient(self):
        rng = random.Random(1)
        while not self._done.is_set():
            with self._open(rng.randrange(len(self._prompts))):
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
    def __init__(self, server):
        self._server, self._rng, self._signalled = server, random.Random(0), set()
        self.counts = Counter()

    def schedule(self):
        """One of each kind, and then kinds at random."""
        weights = {self.overflowing_request: 2, self.freeze: 3, self.kill: 3}
        weights |= {self.two_at_once: 2, self.kill_during_restart: 2, self.killing_request: 1}
        at_random = (self._rng.choices(list(weights), list(weights.values()))[0] for _ in itertools.count())
        for fault in itertools.chain(weights, at_random):
            time.sleep(self._rng.uniform(0, 0.5))
            yield fault

    def serving(self):
        """The rank and pid of each replica that is ready and has had no signal, busy ones first."""
        replicas = [each for each in self._server.status()["replicas"] if each["state"] == "ready" and each["workers"]]
        replicas.sort(key=lambda each: (not each["running"], self._rng.random()))
        found = [(each["rank"], each["workers"][0]["pid"]) for each in replicas]
        return [(rank, pid) for rank, pid in found if pid not in self._signalled]

    def _victims(self, count):
        return wait_until(lambda: len(found := self.serving()) >= count and found[:count], PATIENCE, 0.2)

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
        def successors():
            with suppress(psutil.Error):
                children = psutil.Process(self._server.process.pid).children()
                return [each.pid for each in children if each.pid != pid and f"rank={rank}" in each.cmdline()]

        ((rank, pid),) = self._victims(1)
        self._send(pid, signal.SIGKILL, "kill")
        (starting,) = wait_until(successors)
        time.sleep(self._rng.uniform(0, 1.5))
        self._send(starting, signal.SIGKILL, "kill during a restart")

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
def test_only_the_guilty_requests_fail_and_every_other_reply_is_unchanged(tiny, tmp_path):
    model = overflowing(tiny(), tmp_path, value=math.inf)
    prompts = [[token % OVERFLOWING for token in prompt] for prompt in tiny().prompts(*range(5, 65, 5))]
    flags = ("-dp", 3, "--stall-timeout", 4, "--attention-backend", FAULTY, "--disable-uvicorn-access-log")
    flags += ("--dtype", "bfloat16", "--deterministic")  # so that no near-tie and no last bit needs an allowance
    with Server(model, *flags, env={"FAULT_DIR": str(tmp_path)}) as server, ThreadPoolExecutor(CLIENTS + 1) as pool:
        faults = Faults(server)
        with closing(Clients(server, prompts, pool)) as clients:
            for fault in faults.schedule():
                fault()
                clients.await_reply()  # but not for the replicas to be back
                if faults.counts.total() >= FAULTS:
                    break
            wait_until(lambda: len(faults.serving()) == 3, PATIENCE, 0.2)
        restarts = server.metric("dist_engine:replica_restarts_total")
        failovers = server.metric("dist_engine:request_failovers_total")
        print(f"{faults.counts.total()} faults: {dict(faults.counts)}. {restarts:g} restarts, {failovers:g} failovers.")
        print(f"{sum(clients.replies)} unchanged replies, {clients.hang_ups} hang-ups.")
        assert failovers and "is stopped" in server.log
        guilty = faults.counts["overflowing request"] + faults.counts["killing request"]
        assert server.metric("vllm:request_success_total", finished_reason="error") == guilty
