"""After an update, an engine answers as transformers does on the new weights. A bad update changes nothing."""

import copy
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from dist_engine.engine import tensor_sender
from dist_engine.errors import EngineFailure, InvalidRequest
from dist_engine.layers.draft_logits import RescoredLinear
from dist_engine.models.drafter_loader import load_drafter
from dist_engine.worker import worker
from tests.support.drafters import always_drafting, draft_counts, save_pair
from tests.support.engines import assert_equal_to_reference, generate, start
from tests.support.four_bit import save_4_bit
from tests.support.fp8 import save_fp8
from tests.support.rl import trained
from tests.support.stores import on_disk

EPLB = {"enable_eplb": True, "eplb_config": {"step_interval": 3, "window_size": 3, "num_redundant_experts": 2}}


def saved_tensors(model):
    return load_file(model.path / "model.safetensors")


def assert_serves(llm, model, cached=False):
    results = generate(llm, model.prompts(40, 7))
    assert_equal_to_reference(model, results)
    assert (results[0].num_cached_tokens > 0) == cached
    return results


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """So that tensors, and a matrix and its scales, lie in several chunks."""
    monkeypatch.setattr(tensor_sender, "_HOST_CHUNK_BYTES", 40_000)


@pytest.mark.parametrize(
    ("family", "changes", "layout"),
    [
        ("llama", {"tie_word_embeddings": True}, {"tp": 2, "pp": 2}),
        ("qwen3_moe", {}, {"dp": 2, "ep": True, **EPLB}),
        ("deepseek_v3", {}, {"tp": 2, "dcp": 2}),
        ("qwen3_next", {}, {}),
        ("nemotron_h", {}, {"tp": 2, "ep": True, **EPLB}),
        ("gemma4_text", {}, {"dp": 2}),
        ("gpt_oss", {}, {"load_format": "dummy"}),
    ],
)
def test_updates_from_a_folder_and_from_transformers_tensors(tiny, tmp_path, family, changes, layout):
    first = tiny(family, **changes)
    second = trained(first, tmp_path / "second")
    with start(first, **layout) as llm:
        generate(llm, first.prompts(40, 7), max_tokens=12)
        assert llm.update_weights(second.path) == "1"
        assert_serves(llm, second)
        assert llm.update_weights(first.model.state_dict(), weight_version="back") == "back"
        (span,) = assert_serves(llm, first)[0].outputs[0].weight_versions
        assert (span.version, span.start, span.end) == ("back", 0, 6)
        assert llm.get_weight_version() == "back"
        assert not any(replica["restarts"] for replica in llm.status()["replicas"])


@pytest.mark.parametrize(("save", "form"), [(save_fp8, "block"), (save_4_bit, "gptq-ordered"), (save_4_bit, "nvfp4")])
def test_a_quantized_model_takes_its_own_format_and_no_other(tiny, tmp_path, save, form):
    plain = tiny(hidden_size=128, intermediate_size=256, num_attention_heads=4)
    first = save(plain, tmp_path / "first", form)
    second = save(trained(plain, tmp_path / "plain"), tmp_path / "second", form)
    with start(first, tp=2, enable_sleep_mode=True) as llm:
        llm.sleep(level=2)
        llm.wake_up(["weights"])
        llm.update_weights(second.path)
        llm.wake_up()
        assert_serves(llm, second)
        with pytest.raises(InvalidRequest, match="not in the format that the engine started with"):
            llm.update_weights(plain.model.state_dict())
        llm.update_weights(saved_tensors(first))
        assert_serves(llm, first)


def test_another_activation_order_is_refused(tiny, tmp_path):
    model = save_4_bit(tiny(hidden_size=128, intermediate_size=256, num_attention_heads=4), tmp_path, "gptq-ordered")
    tensors = saved_tensors(model)
    name = "model.layers.1.mlp.down_proj.g_idx"
    with start(model) as llm:
        with pytest.raises(InvalidRequest, match="another activation order"):
            llm.update_weights(tensors | {name: tensors[name].flip(0)})
        assert_serves(llm, model)


def test_weights_are_converted_to_fp8_as_at_a_start(tiny, tmp_path):
    second = trained(tiny(), tmp_path / "second")
    with start(second, quantization="fp8") as fresh, start(tiny(), quantization="fp8") as llm:
        llm.update_weights(second.model.named_parameters())
        prompts = second.prompts(20)
        assert generate(llm, prompts)[0].outputs[0].logprobs == generate(fresh, prompts)[0].outputs[0].logprobs


@pytest.mark.parametrize(("method", "family"), [("mtp", "deepseek_v3"), ("eagle3", "llama")])
def test_a_drafting_model_drafts_as_a_fresh_engine_does(tmp_path, method, family):
    pair = save_pair(tmp_path / "pair", method, family)
    second = trained(pair.target, tmp_path / "second")
    drafts = pair.speculative_config | always_drafting(2)
    with start(pair.target, speculative_config=drafts) as llm:
        llm.update_weights(second.path)
        assert_serves(llm, second)
        with start(second, speculative_config=drafts) as fresh:
            assert_serves(fresh, second)
            assert draft_counts(llm) == draft_counts(fresh)
            assert served_checksums(llm) == served_checksums(fresh)
        llm.update_weights(pair.target.model.state_dict())  # which has no draft head
        assert_serves(llm, pair.target)


def test_a_drafters_4_bit_head_is_made_anew(tmp_path, monkeypatch):
    pair = save_pair(tmp_path / "pair", "mtp", "deepseek_v3")
    second = trained(pair.target, tmp_path / "second")
    heads = []

    def load_with_cheap_head(drafter, report):
        """As on a GPU, for a large vocabulary."""
        load_drafter(drafter, report)
        drafter.replace_head(copy.copy(drafter.lm_head))
        drafter.lm_head.linear = RescoredLinear(drafter.lm_head.linear.weight)
        heads.append(drafter.lm_head.linear)

    monkeypatch.setattr(worker, "load_drafter", load_with_cheap_head)
    with start(pair.target, speculative_config=pair.speculative_config | always_drafting(2)) as llm:
        llm.update_weights(second.path)
    fresh = RescoredLinear(second.model.lm_head.weight.detach())
    without_padding = heads[0].rough[: len(fresh.weight)]
    assert without_padding.dequantized(torch.float32).equal(fresh.rough.dequantized(torch.float32))


def served_checksums(llm):
    return llm._engine._coordinator.fleet.weights.current.checksums


def test_an_update_that_does_not_fit_changes_nothing(tiny, tmp_path):
    model = tiny(tie_word_embeddings=True)
    second = trained(model, tmp_path / "second")
    tensors = saved_tensors(second)
    norm = "model.norm.weight"
    other_rope = shutil.copytree(second.path, tmp_path / "other")
    config = json.loads((other_rope / "config.json").read_text())
    config["rope_parameters"]["rope_theta"] *= 2
    (other_rope / "config.json").write_text(json.dumps(config))
    cut_off = shutil.copytree(second.path, tmp_path / "cut")
    (cut_off / "model.safetensors").write_bytes((second.path / "model.safetensors").read_bytes()[:-9])
    bad_updates = [
        ({name: x for name, x in tensors.items() if name != norm}, f"{norm} is missing"),
        (tensors | {norm: torch.ones(3)}, "has shape"),
        (tensors | {"model.extra.weight": torch.ones(3)}, "not part of the model"),
        (tensors | {norm: tensors[norm].long()}, "does not explain"),
        ([*tensors.items(), (norm, tensors[norm])], "twice"),
        (tensors | {norm: "text"}, "whole tensor"),
        (tmp_path / "absent", "not a folder"),
        (other_rope, "describes another model"),
        (cut_off, "cannot be read"),
    ]
    with start(model, tp=2) as llm:
        assert_serves(llm, model)
        for source, message in bad_updates:
            with pytest.raises(InvalidRequest, match=message):
                llm.update_weights(source)
        assert llm.get_weight_version() == "default"
        assert_serves(llm, model, cached=True)


def test_an_update_that_fails_midway_is_undone_from_a_folder_or_else_stops_the_engine(tiny, tmp_path):
    model = tiny(tie_word_embeddings=True)
    second = trained(model, tmp_path / "second")
    untied = saved_tensors(second) | {"lm_head.weight": model.model.lm_head.weight}
    with start(model) as llm:
        with pytest.raises(InvalidRequest, match="to which it is tied"):
            llm.update_weights(untied)
        assert_serves(llm, model)
        llm.update_weights(saved_tensors(model))
        with pytest.raises(InvalidRequest, match="to which it is tied"):
            llm.update_weights(untied)
        with pytest.raises(EngineFailure, match="no complete weights"):
            generate(llm, [[1, 2]])
        assert llm.status()["replicas"][0]["state"] == "behind"
        llm.update_weights(second.path)
        assert_serves(llm, second)


def test_the_disk_tier_keeps_the_versions_apart_and_knows_a_folder_by_its_contents(tiny, tmp_path):
    model = tiny()
    second = trained(model, tmp_path / "second")
    settings = on_disk(tmp_path / "store")
    with start(model, **settings) as llm:
        assert_serves(llm, model)
        llm.update_weights(second.path)
        assert_serves(llm, second)
    with start(second, **settings) as llm:
        assert_serves(llm, second, cached=True)
    with start(model, **settings) as llm:
        assert_serves(llm, model)
