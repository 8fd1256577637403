"""What quantized weights and an FP8 cache cost in perplexity, on Python's own reference manual.

python -m benchmarks.perplexity [VARIANT...]

The 4-bit copies are written by compressed-tensors, which rounds to the nearest here, with no calibration.
"""

import logging
import math
import statistics
import sys
import tempfile
from pydoc_data.topics import topics

from dist_engine import LLM, SamplingParams
from tests.support.four_bit import save_with_compressed_tensors

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PASSAGES = 16
LENGTH = 512  # of a passage, in tokens
VARIANTS = {
    "bfloat16": {},
    "FP8 weights": {"quantization": "fp8"},
    "FP8 cache": {"kv_cache_dtype": "fp8"},
    "both": {"quantization": "fp8", "kv_cache_dtype": "fp8"},
}
# The library's presets. The model's 576 columns are no multiple of their groups of 128.
FOUR_BITS = {
    "INT4, groups of 32": ("W4A16", {"group_size": 32}),
    "INT4, groups of 32 with zero points": ("W4A16_ASYM", {"group_size": 32}),
    "NVFP4": ("NVFP4A16", {}),
    "MXFP4": ("MXFP4A16", {}),
}


def perplexity(model: str, settings: dict[str, str]) -> float:
    with LLM(model, tokenizer=MODEL, dtype="bfloat16", **settings) as llm:
        texts = (llm.get_tokenizer().encode(topics[name][: 10 * LENGTH]) for name in sorted(topics))
        passages = [tokens[:LENGTH] for tokens in texts if len(tokens) >= LENGTH][:PASSAGES]
        results = llm.generate(passages, SamplingParams(max_tokens=0, prompt_logprobs=0), use_tqdm=False)
    logprobs = []
    for result in results:
        for token, by_token in zip(result.prompt_token_ids[1:], result.prompt_logprobs[1:], strict=True):
            logprobs.append(by_token[token].logprob)
    return math.exp(-statistics.mean(logprobs))


def in_4_bits(scheme: str, changes: dict[str, int]) -> float:
    from transformers import AutoModelForCausalLM

    with tempfile.TemporaryDirectory() as folder:
        save_with_compressed_tensors(AutoModelForCausalLM.from_pretrained(MODEL), folder, scheme, **changes)
        return perplexity(folder, {})


def main() -> None:
    logging.basicConfig(level=logging.WARNING)
    for name in sys.argv[1:] or [*VARIANTS, *FOUR_BITS]:
        value = perplexity(MODEL, VARIANTS[name]) if name in VARIANTS else in_4_bits(*FOUR_BITS[name])
        print(f"{name}: {value:.3f}", flush=True)


if __name__ == "__main__":
    main()
