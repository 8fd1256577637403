"""Drafting and verification in CUDA graphs: tiny models in float32, and published widths in bfloat16."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from tests.gpu.test_full_width import MODELS, build, mean_gaps, run_alone_and_in_a_batch
from tests.support.drafters import always_drafting, draft_counts, drafting_for_few, save_pair, serve_variously
from tests.support.engines import assert_equal_to_reference, generate, start, start_on_gpu, tokens_of

pytestmark = pytest.mark.gpu

INLINE = {"distributed_executor_backend": "inline"}
FULL_WIDTH = {"dtype": "bfloat16", "skip_tokenizer_init": True, "max_model_len": 4096}
FULL_WIDTH |= {"max_num_batched_tokens": 2048, "num_gpu_blocks_override": 4096}


def accepted_share(llm):
    """Of the drafts' first tokens."""
    drafts, accepted = draft_counts(llm)
    return accepted / drafts


@pytest.mark.parametrize(
    ("method", "family", "layout"),
    [
        ("mtp", "qwen3_5", INLINE),
        ("eagle3", "llama", INLINE),
        ("draft_model", "mistral", INLINE),
        ("ngram", "qwen3_next", INLINE),
        ("mtp", "deepseek_v3", {"tp": 2, "dcp": 2}),
        ("mtp", "deepseek_v32", INLINE),
        ("mtp", "deepseek_v4", INLINE),
        ("mtp", "qwen3_5_moe", {"dp": 2, "ep": True}),
        ("eagle3", "gpt_oss", {"pp": 2}),
    ],
    ids=str,
)
def test_graphs_give_the_tokens_of_no_drafter_and_accept_as_the_cpu_does(tmp_path, method, family, layout):
    pair = save_pair(tmp_path, "eagle3" if method == "ngram" else method, family)
    config = {"method": method, "prompt_lookup_max": 1} if method == "ngram" else pair.speculative_config
    config |= drafting_for_few(3)
    with start(pair.target) as llm:
        wanted = serve_variously(llm, pair.target)
    with start(pair.target, speculative_config=config, max_num_batched_tokens=64) as llm:
        serve_variously(llm, pair.target)
        on_cpu = accepted_share(llm)
    with start_on_gpu(pair.target, speculative_config=config, **layout) as llm:
        results = serve_variously(llm, pair.target)
        assert llm.status()["replicas"][0]["workers"][0]["graphs"]
        # A drafter's stale graph would change no token, only this.
        assert accepted_share(llm) == pytest.approx(on_cpu, abs=0.15)
    assert tokens_of(results) == tokens_of(wanted)
    assert_equal_to_reference(pair.target, results)


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)
    torch.cuda.empty_cache()


def save_with_mtp(model, folder):
    """The MTP layer is a copy of the last. With flat logits and the same noise, it is right about one time in four."""
    tensors, hidden = model.state_dict(), model.config.hidden_size
    last = f"model.layers.{model.config.num_hidden_layers - 1}."
    mtp = {name.replace(last, "mtp.layers.0."): x.clone() for name, x in tensors.items() if name.startswith(last)}
    norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    mtp |= {f"mtp.{name}.weight": torch.zeros(hidden) for name in norms}
    mtp["mtp.fc.weight"] = torch.randn(hidden, 2 * hidden) * 0.02
    save_file(tensors | mtp, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(model.config.to_diff_dict() | {"mtp_num_hidden_layers": 1}))


def test_a_hybrid_that_verifies_in_bfloat16_is_about_as_close_to_float32_as_transformers(folder):
    family, keys = MODELS["Qwen3.5-9B"]
    model = build(family, keys, "cuda")
    save_with_mtp(model, folder)
    with start_on_gpu(folder, speculative_config={"method": "mtp"} | always_drafting(3), **FULL_WIDTH) as llm:
        runs, accepted = run_alone_and_in_a_batch(llm, keys["vocab_size"]), accepted_share(llm)
    gaps = list(mean_gaps(model, runs))
    print(f"{accepted:.0%} accepted", *(f"{run}: {ours:.4f} against {theirs:.4f}." for run, ours, theirs in gaps))
    assert 0.05 < accepted < 0.95 and all(ours <= 1.5 * theirs for _, ours, theirs in gaps), gaps


def test_a_copy_of_the_target_is_nearly_always_right_with_the_4_bit_head(folder, capfd):
    """Its head is large enough to get one, which with no rescoring would miss about one greedy token in four."""
    family, keys = MODELS["Ministral-3-8B"]
    build(family, keys, "cuda").save_pretrained(folder)
    config = {"method": "draft_model", "model": str(folder)} | always_drafting(3)
    with start_on_gpu(folder, speculative_config=config, **FULL_WIDTH) as llm:
        for prompts in ([[1, 2, 3]], [[n] * n for n in range(1, 9)]):
            generate(llm, prompts, max_tokens=128, logprobs=None)
        print(f"{accepted_share(llm):.0%} accepted")
        assert accepted_share(llm) > 0.88
    assert "uses the exact output head" not in "".join(capfd.readouterr())
