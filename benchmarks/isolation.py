"""Runs costly clients beside ordinary ones, and reports how long the ordinary ones wait.

python -m benchmarks.isolation [--vocabulary tiny|smollm] [part of a case's name ...]

The server is a real one, on the CPU, with a model so small that it outruns the front process. It runs once with
512 token ids, and once with SmolLM2's tokenizer. The columns are the longest waits, in seconds:

    stream   between two chunks of a steady stream
    /health  for /health
    plain    for a completion of one token
    agent    for the count of an agent's long request. It shares helper processes, so it has no limit.

Exits with 1 if a wait or the memory passes its limit, an ordinary request fails, a replica restarts, or a process
outlives the server.
"""

import argparse
import http.client
import json
import signal
import socket
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil

from benchmarks.isolation_cases import (
    COMPLETE,
    TINY_VOCABULARY,
    Case,
    agents_request,
    several_clients,
    single_requests,
    with_images,
)
from tests.support.checkpoints import SMOLLM, save_tiny
from tests.support.images import save_vision
from tests.support.processes import COMMAND, is_running, wait_until
from tests.support.servers import Server

MAX_PLAIN_SECONDS = 0.5
GIB = 1 << 30
PROCESS_MEMORY_CAP = 4 * GIB  # of each process's heap, which the kernel enforces
TOTAL_MEMORY_CAP = 8 * GIB  # of all their resident memory, past which the server is killed
CONTEXT = 32768
VOCABULARIES = {"tiny": (TINY_VOCABULARY, ()), "smollm": (49152, ("--tokenizer", SMOLLM))}
HUNG_UP = "hung up"


class ProcessWatch:
    """Remembers every process of a server, and their highest total memory."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self.pids = {server.process.pid}
        self.peak_bytes = 0

    def sample(self) -> None:
        """Note the processes and their memory now. Past the cap, kill the server and exit."""
        pids = [self._server.process.pid, *self._server.descendants()]
        self.pids.update(pids)
        total = 0
        for pid in pids:
            with suppress(psutil.NoSuchProcess):
                total += psutil.Process(pid).memory_info().rss
        self.peak_bytes = max(self.peak_bytes, total)
        if total > TOTAL_MEMORY_CAP:
            self._server.process.kill()
            raise SystemExit(f"The server's processes hold {total / GIB:.1f} GiB.")

    def survivors(self) -> list[int]:
        """The processes that still run, after up to 10 seconds for them to end."""
        with suppress(AssertionError):
            wait_until(lambda: not any(map(is_running, self.pids)), 10)
        return [pid for pid in self.pids if is_running(pid)]


def longest_call(call: Callable[[], None], pause: float, stop: threading.Event) -> float:
    """Repeat a call, with a pause after each, until `stop` is set. Returns the seconds that the longest took."""
    longest = 0.0
    while True:
        started = time.monotonic()
        call()
        longest = max(longest, time.monotonic() - started)
        if stop.wait(pause):
            return longest


def send(server: Server, path: str, data: bytes, case: Case) -> int | str:
    """Send one costly request. Returns its status, or `HUNG_UP` if the client left before it had one."""
    status: int | str = HUNG_UP
    deadline = time.monotonic() + case.timeout
    with closing(server.open(path, data)) as connection, suppress(TimeoutError):
        connection.sock.settimeout(case.timeout)
        with connection.getresponse() as response:
            status = response.status
            if not case.reads:
                time.sleep(case.timeout)
            while time.monotonic() < deadline and response.read1(1 << 20):
                pass
    return status


def send_half(server: Server, size: int, case: Case) -> int | str:
    """Send a body that never ends. Returns the status, or `HUNG_UP`."""
    with server.open_half_sent(size) as client, suppress(TimeoutError):
        client.settimeout(case.timeout)
        status_line = client.recv(100)
        return int(status_line.split()[1])
    return HUNG_UP


def signal_helpers(server: Server, number: signal.Signals) -> None:
    """Send a signal to each of this server's helper processes."""
    for pid in server.descendants():
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            if "dist_engine.process_pool" in process.cmdline():
                process.send_signal(number)


def run_clients(server: Server, case: Case, encoded: list[tuple[str, bytes]]) -> Counter[int | str]:
    """Run a case's clients at once, and count their statuses. `encoded` holds each request's route and JSON."""
    with ThreadPoolExecutor(len(encoded) + len(case.half_sent) + 1) as pool:
        clients = [pool.submit(send, server, path, data, case) for path, data in encoded]
        clients += [pool.submit(send_half, server, size, case) for size in case.half_sent]
        if case.helper_signal:
            time.sleep(1)
            signal_helpers(server, case.helper_signal)
    return Counter(client.result() for client in clients)


def is_idle(server: Server) -> bool:
    return not any(replica["running"] or replica["waiting"] for replica in server.status()["replicas"])


@contextmanager
def steady_stream(server: Server) -> Iterator[Callable[[], None]]:
    """Yields a function that waits for the stream's next chunk. The stream starts again when it ends."""
    body = {"prompt": "a", "max_tokens": CONTEXT - 10, "ignore_eos": True, "stream": True, "temperature": 0}
    connections: list[http.client.HTTPConnection] = []

    def chunks() -> Iterator[None]:
        while True:
            connections.append(server.open(COMPLETE, body))
            with connections[-1].getresponse() as response:
                assert response.status == 200
                while chunk := response.read1(1 << 20):
                    assert b'"error"' not in chunk, chunk
                    yield

    with closing(chunks()) as stream:
        next(stream)
        yield lambda: next(stream)
    for connection in connections:
        connection.close()


def measure(server: Server, watch: ProcessWatch, case: Case) -> tuple[Counter[int | str], dict[str, float]]:
    """Run a case beside the ordinary clients. Returns its clients' statuses, and each ordinary one's longest wait."""
    encoded = [(path, json.dumps(body).encode()) for path, body in case.requests]
    agent_path, agent_body = agents_request()
    agent_data = json.dumps(agent_body).encode()
    stop = threading.Event()

    def succeed(path: str, body: dict | bytes | None = None) -> None:
        status, reply = server.call(path, body)
        assert status == 200, reply

    with steady_stream(server) as read_chunk, ThreadPoolExecutor(5) as pool:
        probes = {  # each with the pause between its calls
            "stream": (read_chunk, 0.0),
            "/health": (lambda: succeed("/health"), 0.01),
            "plain": (lambda: succeed(COMPLETE, {"prompt": "a", "max_tokens": 1}), 0.05),
            "agent": (lambda: succeed(agent_path, agent_data), 2.0),
            "memory": (watch.sample, 0.2),
        }
        waits = {name: pool.submit(longest_call, call, pause, stop) for name, (call, pause) in probes.items()}
        try:
            statuses = run_clients(server, case, encoded)
            time.sleep(1)  # an abort has costs too
        finally:
            stop.set()
    wait_until(lambda: is_idle(server))
    return statuses, {name: wait.result() for name, wait in waits.items()}


def problems_of(case: Case, statuses: Counter[int | str], waits: dict[str, float]) -> Iterator[str]:
    limits = {"stream": case.max_gap, "/health": case.max_gap}
    if not case.fills_engine:
        limits["plain"] = MAX_PLAIN_SECONDS
    for name, limit in limits.items():
        if waits[name] > limit:
            yield f"{name} waited {waits[name]:.3f} s, and the limit is {limit} s"
    if statuses[HUNG_UP] and (case.helper_signal or case.half_sent):
        yield "a client got no answer"


def run_server(folder: str, tokenizer_flags: tuple[str, ...], max_queued: int, cases: dict[str, Case]) -> list[str]:
    """Run some cases on one server. Prints a row for each, and returns the problems."""
    flags = ("--max-num-batched-tokens", 256, "--max-num-seqs", 160, "--max-queued-requests", max_queued)
    flags += ("--stall-timeout", 10, "--enable-auto-tool-choice", "--tool-call-parser", "hermes", *tokenizer_flags)
    command = ("prlimit", f"--data={PROCESS_MEMORY_CAP}", *COMMAND, "serve")
    problems = []
    with Server(folder, *flags, command=command, env={"OMP_NUM_THREADS": "1"}) as server:
        watch = ProcessWatch(server)
        server.call(*agents_request())  # waits for the helper processes to start
        for name, case in cases.items():
            watch.peak_bytes = 0
            statuses, waits = measure(server, watch, case)
            seconds = "".join(f"{waits[probe]:9.3f}" for probe in ("stream", "/health", "plain", "agent"))
            answers = ", ".join(f"{status} x{count}" for status, count in statuses.items())
            print(f"{name:50}{seconds}{watch.peak_bytes / GIB:7.1f}  {answers}", flush=True)
            problems += [f"{name}: {problem}" for problem in problems_of(case, statuses, waits)]
        if any(replica["restarts"] for replica in server.status()["replicas"]):
            problems.append("A replica restarted")
        watch.sample()
        server.process.kill()  # which gives it no chance to clean up
    return problems + [f"Process {pid} outlived the server" for pid in watch.survivors()]


def run_vocabulary(vocab_size: int, tokenizer_flags: tuple[str, ...], wanted: list[str]) -> list[str]:
    """Run the cases that are `wanted`, or all, on a model with this vocabulary. Returns the problems."""
    from transformers import AutoTokenizer

    title = f"{vocab_size} token ids"
    print(f"\n{title:50}   stream  /health    plain    agent    GiB  statuses", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        shape = {"hidden_size": 32, "num_attention_heads": 2, "max_position_embeddings": CONTEXT}
        save_tiny(Path(folder), "llama", vocab_size=vocab_size, **shape)
        tokenizer = AutoTokenizer.from_pretrained(SMOLLM if tokenizer_flags else folder)
        cases = single_requests(vocab_size, tokenizer.convert_tokens_to_ids("a")) | several_clients(vocab_size)
        by_queue: dict[int, dict[str, Case]] = {}  # each length of the queue needs a server of its own
        for name, case in cases.items():
            if not wanted or any(part in name for part in wanted):
                by_queue.setdefault(case.max_queued, {})[name] = case
        if not by_queue:
            raise SystemExit("No case has such a name. They are:\n" + "\n".join(cases))
        problems = []
        for max_queued, server_cases in by_queue.items():
            problems += run_server(folder, tokenizer_flags, max_queued, server_cases)
    return [f"{title}, {problem}" for problem in problems]


def run_images(wanted: list[str]) -> list[str]:
    """Run the cases with images that are `wanted`, or all. Returns the problems."""
    print(f"\n{'images':50}   stream  /health    plain    agent    GiB  statuses", flush=True)
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0), backlog=1024) as silent:
        save_vision(Path(folder), "qwen3_vl", vocab_size=TINY_VOCABULARY, max_position_embeddings=CONTEXT)
        cases = with_images(f"http://127.0.0.1:{silent.getsockname()[1]}/")
        cases = {name: case for name, case in cases.items() if not wanted or any(part in name for part in wanted)}
        return run_server(folder, ("--allowed-media-domains", "127.0.0.1"), Case([]).max_queued, cases)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", help="Run only the cases whose names hold one of these.")
    parser.add_argument("--vocabulary", choices=VOCABULARIES, help="Default: both.")
    parser.add_argument("--images", action="store_true", help="Run the cases with images in place of the others.")
    arguments = parser.parse_args()
    problems = run_images(arguments.cases) if arguments.images else []
    for name, (vocab_size, tokenizer_flags) in VOCABULARIES.items():
        if arguments.vocabulary in (None, name) and not arguments.images:
            problems += run_vocabulary(vocab_size, tokenizer_flags, arguments.cases)
    print()
    print("\n".join(problems) or "Every case stayed within its limits.")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
