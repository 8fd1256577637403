"""Where the GPU's time goes, by kernel, for one batch of requests.

python benchmarks/profile_kernels.py MODEL 1x128x64 8x8192x1 --options '{"load_format": "dummy"}'
"""

import argparse
import json
import random
import time
from collections import Counter

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from dist_engine import LLM, SamplingParams


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("batches", nargs="+", metavar="REQUESTSxINPUTxOUTPUT")
    parser.add_argument("--options", type=json.loads, default={}, help="More arguments of LLM, as JSON.")
    arguments = parser.parse_args()
    settings = {"skip_tokenizer_init": True, "max_model_len": 32768, "distributed_executor_backend": "inline"}
    with LLM(arguments.model, **settings | arguments.options) as llm:
        for batch in arguments.batches:
            requests, input_len, output_len = map(int, batch.split("x"))
            prompts = [random.choices(range(30000), k=input_len) for _ in range(requests)]
            with profile(activities=[ProfilerActivity.CUDA]) as profiler:
                started = time.perf_counter()
                llm.generate(prompts, SamplingParams(max_tokens=output_len, ignore_eos=True), use_tqdm=False)
                seconds = time.perf_counter() - started
            report(batch, seconds, profiler.profiler.kineto_results.events())


def report(batch: str, seconds: float, events: list) -> None:
    """Print the kernels that took longest. They overlap, so each is charged from the end of the one before."""
    gpu_events = [event for event in events if event.device_type() == DeviceType.CUDA]
    launches = sorted((event.start_ns(), event.end_ns(), event.name()) for event in gpu_events)
    times = Counter[str]()
    calls = Counter[str]()
    last_end = 0
    for start, end, name in launches:
        times[name] += max(end - max(start, last_end), 0)
        calls[name] += 1
        last_end = max(last_end, end)
    print(f"{batch}: {seconds * 1e3:.1f} ms, of which the GPU works {times.total() / 1e6:.1f}")
    for name, total in times.most_common(12):
        print(f"  {total / times.total():6.1%} {calls[name]:7} x {total / calls[name] / 1e3:8.1f} us  {name[:60]}")


if __name__ == "__main__":
    main()
