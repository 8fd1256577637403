"""Offline generation as a Ray job. The driver needs no GPU.

ray job submit --working-dir deploy/ray -- python batch.py HuggingFaceTB/SmolLM2-135M-Instruct --dp 2
"""

import argparse
import json

from dist_engine import LLM, SamplingParams

PROMPTS = ["The capital of France is", "Three things to see in Xi'an:", "def fibonacci(n):", "Once upon a time"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
for size in ("--tp", "--dcp", "--dp"):
    parser.add_argument(size, type=int, default=1)
parser.add_argument("--device", default="auto", help="cuda waits for nodes with GPUs that have not joined yet")
arguments = parser.parse_args()

with LLM(
    arguments.model,
    tensor_parallel_size=arguments.tp,
    decode_context_parallel_size=arguments.dcp,
    data_parallel_size=arguments.dp,
    device=arguments.device,
    distributed_executor_backend="ray",
) as llm:
    for result in llm.generate(PROMPTS, SamplingParams(temperature=0, max_tokens=32)):
        print(json.dumps({"prompt": result.prompt, "text": result.outputs[0].text}))
