"""The tokens a second that one server streams, and what each costs, with some numbers of API processes.

python benchmarks/api_processes.py --api-processes 1 2 --replicas 4 --streams 256 --clients 1      # two cores
python benchmarks/api_processes.py --api-processes 1 8 --replicas 32 --streams 8192 --clients 4    # sixteen

The replicas are stand-ins, which give each stream 50 tokens a second. A server that cannot keep up joins tokens into
larger events, and then falls behind. So compare the tokens in an event too. CPU time is for each token received.
"""

import argparse
import asyncio
import json
import multiprocessing
import random
import resource
import sys
import time
from multiprocessing.sharedctypes import RawArray
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit
from urllib.request import urlopen

import uvloop
from front import cpu_seconds
from serving import serving

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORD = " apple"  # one token, which ends the prompt and so makes up the reply
# Indices into a client's counters.
TOKENS = 0
EVENTS = 1


class StreamReader(asyncio.Protocol):
    """Streams one completion after another. It counts and does not parse, to take little from the server's cores."""

    def __init__(self, counters: Any) -> None:
        self._counters = counters
        self._tail = b""

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        self._request(max_tokens=random.randint(1, 400))  # so that the streams do not end together

    def _request(self, max_tokens: int) -> None:
        prompt = f"{random.getrandbits(32)}{WORD * 90}"
        body = json.dumps({"prompt": prompt, "max_tokens": max_tokens, "stream": True}).encode()
        head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(body)
        self._transport.write(head + body)

    def data_received(self, data: bytes) -> None:
        self._counters[TOKENS] += data.count(WORD.encode())
        self._counters[EVENTS] += data.count(b"data: {")
        self._tail = (self._tail + data)[-7:]
        if self._tail == b"\r\n0\r\n\r\n":  # HTTP's last chunk
            self._request(max_tokens=400)


def run_client(port: int, num_streams: int, counters: Any) -> None:
    async def stream() -> None:
        for _ in range(num_streams):
            await asyncio.get_running_loop().create_connection(lambda: StreamReader(counters), "127.0.0.1", port)
        await asyncio.Event().wait()

    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    uvloop.run(stream())


class Totals(NamedTuple):
    seconds: float
    tokens: int
    events: int
    front_cpu_seconds: float
    api_cpu_seconds: float  # over all API processes


def read_totals(counters: list[Any], front_pid: int, api_pids: list[int]) -> Totals:
    return Totals(
        seconds=time.monotonic(),
        tokens=sum(counter[TOKENS] for counter in counters),
        events=sum(counter[EVENTS] for counter in counters),
        front_cpu_seconds=cpu_seconds(front_pid),
        api_cpu_seconds=sum(map(cpu_seconds, api_pids)),
    )


def measure(args: argparse.Namespace, num_processes: int) -> Totals:
    """What the totals gain while the streams run."""
    command = [sys.executable, str(Path(__file__).with_name("stand_in_replica.py")), "serve", args.model]
    command += ["--device", "cpu", "--load-format", "dummy", "--disable-uvicorn-access-log", "--disable-log-stats"]
    command += ["-dp", str(args.replicas), "-asc", str(num_processes), "--max-queued-requests", str(2 * args.streams)]
    counters = [RawArray("q", 2) for _ in range(args.clients)]
    with serving([*command, "--shutdown-timeout", "0"]) as (url, pid):
        with urlopen(f"{url}/status") as response:
            api_pids = [process["pid"] for process in json.load(response)["api_processes"] if process["pid"] != pid]
        clients = [
            multiprocessing.Process(target=run_client, args=(urlsplit(url).port, args.streams // args.clients, counter))
            for counter in counters
        ]
        for client in clients:
            client.start()
        try:
            time.sleep(args.warm_up)
            before = read_totals(counters, pid, api_pids)
            time.sleep(args.seconds)
            after = read_totals(counters, pid, api_pids)
        finally:
            for client in clients:
                client.kill()
    return Totals(*(new - old for new, old in zip(after, before, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=MODEL, help="Only its config and tokenizer are read.")
    parser.add_argument("--api-processes", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--replicas", type=int, default=4)
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--clients", type=int, default=1, help="Processes that read the streams.")
    parser.add_argument("--warm-up", type=float, default=15, help="Seconds, in which the helper processes start too.")
    parser.add_argument("--seconds", type=float, default=15)
    args = parser.parse_args()
    results = {count: measure(args, count) for count in args.api_processes}
    print("| API processes | Tokens/s | Tokens in an event | Front process, us | API processes, us |")
    print("| --- | --- | --- | --- | --- |")
    for count, totals in results.items():
        speed = totals.tokens / totals.seconds
        front = totals.front_cpu_seconds / totals.tokens * 1e6
        api = totals.api_cpu_seconds / totals.tokens * 1e6
        print(f"| {count} | {speed:,.0f} | {totals.tokens / totals.events:.2f} | {front:.1f} | {api:.1f} |")


if __name__ == "__main__":
    main()
