"""How busy pipeline stages are, with each stage's time simulated by a fixed delay. Needs no GPU and no weights.

python benchmarks/pipeline.py
"""

import json
import logging
import random
import tempfile
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from dist_engine import LLM, SamplingParams
from dist_engine.step import SchedulerOutput
from dist_engine.worker.graphed_model import GraphedModel
from dist_engine.worker.sampler import HiddenStates

STAGES = 4
DELAY = 0.05  # the seconds that a stage takes for a step
CHUNK = 64  # tokens in a step
CONFIG = {
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": STAGES,
    "num_attention_heads": 2,
    "vocab_size": 64,
    "max_position_embeddings": 4096,
}


class Pass(NamedTuple):
    """When one stage was busy with one step."""

    start: float
    end: float


def passes_of(llm: LLM, lengths: list[tuple[int, int]]) -> list[Pass]:
    """Every stage's forward passes, for requests with these numbers of prompt and output tokens."""
    passes = []
    forward = GraphedModel.forward
    rng = random.Random(0)

    def delayed(model: GraphedModel, step: SchedulerOutput) -> HiddenStates:
        start = time.perf_counter()
        hidden = forward(model, step)
        time.sleep(max(start + DELAY - time.perf_counter(), 0))
        passes.append(Pass(start, start + DELAY))  # what the tiny model takes beyond the delay counts as idle
        return hidden

    prompts = [{"prompt_token_ids": rng.choices(range(64), k=prompt)} for prompt, _ in lengths]
    params = [SamplingParams(max_tokens=output, ignore_eos=True) for _, output in lengths]
    with mock.patch.object(GraphedModel, "forward", delayed):
        llm.generate(prompts, params, use_tqdm=False)
    return passes


def busy_share(passes: list[Pass], start: float, end: float) -> float:
    """The share of the time from `start` to `end` in which an average stage was busy."""
    busy = 0.0
    for forward_pass in passes:
        overlap = min(forward_pass.end, end) - max(forward_pass.start, start)
        busy += max(overlap, 0)
    return busy / STAGES / (end - start)


def report(name: str, passes: list[Pass]) -> None:
    """Print how busy the stages were, in all and in the middle half.

    Only the middle is under full load: the pipeline fills at the start, and at the end has fewer requests than stages.
    """
    start = min(forward_pass.start for forward_pass in passes)
    end = max(forward_pass.end for forward_pass in passes)
    quarter = (end - start) / 4
    whole = busy_share(passes, start, end)
    middle = busy_share(passes, start + quarter, end - quarter)
    print(f"{name}: {end - start:.2f} s, against {len(passes) * DELAY:.2f} s with no overlap")
    print(f"  stages are {whole:.1%} busy, and {middle:.1%} in the middle half")


def main() -> None:
    logging.basicConfig(level=logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        with LLM(
            folder,
            pipeline_parallel_size=STAGES,
            max_num_batched_tokens=CHUNK,
            max_num_seqs=32,
            load_format="dummy",
            skip_tokenizer_init=True,
            device="cpu",
            dtype="float32",
            distributed_executor_backend="inline",  # so that the delay reaches every stage
        ) as llm:
            rng = random.Random(0)
            lengths = [(rng.randint(8, 96), rng.randint(8, 40)) for _ in range(96)]
            report("96 requests", passes_of(llm, lengths))
            report("one prompt of 32 chunks", passes_of(llm, [(32 * CHUNK, 1)]))


if __name__ == "__main__":
    main()
