"""Finding the keys that decodes share, proving a backend on them, and serving with them."""

import random
from dataclasses import replace

import numpy as np
import pytest

from dist_engine.attention import dcp, shared_prefixes
from dist_engine.attention.checker.stages import check_backend
from dist_engine.attention.contract import SharedKeys
from dist_engine.attention.shared_prefixes import NO_PREFIXES, find_prefixes, shared_keys
from tests.attention.test_key_ranges import SHARDED, needs_of
from tests.engine.test_speculation import target_and_config
from tests.support.checkpoints import OVERFLOWING, overflowing
from tests.support.drafters import always_drafting
from tests.support.engines import assert_equal_to_reference, generate, start, tokens_of
from tests.support.sharing import share_short_prefixes
from tests.support.simulated_graphs import simulate_graphs

BLOCK = 16
SMALL = {"block_size": 4, "max_num_seqs": 6, "max_num_batched_tokens": 32, "max_model_len": 128}


def random_tables(rng, count):
    """Each request's blocks, which go on from some of an earlier request's, as the prefix cache would give them."""
    new_blocks = iter(range(1, 1 << 20))
    tables = [[]]
    for _ in range(count):
        parent = rng.choice(tables)
        shared = parent[: rng.choice([len(parent), rng.randint(0, len(parent))])]
        tables.append(shared + [next(new_blocks) for _ in range(rng.choice([1, 20, 90]))])
    return tables[1:]


def as_array(tables):
    width = max(map(len, tables))
    return np.array([table + [0] * (width - len(table)) for table in tables], dtype=np.int32)


@pytest.mark.parametrize("seed", range(30))
def test_each_decode_reads_each_of_its_keys_once_from_the_blocks_that_hold_them(seed):
    rng = random.Random(seed)
    tables = random_tables(rng, rng.choice([2, 7, 40]))
    requests = rng.sample(range(len(tables)), k=len(tables) - 1)
    starts = {row: len(tables[row]) * BLOCK - rng.randint(4, 12) for row in requests}
    decodes = [(row, starts[row] + 1 + draft) for row in requests for draft in range(rng.choice([1, 1, 4]))]
    rows, kv_lens = np.array(decodes).T

    tree = find_prefixes(np.array(requests), np.array(list(starts.values())), as_array(tables), BLOCK)
    shared = shared_keys(tree, rows, kv_lens)

    assert sorted(shared.order) == list(range(len(rows)))
    for place, decode in enumerate(shared.order):
        groups = np.flatnonzero((shared.firsts <= place) & (place < shared.firsts + shared.counts))
        assert len(groups) <= SharedKeys.MAX_DEPTH
        reads = [(rows[shared.order[shared.firsts[g]]], shared.key_starts[g], shared.key_stops[g]) for g in groups]
        reads.append((rows[decode], shared.own_starts[place], kv_lens[decode]))
        read = [(key, tables[row][key // BLOCK]) for row, first, stop in reads for key in range(first, stop)]
        assert sorted(read) == [(key, tables[rows[decode]][key // BLOCK]) for key in range(kv_lens[decode])]


def test_nested_prefixes_in_several_groups_are_all_found():
    system, repository, other = (list(range(first, first + 64)) for first in (100, 200, 300))
    tables = [[*system, *repository, 1], [*other, 2], [*system, 3], [*system, *repository, 4], [*other, 5], [6] * 70]
    lens = np.array([len(table) * BLOCK - 1 for table in tables])
    tree = find_prefixes(np.arange(len(tables)), lens, as_array(tables), BLOCK)
    found = {(frozenset(tree.rows[node.first : node.stop]), node.token_start, node.token_stop) for node in tree.nodes}
    assert found == {(frozenset({0, 2, 3}), 0, 1024), (frozenset({0, 3}), 1024, 2048), (frozenset({1, 4}), 0, 1024)}


def test_a_short_prefix_is_not_shared():
    tables = [[*range(1, 17), *range(first, first + 64)] for first in (100, 200)]
    assert find_prefixes(np.arange(2), np.full(2, 1200), as_array(tables), BLOCK) == NO_PREFIXES


@pytest.mark.parametrize("backend", ["TORCH", "TRITON"])
def test_our_backends_prove_them(tiny, backend):
    needs = needs_of(tiny(num_attention_heads=8, num_key_value_heads=1))
    only_sharing = replace(needs, uses=tuple(use for use in needs.uses if use.need.what == "shared prefixes"))
    _, verdict = check_backend(backend, only_sharing)
    assert not verdict.failures and "shared prefixes" in verdict.proven


@pytest.mark.parametrize("name", ["SkipsNestedPrefixes", "ReadsSharedKeysTwice"])
def test_a_backend_that_gets_them_wrong_is_refused(tiny, name):
    (failure,) = check_backend(f"tests.support.backends:{name}", needs_of(tiny()))[1].failures
    assert failure.need.what == "shared prefixes" and "decodes that share nested prefixes" in failure.seen


def serve_a_tree(llm, model, **params):
    """Two groups of requests, one of them nested, beside a request that shares nothing."""
    system, repository, other, alone = model.prompts(26, 19, 33, 9)
    generate(llm, [system + repository, other], max_tokens=1)
    prompts = [[*system, *repository, 1], [*other, 2], [*system, 3], alone, [*system, *repository, 4, 5], [*other, 6]]
    return generate(llm, prompts, max_tokens=10, **params)


@pytest.mark.usefixtures("without_interpreter")
@pytest.mark.parametrize(
    ("family", "layout", "in_graphs"),
    [
        ("llama", {}, False),
        ("llama", SHARDED, True),
        ("deepseek_v3", SHARDED, False),
        ("deepseek_v3", {}, True),
        ("qwen3_5", {}, True),
        ("gpt_oss", {}, False),
    ],
    ids=str,
)
def test_requests_that_read_their_prefixes_once_equal_transformers(tiny, monkeypatch, family, layout, in_graphs):
    batches = share_short_prefixes(monkeypatch)
    if in_graphs:
        simulate_graphs(monkeypatch)
    with start(tiny(family), **SMALL, **layout) as llm:
        batches.clear()
        assert_equal_to_reference(tiny(family), serve_a_tree(llm, tiny(family)))
    assert max(shared.counts.max() for shared in batches) >= 2


@pytest.mark.usefixtures("without_interpreter")
def test_ranks_capture_the_same_graphs_where_only_one_has_enough_heads_to_gain(tiny, monkeypatch):
    batches = share_short_prefixes(monkeypatch)
    simulate_graphs(monkeypatch)
    monkeypatch.setattr(shared_prefixes, "_MAX_HEADS_PER_KV_HEAD", 1)
    model = tiny(num_attention_heads=3, num_key_value_heads=1, hidden_size=48)
    with start(model, tp=2, startup_timeout=20, **SMALL) as llm:
        batches.clear()
        assert_equal_to_reference(model, serve_a_tree(llm, model))
    assert batches


@pytest.mark.usefixtures("without_interpreter")
def test_the_choices_of_one_request_read_their_prompt_once(tiny, monkeypatch):
    batches = share_short_prefixes(monkeypatch)
    with start(tiny(), **SMALL) as llm:
        batches.clear()
        (result,) = generate(llm, tiny().prompts(43), n=4, temperature=1.0, seed=0)
    assert_equal_to_reference(tiny(), [replace(result, outputs=[choice]) for choice in result.outputs])
    assert (batches[-2].counts[0], batches[-2].key_stops[0]) == (4, 40)


@pytest.mark.usefixtures("without_interpreter")
@pytest.mark.parametrize(
    ("method", "family", "layout"), [("mtp", "qwen3_5", {}), ("mtp", "deepseek_v3", SHARDED), ("ngram", "mistral", {})]
)
def test_drafts_read_their_requests_keys_once(tmp_path, monkeypatch, method, family, layout):
    batches = share_short_prefixes(monkeypatch)
    simulate_graphs(monkeypatch)
    model, config = target_and_config(tmp_path, method, family, "partly right")
    with start(model, speculative_config=config | always_drafting(3), **SMALL, **layout) as llm:
        batches.clear()
        assert_equal_to_reference(model, generate(llm, model.prompts(40), max_tokens=40))
        assert max(shared.counts.max() for shared in batches) == 4
        assert_equal_to_reference(model, serve_a_tree(llm, model))


@pytest.mark.usefixtures("without_interpreter")
def test_a_request_that_overflows_harms_none_that_shares_its_prefix(tiny, tmp_path, monkeypatch):
    batches = share_short_prefixes(monkeypatch)
    prefix = list(range(40, 74))
    with start(overflowing(tiny(), tmp_path), dtype="float16", **SMALL) as llm:
        wanted = tokens_of(generate(llm, [[*prefix, 5]]))
        batches.clear()
        guilty, *clean = generate(llm, [[*prefix[:32], OVERFLOWING], [*prefix[:32], 7], [*prefix, 5]])
    assert guilty.outputs[0].finish_reason == "error"
    assert batches and tokens_of(clean)[1:] == wanted


@pytest.mark.usefixtures("without_interpreter")
@pytest.mark.parametrize(
    "settings",
    [
        {"attention_backend": "tests.support.backends:NoSharedPrefixes"},
        {"deterministic": True},
        {"disable_cascade_attn": True},
    ],
    ids=str,
)
def test_where_sharing_is_off_each_decode_reads_alone(tiny, monkeypatch, settings):
    batches = share_short_prefixes(monkeypatch)
    with start(tiny(), **SMALL, **settings) as llm:
        batches.clear()
        assert_equal_to_reference(tiny(), serve_a_tree(llm, tiny()))
    assert not batches


@pytest.mark.usefixtures("without_interpreter")
@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_under_dcp_a_short_chunk_after_a_long_prefix_gathers_no_keys(tiny, monkeypatch, family):
    share_short_prefixes(monkeypatch)
    gathered = []
    whole = dcp.ShardedKeys.whole
    monkeypatch.setattr(dcp.ShardedKeys, "whole", lambda *given: gathered.append(given[1]) or whole(*given))
    (history,) = tiny(family).prompts(96)
    with start(tiny(family), **SMALL, **SHARDED) as llm:
        generate(llm, [history], max_tokens=1)
        assert gathered
        gathered.clear()
        results = generate(llm, [[*history, 1, 2, 3]])
    assert not gathered and results[0].num_cached_tokens == 96
    assert_equal_to_reference(tiny(family), results)
