"""The store in host memory: what it serves, what it never gets, and what its failures cost."""

import asyncio
import math
import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from dist_engine import AsyncLLM, SamplingParams
from dist_engine.scheduler import loads
from dist_engine.store import client
from dist_engine.worker.store_copies import StoreCopier
from tests.engine.test_speculation import target_and_config
from tests.support.checkpoints import OVERFLOWING, overflowing
from tests.support.drafters import always_drafting
from tests.support.engines import assert_equal_to_reference, generate, start, tokens_of
from tests.support.prefix_trees import assert_follows_its_settings, plan_requests, serve
from tests.support.processes import is_running, wait_until
from tests.support.stores import await_settled, cached, in_memory, on_disk, store_count, store_pids

SMALL_CACHE = {"num_gpu_blocks_override": 32, "max_model_len": 256}
PAGE_BYTES = 16 * 2 * 2 * 2 * 8 * 4  # the tiny llama's: tokens, layers, keys and values, heads, head size, float32


def evict_from_gpu(llm, model):
    """Fill the GPU's cache with other prompts, several times over."""
    for prompt in model.prompts(*[250] * 4, seed=random.random()):
        generate(llm, [prompt], max_tokens=1)
    await_settled(llm)


def store_of(llm):
    return llm.status()["replicas"][0]["store"]


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3_5"])
def test_a_turn_finds_the_history_that_the_gpu_has_evicted_with_its_reply(tiny, family):
    model = tiny(family)
    with start(model, **SMALL_CACHE, **in_memory()) as llm:
        (first,) = generate(llm, model.prompts(150), max_tokens=50)
        evict_from_gpu(llm, model)
        results = generate(llm, [[*first.prompt_token_ids, *tokens_of([first])[0], 1, 2]])
        assert cached(results) == [192]
        assert store_count(llm.status(), "hit_tokens", "cpu") == 192
    assert_equal_to_reference(model, results)


def test_histories_that_the_gpu_still_has_go_first_however_far_back_they_wait(tiny):
    """The cache holds four of the eight. In their order of arrival, each would evict one that is still to come."""
    model = tiny()
    histories = model.prompts(*[113] * 8)
    with start(model, **SMALL_CACHE | {"num_gpu_blocks_override": 34}, **in_memory()) as llm:
        for history in histories:
            generate(llm, [history], max_tokens=1)
            await_settled(llm)
        results = generate(llm, [[*history, 1, 2] for history in histories])
        assert cached(results) == [112] * 8
        assert store_count(llm.status(), "hit_tokens", "cpu") <= 5 * 112
    assert_equal_to_reference(model, results)


def test_requests_with_one_prefix_save_it_once_and_load_it_once(tiny):
    (prefix,) = tiny().prompts(160)
    prompts = [[*prefix, token] for token in range(5)]
    with start(tiny(), **SMALL_CACHE, **in_memory()) as llm:
        generate(llm, prompts)
        await_settled(llm)
        assert store_of(llm)["saved_bytes"] == 10 * PAGE_BYTES
        evict_from_gpu(llm, tiny())
        results = generate(llm, prompts)
        assert (cached(results), store_of(llm)["loaded_bytes"]) == ([160] * 5, 10 * PAGE_BYTES)
    assert_equal_to_reference(tiny(), results)


def test_a_latent_is_stored_once_whatever_the_tp_size(tiny):
    model = tiny("deepseek_v3")
    config = model.model.config
    latent_bytes = 4 * (config.kv_lora_rank + config.qk_rope_head_dim)
    with start(model, tp=3, **in_memory()) as llm:
        generate(llm, model.prompts(65))
        used_bytes = wait_until(lambda: store_of(llm)["usage"].get("cpu", [0])[0])
    assert used_bytes == 64 * config.num_hidden_layers * latent_bytes


def test_a_full_store_keeps_the_most_recent_histories(tiny):
    prompts = tiny().prompts(*[161] * 8)
    with start(tiny(), num_gpu_blocks_override=12, max_model_len=180, **in_memory(45 * PAGE_BYTES)) as llm:
        for prompt in prompts:
            generate(llm, [prompt])
            await_settled(llm)
        results = [generate(llm, [prompts[index]])[0] for index in (5, 4, 0)]
    assert cached(results) == [160, 160, 0]
    assert_equal_to_reference(tiny(), results)


def test_a_reset_empties_every_tier(tiny, tmp_path):
    prompts = tiny().prompts(100)
    with start(tiny(), dp=2, **on_disk(tmp_path)) as llm:
        generate(llm, prompts)
        llm.reset_prefix_cache()
        assert cached(generate(llm, prompts)) == [0]
        llm.reset_prefix_cache()
    with start(tiny(), **on_disk(tmp_path)) as llm:
        assert cached(generate(llm, prompts)) == [0]


def test_another_salt_finds_nothing(tiny):
    (prompt,) = tiny().prompts(100)
    with start(tiny(), **SMALL_CACHE, **in_memory()) as llm:

        def hit(salt):
            evict_from_gpu(llm, tiny())
            request = {"prompt_token_ids": prompt, "cache_salt": salt}
            return llm.generate(request, SamplingParams(max_tokens=1), use_tqdm=False)[0].num_cached_tokens

        assert [hit("a"), hit("b"), hit("a")] == [0, 0, 96]


def test_an_overflow_never_reaches_the_store(tiny, tmp_path):
    with start(overflowing(tiny(), tmp_path, value=math.inf), **in_memory()) as llm:
        (result,) = generate(llm, [[*range(70), OVERFLOWING, *range(30)]])
        await_settled(llm)
        assert (result.outputs[0].finish_reason, store_of(llm)["saved_bytes"]) == ("error", 0)


@pytest.mark.parametrize("to_store", [False, True])
def test_a_copy_that_fails_on_one_rank_is_a_miss(tiny, monkeypatch, to_store):
    copy_on_rank = StoreCopier._copy

    def fail_on_second_head(self, copy, earlier_work):
        if copy.to_store == to_store and self._shares[0].part.heads.start == 1:
            raise RuntimeError("unspecified launch failure")
        copy_on_rank(self, copy, earlier_work)

    monkeypatch.setattr(StoreCopier, "_copy", fail_on_second_head)
    prompts = tiny().prompts(100)
    with start(tiny(), tp=2, **SMALL_CACHE, **in_memory()) as llm:
        generate(llm, prompts)
        evict_from_gpu(llm, tiny())
        results = generate(llm, prompts)
        await_settled(llm)
        assert cached(results) == [0] and store_count(llm.status(), "failures", "cpu") > 0
    assert_equal_to_reference(tiny(), results)


def test_a_late_load_blocks_no_other_request_is_no_stall_and_is_computed(tiny, monkeypatch):
    has_started, may_end = threading.Event(), threading.Event()
    copy_on_rank = StoreCopier._copy

    def hang_loads(self, copy, earlier_work):
        if not copy.to_store:
            has_started.set()
            may_end.wait()
        copy_on_rank(self, copy, earlier_work)

    monkeypatch.setattr(StoreCopier, "_copy", hang_loads)
    monkeypatch.setattr(loads, "LOAD_SECONDS", 4)
    prompts = tiny().prompts(100)
    with start(tiny(), stall_timeout=2, **SMALL_CACHE, **in_memory()) as llm, ThreadPoolExecutor() as pool:
        generate(llm, prompts)
        evict_from_gpu(llm, tiny())
        late = pool.submit(generate, llm, prompts)
        try:
            assert has_started.wait(60)
            results = generate(llm, tiny().prompts(20, seed=5))
            assert not late.done()
            results += late.result()
            assert llm.status()["replicas"][0]["kv_cache_usage"] > 0  # the copy still holds its blocks
        finally:
            may_end.set()
        await_settled(llm)
    assert cached(results) == [0, 0]
    assert_equal_to_reference(tiny(), results)


def test_a_frozen_store_is_a_miss_until_it_thaws_and_a_dead_one_frees_its_memory(tiny, monkeypatch):
    def maps_store():
        return any("memfd:dist-engine-store" in mapping.path for mapping in psutil.Process().memory_maps())

    prompts = tiny().prompts(100)
    with start(tiny(), **SMALL_CACHE, **in_memory()) as llm:
        (pid,) = store_pids(llm.status())
        generate(llm, prompts)
        evict_from_gpu(llm, tiny())
        os.kill(pid, signal.SIGSTOP)
        with monkeypatch.context() as patch:
            patch.setattr(client, "ANSWER_SECONDS", 0.2)
            results = generate(llm, prompts)
        os.kill(pid, signal.SIGCONT)
        evict_from_gpu(llm, tiny())
        results += generate(llm, prompts)
        assert maps_store()
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not maps_store(), 10)
        monkeypatch.setattr(client, "ANSWER_SECONDS", 0.2)
        results += generate(llm, tiny().prompts(100, seed=7))
    assert cached(results) == [0, 96, 0]
    assert_equal_to_reference(tiny(), results)


def test_the_store_ends_with_its_engine(tiny):
    with start(tiny(), **in_memory()) as llm:
        (pid,) = store_pids(llm.status())
        assert is_running(pid)
    wait_until(lambda: not is_running(pid), 10)


TREE_CASES = [
    ("llama", None, {"tp": 2, "dcp": 2}),
    ("gpt_oss", None, {"pp": 2}),
    ("qwen3_5", "mtp", {}),
    ("qwen3_moe", None, {"dp": 2, "ep": True}),
]
TREE_SEEDS = range(10 if os.environ.get("FULL_SWEEP") else 1)


@pytest.mark.parametrize("seed", TREE_SEEDS)
@pytest.mark.parametrize(("family", "method", "layout"), TREE_CASES, ids=str)
def test_with_little_room_anywhere_every_request_equals_its_reference(tiny, tmp_path, family, method, layout, seed):
    """A tree is served again after another has pushed it off the GPU, with preemptions and aborts."""
    rng = random.Random(repr((family, seed)))
    settings = {"scheduling_policy": "priority", "max_model_len": 160, "max_num_seqs": 4, "max_num_batched_tokens": 48}
    settings["num_gpu_blocks_override"] = rng.choice([14, 18]) // layout.get("dcp", 1)
    settings |= on_disk(tmp_path / "store", size=rng.choice([1 << 19, 1 << 21]))
    if method:
        model, config = target_and_config(tmp_path, method, family, "partly right")
        settings["speculative_config"] = config | always_drafting(3)
    else:
        model = tiny(family)
    trees = [plan_requests(rng), plan_requests(rng)]
    with start(model, AsyncLLM, **settings, **layout) as llm:
        for requests in [*trees, trees[0]]:
            results = asyncio.run(serve(llm, requests))
            assert_equal_to_reference(model, results)
            for request, result in zip(requests, results, strict=True):
                assert_follows_its_settings(request, result)
        await_settled(llm)
        assert sum(replica["store"]["loaded_bytes"] for replica in llm.status()["replicas"]) > 0
