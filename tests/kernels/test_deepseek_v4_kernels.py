"""The kernels that DeepSeek-V4 adds, and mHC's. test_families.py compares their references with transformers."""

import pytest
import torch

from dist_engine.config.engine import resolve
from dist_engine.config.model import MoESpec, StreamsSpec
from dist_engine.config.settings import Settings
from dist_engine.kernels import registry as kernels
from dist_engine.layers.kernel_table import KernelTable
from dist_engine.parallel.groups import Groups
from dist_engine.parallel.layout import ParallelRank
from dist_engine.worker import deepseek_v4_proofs
from dist_engine.worker.fallbacks import prove_or_fall_back
from dist_engine.worker.stream_proofs import stream_proof
from tests.support.devices import DEVICE
from tests.support.engines import assert_equal_to_reference, generate, start

_ATTENTION_KERNELS = (kernels.rotate_and_store, kernels.pool_entries, kernels.list_slots, kernels.finish_heads)


def error_of(proof):
    return proof.measure(proof.run(), proof.reference())


def config_of(model, **settings):
    return resolve(Settings(model=str(model.path), **{"dtype": "float32"} | settings), "cuda")


@pytest.mark.parametrize(
    ("settings", "rank", "tolerance"),
    [
        # Heads that fill no tile, and a pool that is longer than a tile and than a block.
        ({"block_size": 4, "hf_overrides": {"head_dim": 24, "partial_rotary_factor": 0.25}}, 0, 1e-5),
        ({"block_size": 32, "tensor_parallel_size": 2, "decode_context_parallel_size": 2}, 1, 1e-5),
        ({"block_size": 8, "kv_cache_dtype": "fp8", "dtype": "float16"}, 0, 0.02),
    ],
    ids=["small blocks", "DCP", "FP8"],
)
def test_the_kernels_around_attention_equal_their_references(tiny, settings, rank, tolerance):
    rates = {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 16}}
    config = config_of(tiny("deepseek_v4"), **settings | {"hf_overrides": rates | settings.get("hf_overrides", {})})
    (trial,) = deepseek_v4_proofs.compressed_attention_trials(config, ParallelRank.of(config, rank), DEVICE)
    errors = [error_of(proof) for proof in trial.proofs]
    assert len(errors) == 11 and all(error <= tolerance for error in errors), errors


@pytest.mark.parametrize("by_token_id", [False, True])
def test_the_router_equals_its_reference(by_token_id):
    spec = MoESpec(count=11, active=3, width=8, normalize=True, scoring="sqrt_softplus", by_token_id=by_token_id)
    assert error_of(deepseek_v4_proofs.router_proof(spec, DEVICE)) < 1e-4


@pytest.mark.parametrize(("count", "hidden_size", "tokens", "longest_short_step"), [(4, 1100, 2, 256), (3, 600, 17, 4)])
def test_hyper_connections_equal_their_reference(monkeypatch, count, hidden_size, tokens, longest_short_step):
    monkeypatch.setattr("dist_engine.kernels.triton.streams._MAX_SHORT_STEP", longest_short_step)
    spec = StreamsSpec(count=count, sinkhorn_iterations=3, eps=1e-3)
    assert error_of(stream_proof(spec, hidden_size, tokens, torch.float32, DEVICE)) < 1e-5


def test_one_wrong_entry_makes_the_references_serve(tiny, monkeypatch, fresh_choices):
    def skips_the_first_pool(rope_table, tokens, caches, poolings, eps):
        later = tokens._replace(rows=tokens.rows.masked_fill(tokens.positions < 8, -1))
        kernels.pool_entries.reference(rope_table, later, caches, poolings, eps)

    for kernel in _ATTENTION_KERNELS:
        monkeypatch.setattr(kernel, "on_gpu", kernel.reference)
    monkeypatch.setattr(kernels.pool_entries, "on_gpu", skips_the_first_pool)
    config = config_of(tiny("deepseek_v4"))
    (trial,) = deepseek_v4_proofs.compressed_attention_trials(config, ParallelRank(0), DEVICE)
    (note,) = prove_or_fall_back(trial, Groups(), DEVICE)
    assert "in torch" in note and "pool_entries is off by" in note
    assert all(KernelTable().proven(kernel) is kernel.reference for kernel in _ATTENTION_KERNELS)
    assert not fresh_choices.fit_in_graphs


@pytest.mark.skipif(DEVICE.type == "cuda", reason="tests/gpu serves it on a GPU")
def test_a_model_on_these_kernels_equals_transformers(tiny, monkeypatch):
    """A layer's tensors are parts of wider ones, and its caches lie among other layers'."""
    for kernel in (*_ATTENTION_KERNELS, kernels.connect_streams, kernels.select_experts):
        monkeypatch.setattr(kernel, "on_cpu", kernel.on_gpu)
    model = tiny("deepseek_v4", hc_sinkhorn_iters=2)
    with start(model, block_size=4, max_num_batched_tokens=12) as llm:
        assert_equal_to_reference(model, generate(llm, model.prompts(19), max_tokens=3))
