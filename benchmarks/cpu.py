"""The engine against transformers' `generate` on this machine's CPU, in bfloat16.

python benchmarks/cpu.py
"""

import random
import statistics
import time
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM

from dist_engine import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS = 64
OUTPUT_TOKENS = 64


def median_seconds(generate: Callable[[list[list[int]]], object], batch: int, repeats: int) -> float:
    times = []
    for _ in range(repeats):
        prompts = [random.choices(range(100, 40000), k=PROMPT_TOKENS) for _ in range(batch)]
        started = time.perf_counter()
        generate(prompts)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def main() -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)

    def theirs(prompts: list[list[int]]) -> object:
        ids = torch.tensor(prompts)
        return model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            min_new_tokens=OUTPUT_TOKENS,
            max_new_tokens=OUTPUT_TOKENS,
        )

    with LLM(MODEL, device="cpu", dtype="bfloat16") as llm:

        def ours(prompts: list[list[int]]) -> object:
            params = SamplingParams(temperature=0, max_tokens=OUTPUT_TOKENS, ignore_eos=True)
            return llm.generate(prompts, params, use_tqdm=False)

        for batch, repeats in ((1, 5), (32, 1)):
            their_time = median_seconds(theirs, batch, repeats)
            our_time = median_seconds(ours, batch, repeats)
            speedup = their_time / our_time
            print(f"batch {batch}: transformers {their_time:.2f} s, ours {our_time:.2f} s, {speedup:.2f}x")


if __name__ == "__main__":
    main()
