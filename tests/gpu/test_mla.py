"""MLA's forms and sparse attention in whole engines, under graphs. test_full_width.py has the published sizes."""

import pytest
import torch

from dist_engine.attention import mla
from dist_engine.attention.checker.requirements import Requirements
from dist_engine.attention.checker.stages import check_backend
from dist_engine.config.engine import resolve
from dist_engine.config.settings import Settings
from tests.support.engines import assert_equal_to_reference, generate, start_on_gpu

pytestmark = pytest.mark.gpu

INLINE = {"distributed_executor_backend": "inline"}


def cold_and_cached(llm, model):
    long, tail, *others = model.prompts(300, 40, 1, 7, 33, 64)
    return generate(llm, [long], max_tokens=12) + generate(llm, [long + tail, long + tail[:2], *others], max_tokens=12)


@pytest.mark.parametrize("eager", [False, True], ids=["graphs", "eager"])
def test_expanding_in_passes_equals_transformers_in_float32(tiny, monkeypatch, eager):
    monkeypatch.setitem(mla.COSTS, "cuda", mla.Costs(absorbed=1.0, launches=0, few_tokens=16, long_prefix=200))
    monkeypatch.setattr(mla, "_EXPANSION_BYTES", 1)
    with start_on_gpu(tiny("deepseek_v3"), enforce_eager=eager, **INLINE) as llm:
        assert_equal_to_reference(tiny("deepseek_v3"), cold_and_cached(llm, tiny("deepseek_v3")))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("deepseek_v32", INLINE),
        ("deepseek_v32", {"tp": 2, "dcp": 2}),
        ("glm_moe_dsa", INLINE | {"enforce_eager": True}),
        ("glm_moe_dsa", {"pp": 3, "device_ids": [0] * 3}),
    ],
    ids=str,
)
def test_sparse_attention_equals_transformers_in_float32(tiny, family, settings):
    with start_on_gpu(tiny(family), **settings) as llm:
        assert_equal_to_reference(tiny(family), cold_and_cached(llm, tiny(family)))


@pytest.mark.parametrize("cache", ["auto", "fp8"])
@pytest.mark.parametrize("family", ["deepseek_v32", "glm_moe_dsa"])
def test_the_published_shapes_pass_the_checker_in_the_fastest_kernels(tmp_path, family, cache):
    """A Gluon kernel that is wrong gives way to the general one, so no other test of an engine would show it."""
    from transformers import AutoConfig

    AutoConfig.for_model(family).save_pretrained(tmp_path)
    layout = {"tensor_parallel_size": 8, "decode_context_parallel_size": 8}
    config = resolve(Settings(model=str(tmp_path), dtype="bfloat16", kv_cache_dtype=cache, **layout), "cuda")
    backend, verdict = check_backend("TRITON", Requirements.of(config, 0, torch.device("cuda", 0)))
    print(verdict.errors, verdict.notes)
    assert not verdict.failures and not backend.general_only
    assert {"expanded MLA prefill", "sparse attention", "the indexer's top k"} <= set(verdict.proven)
