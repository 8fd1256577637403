"""Times start-up with a checkpoint's files out of the page cache, and then in it.

python benchmarks/loading.py MODEL_FOLDER --options '{"tensor_parallel_size": 2}'
"""

import argparse
import json
import os
import time
from pathlib import Path

from dist_engine import LLM


def evict(paths: list[Path]) -> None:
    """Drop the files from the page cache."""
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--options", type=json.loads, default={}, help="More arguments of LLM, as JSON.")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    paths = sorted(arguments.model.glob("*.safetensors"))
    print(f"{sum(path.stat().st_size for path in paths) / 1e9:.1f} GB in {len(paths)} files")
    for page_cache in ("cold", "warm") * arguments.repeats:
        if page_cache == "cold":
            evict(paths)
        started = time.perf_counter()
        with LLM(str(arguments.model), skip_tokenizer_init=True, **arguments.options):
            print(f"{page_cache}: {time.perf_counter() - started:.1f} s", flush=True)


if __name__ == "__main__":
    main()
