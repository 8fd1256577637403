"""What top-k, top-p and penalties add to the time of a batch that samples with a temperature alone.

python benchmarks/sampling.py MODEL 1 32 200 --options '{"load_format": "dummy"}'
"""

import argparse
import json
import random
import time

from dist_engine import LLM, SamplingParams

PLAIN = {"temperature": 0.7, "top_k": 0, "top_p": 1, "repetition_penalty": 1}
SETTINGS = {
    "temperature": PLAIN,
    "Qwen2.5's default": PLAIN | {"top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05},
    "presence and frequency": PLAIN | {"top_k": 20, "presence_penalty": 1.5, "frequency_penalty": 0.5},
    "top-p alone": PLAIN | {"top_p": 0.9},  # its worst case is the flat distribution of random weights
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("batches", nargs="+", type=int, metavar="REQUESTS")
    parser.add_argument("--tokens", type=int, default=256, help="In each prompt and in each reply.")
    parser.add_argument("--options", type=json.loads, default={}, help="More arguments of LLM, as JSON.")
    args = parser.parse_args()
    settings = {"skip_tokenizer_init": True, "max_model_len": 2 * args.tokens, "max_num_seqs": max(args.batches)}
    with LLM(args.model, **settings | args.options) as llm:
        for requests in args.batches:
            prompts = [random.choices(range(30000), k=args.tokens) for _ in range(requests)]
            best = dict.fromkeys(SETTINGS, float("inf"))
            # The first round also fills the prefix cache, so the later ones are almost all decode.
            for name in [*SETTINGS] * 3:
                params = SamplingParams(max_tokens=args.tokens, ignore_eos=True, **SETTINGS[name])
                started = time.perf_counter()
                llm.generate(prompts, params, use_tqdm=False)
                best[name] = min(best[name], time.perf_counter() - started)
            for name, seconds in best.items():
                print(f"batch {requests}, {name}: {seconds:.3f} s, {seconds / best['temperature'] - 1:+.1%}")


if __name__ == "__main__":
    main()
