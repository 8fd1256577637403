"""The CPU time that `bench --trace` takes to read a trace, and to write the body of each of its requests.

python benchmarks/trace_prompts.py TRACE
"""

import argparse
import time
from pathlib import Path

import msgspec

from dist_engine.cli.bench_prompts import TOKEN_IDS, WORDS, PromptFormat, SymbolPool, TracePrompts
from dist_engine.cli.bench_trace import read_trace


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    path = parser.parse_args().trace

    started = time.process_time()
    conversations = read_trace(path)
    print(f"Reading {len(conversations)} conversations: {time.process_time() - started:.2f} s")

    for alphabet in (TOKEN_IDS, WORDS):
        pool = SymbolPool(PromptFormat(alphabet, tokens_per_symbol=1.0, added_tokens=0), seed=0)
        num_tokens = 0
        started = time.process_time()
        for number, conversation in enumerate(conversations):
            prompts = TracePrompts(pool, conversation.block_size, scale=1.0, root_key=number, number=number)
            for turn in conversation.turns():
                msgspec.json.encode({"prompt": prompts.prompt(turn, prompts.block_keys(turn))})
                num_tokens += turn.input_len
        milliseconds = (time.process_time() - started) * 1e3
        print(f"{alphabet.name}: {milliseconds / num_tokens * 100_000:.2f} ms for each 100,000 tokens")


if __name__ == "__main__":
    main()
