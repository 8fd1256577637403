"""No layout and no neighbour changes a result."""

import threading
import time
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dist_engine import SamplingParams
from dist_engine.errors import Refusal
from dist_engine.parallel.groups import Group
from dist_engine.worker.cache_memory import CacheMemory
from tests.support.backends import Recording
from tests.support.engines import assert_equal_to_reference, generate, start, tokens_of
from tests.support.processes import wait_until


def divisors(number):
    return st.sampled_from([n for n in range(1, number + 1) if number % n == 0])


@st.composite
def cases(draw):
    heads, kv_heads = draw(st.sampled_from([(1, 1), (4, 4), (5, 1), (7, 1), (6, 2), (9, 3), (8, 2), (10, 5)]))
    tp, block_size = draw(st.integers(1, min(heads, 8))), draw(st.sampled_from([1, 2, 4, 6, 16]))
    layout = {"tp": tp, "dcp": draw(divisors(tp)), "dp": draw(st.integers(1, 2)), "block_size": block_size}
    layout |= {"interleave": draw(divisors(block_size)), "max_num_batched_tokens": draw(st.integers(5, 70))}
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": 8, "hidden_size": 8 * heads}
    family = draw(st.sampled_from(["llama", "qwen3", "mistral"]))
    return family, sizes, layout, draw(st.lists(st.integers(1, 90), min_size=1, max_size=4))


@settings(max_examples=50)
@given(cases())
def test_any_layout_equals_transformers(tiny, case):
    family, sizes, layout, lengths = case
    model = tiny(family, **sizes)
    with start(model, **layout) as llm:
        assert_equal_to_reference(model, generate(llm, model.prompts(*lengths), max_tokens=4))


def test_a_one_token_prompt_leaves_most_shards_empty_beside_a_long_one(tiny):
    with start(tiny(), tp=4, dcp=4) as llm:
        assert_equal_to_reference(tiny(), generate(llm, tiny().prompts(1, 300)))


def test_prompts_around_the_chunk_size_under_dcp(tiny):
    with start(tiny(), tp=2, dcp=2, max_num_batched_tokens=37) as llm:
        for prompts in ([each] for each in tiny().prompts(1, 36, 37, 38, 129)):
            assert_equal_to_reference(tiny(), generate(llm, prompts))
        assert_equal_to_reference(tiny(), generate(llm, tiny().prompts(1, 36, 37, 38, 129, seed=1)))


def test_prefixes_that_end_around_a_block_are_shared_under_dcp(tiny):
    first, *tails = tiny().prompts(40, 9, 9, 9, 9, 9)
    with start(tiny(), tp=2, dcp=2, block_size=16) as llm:
        generate(llm, [first])
        results = generate(llm, [first[:n] + tail for n, tail in zip((15, 16, 17, 32, 33), tails, strict=True)])
    assert_equal_to_reference(tiny(), results)
    assert [result.num_cached_tokens for result in results] == [0, 0, 0, 32, 32]


@pytest.mark.parametrize("tp", [2, 3])
def test_a_vocabulary_that_does_not_divide_never_yields_its_padding(tiny, tp):
    model = tiny(vocab_size=1001)
    with start(model, tp=tp) as llm:
        assert_equal_to_reference(model, generate(llm, [[1000, 0, 511, 512, 335, 336]]))
        results = generate(llm, [[1]], n=128, max_tokens=60, temperature=1e6, seed=0, logprobs=None)
    assert max(map(max, tokens_of(results))) == 1000


@pytest.mark.parametrize("layout", [{}, {"tp": 2, "dcp": 2, "block_size": 8}], ids=str)
def test_preemption_in_a_cache_full_of_large_values_changes_nothing(tiny, monkeypatch, layout):
    allocate = CacheMemory.allocate

    def allocate_dirty(*arguments):
        caches = allocate(*arguments)
        for cache in caches.values():
            cache.keys.fill_(1e4), cache.values.fill_(-1e4)
        return caches

    monkeypatch.setattr(CacheMemory, "allocate", allocate_dirty)
    with start(tiny(), num_gpu_blocks_override=7, max_model_len=100, **layout) as llm:
        assert_equal_to_reference(
            tiny(), generate(llm, tiny().prompts(20, 30, 10, 25), max_tokens=50, prompt_logprobs=1)
        )
        (replica,) = llm.status()["replicas"]
    assert replica["preemptions"] > 0 == replica["kv_cache_usage"]


@pytest.mark.parametrize("backend", ["TORCH", pytest.param("TRITON", marks=pytest.mark.slow)])
@pytest.mark.parametrize("layout", [{}, {"tp": 2, "dcp": 2}], ids=str)
def test_lengths_around_a_sliding_window(tiny, layout, backend):
    if backend == "TRITON" and torch.cuda.is_available():
        pytest.skip("runs in Triton's interpreter")
    model = tiny("mistral", num_attention_heads=2, num_key_value_heads=1, num_hidden_layers=1)
    # The interpreter keeps its state in globals, so its ranks cannot be threads.
    executor = "mp" if backend == "TRITON" else "inline"
    with start(model, attention_backend=backend, distributed_executor_backend=executor, **layout) as llm:
        assert_equal_to_reference(model, generate(llm, model.prompts(14, 15, 16, 17, 50), max_tokens=3))


def test_a_seeded_request_is_the_same_alone_in_company_preempted_and_on_either_replica(tiny):
    own, *others = tiny().prompts(12, 30, 25, 28)
    params = {"temperature": 1, "seed": 11, "top_p": 0.95, "presence_penalty": 0.5, "max_tokens": 50}
    with start(tiny()) as llm:
        (wanted,) = tokens_of(generate(llm, [own], **params))
        assert tokens_of(generate(llm, [own], **params | {"seed": 12})) != [wanted]
    with start(tiny(), tp=2, dp=2, num_gpu_blocks_override=6, max_model_len=90, enable_prefix_caching=False) as llm:
        assert tokens_of(generate(llm, [*others, *[own] * 4], **params))[3:] == [wanted] * 4
        assert all(replica["preemptions"] for replica in llm.status()["replicas"])


def test_each_rank_stores_its_share_of_the_tokens(tiny, monkeypatch):
    allocate, caches = CacheMemory.allocate, {}

    def remember(*arguments):
        caches[threading.current_thread().name] = allocated = allocate(*arguments)
        return allocated

    monkeypatch.setattr(CacheMemory, "allocate", remember)
    with start(tiny(), tp=6, dcp=3, num_gpu_blocks_override=11) as llm:
        generate(llm, tiny().prompts(99), max_tokens=1)
        assert [int(each[0, "kv"].keys.flatten(0, 1).any(dim=-1).sum()) for each in caches.values()] == [33] * 6


def test_a_prompt_too_long_for_plain_tp_is_served_under_dcp_with_the_same_memory(tiny):
    model, memory = tiny(num_key_value_heads=1), {"kv_cache_memory_bytes": 20_000, "max_model_len": 400, "tp": 3}
    with pytest.raises(Refusal, match="holds 144 tokens"):
        start(model, **memory)
    with start(model, dcp=3, **memory) as llm:
        assert_equal_to_reference(model, generate(llm, model.prompts(390)))


def test_dcp_8_holds_8_times_the_latent_tokens(tiny):
    def capacity(dcp):
        with start(
            tiny("deepseek_v3", num_attention_heads=8, num_key_value_heads=8), tp=8, dcp=dcp, kv_cache_memory_bytes="1M"
        ) as llm:
            return llm.status()["kv_cache_tokens"]

    assert capacity(8) == 8 * capacity(1) == 8 * (2**20 // (2 * 40 * 4 * 16) * 16)


@pytest.mark.parametrize(
    ("dcp", "wanted"), [(1, {"all_reduce": 2}), (2, {"all_reduce": 2, "all_gather": 1, "all_to_all": 1})]
)
def test_collectives_in_each_layer_of_a_decode_step(tiny, monkeypatch, dcp, wanted):
    calls = []

    def counting(original):
        def counted(group, *arguments, **options):
            calls.extend([original.__name__] * (group.size > 1 and group.rank == 0))
            return original(group, *arguments, **options)

        return counted

    for name in ("all_reduce", "all_gather", "all_to_all", "reduce_scatter"):
        monkeypatch.setattr(Group, name, counting(getattr(Group, name)))

    def count(layers, max_tokens):
        with start(tiny(num_hidden_layers=layers), tp=2, dcp=dcp) as llm:
            calls.clear()
            generate(llm, [[1, 2, 3]], max_tokens=max_tokens)
            return Counter(calls)

    assert (count(3, 2) - count(3, 1)) - (count(2, 2) - count(2, 1)) == wanted


def test_replicas_under_expert_parallelism_step_together_and_rest_together(tiny, monkeypatch):
    model, name = tiny("qwen3_moe"), "tests.support.backends:Recording"
    exchanges, all_gather = [], Group.all_gather
    monkeypatch.setattr(Group, "all_gather", lambda *arguments: exchanges.append(1) or all_gather(*arguments))
    with start(model, dp=2, ep=True, attention_backend=name, enable_prefix_caching=False) as llm:

        def counts_in(*lengths):
            """A replica can start before its peer's request arrives, so this tries until they coincide."""
            Recording.counts.clear()
            assert_equal_to_reference(model, generate(llm, model.prompts(*lengths), max_tokens=30))
            return {tuple(sorted(counts)) for counts in Recording.counts}

        assert counts_in(1) == {(0, 1)}
        wait_until(lambda: (64, 64) in counts_in(64, 64))
        wait_until(lambda: (1, 64) in counts_in(64, 1))
        # A stop string aborts one replica's request while the other's goes on.
        params = [
            SamplingParams(max_tokens=30, allowed_token_ids=[70], stop="ggg"),
            SamplingParams(max_tokens=30, logprobs=1),
        ]
        aborted, other = llm.generate(model.prompts(5, 9), params, use_tqdm=False)
        assert len(aborted.outputs[0].token_ids) == 3
        assert_equal_to_reference(model, [other])

        def resting():
            """Idle replicas plan no attention even if they spin, so this counts their exchanges of token counts."""
            exchanges.clear()
            time.sleep(0.3)
            return not exchanges

        assert exchanges
        wait_until(resting, 5)


@pytest.mark.parametrize("layout", [{}, {"tp": 2, "dcp": 2}], ids=str)
def test_64_phi3_requests_each_use_their_own_rope_factors(tiny, layout):
    factors = {"rope_type": "longrope", "short_factor": [1.0, 1.5], "long_factor": [3.0, 9.0]}
    sizes = {"original_max_position_embeddings": 40, "partial_rotary_factor": 0.5, "sliding_window": 262144}
    model = tiny("phi3", rope_parameters=factors, **sizes)
    (shared,) = model.prompts(32, seed=3)
    lengths = [*range(3, 19), *range(33, 43), *range(35, 41), *range(60, 76)]
    prompts = model.prompts(*lengths) + [shared + tail for tail in model.prompts(*range(1, 17), seed=4)]
    with start(model, block_size=8, max_num_batched_tokens=100, **layout) as llm:
        assert len(prompts) == 64
        assert_equal_to_reference(model, generate(llm, prompts), stepwise=True)


def test_disabling_the_window_limits_the_context_to_it(tiny):
    with start(tiny("mistral"), disable_sliding_window=True) as llm:
        assert llm.status()["max_model_len"] == 15
        assert_equal_to_reference(tiny("mistral"), generate(llm, tiny("mistral").prompts(9)))
