import json
import re
import shlex

import pytest
import torch

from dist_engine.attention import registry
from dist_engine.attention.checker.choice import choose_backend
from dist_engine.attention.checker.verdict import Verdict
from dist_engine.config.engine import resolve
from dist_engine.config.settings import Settings
from dist_engine.errors import Refusal
from dist_engine.kernels import registry as kernels
from dist_engine.models.checkpoint import Checkpoint
from tests.support.engines import assert_equal_to_reference, generate, start
from tests.support.processes import ROOT, run_command

pytestmark = pytest.mark.usefixtures("without_interpreter")
DCP = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}
DP = {"data_parallel_size": 2}
LSE, METADATA = "LSE, needed by --decode-context-parallel-size 2", "metadata, needed by --data-parallel-size 2"
FAULTS = [
    ("DeclaresNoLse", DCP, [LSE, "does not return the LSE"]),
    ("TakesNoLse", DCP, [LSE, "return_lse"]),
    ("ReturnsNoLse", DCP, [LSE, "LSE is missing"]),
    ("Base2", DCP, [LSE, "1.4427 times", "base 2"]),
    ("Transposed", DCP, [LSE, "transposed"]),
    ("InfiniteWhenEmpty", DCP, [LSE, "empty shard", "+inf"]),
    ("NanWhenEmpty", DCP, [LSE, "empty shard", "nan"]),
    ("ShiftedLse", DCP, [LSE, "off by up to 0.25"]),
    ("TakesNoDpMetadata", DP, [METADATA, "max_num_tokens_across_dp"]),
    ("PassesDpMetadataOn", DP, [METADATA, "unexpected keyword argument 'max_num_tokens_across_dp'"]),
    ("DividesByIdleReplicas", DP, [METADATA, "ZeroDivisionError"]),
    ("TakesNeither", DCP | DP, [LSE, METADATA]),
    ("TakesAnotherBatch", {}, ["TakesAnotherBatch", "slot_mapping"]),
    ("OldLibrary", {}, [f"pytest {pytest.__version__}", "'softcap'", "Versions 2.5 to 2.8 work"]),
    ("OldUndeclaredLibrary", {}, ["takes 4 positional arguments but 6", "arguments differ"]),
    ("BuiltForAnotherTorch", {}, ["undefined symbol: _ZN3c10", "built for another torch"]),
    ("DependsOnNeighbours", {}, ["depends on the other requests"]),
    ("IgnoresTheWindow", {}, ["relative error"]),
    ("ReadsWholeBlocks", {}, ["relative error"]),
    ("TakesSharedBlocksForOneRequest", {}, ["decodes that share their blocks, as drafts do"]),
    ("Raises", {}, ["RuntimeError: no kernel image is available"]),
    ("Narrow", {}, ["--dtype float32", "--block-size 16", "sliding window"]),
    ("DeclaresNoLse", {"kv_cache_dtype": "fp8"}, ["FP8 cache, needed by --kv-cache-dtype fp8"]),
    ("MisreadsFp8", {"kv_cache_dtype": "fp8"}, ["FP8 cache, needed by", "passes with a cache that is not FP8"]),
    ("Missing", {}, ["has no attribute 'Missing'"]),
]


def plugin(name):
    return f"tests.support.backends:{name}"


def refusal_of(model, **settings):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Refusal) as caught:
        patch.setattr(Checkpoint, "__init__", lambda *_: pytest.fail("weights were read"))
        start(model, **settings)
    return str(caught.value)


def advice_in(refusal):
    """Each way out that the hint offers, as settings."""
    hint = re.search(r"^  (?:Either|To start,) (.*)", refusal, re.MULTILINE | re.DOTALL)[1]
    ways = [re.findall(r"--([\w-]+) ([\w:.]*\w)", way) for way in re.split(r"\bor\b", hint)]
    return [{name.replace("-", "_"): value for name, value in way} for way in ways]


@pytest.mark.parametrize(("name", "layout", "causes"), FAULTS, ids=[fault[0] for fault in FAULTS])
def test_a_broken_backend_is_refused_with_its_cause_and_each_hint_starts(tiny, name, layout, causes):
    model, settings = tiny("mistral"), layout | {"attention_backend": plugin(name)}
    refusal = refusal_of(model, **settings)
    assert all(cause in refusal for cause in causes), refusal
    ways = advice_in(refusal)
    assert ways[0] == {"attention_backend": "TORCH"}
    assert len(ways) == (2 if layout or name == "Narrow" else 1)
    for way in ways:
        with start(model, **settings | way) as llm:
            assert len(generate(llm, [[1, 2, 3]])[0].outputs[0].token_ids) == 6


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("TakesNoLse", {"tp": 2, "dp": 2}),
        ("Base2", {"tp": 2, "dp": 2}),
        ("TakesNoDpMetadata", DCP),
        ("TakesNeither", {"tp": 2}),
    ],
    ids=str,
)
def test_a_fault_that_the_layout_cannot_meet_does_not_refuse(tiny, name, layout):
    with start(tiny(), attention_backend=plugin(name), **layout) as llm:
        assert_equal_to_reference(tiny(), generate(llm, tiny().prompts(3, 40)))


def test_a_backend_with_no_latent_attention_is_refused_for_deepseek(tiny):
    assert "MLA" in refusal_of(tiny("deepseek_v3"), attention_backend=plugin("DeclaresNoLse"))


@pytest.mark.parametrize(
    ("name", "family", "causes"),
    [
        ("IsAlwaysCausal", "deepseek_v3", ["expanded MLA prefill, needed by its own claim", "that see all of"]),
        ("Recording", "deepseek_v32", ["sparse attention, needed by the model", "declares no `sparse`"]),
        ("ReadsPicksWhilePlanning", "deepseek_v32", ["sparse attention, needed by the model", "relative error"]),
    ],
    ids=str,
)
def test_mlas_other_forms_are_proven(tiny, name, family, causes):
    refusal = refusal_of(tiny(family), attention_backend=plugin(name))
    assert all(cause in refusal for cause in causes), refusal
    assert advice_in(refusal) == [{"attention_backend": "TORCH"}]


@pytest.mark.parametrize(
    ("kernel", "spoil", "cause"),
    [
        ("index_scores", lambda q, weights, *rest: (q, weights.abs(), *rest), "a score is off"),
        ("keep_top_k", lambda scores, ids, lengths, k: (scores, ids, lengths.clamp(max=8 * k), k), "not the top"),
        ("find_slots", lambda picks, table, *rest: (picks, table.sort().values, *rest), "slots in the cache"),
    ],
    ids=["scores", "top k", "slots"],
)
def test_a_fault_in_the_indexers_kernels_is_refused(tiny, monkeypatch, kernel, spoil, cause):
    right = getattr(kernels, kernel)
    monkeypatch.setattr(kernels, kernel, lambda *arguments: right(*spoil(*arguments)))
    refusal = refusal_of(tiny("deepseek_v32"))
    assert "the indexer's top k, needed by the model" in refusal and cause in refusal


@pytest.mark.parametrize("name", ["DeclaresNoLse", "Base2"])
def test_attention_sinks_need_a_right_lse_under_any_layout(tiny, name):
    refusal = refusal_of(tiny("gpt_oss"), attention_backend=plugin(name), max_model_len=64)
    assert "softmax LSE, needed by the model's attention sinks" in refusal
    assert advice_in(refusal) == [{"attention_backend": "TORCH"}]


def test_a_drafters_window_is_asked_of_the_backend_too(tiny):
    drafter = {"method": "draft_model", "model": str(tiny("mistral").path), "num_speculative_tokens": 2}
    refusal = refusal_of(tiny(), attention_backend=plugin("Narrow"), speculative_config=drafter)
    assert "sliding window, needed by the model's window of 15 tokens" in refusal


def test_a_window_no_shorter_than_the_context_asks_for_nothing(tiny):
    start(tiny("phi3", sliding_window=262144), attention_backend=plugin("IgnoresTheWindow")).close()


def test_the_environment_names_the_backend_unless_the_flag_does(tiny, monkeypatch):
    monkeypatch.setenv("VLLM_ATTENTION_BACKEND", "xformers")
    refusal = refusal_of(tiny())
    assert "XFORMERS" in refusal and advice_in(refusal) == [{"attention_backend": "TORCH"}]
    start(tiny(), attention_backend="Torch").close()


def test_ranks_that_differ_are_named(tiny):
    done = run_command(
        "generate", tiny(), "-p", "a", "-tp", 2, "--device", "cpu", "--attention-backend", plugin("DiffersOnRank1")
    )
    assert done.returncode == 2 and "(only on rank 1)" in done.stderr and "Traceback" not in done.stderr
    verdicts = {rank: Verdict("X", {"kernels": version}) for rank, version in enumerate(["2.1", "2.0", "2.1"])}
    choice = choose_backend(resolve(Settings(model=str(tiny().path)), "cpu"), lambda *_: (object(), verdicts))
    assert choice.notes == ["Ranks differ in kernels: 2.1 on ranks 0, 2; 2.0 on rank 1."]


def test_ranks_whose_gpus_prefer_other_backends_agree_on_one(tiny, monkeypatch):
    orders = [["TRITON", "TORCH"], ["TORCH", "TRITON"]]
    monkeypatch.setattr(registry, "auto_order", lambda device: orders.pop())
    with start(tiny(), dp=2) as llm:
        assert llm.status()["attention_backend"] == "TORCH"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("family", ["mistral", "deepseek_v32"])
def test_a_sound_backend_stays_far_inside_the_tolerances(tiny, family, dtype):
    from dist_engine.attention.checker.diagnoses import TOLERANCES
    from dist_engine.preflight.check import survey_backends

    survey = survey_backends(Settings(model=str(tiny(family).path), dtype=dtype, device="cpu", **DCP, **DP))
    assert survey.chosen == "TORCH"
    assert 0 < max(survey.verdicts["TORCH"].errors.values()) < TOLERANCES[getattr(torch, dtype)] / 5


def test_check_needs_only_a_config_and_exits_0_or_2(tiny, tmp_path):
    (tmp_path / "config.json").write_bytes((tiny().path / "config.json").read_bytes())
    flags = ("check", tmp_path, "-tp", 3, "-dcp", 3, "--device", "cpu", "--port", 9, "--api-key", "k")
    good, bad = run_command(*flags), run_command(*flags, "--json", "--attention-backend", plugin("Base2"))
    assert good.returncode == 0 and re.search(r"softmax LSE +ok, error \d", good.stdout)
    assert f"torch {torch.__version__}" in good.stdout
    report = json.loads(bad.stdout)
    assert (bad.returncode, report["ok"]) == (2, False) and "base 2" in bad.stderr
    assert [each["name"] for each in report["backends"] if each["passed"]] == ["TORCH"]


def test_the_plugin_page_leads_to_a_passing_check_by_path_and_by_entry_point(tiny, tmp_path):
    page = (ROOT / "docs/plugins.md").read_text()
    (tmp_path / "plain_attention.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    _, _, _, *flags = shlex.split(re.search(r"^dist-engine check .*", page, re.MULTILINE)[0])
    assert run_command("check", tiny(), *flags, cwd=tmp_path).returncode == 0
    group, entry = re.search(r'\[project.entry-points."(.*)"\]\n(.*)', page).groups()
    (info := tmp_path / "plain-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plain\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[{group}]\n{entry.replace(chr(34), '')}\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        with start(tiny(), attention_backend="plain", **DCP, **DP) as llm:
            assert_equal_to_reference(tiny(), generate(llm, tiny().prompts(1, 40)))
