"""Times an update from tensors, and sleep at each level. It needs only the model's config.json.

python benchmarks/rl.py MODEL_FOLDER --options '{"max_model_len": 4096}'
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from dist_engine import LLM

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def seconds(work: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def free_gpu_bytes() -> int:
    return torch.cuda.mem_get_info()[0] if DEVICE == "cuda" else 0


def random_weights(model: str) -> dict[str, torch.Tensor]:
    with torch.device("meta"):
        shapes = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model)).named_parameters()
    return {name: torch.empty(x.shape, dtype=torch.bfloat16, device=DEVICE).normal_(0, 0.02) for name, x in shapes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--options", type=json.loads, default={}, help="More arguments of LLM, as JSON.")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    weights = random_weights(arguments.model)
    print(f"{sum(x.nbytes for x in weights.values()) / 1e9:.2f} GB of weights on {DEVICE}")
    defaults = {"load_format": "dummy", "dtype": "bfloat16", "gpu_memory_utilization": 0.7}
    free_before = free_gpu_bytes()
    times: dict[str, list[float]] = {}
    with LLM(arguments.model, skip_tokenizer_init=True, enable_sleep_mode=True, **defaults | arguments.options) as llm:
        engine_bytes = free_before - free_gpu_bytes()
        for level in (1, 2):
            for _ in range(arguments.repeats):
                times.setdefault(f"sleep at level {level}", []).append(seconds(llm.sleep, level))
                kept_bytes = free_before - free_gpu_bytes()
                times.setdefault(f"wake from level {level}", []).append(seconds(llm.wake_up))
                times.setdefault("update from tensors", []).append(seconds(llm.update_weights, weights))
            if engine_bytes:
                print(f"level {level} frees {1 - kept_bytes / engine_bytes:.1%} of {engine_bytes / 1e9:.1f} GB")
    for name, samples in times.items():
        print(f"{name}: median {statistics.median(samples):.3f} s, first {samples[0]:.3f} s")


if __name__ == "__main__":
    main()
