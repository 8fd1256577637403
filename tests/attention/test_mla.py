"""MLA's forms. tests/models/test_families.py runs them as the CPU chooses them."""

import numpy as np
import pytest
import torch

from dist_engine.attention import mla
from dist_engine.attention.backends import triton_backend, triton_kernels
from dist_engine.attention.checker.requirements import Requirements
from dist_engine.attention.checker.stages import check_backend
from dist_engine.attention.local import LocalPlanner
from dist_engine.attention.metadata import Sequences
from dist_engine.attention.mla import Form
from dist_engine.attention.planners import scratch_bytes
from dist_engine.attention.shapes import RankShapes
from dist_engine.config.engine import resolve
from dist_engine.config.settings import Settings
from dist_engine.parallel.layout import ParallelRank
from tests.support.devices import DEVICE
from tests.support.engines import assert_equal_to_reference, generate, start

SMALL = {"block_size": 4, "max_num_batched_tokens": 24}


@pytest.fixture
def deepseek(tmp_path):
    """A config of DeepSeek-V3's sizes, which are transformers' defaults."""
    from transformers import AutoConfig

    AutoConfig.for_model("deepseek_v3", max_position_embeddings=1 << 20).save_pretrained(tmp_path)
    sizes = {"dtype": "bfloat16", "tensor_parallel_size": 8, "max_num_batched_tokens": 8192}
    return lambda **settings: resolve(Settings(model=str(tmp_path), **sizes | settings), "cpu")


@pytest.fixture
def steps(monkeypatch):
    """The forms of each step's requests."""
    seen, forms = [], mla.MLAPlanner.forms
    monkeypatch.setattr(mla.MLAPlanner, "forms", lambda *given: seen.append(forms(*given)) or seen[-1])
    return seen


@pytest.mark.usefixtures("without_interpreter")
@pytest.mark.parametrize(
    ("family", "layout"),
    [("deepseek_v3", {}), ("deepseek_v3", {"tp": 2, "dcp": 2}), ("glm_moe_dsa", {"tp": 3, "dcp": 3, "interleave": 2})],
    ids=str,
)
def test_every_form_in_one_step_equals_transformers(tiny, monkeypatch, steps, family, layout):
    monkeypatch.setitem(mla.COSTS, "cpu", mla.Costs(absorbed=1.0, launches=2000, few_tokens=3, long_prefix=40))
    model = tiny(family)
    long, fresh, tail = model.prompts(72, 11, 7)
    with start(model, **SMALL, **layout) as llm:
        results = generate(llm, [long, fresh[:2]])
        for prompts in ([fresh, long[:24] + tail[:3], long + tail[:1]], [long + tail[1:4]], [long[:8] + tail[:2]]):
            results += generate(llm, prompts)
    assert_equal_to_reference(model, results)
    assert {form for step in steps for form in step} == set(Form) - {Form.SPARSE if family == "deepseek_v3" else None}
    assert any((np.diff(step) < 0).any() for step in steps), "no step had to be reordered"
    assert any(list(step) == [Form.DECODE] for step in steps), "no chunk went as decodes"


@pytest.mark.usefixtures("without_interpreter")
@pytest.mark.parametrize("layout", [{}, {"tp": 2, "dcp": 2}], ids=str)
def test_a_context_of_several_times_the_scratch_is_expanded_in_passes(tiny, monkeypatch, layout):
    monkeypatch.setattr(mla, "_EXPANSION_BYTES", 1)
    passes, plan = [], mla.Expansion._passes
    monkeypatch.setattr(mla.Expansion, "_passes", lambda *given: passes.append(len(made := plan(*given))) or made)
    model = tiny("deepseek_v3")
    long, tail, *short = model.prompts(117, 22, 9, 6, 10)
    with start(model, **SMALL, **layout) as llm:
        results = generate(llm, [long], prompt_logprobs=1) + generate(llm, [long + tail, *short])
    assert_equal_to_reference(model, results)
    assert results[1].num_cached_tokens > 100 and max(passes) == 5


@pytest.mark.usefixtures("without_interpreter")
def test_a_plugin_that_does_not_declare_the_expanded_form_never_gets_it(tiny, steps):
    model = tiny("deepseek_v3")
    with start(model, attention_backend="dist_engine.attention:TorchBackend", **SMALL) as llm:
        assert_equal_to_reference(model, generate(llm, model.prompts(50, 9)))
    assert steps and not any(Form.EXPANDED in step for step in steps)


def test_the_scratch_does_not_grow_with_the_context(deepseek):
    (size,) = {scratch_bytes(deepseek(max_model_len=length), ParallelRank(0, tp=8)) for length in (1 << 15, 1 << 20)}
    assert size < 513 << 20


@pytest.mark.parametrize(
    ("prefix", "chunk", "form"),
    [
        (0, 8192, Form.EXPANDED),
        (100_000, 512, Form.EXPANDED),
        (100_000, 40, Form.DECODE),
        (0, 200, Form.ABSORBED),
    ],
)
def test_a_gpu_expands_only_where_that_pays(deepseek, prefix, chunk, form):
    shapes = RankShapes.of_each_attention(deepseek(), ParallelRank(0, tp=8))[0]
    attention = mla.MLAPlanner(shapes, LocalPlanner(shapes), object(), None, mla.COSTS["cuda"])
    assert attention.forms(Sequences(np.array([0]), np.array([chunk]), np.array([prefix + chunk]))) == [form]


def test_a_faster_kernel_that_is_wrong_gives_way_to_the_general_one(tiny, monkeypatch):
    choose = triton_backend.prefill_kernel

    def wrong(q, keys, values, table, work, out, lse, *rest):
        out.zero_(), lse.zero_()

    def with_a_wrong_one(layer, device, gluon=True):
        run, tiling = choose(layer, device, False)
        return triton_kernels.AttentionKernel(wrong if gluon and not layer.latent else run, tiling)

    for module in (triton_backend, triton_kernels):
        monkeypatch.setattr(module, "prefill_kernel", with_a_wrong_one)
    model = tiny("deepseek_v3", num_attention_heads=1, num_key_value_heads=1)
    needs = Requirements.of(resolve(Settings(model=str(model.path), dtype="float16"), DEVICE.type), 0, DEVICE)
    backend, verdict = check_backend("TRITON", needs)
    assert backend and verdict.errors["expanded MLA prefill"] < torch.finfo(torch.float16).eps * 2
    assert "Expanded MLA prefill runs TRITON's general kernel, since the faster one failed" in verdict.notes[0]
