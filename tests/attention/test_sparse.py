"""Sparse attention in whole engines. tests/models/test_families.py takes both families through the layouts."""

import shutil
import statistics

import pytest
import torch
from safetensors.torch import load_file, save_file

from dist_engine.attention import indexer
from dist_engine.config.engine import resolve
from dist_engine.config.settings import Settings
from dist_engine.kernels.fp8 import FP8
from dist_engine.scheduler.speculation import Acceptance
from tests.support.checkpoints import as_reference, overflowing
from tests.support.drafters import save_pair
from tests.support.engines import (
    assert_equal_to_reference,
    assert_overflow_harms_no_other,
    generate,
    logprob_gaps,
    start,
    tokens_of,
)

pytestmark = pytest.mark.usefixtures("without_interpreter")
SMALL = {"block_size": 4, "max_num_batched_tokens": 48}


def reloaded(path, **changes):
    from transformers import AutoModelForCausalLM

    return as_reference(AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32, **changes))


def mean_gap(model, results):
    return statistics.mean(gap for result in results for gap in logprob_gaps(model, result))


def test_a_context_of_many_times_the_top_k_is_scored_in_rounds(tiny, monkeypatch):
    monkeypatch.setattr(indexer, "_SCORES_BYTES", 3 * 512 * 4)
    model = tiny("deepseek_v32")
    with start(model, tp=2, dcp=2, **SMALL) as llm:
        results = generate(llm, model.prompts(330, 13, 12, 11, 1, 30, 2, 5), max_tokens=14)
    assert_equal_to_reference(model, results)
    assert mean_gap(reloaded(model.path, index_topk=13), results) > 1e-2, "one more key would go unseen"


@pytest.mark.parametrize("layout", [{}, {"tp": 3, "dcp": 3, "interleave": 2}], ids=str)
def test_of_equal_scores_the_earliest_keys_are_picked_under_any_layout(tiny, tmp_path, layout):
    path = shutil.copytree(tiny("deepseek_v32").path, tmp_path / "tied")
    tensors = load_file(path / "model.safetensors")
    save_file({name: x * ("weights_proj" not in name) for name, x in tensors.items()}, path / "model.safetensors")
    reference = reloaded(path)

    def earliest(_, __, picks):
        return torch.arange(12).minimum(torch.arange(picks.shape[1])[:, None]).to(picks).expand_as(picks)

    for layer in reference.model.layers:
        layer.self_attn.indexer.register_forward_hook(earliest)
    with start(path, **SMALL, **layout) as llm:
        assert_equal_to_reference(reference, generate(llm, tiny("deepseek_v32").prompts(60, 20)))


@pytest.mark.parametrize("layout", [{}, {"tp": 2, "dcp": 2}], ids=str)
def test_an_fp8_cache_equals_transformers_with_the_latent_and_the_indexers_keys_rounded(tiny, monkeypatch, layout):
    from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa as modeling

    model = tiny("glm_moe_dsa")
    with start(model, kv_cache_dtype="fp8", **SMALL, **layout) as llm:
        results = generate(llm, model.prompts(3, 70))
    assert mean_gap(model.model, results) > 1e-2

    expand, rotate = modeling.GlmMoeDsaAttention.expand_kv, modeling.apply_rotary_pos_emb_interleave
    reference, rope_dim = reloaded(model.path), model.model.config.qk_rope_head_dim

    def rounded(x):
        return x.to(FP8).float()

    def rotate_and_round_keys(*given, **keys):
        q, k = rotate(*given, **keys)
        return q, rounded(k)

    def round_what_is_not_rotated(_, __, k):
        return torch.cat([k[..., :rope_dim], rounded(k[..., rope_dim:])], dim=-1)

    monkeypatch.setattr(modeling.GlmMoeDsaAttention, "expand_kv", lambda self, *x: expand(self, *map(rounded, x)))
    monkeypatch.setattr(modeling, "apply_rotary_pos_emb_interleave", rotate_and_round_keys)
    for theirs in filter(None, (layer.self_attn.indexer for layer in reference.model.layers)):
        theirs.k_norm.register_forward_hook(round_what_is_not_rotated)
    # A mean, since float32's noise can tip a single value over to the next FP8 number.
    assert mean_gap(reference, results) < 1e-3


def test_scores_that_overflow_harm_no_other_request(tiny, tmp_path):
    with start(overflowing(tiny("deepseek_v32"), tmp_path), dtype="float16", tp=2, dcp=2, **SMALL) as llm:
        assert_overflow_harms_no_other(llm)


@pytest.mark.parametrize("layout", [{"pp": 3}, {"pp": 2, "tp": 2, "dcp": 2}, {"pp": 2, "dp": 2, "ep": True}], ids=str)
def test_picks_cross_stages_that_have_no_indexer(tiny, layout):
    model = tiny("glm_moe_dsa", num_hidden_layers=5, indexer_types=["full", "shared", "shared", "shared", "full"])
    stages = resolve(Settings(model=str(model.path), pipeline_parallel_size=layout["pp"]), "cpu").stages
    assert stages[1].start in (1, 2, 3)
    with start(model, **SMALL, **layout) as llm:
        assert_equal_to_reference(model, generate(llm, model.prompts(70, 3, 14)) + generate(llm, model.prompts(2)))


@pytest.mark.parametrize(
    ("family", "layout"), [("deepseek_v32", {}), ("glm_moe_dsa", {"tp": 2, "dcp": 2, "pp": 2})], ids=str
)
def test_the_mtp_layer_picks_its_own_keys_and_changes_no_token(tmp_path, monkeypatch, family, layout):
    verified, record = [], Acceptance.record
    monkeypatch.setattr(Acceptance, "record", lambda self, *counts: (verified.append(counts), record(self, *counts)))
    sparse_layers = {"indexer_types": None, "index_topk_pattern": "FFS"} if family == "glm_moe_dsa" else {}
    pair = save_pair(tmp_path, "mtp", family, **sparse_layers)
    config = {"method": "mtp", "num_speculative_tokens": 3, "num_speculative_tokens_per_batch_size": [[1, 9, 3]]}
    (prompt,) = pair.target.prompts(55)
    with start(pair.target, speculative_config=config, **SMALL, **layout) as llm:
        results = generate(llm, [prompt], max_tokens=40)
    assert_equal_to_reference(pair.target, results)
    tokens, known = prompt + tokens_of(results)[0], len(prompt) + 1
    for drafted, accepted in verified:
        drafts = []
        for _ in range(drafted):
            drafts.append(int(pair.draft_logits(tokens[:known], drafts)[-1].argmax()))
        assert accepted == next((n for n, draft in enumerate(drafts) if draft != tokens[known + n]), drafted)
        known += accepted + 1
    assert len({accepted for _, accepted in verified}) > 1
