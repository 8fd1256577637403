"""The hit rate of agents' traces at -dp 4, with and without a store. It needs no GPU and no weights.

python benchmarks/store_hits.py TRACE
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from routing import CONFIG

COMMAND = [sys.executable, "-m", "dist_engine"]
REPLICAS = 4
BLOCK_SIZE = 16
TOKEN_BYTES = 2 * CONFIG["hidden_size"] * 4  # one layer's key and value, in float32
UNLIMITED_TOKENS = 8 << 20


def replay(trace: str, context: int, cache_tokens: int, store_tokens: int = 0) -> dict:
    """Return `bench`'s report. `cache_tokens` is for all replicas together."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG | {"max_position_embeddings": context}))
        flags = f"--load-format dummy --skip-tokenizer-init --device cpu --dtype float32 --port 0 -dp {REPLICAS}"
        flags += f" --num-gpu-blocks-override {cache_tokens // REPLICAS // BLOCK_SIZE} --disable-uvicorn-access-log"
        if store_tokens:
            flags += f" --kv-offloading-size {store_tokens * TOKEN_BYTES / 2**30}"
        with subprocess.Popen([*COMMAND, "serve", folder, *flags.split()], stderr=subprocess.PIPE, text=True) as server:
            try:
                url = next(found[1] for line in server.stderr if (found := re.search(r"Serving on (\S+:\d+)", line)))
                bench = [*COMMAND, "bench", url, "--trace", trace, "--think-time-scale", "0", "--seed", "0", "--json"]
                return json.loads(subprocess.check_output(bench))
            finally:
                server.terminate()
                server.communicate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace")
    parser.add_argument("--context", type=int, default=2048, help="each conversation is shrunk to this many tokens")
    arguments = parser.parse_args()

    unlimited = replay(arguments.trace, arguments.context, UNLIMITED_TOKENS)
    working_set = unlimited["input_tokens"] - unlimited["reusable_tokens"] + unlimited["output_tokens"]
    print(f"{unlimited['completed']} requests, with a working set of {working_set:,} tokens")
    print(f"An unlimited cache: {unlimited['cache_hit_rate']:.1%}", flush=True)
    for store_share in (0, 0.3, 1):
        report = replay(arguments.trace, arguments.context, working_set // 10, int(store_share * working_set))
        print(f"A cache of a tenth of it, and a store of {store_share:.0%}: {report['cache_hit_rate']:.1%}", flush=True)


if __name__ == "__main__":
    main()
