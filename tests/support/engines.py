"""Starting engines, and comparing what they say with transformers."""

import os
from contextlib import contextmanager, nullcontext

import psutil

from dist_engine import LLM, SamplingParams
from tests.support.checkpoints import OVERFLOWING, reference_logprobs
from tests.support.devices import gpus_for

LONG_NAMES = {"tp": "tensor_parallel_size", "dcp": "decode_context_parallel_size", "dp": "data_parallel_size"}
LONG_NAMES |= {
    "pp": "pipeline_parallel_size",
    "ep": "enable_expert_parallel",
    "ep_size": "expert_parallel_size",
    "interleave": "cp_kv_cache_interleave_size",
}


@contextmanager
def on_one_core():
    """Threads that start meanwhile stay on one core. The GIL is slow to pass from one core to another."""
    if not hasattr(os, "sched_setaffinity"):
        yield
        return
    cores = sorted(os.sched_getaffinity(0))
    worker = os.environ.get("PYTEST_XDIST_WORKER")
    core = cores[int(worker.removeprefix("gw")) % len(cores)] if worker else psutil.Process().cpu_num()
    os.sched_setaffinity(0, [core])
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def start(model, engine=LLM, **settings):
    """By default on the CPU in float32, with the ranks as threads."""
    defaults = {"device": "cpu", "dtype": "float32", "distributed_executor_backend": "inline", "stall_timeout": 120}
    num_ranks = settings.get("tp", 1) * settings.get("pp", 1) * settings.get("dp", 1)
    settings = defaults | {LONG_NAMES.get(name, name): value for name, value in settings.items()}
    shares_gil = num_ranks > 1 and settings["distributed_executor_backend"] == "inline"
    with on_one_core() if shares_gil else nullcontext():
        return engine(getattr(model, "path", model), **settings)


def start_on_gpu(model, **settings):
    """With the ranks as processes, on separate GPUs where there are some, and by default with little memory."""
    defaults = {
        "device": "cuda",
        "device_ids": gpus_for(settings.get("tp", 1) * settings.get("pp", 1) * settings.get("dp", 1)),
        "distributed_executor_backend": "mp",
        "attention_backend": "TRITON",
        "num_gpu_blocks_override": 256,
        "max_num_seqs": 8,
        "max_num_batched_tokens": 64,
    }
    return start(model, **defaults | settings)


def generate(llm, prompts, priority=None, **params):
    defaults = {"temperature": 0, "max_tokens": 6, "ignore_eos": True, "logprobs": 5}
    inputs = [{"prompt_token_ids": ids} for ids in prompts]
    return llm.generate(inputs, SamplingParams(**defaults | params), priority=priority, use_tqdm=False)


def tokens_of(results):
    return [choice.token_ids for result in results for choice in result.outputs]


def logprob_gaps(model, result, stepwise=False):
    """How far each reported log-probability is from transformers'. `stepwise` runs it anew for each token."""
    prompt, choice = result.prompt_token_ids, result.outputs[0]
    tokens = prompt + choice.token_ids
    whole = None if stepwise else reference_logprobs(model, tokens[:-1])
    tables = [*enumerate((result.prompt_logprobs or [])[1:]), *enumerate(choice.logprobs, start=len(prompt) - 1)]
    assert len(choice.logprobs) == len(choice.token_ids) > 0
    gaps = []
    for position, table in tables:
        wanted = reference_logprobs(model, tokens[: position + 1])[-1] if stepwise else whole[position]
        assert tokens[position + 1] in table
        gaps += [abs(entry.logprob - float(wanted[token])) for token, entry in table.items()]
        gaps.append(abs(max(entry.logprob for entry in table.values()) - float(wanted.max())))
    return gaps


def assert_equal_to_reference(model, results, stepwise=False):
    assert results
    for result in results:
        gaps = logprob_gaps(getattr(model, "model", model) if hasattr(model, "path") else model, result, stepwise)
        assert all(gap < 1e-3 for gap in gaps), f"off by {max(gaps)} for a prompt of {len(result.prompt_token_ids)}"


def assert_overflow_harms_no_other(llm):
    """For a model made by `overflowing`: beside the request, after it, and sharing its prompt's clean start."""
    prefix = list(range(40, 74))
    clean, guilty = [[1, 2, 3], [*prefix, 5], list(range(100, 121))], [[OVERFLOWING], [*prefix, OVERFLOWING, 9, 9]]
    wanted = tokens_of(generate(llm, clean, max_tokens=3))
    for sampling in ({}, {"temperature": 1, "top_k": 1, "top_p": 0.5}):
        llm.reset_prefix_cache()
        results = generate(llm, guilty + clean, max_tokens=3, **sampling)
        for choice in (result.outputs[0] for result in results[:2]):
            assert choice.finish_reason == "error" and "not finite" in choice.stop_reason
        assert tokens_of(results[2:]) == wanted
    llm.reset_prefix_cache()
    generate(llm, guilty)
    assert tokens_of(generate(llm, clean, max_tokens=3)) == wanted
