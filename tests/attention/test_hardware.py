"""Machines that are not at hand, as stand-ins for what torch and the kernel libraries say on them."""

import logging
import sys
import sysconfig
import threading
from types import ModuleType, SimpleNamespace

import pytest
import torch
import triton
from msgspec import structs
from triton.backends.nvidia.driver import CudaUtils

from dist_engine.attention import TorchBackend, registry
from dist_engine.attention.backends.triton_backend import TritonBackend
from dist_engine.attention.checker import stages
from dist_engine.attention.checker.choice import by_rank, choose_backend
from dist_engine.attention.checker.fallbacks import kernel_fallbacks
from dist_engine.attention.checker.requirements import Requirements
from dist_engine.attention.checker.verdict import Verdict
from dist_engine.config.engine import resolve
from dist_engine.config.settings import Settings
from dist_engine.errors import EngineFailure, Refusal
from dist_engine.kernels.gpu import gpu_of
from dist_engine.worker.device import Device
from tests.support.engines import start
from tests.support.offline_build import properties_of

GPU = torch.device("cuda", 0)


@pytest.fixture
def config_of(tiny):
    model = str(tiny(head_dim=128).path)
    return lambda device="cuda", **settings: resolve(Settings(model=model, **{"dtype": "bfloat16"} | settings), device)


@pytest.fixture
def pretend(monkeypatch):
    def to_be(target):
        gpu_of.cache_clear()
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device=None: properties_of(target))

    yield to_be
    gpu_of.cache_clear()


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Hides the installed distributions, and returns the function that adds one."""
    monkeypatch.setattr(sys, "path", [str(tmp_path), *(each for each in sys.path if "-packages" not in each)])

    def add(name):
        (info := tmp_path / f"{name.replace('-', '_')}-1.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")

    return add


@pytest.mark.parametrize(
    ("target", "release", "settings", "causes"),
    [
        ("sm90", "3.6.0", {}, []),
        ("sm90", "3.9.0", {}, []),
        ("sm90", "3.10.0+git1", {}, ["general kernel. The faster one needs Triton 3.6 to 3.9, not 3.10"]),
        ("sm90", "3.8.0", {"kv_cache_dtype": "fp8"}, ["a 16-bit cache"]),
        ("sm90", "3.8.0", {"block_size": 8}, ["--block-size"]),
        ("sm100", "3.8.0", {}, ["a Hopper GPU"]),
        ("sm89", "3.8.0", {}, ["without PDL", "99 KiB", "a Hopper GPU"]),
    ],
    ids=str,
)
def test_each_slower_kernel_is_named_with_its_cause(config_of, pretend, monkeypatch, target, release, settings, causes):
    pretend(target)
    monkeypatch.setattr(triton, "__version__", release)
    notes = kernel_fallbacks("TRITON", Requirements.of(config_of(**settings), 0, GPU))
    assert len(notes) == len(causes) and all(cause in note for cause, note in zip(causes, notes, strict=True))


def test_a_slower_path_on_one_rank_is_logged_at_start_up(tiny, monkeypatch, caplog):
    notes = [["Slow everywhere."], ["Slow everywhere.", "Slow here."]]
    monkeypatch.setattr(stages, "kernel_fallbacks", lambda *_: notes.pop())
    with caplog.at_level(logging.INFO, "dist_engine"):
        start(tiny(), tp=2).close()
    assert caplog.messages.count("Slow everywhere.") == 1 and "Slow here. (only on rank " in caplog.text


def test_running_without_graphs_is_noted_unless_it_was_asked_for(config_of):
    def notes(backend, **settings):
        candidates = registry.Candidates(["X"], ["X"], [])
        return choose_backend(config_of(**settings), lambda *_: (backend, {0: Verdict("X")}), candidates).notes

    assert notes(TorchBackend()) == ["Steps run without CUDA graphs, since attention backend X declares none."]
    assert notes(TorchBackend(), enforce_eager=True) == notes(TritonBackend()) == []


@pytest.mark.parametrize(
    ("target", "installed", "wanted"),
    [
        ("sm80", ["flash-attn-4"], "flash-attn-4"),
        ("sm89", [], "flash-attn-4"),
        ("sm120", ["flash-attn", "flash-attn-4"], "flash-attn-4"),
        ("sm80", ["flash-attn"], "flash-attn"),
        ("sm90", ["flash-attn"], "flash-attn-4"),
    ],
    ids=str,
)
def test_flash_attn_4_serves_every_gpu_and_version_2_still_works(pretend, install, target, installed, wanted):
    pretend(target)
    for name in installed:
        install(name)
    kind = registry.find_class("FLASH_ATTN")
    assert kind.library.distribution == wanted
    assert (kind.capabilities.block_sizes is None) == (wanted == "flash-attn-4")


def test_a_driver_too_old_for_torch_is_named(config_of, monkeypatch):
    def set_device(device):
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040). Please update your GPU")

    monkeypatch.setattr(torch.cuda, "set_device", set_device)
    with pytest.raises(Refusal, match=r"(?s)too old for torch .*12040.*Update the driver"):
        Device(config_of(), 0, 0, 1)


@pytest.mark.parametrize("missing", ["C compiler", "Python.h"])
def test_what_triton_lacks_to_build_its_driver_is_named(config_of, monkeypatch, tmp_path, missing):
    """Triton's own build runs, with nothing in its cache."""
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(type(triton.runtime.driver), "active", property(lambda _: CudaUtils()))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TRITON_LIBCUDA_PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    config, paths = config_of(), sysconfig.get_paths()
    if missing == "C compiler":
        monkeypatch.setenv("PATH", str(tmp_path))
    else:
        monkeypatch.setattr(sysconfig, "get_paths", lambda *_, **__: paths | {"include": str(tmp_path)})
    with pytest.raises(Refusal, match=f"(?s){missing}.*apt-get install"):
        Device(config, 0, 0, 1)


def test_flashinfer_without_nvcc_is_refused_by_name(config_of, monkeypatch, tmp_path):
    module = ModuleType("flashinfer")
    module.__spec__, module.BatchPrefillWithPagedKVCacheWrapper = SimpleNamespace(), object
    monkeypatch.setitem(sys.modules, "flashinfer", module)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    _, verdict = stages.check_backend("FLASHINFER", Requirements.of(config_of(), 0, GPU))
    assert f"{tmp_path}/bin/nvcc was not found" in verdict.failures[0].seen
    assert "pip install" not in verdict.failures[0].seen
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").touch(0o755)
    registry.find_class("FLASHINFER")()


def on_one_rank(ranks):
    """True for the first of the ranks' threads to ask."""
    return ranks.setdefault("first", threading.get_ident()) == threading.get_ident()


@pytest.mark.usefixtures("without_interpreter")
def test_a_backend_that_one_node_would_have_to_build_is_tried_on_none(tiny, monkeypatch):
    ranks = {}
    monkeypatch.setattr(registry, "auto_order", lambda device: ["FLASHINFER", "TORCH"])
    monkeypatch.setattr(registry, "builds_for_minutes", lambda name, _: name == "FLASHINFER" and on_one_rank(ranks))
    with start(tiny(), tp=2, startup_timeout=60) as llm:
        assert llm.status()["attention_backend"] == "TORCH"


@pytest.mark.usefixtures("without_interpreter")
def test_a_hint_offers_no_plugin_that_one_node_lacks(tiny, monkeypatch):
    ranks, path = {}, "dist_engine.attention:TorchBackend"
    monkeypatch.setattr(registry, "_plugins", lambda: {"ONE" if on_one_rank(ranks) else "OTHER": path, "BOTH": path})
    with pytest.raises(Refusal, match="use --attention-backend TORCH or --attention-backend BOTH, which"):
        start(tiny(), tp=2, attention_backend="tests.support.backends:Raises")


def test_verdicts_on_different_backends_are_never_paired():
    with pytest.raises(EngineFailure, match="TRITON on ranks 0, 2; TORCH on rank 1"):
        by_rank([Verdict("TRITON"), Verdict("TORCH"), Verdict("TRITON")])


class WrongAt512(TorchBackend):
    def attend(self, q, cache, plan, **options):
        out, lse = super().attend(q, cache, plan, **options)
        return out * (2 if q.shape[2] == 512 else 1), lse


def test_each_layer_shape_is_probed_and_the_failing_one_is_named(config_of, monkeypatch):
    config = config_of("cpu")
    *layers, last = config.model.layers
    last = structs.replace(last, attention=structs.replace(last.attention, head_dim=512))
    mixed = structs.replace(config, model=structs.replace(config.model, layers=(*layers, last)))
    monkeypatch.setattr(registry, "find_class", lambda name: WrongAt512)
    uniform, verdict = (
        stages.check_backend("X", Requirements.of(x, 0, torch.device("cpu")))[1] for x in (config, mixed)
    )
    assert not uniform.failures and "KV heads of 512" in verdict.failures[0].seen
