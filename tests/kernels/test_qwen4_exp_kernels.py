"""The kernels that Qwen3.8-Flash-Next adds. test_families.py compares their references with transformers."""

import pytest
import torch

from dist_engine.config.engine import resolve
from dist_engine.config.settings import Settings
from dist_engine.kernels import registry as kernels
from dist_engine.layers.kernel_table import KernelTable
from dist_engine.layers.recurrent.base import LocalHeads
from dist_engine.parallel.groups import Groups
from dist_engine.parallel.layout import ParallelRank
from dist_engine.worker import qwen4_exp_proofs as proofs
from dist_engine.worker.trials import run_trials
from tests.support.devices import DEVICE, DTYPES

# Of a row of a result.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
ODD_SIZES = {"hc_count": 3, "hc_lowrank": 70, "ngram_size": 4, "ple_embed_dim": 96, "ple_conv_kernel_size": 3}
ODD_SIZES |= {"indexer_compress_ratio": 3, "indexer_n_heads": 3, "indexer_head_dim": 24}
SIZES = pytest.mark.parametrize(("changes", "dtype"), [({}, dtype) for dtype in DTYPES[1:]] + [(ODD_SIZES, DTYPES[0])])


def config_of(tiny, **overrides):
    drafts = {"method": "ngram", "num_speculative_tokens": 2}
    path = str(tiny("qwen4_exp").path)
    settings = Settings(model=path, dtype="float32", hf_overrides=overrides, block_size=12, speculative_config=drafts)
    return resolve(settings, "cuda")


def assert_all_hold(all_proofs, dtype):
    errors = {proof.name: proof.measure(proof.run(), proof.reference()) for proof in all_proofs}
    assert errors and all(error < TOLERANCES[dtype] for error in errors.values()), errors


@SIZES
def test_the_streams_gates_equal_their_reference_in_every_tiling(tiny, changes, dtype, monkeypatch):
    if not changes and DEVICE.type == "cpu":  # the interpreter is slow
        monkeypatch.setattr(proofs, "_STREAM_TOKENS", (1, 3))
    assert_all_hold(proofs.stream_proofs(config_of(tiny, **changes).model, dtype, DEVICE), dtype)


@SIZES
def test_pools_equal_their_reference_wherever_a_step_cuts_them(tiny, changes, dtype):
    spec = config_of(tiny, **changes).model.layers[-1].indexer
    assert_all_hold([proofs.pooling_proof(spec, dtype, DEVICE), proofs.expansion_proof(spec, DEVICE)], dtype)


@SIZES
def test_the_lookup_in_every_format_the_gate_and_the_convolution_equal_their_references(tiny, changes, dtype):
    all_proofs = list(proofs.ngram_proofs(config_of(tiny, **changes).model, dtype, DEVICE))
    assert len(all_proofs) == 5
    assert_all_hold(all_proofs, dtype)


def test_the_steps_of_the_delta_nets_proof_equal_the_reference(tiny):
    spec = config_of(tiny).model.recurrence
    proof = proofs.delta_net_proof(spec, LocalHeads.of(spec, ParallelRank(0, tp=6)), torch.float32, DEVICE)
    assert proof.measure(proof.run(), proof.reference()) < 1e-4


def _doubled(result):
    return 2 * result if isinstance(result, torch.Tensor) else type(result)(*(2 * part for part in result))


@pytest.mark.parametrize(
    ("name", "note", "fits_in_graphs"),
    [
        ("read_gated_streams", "gated in torch", True),
        ("expand_pools", "expanded in torch", True),
        ("cache_mean_pools", "pooled in torch", False),
        ("look_up_ngrams", "looked up by the host", False),
        ("add_dilated_conv", "looked up by the host", False),
        ("gated_delta_net", "delta net runs in torch", False),
    ],
)
def test_a_wrong_kernel_gives_way_to_its_reference(tiny, monkeypatch, fresh_choices, name, note, fits_in_graphs):
    for kernel in vars(kernels).values():
        if isinstance(kernel, kernels.Kernel):
            monkeypatch.setitem(vars(kernel), "on_gpu", kernel.reference)
    wrong = getattr(kernels, name)
    monkeypatch.setitem(vars(wrong), "on_gpu", lambda *arguments: _doubled(wrong.reference(*arguments)))
    (logged,) = run_trials(config_of(tiny), Groups(), DEVICE)
    assert note in logged and "failed with" not in logged
    assert KernelTable().proven(wrong) is wrong.reference
    assert fresh_choices.fit_in_graphs == fits_in_graphs
