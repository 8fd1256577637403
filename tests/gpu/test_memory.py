"""Engines that fill the card, so these cannot run beside other GPU tests."""

import json
import os
import signal
import statistics
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

from dist_engine import LLM
from tests.support.engines import generate, start_on_gpu, tokens_of
from tests.support.processes import all_ready, pids_of, run_command, wait_until

pytestmark = pytest.mark.gpu
ROOMY = {"num_gpu_blocks_override": None, "max_num_seqs": None, "max_num_batched_tokens": None, "dtype": "bfloat16"}


@contextmanager
def watching_memory():
    """Yields a list of the card's use by other processes, as shares of its memory."""
    (first, whole), shares, done = torch.cuda.mem_get_info(), [], threading.Event()

    def watch():
        while not done.wait(0.01):
            shares.append((first - torch.cuda.mem_get_info()[0]) / whole)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield shares
    finally:
        done.set()


def test_128k_tokens_under_dcp_stay_in_the_budget_and_agree_with_dcp_1(tiny):
    sizes = {"head_dim": 128, "hidden_size": 256, "num_attention_heads": 8, "num_key_value_heads": 1}
    model, tables = tiny("llama", max_position_embeddings=131088, initializer_range=0.1, **sizes), []
    for layout in ({"tp": 1}, {"tp": 2, "dcp": 2}):
        with watching_memory() as shares, start_on_gpu(model, gpu_memory_utilization=0.3, **ROOMY, **layout) as llm:
            (result,) = generate(llm, model.prompts(131072), max_tokens=4, logprobs=20, allowed_token_ids=[7])
        assert 0.2 < max(shares) <= 0.3
        tables.append(result.outputs[0].logprobs)
    gaps = [
        abs(a[token].logprob - b[token].logprob) for a, b in zip(*tables, strict=True) for token in a.keys() & b.keys()
    ]
    assert len(gaps) >= 0.9 * 4 * 20
    assert statistics.mean(gaps) < 0.05


def test_the_largest_batch_fits_compiles_nothing_and_plan_foresees_the_cache(tmp_path, monkeypatch):
    sizes = {"hidden_size": 2048, "intermediate_size": 6144, "moe_intermediate_size": 768, "num_hidden_layers": 4}
    sizes |= {"num_attention_heads": 16, "num_experts": 32, "num_experts_per_tok": 4, "mlp_only_layers": [0]}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_moe", "vocab_size": 151936, **sizes}))
    kernels = tmp_path / "kernels"
    monkeypatch.setenv("TRITON_CACHE_DIR", str(kernels))
    with (
        watching_memory() as shares,
        LLM(tmp_path, load_format="dummy", skip_tokenizer_init=True, attention_backend="TRITON") as llm,
    ):
        compiled, capacity = set(kernels.iterdir()), llm.status()["kv_cache_tokens"]
        heavy = {"temperature": 1, "top_p": 0.9, "repetition_penalty": 1.2, "logprobs": 20, "logit_bias": {3: 1}}
        for count in range(100, 500, 20):  # as a server's load grows
            generate(llm, [[n] for n in range(count)], max_tokens=2, **heavy)
        generate(llm, [[n] * 20 for n in range(600)], **heavy)
        generate(llm, [[5] * 32000, [6] * 9000], max_tokens=3, prompt_logprobs=0)
        for count in (1, 2, 3, 7, 16, 17, 33, 65, 150, 700):
            generate(llm, [[count] * count], max_tokens=2, logprobs=None)
            generate(llm, [[n] for n in range(count)], max_tokens=2, temperature=1, top_k=5, logprobs=None)
    print(f"at most {max(shares):.4f} of the memory")
    assert compiled and set(kernels.iterdir()) == compiled
    assert max(shares) <= 0.92
    gib = torch.cuda.mem_get_info()[1] / 2**30
    plan = json.loads(run_command("plan", tmp_path, "--gpus", 1, "--gpu-memory", gib, "--json").stdout)
    assert plan["recommended"]["kv_cache_tokens"] == pytest.approx(capacity, rel=0.1)


def test_a_killed_replica_costs_no_request_and_gives_its_memory_back(tiny):
    model = tiny("qwen3", num_attention_heads=9, num_key_value_heads=3, hidden_size=72)
    prompts, params = model.prompts(*[9] * 40), {"temperature": 0.8, "seed": 3, "max_tokens": 400, "logprobs": None}
    # Each replica takes 45% of the card, so a third could not start beside them.
    settings = {"num_gpu_blocks_override": None, "gpu_memory_utilization": 0.9}
    with start_on_gpu(model, dp=2, **settings) as llm, ThreadPoolExecutor() as pool:
        wanted, before = tokens_of(generate(llm, prompts, **params)), llm.status()["replicas"][0]
        running = pool.submit(generate, llm, prompts, **params)
        wait_until(
            lambda: llm.status()["replicas"][0]["generation_tokens"] > before["generation_tokens"] + 50, pause=0.001
        )
        os.kill(pids_of(llm.status())[0], signal.SIGKILL)
        assert tokens_of(running.result()) == wanted
        wait_until(lambda: llm.status()["replicas"][0]["restarts"] and all_ready(llm.status()), 180)
        (worker,) = llm.status()["replicas"][0]["workers"]
        assert worker["kv_cache_bytes"] >= 0.99 * before["workers"][0]["kv_cache_bytes"]
        assert tokens_of(generate(llm, prompts, **params)) == wanted
