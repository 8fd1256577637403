"""What FP8 weights and an FP8 cache cost in perplexity, on Python's own reference manual.

python benchmarks/perplexity.py
"""

import logging
import math
import statistics
from pydoc_data.topics import topics

from dist_engine import LLM, SamplingParams

MODEL, PASSAGES, LENGTH = "HuggingFaceTB/SmolLM2-135M-Instruct", 16, 512
VARIANTS = {"bfloat16": {}, "FP8 weights": {"quantization": "fp8"}, "FP8 cache": {"kv_cache_dtype": "fp8"}}
VARIANTS["both"] = VARIANTS["FP8 weights"] | VARIANTS["FP8 cache"]


def perplexity(settings: dict[str, str]) -> float:
    with LLM(MODEL, dtype="bfloat16", **settings) as llm:
        texts = (llm.get_tokenizer().encode(topics[name][: 10 * LENGTH]) for name in sorted(topics))
        passages = [tokens[:LENGTH] for tokens in texts if len(tokens) >= LENGTH][:PASSAGES]
        results = llm.generate(passages, SamplingParams(max_tokens=0, prompt_logprobs=0), use_tqdm=False)
    scored = (zip(each.prompt_token_ids[1:], each.prompt_logprobs[1:], strict=True) for each in results)
    return math.exp(-statistics.mean(table[token].logprob for pairs in scored for token, table in pairs))


if __name__ == "__main__":
    logging.basicConfig(level=logging.WARNING)
    for name, settings in VARIANTS.items():
        print(f"{name}: {perplexity(settings):.3f}")
