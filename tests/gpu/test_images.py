"""Images at published widths, against transformers in float32 on the same card."""

import pytest
import torch

from tests.gpu.test_full_width import MODELS, build
from tests.support import images
from tests.support.checkpoints import save_byte_tokenizer
from tests.support.engines import start_on_gpu

pytestmark = pytest.mark.gpu

_TOWER = {"hidden_size": 1152, "intermediate_size": 4304, "patch_size": 16}
# Each has the text model's name, changes to it, the tower's config and the processor's settings.
WITH_TOWERS = {
    "qwen3_5": (
        "Qwen3.5-9B",
        {},
        _TOWER | {"depth": 2, "num_heads": 16, "out_hidden_size": 4096},
        {"patch_size": 16, "size": {"shortest_edge": 256**2, "longest_edge": 2048**2}},
    ),
    "gemma4": (
        "gemma-4-31B",
        {"use_bidirectional_attention": "vision"},
        _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 72},
        {"patch_size": 16, "max_soft_tokens": 280},
    ),
}


@pytest.mark.parametrize("family", WITH_TOWERS)
def test_the_gap_with_an_image_is_at_most_one_and_a_half_times_transformers_own(family, tmp_path, monkeypatch):
    name, changes, tower, processor = WITH_TOWERS[family]
    kind = images.KINDS[family]
    kind = images.Kind(**vars(kind) | {"wrapper": kind.wrapper | {"vision_config": tower}, "processor": processor})
    monkeypatch.setitem(images.KINDS, family, kind)
    with images.with_tower(family, tied=False):
        reference = build(family, MODELS[name][1] | changes, "cuda")
    reference.save_pretrained(tmp_path)
    save_byte_tokenizer(tmp_path)
    images.add_processor(tmp_path, family)
    model = images.TinyVision(tmp_path, reference, family)
    prompts = [(f"{'a' * 1200}{model.mark}What is it?", [images.picture(1024, 768)]), ("No image.", [])]
    settings = {"dtype": "bfloat16", "max_model_len": 8192, "max_num_batched_tokens": 2048}
    with start_on_gpu(model, num_gpu_blocks_override=1024, **settings) as llm:
        result, _ = images.ask(llm, prompts, max_tokens=64, logprobs=20)

    prompt, choice = result.prompt_token_ids, result.outputs[0]
    reported = torch.tensor([list(table)[:20] for table in choice.logprobs], device="cuda")
    ours = torch.tensor([[entry.logprob for entry in table.values()][:20] for table in choice.logprobs], device="cuda")

    def by_transformers():
        logprobs = images.reference_with_images(model, prompt + choice.token_ids, prompts[0][1], len(prompt))
        return logprobs[len(prompt) - 1 : -1].gather(1, reported)

    in_16_bits = by_transformers()
    reference.float()
    exact = by_transformers()
    assert (ours - exact).abs().mean() <= 1.5 * (in_16_bits - exact).abs().mean()
