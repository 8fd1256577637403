"""LoRA's Triton kernels: against plain matrix products, under start-up's proofs, and in an engine."""

import pytest
import torch

from dist_engine.config.engine import resolve
from dist_engine.config.settings import Settings
from dist_engine.errors import Refusal
from dist_engine.kernels import registry
from dist_engine.kernels.triton.gemm.lora_expand import expand
from dist_engine.kernels.triton.gemm.lora_shrink import shrink
from dist_engine.layers.kernel_table import kernel_table_for
from dist_engine.parallel.groups import Groups
from dist_engine.worker.lora_proofs import lora_proofs
from dist_engine.worker.trials import run_trials
from tests.support.devices import DEVICE, DTYPES, assert_close, randn

KERNELS = [kernel for name, kernel in vars(registry).items() if "lora_" in name or name.startswith("expert_")]


@pytest.fixture
def in_triton(monkeypatch):
    for kernel in KERNELS:
        monkeypatch.setattr(kernel, "on_cpu", kernel.on_gpu)


@pytest.mark.parametrize(
    ("num_rows", "num_slots", "rank"), [(1, 1, 1), (19, 11, 80), (70, 3, 8), (5, 33, 8), (1030, 33, 8)]
)
@pytest.mark.parametrize(("module_rows", "activation"), [(40, None), (150, None), (75, "silu")])
def test_each_row_gets_its_own_slots_update_and_a_row_with_none_keeps_its_bits(
    num_rows, num_slots, rank, module_rows, activation
):
    dtype = DTYPES[(num_rows + module_rows) % 2]
    x = randn(num_rows, 700, dtype=dtype)[:, 50:650]
    a = randn(num_slots, 2 * rank, 700, dtype=dtype)[..., 50:650] / 25
    b = randn(num_slots, 150, rank, dtype=dtype) / rank**0.5
    base = randn(num_rows, 160, dtype=dtype)
    slots = (torch.arange(1, num_rows + 1, device=DEVICE) % (num_slots + 1) - 1).int()
    modules = (torch.arange(150, device=DEVICE) // module_rows % 2).int()
    x[slots < 0] = torch.nan

    wanted = base.float().clone()
    for row, slot in enumerate(slots.tolist()):
        if slot >= 0:
            by_module = (a[slot].float() @ x[row].float()).view(2, rank)
            wanted[row, :150] += (b[slot].float() * by_module[modules]).sum(dim=1)
    seen = base.clone()
    result = expand(shrink(x, slots, a), slots, b, modules if module_rows < 150 else None, seen[:, :150], activation)
    if activation:
        assert_close(result, (torch.nn.functional.silu(wanted[:, :75]) * wanted[:, 75:150]).to(dtype))
    else:
        assert_close(seen, wanted.to(dtype))
    assert seen[slots < 0].equal(base[slots < 0]) and seen[:, 150:].equal(base[:, 150:])


def proofs_for(tiny, **settings):
    dtype = str(DTYPES[-1]).removeprefix("torch.")
    settings = Settings(model=str(tiny("qwen3_moe").path), dtype=dtype, enable_lora=True, **settings)
    config = resolve(settings, DEVICE.type)
    return lora_proofs(config, kernel_table_for(config).lora, DEVICE)


@pytest.mark.slow
@pytest.mark.usefixtures("in_triton", "interpreter_sums_as_tensor_cores_do")
@pytest.mark.parametrize("deterministic", [False, True])
def test_the_kernels_pass_the_proofs_of_start_up(tiny, deterministic):
    assert [proof.check() for proof in proofs_for(tiny, deterministic=deterministic)] == [True] * (
        7 if deterministic else 4
    )


def test_a_kernel_that_mixes_up_the_slots_is_replaced_by_its_reference(tiny, monkeypatch, fresh_choices):
    def shrink(x, slots, a):
        return registry.lora_shrink.reference(x, slots, a.roll(1, dims=0))

    config = resolve(Settings(model=str(tiny().path), enable_lora=True), "cuda")
    assert run_trials(config, Groups(), DEVICE) == []
    assert kernel_table_for(config).lora.shrink is registry.lora_shrink

    monkeypatch.setattr(registry.lora_shrink, "on_cpu" if DEVICE.type == "cpu" else "on_gpu", shrink)
    (note,) = run_trials(config, Groups(), DEVICE)
    assert "no CUDA graphs" in note and "is off by" in note
    assert kernel_table_for(config).lora.shrink is registry.lora_shrink.reference
    assert not fresh_choices.fit_in_graphs


def test_a_wrong_kernel_refuses_a_deterministic_start(tiny, monkeypatch, fresh_choices):
    def shrink(x, slots, a):
        return registry.invariant_lora_shrink.reference(x, slots, a.roll(1, dims=0))

    monkeypatch.setattr(registry.invariant_lora_shrink, "on_cpu" if DEVICE.type == "cpu" else "on_gpu", shrink)
    config = resolve(Settings(model=str(tiny().path), enable_lora=True, deterministic=True), "cuda")
    with pytest.raises(Refusal, match=r"LoRA kernels' result .* is off by"):
        run_trials(config, Groups(), DEVICE)


@pytest.mark.slow
@pytest.mark.usefixtures("in_triton")
@pytest.mark.skipif(DEVICE.type != "cpu", reason="tests/gpu has this on a GPU")
def test_an_engine_on_these_kernels_equals_peft(tiny, tmp_path):
    from tests.support.adapters import generate_with, save_adapter
    from tests.support.engines import assert_equal_to_reference, start

    base = tiny("deepseek_v3")
    adapters = [
        save_adapter(base, tmp_path / "layers"),
        save_adapter(base, tmp_path / "vocabulary", target_modules=["embed_tokens", "lm_head"]),
        None,
    ]
    with start(base, enable_lora=True, max_loras=2, attention_backend="TORCH") as llm:
        results = generate_with(llm, base.prompts(3, 2, 2), adapters, max_tokens=2)
    for result, adapter in zip(results, adapters, strict=True):
        assert_equal_to_reference(adapter or base, [result])
