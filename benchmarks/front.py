"""The front process's CPU time for a streamed token and for a request, behind a model that costs almost nothing.

python benchmarks/front.py
"""

import json
import sys

import psutil
from serving import serving

from dist_engine.cli.bench_client import BenchWorkload, measure

SMALL = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1}
SMALL |= {"num_key_value_heads": 1, "head_dim": 32}
COMMAND = [sys.executable, "-m", "dist_engine", "serve", "HuggingFaceTB/SmolLM2-135M-Instruct", "--device", "cpu"]
COMMAND += ["--load-format", "dummy", "--hf-overrides", json.dumps(SMALL), "--disable-uvicorn-access-log"]

if __name__ == "__main__":
    with serving(COMMAND) as (url, pid):
        for unit, requests, tokens in (("token", 128, 400), ("request", 2000, 1)):
            before = sum(psutil.Process(pid).cpu_times()[:2])
            result = measure(BenchWorkload(url, requests, 100, tokens, max_concurrency=128), lambda: {"temperature": 0})
            seconds = sum(psutil.Process(pid).cpu_times()[:2]) - before
            print(f"{seconds / result['output_tokens'] * 1e6:.0f} us for each {unit}")
