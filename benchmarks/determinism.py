"""What --deterministic costs, and how many requests keep their bits between running alone and in a batch.

python benchmarks/determinism.py MODEL [--batch 32] [--output 64] [--prompt 4096] [--options '{"load_format": "dummy"}']
"""

import argparse
import json
import random
import time
from typing import Any

from dist_engine import LLM, SamplingParams

COMPARED = 6


def measure(llm: LLM, batch: int, output: int, prompt: int) -> dict[str, str]:
    rng = random.Random(0)
    short, long = [rng.choices(range(100, 30000), k=16) for _ in range(batch)], rng.choices(range(100, 30000), k=prompt)

    def run(prompts: list[list[int]], tokens: int) -> tuple[float, list[Any]]:
        params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=0)
        started = time.perf_counter()
        results = llm.generate([{"prompt_token_ids": ids} for ids in prompts], params, use_tqdm=False)
        return time.perf_counter() - started, [result.outputs[0].logprobs for result in results]

    alone, (seconds, together) = [run([ids], output) for ids in short[:COMPARED]], run(short, output)
    kept = sum(own == other for (_, (own,)), other in zip(alone, together, strict=False))
    return {
        "one request": f"{min(each for each, _ in alone):.3f} s",
        f"batch of {batch}": f"{seconds:.3f} s",
        f"prompt of {prompt}": f"{min(run([long], 1)[0] for _ in range(2)):.3f} s",
        "same bits": f"{kept} of {len(alone)}",
    }


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--output", type=int, default=64)
    parser.add_argument("--prompt", type=int, default=4096)
    parser.add_argument("--options", type=json.loads, default={}, help="more arguments of LLM, as JSON")
    given = parser.parse_args()
    options = {"dtype": "bfloat16", "skip_tokenizer_init": True, "enable_prefix_caching": False} | given.options
    for deterministic in (False, True):
        with LLM(given.model, deterministic=deterministic, **options) as llm:
            print(f"{deterministic=}:", measure(llm, given.batch, given.output, given.prompt), flush=True)


if __name__ == "__main__":
    main()
