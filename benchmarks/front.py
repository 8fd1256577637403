"""The front process's CPU time for a streamed token and for a request, behind a model that costs almost nothing.

python benchmarks/front.py
"""

import json
import sys

import psutil
from serving import serving

from dist_engine.cli.bench_client import BenchTarget
from dist_engine.cli.bench_random import RandomWorkload, measure

SMALL_MODEL = {
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 32,
}
COMMAND = [
    *(sys.executable, "-m", "dist_engine", "serve", "HuggingFaceTB/SmolLM2-135M-Instruct", "--device", "cpu"),
    *("--load-format", "dummy", "--hf-overrides", json.dumps(SMALL_MODEL), "--disable-uvicorn-access-log"),
]


def cpu_seconds(pid: int) -> float:
    times = psutil.Process(pid).cpu_times()
    return times.user + times.system


def microseconds_per_token(url: str, pid: int, num_requests: int, output_len: int) -> float:
    """Send some requests, and return the CPU time of the process `pid` for each token that they generate."""
    workload = RandomWorkload(num_prompts=num_requests, input_len=100, output_len=output_len, max_concurrency=128)
    before = cpu_seconds(pid)
    result = measure(BenchTarget(url), workload, lambda: {"temperature": 0})
    seconds = cpu_seconds(pid) - before
    return seconds / result["output_tokens"] * 1e6


def main() -> None:
    with serving(COMMAND) as (url, pid):
        per_token = microseconds_per_token(url, pid, num_requests=128, output_len=400)
        print(f"{per_token:.0f} us for each token")
        per_request = microseconds_per_token(url, pid, num_requests=2000, output_len=1)
        print(f"{per_request:.0f} us for each request")


if __name__ == "__main__":
    main()
