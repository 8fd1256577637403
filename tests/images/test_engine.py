"""Images beside the engine's other features, through the Python API."""

import asyncio
import copy
import shutil
from array import array

import numpy as np
import pytest
from msgspec import msgpack, structs
from safetensors.torch import load_file, save_file

from dist_engine import AsyncLLM, SamplingParams, pixel_cache
from dist_engine.cache.keys import KeyMaker
from dist_engine.config.engine import resolve
from dist_engine.config.settings import Settings
from dist_engine.errors import InvalidRequest, Refusal
from dist_engine.protocol import Image, NewRequest, Prompt, Sampling
from dist_engine.worker.input_batch import InputBatch
from tests.support.drafters import always_drafting, draft_counts, save_pair
from tests.support.engines import start, tokens_of
from tests.support.images import TinyVision, add_processor, ask, assert_equal_with_images, picture, with_tower
from tests.support.simulated_graphs import simulate_graphs
from tests.support.stores import await_settled, cached, on_disk

GREEDY = SamplingParams(temperature=0, max_tokens=4, logprobs=0)


@pytest.fixture(scope="module")
def llm(vision):
    """With so small a cache and budget that requests are preempted, and encoded images are dropped."""
    with start(vision(), num_gpu_blocks_override=14, max_model_len=160, max_num_batched_tokens=32) as llm:
        yield llm


def counts(llm):
    """How many images have been resized, and how many encoded."""
    return np.array(
        [llm._engine.input_processor.image_reader.num_prepared, llm.status()["replicas"][0]["encoded_images"]]
    )


def test_preempted_requests_and_dropped_images_change_no_result(llm, vision):
    model = vision()
    prompts = [(f"{n}{model.mark} and {model.mark}", [picture(56, 48, n), picture(40, 40, n % 2)]) for n in range(8)]
    results = ask(llm, prompts, max_tokens=50)
    assert llm.status()["replicas"][0]["preemptions"] > 0
    assert_equal_with_images(llm, model, prompts, results)


def test_two_images_of_one_size_share_no_cache_and_a_known_one_costs_nothing(llm, vision):
    model = vision()
    text = f"A text that is more than one block long: {model.mark}, and some more text after it."
    prompts = [(text, [picture(48, 48, 20)]), (text, [picture(48, 48, 21)])]
    results = [ask(llm, [prompt])[0] for prompt in prompts]
    assert cached(results) == [0, 32]
    assert_equal_with_images(llm, model, prompts, results)

    before = counts(llm)
    elsewhere = {"prompt": f"Another text: {model.mark}", "multi_modal_data": {"image": picture(48, 48, 21)}}
    llm.generate(elsewhere, GREEDY, use_tqdm=False)
    assert (counts(llm) - before).tolist() == [0, 0]
    llm.generate(elsewhere | {"cache_salt": "a"}, GREEDY, use_tqdm=False)
    assert (counts(llm) - before).tolist() == [1, 1]


def test_every_form_of_a_prompt_gives_the_same_result(llm, vision):
    image = picture(40, 24, 30)
    text = f"<|user|>{vision().mark}What?\n<|assistant|>"
    (wanted,) = llm.generate({"prompt": text, "multi_modal_data": {"image": image}}, GREEDY)
    forms = [
        {"prompt": text, "multi_modal_data": {"image": [np.asarray(image)]}},
        {"prompt_token_ids": llm.get_tokenizer().encode(text), "multi_modal_data": {"image": image}},
        {"prompt_token_ids": wanted.prompt_token_ids, "multi_modal_data": {"image": image}},
    ]
    parts = [{"type": "image_pil", "image_pil": image}, {"type": "text", "text": "What?"}]
    results = llm.generate(forms, GREEDY) + llm.chat([{"role": "user", "content": parts}], GREEDY)
    for result in results:
        assert result.prompt_token_ids == wanted.prompt_token_ids
        assert result.outputs[0].cumulative_logprob == pytest.approx(wanted.outputs[0].cumulative_logprob, abs=1e-4)


def test_a_prompts_own_options_resize_its_image(llm, vision):
    prompt = {"prompt": vision().mark, "multi_modal_data": {"image": picture(64, 64)}}
    results = llm.generate([prompt, prompt | {"mm_processor_kwargs": {"max_pixels": 1024}}], GREEDY)
    assert [len(result.prompt_token_ids) for result in results] == [2 + 64, 2 + 16]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"prompt": "no placeholder"}, "once for each of its 1 images"),
        ({"prompt_token_ids": [257, 5, 257, 257, 257]}, "other tokens among those of one image"),
        ({"prompt_token_ids": [257, 257]}, "has 2 image tokens, and its 1 images need 4"),
        ({"multi_modal_data": {"video": []}}, "'video', and only images"),
        ({"multi_modal_data": {"image": np.zeros((4, 4, 3))}}, "an array of bytes"),
        ({"mm_processor_kwargs": {"fps": 2}}, "has 'fps', and this model takes only"),
        ({"mm_processor_kwargs": {"min_pixels": 10**5, "max_pixels": 10**6}}, "this server allows"),
        ({"mm_processor_kwargs": {"size": "large"}}, "cannot be resized"),
    ],
)
def test_a_bad_prompt_is_refused_with_its_cause(llm, vision, change, said):
    with pytest.raises(InvalidRequest, match=said):
        llm.generate({"prompt": vision().mark, "multi_modal_data": {"image": picture(16, 16)}} | change, GREEDY)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5", "glm5_next"])
def test_drafts_and_graphs_change_no_result(tmp_path, monkeypatch, family):
    with with_tower(family):
        pair = save_pair(tmp_path, "mtp", family)
    add_processor(pair.target.path, family)
    model = TinyVision(pair.target.path, pair.target.model, family)
    prompts = [(f"See {model.mark} and tell.", [picture(50, 20)]), ("No image.", [])]
    simulate_graphs(monkeypatch)
    speculation = pair.speculative_config | always_drafting(2)
    with start(model, speculative_config=speculation, max_num_seqs=2, max_num_batched_tokens=16) as llm:
        assert llm.status()["replicas"][0]["workers"][0]["graphs"]
        assert_equal_with_images(llm, model, prompts, ask(llm, prompts, max_tokens=12))
        assert all(draft_counts(llm))


@pytest.mark.slow
def test_replicas_that_share_experts_take_images_while_the_other_has_none(vision):
    model = vision("qwen3_5_moe")
    prompts = [(f"See {model.mark}", [picture(50, 20)]), ("No image.", [])]
    with start(model, dp=2, enable_expert_parallel=True) as llm:
        assert_equal_with_images(llm, model, prompts, ask(llm, prompts))


@pytest.mark.slow
def test_the_store_has_an_images_tokens_only_for_that_image(vision, tmp_path):
    model = vision("gemma3")
    options = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 16, "pan_and_scan_max_num_crops": 2}
    prompts = [(f"{model.mark} What is it?", [picture(80, 30, seed)]) for seed in range(2)]
    with start(model, mm_processor_kwargs=options, **on_disk(tmp_path)) as llm:
        (first,) = ask(llm, prompts[:1])
        await_settled(llm)
    with start(model, engine=AsyncLLM, tp=2, mm_processor_kwargs=options, **on_disk(tmp_path)) as llm:

        async def result_of(text, images):
            params = SamplingParams(temperature=0, max_tokens=6, logprobs=5, logit_bias={257: -100}, ignore_eos=True)
            return [
                result async for result in llm.generate({"prompt": text, "multi_modal_data": {"image": images}}, params)
            ][-1]

        results = [asyncio.run(result_of(*prompt)) for prompt in prompts]
        options |= {"pan_and_scan_min_ratio_to_activate": 1.2}
        assert_equal_with_images(llm, model, prompts, results, options)
    assert cached(results)[0] == (len(first.prompt_token_ids) - 1) // 16 * 16
    assert cached(results)[1] <= first.prompt_token_ids.index(257)
    assert tokens_of(results[:1]) == tokens_of([first])


@pytest.mark.slow
def test_an_update_of_the_weights_reaches_the_tower_and_what_it_has_encoded(vision, tmp_path):
    model = vision("gemma4")
    updated = TinyVision(shutil.copytree(model.path, tmp_path / "new"), copy.deepcopy(model.model), "gemma4")
    for name, tensor in updated.model.state_dict().items():
        if "vision" in name:
            tensor.mul_(1.2)
    updated.model.save_pretrained(updated.path)
    prompts = [(f"See {model.mark} and tell.", [picture(50, 20)])]
    with start(model) as llm:
        ask(llm, prompts)
        llm.update_weights(str(updated.path))
        assert_equal_with_images(llm, updated, prompts, ask(llm, prompts))


def test_a_checkpoint_without_a_tower_or_a_processor_serves_text_and_says_so(vision, tmp_path):
    def notes(path, **settings):
        config = resolve(Settings(model=str(path), **settings), "cpu")
        assert (config.vision is None) == bool(config.notes)
        return "".join(config.notes)

    path = shutil.copytree(vision().path, tmp_path / "model")
    assert notes(path) == ""
    assert "flags turn images off" in notes(path, limit_mm_per_prompt={"image": 0, "video": 0})
    assert "--deterministic serves no images" in notes(path, deterministic=True)
    tensors = load_file(path / "model.safetensors")
    save_file({name: tensor for name, tensor in tensors.items() if "visual" not in name}, path / "model.safetensors")
    assert "no weights for its vision tower" in notes(path)
    with (
        start(path) as llm,
        pytest.raises(InvalidRequest, match="takes no images, since the checkpoint has no weights"),
    ):
        assert ask(llm, [("Text.", [])])
        ask(llm, [(vision().mark, [picture(8, 8)])])
    (path / "preprocessor_config.json").unlink()
    assert "no preprocessor_config.json" in notes(path)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"limit_mm_per_prompt": {"video": 1}}, "allows video, which is not supported"),
        ({"limit_mm_per_prompt": {"image": "many"}}, "a count of 0 or more"),
        ({"limit_mm_per_prompt": {"image": 2}, "deterministic": True}, "--deterministic serves no images"),
        ({"mm_processor_kwargs": {"fps": 1}}, "has 'fps'"),
        ({"mm_processor_kwargs": {"max_pixels": "all"}}, "cannot be used"),
        ({"allowed_local_media_path": "/no/such/folder"}, "is not a folder"),
    ],
)
def test_flags_that_cannot_be_met_are_refused(vision, settings, said):
    with pytest.raises(Refusal, match=said):
        resolve(Settings(model=str(vision().path), **settings), "cpu")


def test_only_a_step_with_tokens_up_to_an_images_end_takes_three_positions(vision, monkeypatch):
    places_seen = []
    mrope_rows = InputBatch.mrope_rows

    def noted(inputs, rows, places):
        places_seen.append(places.min())
        return mrope_rows(inputs, rows, places)

    monkeypatch.setattr(InputBatch, "mrope_rows", noted)
    model = vision()
    prompts = [(f"See {model.mark} and tell.", [picture(50, 20)])]
    with start(model) as llm:
        assert_equal_with_images(llm, model, prompts, ask(llm, prompts))
    assert set(places_seen) == {0}  # the prefill, and no decode


def image_at(start, key, size=4):
    return Image(key, [(start, start + 4)], (1, 3, 1, 1), (2, 2), (1,) * 3, (0,) * 3, pixels=key[:1] * size)


def test_keys_agree_at_any_block_size_and_differ_from_an_images_first_token_on():
    def keys(block_size, key):
        prompt = structs.replace(
            Prompt.of(array("i", range(4200))), images=[image_at(32, b"a" * 32), image_at(2100, key)]
        )
        return KeyMaker(b"", block_size).for_prompt(prompt)

    first, other = keys(16, b"b" * 32), keys(16, b"c" * 32)
    assert first[2::3] == keys(48, b"b" * 32)
    assert [block for block in range(len(first)) if first[block] == other[block]] == list(range(2100 // 16))
    assert len(set(first) & set(KeyMaker(b"", 16).for_prompt(Prompt.of(range(4200))))) == 2


def test_a_leader_gets_each_images_pixels_again_only_once_it_has_dropped_them(monkeypatch):
    monkeypatch.setattr(pixel_cache, "_MAX_BYTES", 10)
    coordinator, leader = pixel_cache.PixelCache(), pixel_cache.PixelCache()

    def sent(names):
        images = [image_at(0, name.encode()) for name in names]
        stripped = coordinator.strip(NewRequest(0, Prompt(b"", images=images), Sampling()))
        received = msgpack.decode(msgpack.encode(stripped), type=NewRequest)
        leader.restore(received)
        assert received.prompt.images == images
        return "".join(image.key.decode() for image in stripped.prompt.images if image.pixels)

    assert [sent(names) for names in ("aab", "ba", "c", "abca", "a")] == ["ab", "", "c", "bca", ""]
