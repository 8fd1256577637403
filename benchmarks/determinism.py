"""What --deterministic costs, and how many requests keep their bits between running alone and in a batch.

python benchmarks/determinism.py MODEL [--batch 32] [--output 64] [--prompt 4096] [--options '{"load_format": "dummy"}']
"""

import argparse
import json
import random
import time
from typing import Any, NamedTuple

from dist_engine import LLM, SamplingParams

# So many of the batch's requests also run alone.
COMPARED = 6


class TimedRun(NamedTuple):
    seconds: float
    logprobs: list[Any]  # of each request


def run(llm: LLM, prompts: list[list[int]], tokens: int) -> TimedRun:
    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=0)
    started = time.perf_counter()
    results = llm.generate([{"prompt_token_ids": ids} for ids in prompts], params, use_tqdm=False)
    seconds = time.perf_counter() - started
    return TimedRun(seconds, [result.outputs[0].logprobs for result in results])


def measure(llm: LLM, batch: int, output: int, prompt: int) -> dict[str, str]:
    rng = random.Random(0)
    short_prompts = [rng.choices(range(100, 30000), k=16) for _ in range(batch)]
    long_prompt = rng.choices(range(100, 30000), k=prompt)
    alone = [run(llm, [ids], output) for ids in short_prompts[:COMPARED]]
    together = run(llm, short_prompts, output)
    prefill_seconds = min(run(llm, [long_prompt], 1).seconds for _ in range(2))
    same_bits = sum(single.logprobs[0] == batched for single, batched in zip(alone, together.logprobs, strict=False))
    return {
        "one request": f"{min(single.seconds for single in alone):.3f} s",
        f"batch of {batch}": f"{together.seconds:.3f} s",
        f"prompt of {prompt}": f"{prefill_seconds:.3f} s",
        "same bits": f"{same_bits} of {len(alone)}",
    }


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--output", type=int, default=64)
    parser.add_argument("--prompt", type=int, default=4096)
    parser.add_argument("--options", type=json.loads, default={}, help="more arguments of LLM, as JSON")
    args = parser.parse_args()
    options = {"dtype": "bfloat16", "skip_tokenizer_init": True, "enable_prefix_caching": False} | args.options
    for deterministic in (False, True):
        with LLM(args.model, deterministic=deterministic, **options) as llm:
            print(f"{deterministic=}:", measure(llm, args.batch, args.output, args.prompt), flush=True)


if __name__ == "__main__":
    main()
