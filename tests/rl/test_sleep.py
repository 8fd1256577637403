"""Sleep frees memory and keeps every address. Pausing holds requests back."""

import asyncio
import ctypes
import mmap
from pathlib import Path

import psutil
import pytest
import torch
import triton

from dist_engine import AsyncLLM, SamplingParams
from dist_engine.errors import EngineFailure, InvalidRequest
from dist_engine.parallel import cuda_ipc, virtual_memory
from dist_engine.worker.worker import Worker
from tests.support.adapters import assert_mix_equals_peft, generate_with, save_adapter
from tests.support.checkpoints import reference_logprobs
from tests.support.drafters import always_drafting, save_pair
from tests.support.engines import assert_equal_to_reference, generate, start
from tests.support.rl import build_library, trained
from tests.support.simulated_graphs import simulate_graphs
from tests.support.stores import in_memory


@pytest.mark.parametrize(
    ("family", "settings"), [("qwen3_next", {"tp": 2}), ("qwen3_moe", {"dp": 2, "ep": True, **in_memory()})]
)
def test_an_engine_wakes_from_each_level_with_its_weights(tiny, family, settings):
    model = tiny(family)
    with start(model, enable_sleep_mode=True, **settings) as llm:
        for level in (1, 2):
            generate(llm, model.prompts(40))
            llm.sleep(level)
            assert llm.is_sleeping()
            with pytest.raises(EngineFailure, match="asleep"):
                generate(llm, [[1]])
            with pytest.raises(InvalidRequest, match="asleep"):
                llm.update_weights(model.path)
            assert not llm.wake_up(["kv_cache"])
            assert llm.wake_up(["weights"])
            results = generate(llm, model.prompts(40))
            assert results[0].num_cached_tokens == 0
            assert_equal_to_reference(model, results)


def test_level_2_refuses_requests_if_its_weights_came_from_memory(tiny, tmp_path):
    model = tiny()
    second = trained(model, tmp_path / "second")
    with start(model, enable_sleep_mode=True) as llm:
        llm.update_weights(second.model.state_dict())
        llm.sleep(level=2)
        llm.wake_up()
        with pytest.raises(EngineFailure, match="no complete weights"):
            generate(llm, [[1]])
        llm.update_weights(second.model.state_dict())
        assert_equal_to_reference(second, generate(llm, model.prompts(20)))


def test_an_adapter_keeps_its_slot_through_a_sleep_and_applies_to_the_new_weights(tiny, tmp_path):
    second = trained(tiny(), tmp_path / "second")
    adapter = save_adapter(second, tmp_path / "adapter")
    with start(tiny(), enable_lora=True, enable_sleep_mode=True, deterministic=True) as llm:
        generate_with(llm, second.prompts(35), [adapter])
        llm.sleep(level=2)
        llm.wake_up()
        llm.update_weights(second.path)
        assert_mix_equals_peft(llm, second, [adapter])


def test_sleep_needs_its_flag(tiny):
    with start(tiny()) as llm, pytest.raises(InvalidRequest, match="--enable-sleep-mode"):
        llm.sleep()


def test_the_graphs_of_the_start_serve_after_a_sleep_and_an_update(tmp_path, monkeypatch):
    pair = save_pair(tmp_path / "pair", "mtp", "deepseek_v3")
    second = trained(pair.target, tmp_path / "second")
    simulate_graphs(monkeypatch)
    drafts = pair.speculative_config | always_drafting(2)
    with start(
        pair.target, enable_sleep_mode=True, speculative_config=drafts, max_num_seqs=2, max_num_batched_tokens=32
    ) as llm:
        assert llm.status()["replicas"][0]["workers"][0]["graphs"] > 0
        monkeypatch.delattr(Worker, "capture_graphs")
        llm.sleep(level=2)
        llm.wake_up(["weights"])
        llm.update_weights(second.model.state_dict())
        llm.wake_up(["kv_cache"])
        assert_equal_to_reference(second, generate(llm, second.prompts(20, 3)))


def test_a_host_region_gives_its_pages_back():
    region = virtual_memory.HostRegion()
    tensor = region.zeros((16, 1 << 20), torch.float32).fill_(1)
    resident = psutil.Process().memory_info().rss
    region.release()
    assert resident - psutil.Process().memory_info().rss > 0.9 * tensor.nbytes
    region.restore()
    assert not tensor.any()


def test_a_device_region_calls_the_driver_as_its_header_says(tmp_path, monkeypatch):
    headers = Path(triton.__file__).parent / "backends/nvidia/include"
    driver = ctypes.CDLL(build_library("cuda_vmm", tmp_path, "-Werror", f"-I{headers}"))
    mapped_bytes = ctypes.c_size_t.in_dll(driver, "mapped_bytes")
    monkeypatch.setattr(cuda_ipc, "_driver", lambda: driver)

    def host_bytes(address, size, device):
        return torch.frombuffer((ctypes.c_ubyte * size).from_address(address), dtype=torch.uint8)

    monkeypatch.setattr(virtual_memory, "device_bytes", host_bytes)
    granule = 16 * mmap.PAGESIZE
    region = virtual_memory.DeviceRegion(torch.device("cuda", 3), 10 * granule)
    tensors = [region.zeros((size,), torch.int16) for size in (3, granule, 0, 1001, granule)]
    for value, tensor in enumerate(tensors, start=1):
        assert not tensor.any()
        tensor.fill_(value)
    assert all((tensor == value).all() for value, tensor in enumerate(tensors, start=1))
    assert mapped_bytes.value == region.num_bytes == 5 * granule
    for _ in range(2):
        region.release()
        assert mapped_bytes.value == 0
        region.restore()
        assert mapped_bytes.value == 5 * granule
        assert not any(tensor.any() for tensor in tensors)
    with pytest.raises(torch.OutOfMemoryError):
        region.zeros((6 * granule,), torch.uint8)


async def first_tokens(llm, prompt):
    """Start a long request, and return its stream once it has a token."""
    stream = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=400, ignore_eos=True, logprobs=0))
    await anext(stream)
    return stream


async def last_of(stream):
    return [result async for result in stream][-1].outputs[0]


def test_a_request_that_is_kept_goes_on_with_the_new_weights_and_none_of_its_old_cache(tiny, tmp_path):
    model = tiny()
    second = trained(model, tmp_path / "second")
    (prompt,) = model.prompts(40)

    async def run(llm):
        stream = await first_tokens(llm, prompt)
        await llm.pause_generation(mode="keep", clear_cache=False)
        await llm.update_weights(second.path, "new")
        assert await llm.is_paused()
        assert llm.status()["replicas"][0]["waiting"] == 1
        await llm.resume_generation()
        return await last_of(stream)

    with start(model, AsyncLLM) as llm:
        choice = asyncio.run(run(llm))
    old, new = choice.weight_versions
    assert (old.version, old.start, new.version, new.start, new.end) == ("default", 0, "new", old.end, 400)
    for span, weights in ((old, model), (new, second)):
        wanted = reference_logprobs(weights.model, prompt + choice.token_ids)[len(prompt) - 1 :]
        for place in range(span.start, span.end):
            token = choice.token_ids[place]
            assert choice.logprobs[place][token].logprob == pytest.approx(float(wanted[place, token]), abs=1e-3)


@pytest.mark.parametrize(("mode", "reason"), [("abort", "abort"), ("wait", "length")])
def test_a_pause_ends_the_running_requests_and_holds_new_ones(tiny, mode, reason):
    async def run(llm):
        stream = await first_tokens(llm, [1, 2, 3])
        await llm.pause_generation(mode=mode)
        assert (await last_of(stream)).finish_reason == reason
        later = asyncio.create_task(last_of(llm.generate([4], SamplingParams(max_tokens=1))))
        while not llm.status()["replicas"][0]["waiting"]:
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.6)  # longer than --recovery-timeout, which a pause does not use up
        assert not later.done()
        await llm.resume_generation()
        assert len((await later).token_ids) == 1

    with start(tiny(), AsyncLLM, recovery_timeout=0.2) as llm:
        asyncio.run(run(llm))
