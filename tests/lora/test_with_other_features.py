"""Adapters on quantized bases, in the store and in KV events, and where the router sends them."""

import asyncio
import copy
import json

import pytest
from peft import PeftModel

from dist_engine import AsyncLLM, SamplingParams
from dist_engine.cli.main import run
from dist_engine.worker.adapter_cache import AdapterCache
from tests.support.adapters import TEXT_LAYERS, Tuned, altered, assert_mix_equals_peft, generate_with, save_adapter
from tests.support.checkpoints import reference_logprobs
from tests.support.engines import assert_equal_to_reference, generate, start
from tests.support.four_bit import save_4_bit
from tests.support.fp8 import save_fp8
from tests.support.images import IMAGE_ID, TinyVision, assert_equal_with_images, picture, save_vision
from tests.support.indexer import Subscriber, events_config
from tests.support.rl import trained
from tests.support.stores import await_settled, cached, on_disk

WIDE = {"hidden_size": 96, "intermediate_size": 160, "moe_intermediate_size": 96, "num_experts": 4}


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return [save_adapter(tiny(), folder / f"adapter {seed}", seed) for seed in range(3)]


@pytest.mark.parametrize(("save", "form"), [(save_fp8, "block"), (save_4_bit, "int4"), (save_4_bit, "mxfp4")])
def test_an_adapter_on_a_quantized_base_equals_peft_on_the_dequantized_weights(tiny, tmp_path, save, form):
    base = save(tiny("qwen3_moe", **WIDE, mlp_only_layers=[]), tmp_path, form)
    with start(base, enable_lora=True, tp=2) as llm:
        assert_mix_equals_peft(llm, base, [save_adapter(base, tmp_path / "adapter")])


def test_a_gemm_can_have_slots_for_only_some_of_its_modules(tiny, tmp_path):
    base = tiny("qwen3_5_moe")
    targets = ["v_proj", "in_proj_z", "shared_expert_gate"]
    with start(base, enable_lora=True, lora_target_modules=targets) as llm:
        assert_mix_equals_peft(llm, base, [save_adapter(base, tmp_path, target_modules=targets)])


def test_a_later_engine_finds_a_prefix_on_disk_by_its_adapters_contents(tiny, adapters, tmp_path):
    prompts = tiny().prompts(100)
    with start(tiny(), enable_lora=True, **on_disk(tmp_path / "store")) as llm:
        generate_with(llm, prompts, adapters[:1])
        await_settled(llm)
    mix = [adapters[1], None, altered(adapters[0], tmp_path / "another name")]
    with start(tiny(), enable_lora=True, tp=2, **on_disk(tmp_path / "store")) as llm:
        results = generate_with(llm, prompts * 3, mix)
    assert [tokens > 0 for tokens in cached(results)] == [False, False, True]
    for result, adapter in zip(results, mix, strict=True):
        assert_equal_to_reference(adapter or tiny(), [result])


def test_kv_events_name_the_adapter(tiny, adapters, tmp_path):
    subscriber = Subscriber(f"ipc://{tmp_path}/replay")
    with start(tiny(), enable_lora=True, kv_events_config=events_config(tmp_path)) as llm:
        generate_with(llm, tiny().prompts(20) * 2, [adapters[0], None], max_tokens=1)
        subscriber.catch_up()
    stored = [event for event in subscriber.events if "block_hashes" in event]
    assert [event["lora_name"] for event in stored] == ["adapter 0", None]
    assert stored[0]["block_hashes"] != stored[1]["block_hashes"]


def test_requests_go_to_the_replica_that_has_their_adapter(tiny, adapters):
    def generated(llm):
        return [replica["generation_tokens"] for replica in llm.status()["replicas"]]

    with start(tiny(), enable_lora=True, dp=2) as llm:
        generate_with(llm, tiny().prompts(5, 6), adapters[:2], max_tokens=1)
        assert generated(llm) == [1, 1]
        for seed in range(1, 5):  # which the load alone would send to the two in turn
            generate_with(llm, tiny().prompts(5, seed=seed), adapters[1:2], max_tokens=1)
        assert generated(llm) == [1, 5]


def test_a_replica_keeps_only_so_many_adapters_and_gets_a_dropped_one_again(tiny, adapters, monkeypatch):
    kept = []
    apply = AdapterCache.apply

    def counting(cache, operations):
        apply(cache, operations)
        kept.append(len(cache._packed))

    monkeypatch.setattr(AdapterCache, "apply", counting)
    with start(tiny(), enable_lora=True, max_cpu_loras=2) as llm:
        for adapter in adapters * 2:
            assert_equal_to_reference(adapter, generate_with(llm, tiny().prompts(9), [adapter]))
        generate(llm, [[1]])
    assert kept[-1] == 2 and kept.count(3) >= 4


def test_async_llm_takes_an_adapter(tiny, adapters):
    async def last_result(llm):
        params = SamplingParams(temperature=0, max_tokens=3, logprobs=2)
        return [result async for result in llm.generate("abc", params, lora_request=adapters[0].request)][-1]

    with start(tiny(), engine=AsyncLLM, enable_lora=True) as llm:
        assert_equal_to_reference(adapters[0], [asyncio.run(last_result(llm))])


def test_an_adapter_in_its_slot_outlasts_sleep_and_applies_to_new_weights(tiny, adapters, tmp_path):
    base = trained(tiny(), tmp_path / "trained")
    on_new_base = Tuned(adapters[0].path, PeftModel.from_pretrained(copy.deepcopy(base.model), adapters[0].path))
    with start(tiny(), enable_lora=True, enable_sleep_mode=True, tp=2) as llm:
        assert_mix_equals_peft(llm, tiny(), adapters[:1])
        llm.sleep(level=2)
        llm.wake_up()
        llm.update_weights(base.path)
        assert_mix_equals_peft(llm, base, [on_new_base])


def test_generate_takes_each_lines_adapter_and_resumes_with_them(tiny, adapters, tmp_path):
    (prompt,) = tiny().prompts(20)
    body = {"prompt": prompt, "max_tokens": 1, "temperature": 0, "logprobs": 0}
    lines = [json.dumps(body | {"model": name}) for name in ("a", "m")]
    words = ["generate", tiny().path, "-i", tmp_path / "in", "-o", tmp_path / "out", "--served-model-name", "m"]
    words += ["--distributed-executor-backend", "inline", "--device", "cpu", "--enable-lora"]
    words += ["--lora-modules", f"a={adapters[0].path}", "--resume"]
    for num_lines in (1, 2):
        (tmp_path / "in").write_text("\n".join(lines[:num_lines]))
        assert run(list(map(str, words))) == 0
    for line, tuned in zip((tmp_path / "out").read_text().splitlines(), (adapters[0], tiny()), strict=True):
        (logprob,) = json.loads(line)["choices"][0]["logprobs"]["token_logprobs"]
        assert logprob == pytest.approx(float(reference_logprobs(tuned.model, prompt)[-1].max()), abs=1e-3)


@pytest.mark.parametrize(("family", "layout"), [("qwen3_vl", {"tp": 2}), ("gemma3", {"pp": 2})])
def test_an_adapter_on_the_language_model_equals_peft_on_a_prompt_with_an_image(tmp_path, family, layout):
    base = save_vision(tmp_path / "base", family)
    adapter = save_adapter(base, tmp_path / "adapter", target_modules=f"{TEXT_LAYERS}|.*embed_tokens")
    tuned = TinyVision(base.path, adapter.model.get_base_model(), family)
    text = f"What is in {base.mark}?"
    image = picture(48, 40)
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=5, logit_bias={IMAGE_ID: -100})
    with start(base, enable_lora=True, **layout) as llm:
        prompts = [{"prompt": text, "multi_modal_data": {"image": image}}] * 2
        results = llm.generate(prompts, params, lora_request=[adapter.request, None], use_tqdm=False)
        for model, result in zip((tuned, base), results, strict=True):
            assert_equal_with_images(llm, model, [(text, [image])], [result])
