"""Tiny checkpoints with a vision tower, images for them, and transformers' answers."""

import base64
import io
import json
import pkgutil
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from PIL import Image

from dist_engine import SamplingParams
from tests.support import checkpoints

IMAGE_ID = 257
_PARTS = (
    "{% for m in messages %}<|{{ m.role }}|>{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ 'IMAGE' if p.type == 'image' else p.text }}{% endfor %}{% endif %}"
    "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
    "{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
_TOWER |= {"patch_size": 4, "initializer_range": 0.2}
_QWEN_TOWER = {"depth": 3, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 48}
_QWEN_TOWER |= {"patch_size": 4, "num_position_embeddings": 16, "initializer_range": 0.2}
_GLM_TOWER = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 48}
_GLM_TOWER |= {"patch_size": 4, "projection_intermediate_size": 24, "initializer_range": 0.2}


@dataclass(frozen=True)
class Kind:
    wrapper: dict  # the keys of its config beside `text_config`
    processor: dict
    tokens: tuple  # the image's own token comes first
    placeholder: str
    module: str  # of transformers' processors
    name: str  # of their classes
    in_template: str = "{}"


def _qwen(**tower):
    return Kind(
        {"vision_config": _QWEN_TOWER | tower, "image_token_id": IMAGE_ID},
        {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 4096}},
        ("<|image_pad|>", "<|vision_start|>", "<|vision_end|>"),
        "<|image_pad|>",
        "qwen2_vl",
        "Qwen2VL",
        "<|vision_start|>{}<|vision_end|>",
    )


KINDS = {
    "qwen3_5": _qwen(),
    "qwen3_5_moe": _qwen(),
    "qwen4_exp": _qwen(),
    "qwen3_vl": _qwen(deepstack_visual_indexes=[0, 2]),
    "glm5_next": Kind(
        {"vision_config": _GLM_TOWER, "image_token_id": IMAGE_ID},
        {"patch_size": 4, "min_image_tokens": 4, "max_image_tokens": 20},
        ("<|image|>", "<|begin_of_image|>", "<|end_of_image|>"),
        "<|image|>",
        "glm5_next",
        "Glm5Next",
        "<|begin_of_image|>{}<|end_of_image|>",
    ),
    "gemma3": Kind(
        {"vision_config": _TOWER | {"image_size": 32}, "mm_tokens_per_image": 16, "image_token_index": IMAGE_ID},
        {"size": {"height": 32, "width": 32}},
        ("<image_soft_token>", "<start_of_image>", "<end_of_image>"),
        "<start_of_image>",
        "gemma3",
        "Gemma3",
    ),
    "gemma4": Kind(
        {
            "vision_config": _TOWER
            | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 256, "use_clipped_linears": True},
            "image_token_id": IMAGE_ID,
        },
        {"patch_size": 4, "max_soft_tokens": 70},
        ("<|image|>", "<|image>", "<image|>"),
        "<|image|>",
        "gemma4",
        "Gemma4",
    ),
    "mistral3": Kind(
        {"vision_config": _TOWER | {"head_dim": 8, "image_size": 64}, "image_token_index": IMAGE_ID},
        {"patch_size": 4, "size": {"longest_edge": 64}},
        ("[IMG]", "[IMG_BREAK]", "[IMG_END]"),
        "[IMG]",
        "pixtral",
        "Pixtral",
    ),
    "kimi_k25": Kind(
        {"vision_config": _TOWER, "projection_hidden_size": 16, "image_token_id": IMAGE_ID},
        {"media_proc_cfg": {"patch_size": 4, "in_patch_limit": 256, "patch_limit_on_one_side": 32}},
        ("<|media_pad|>",),
        "<|media_pad|>",
        "kimi_k25",
        "Kimi_K25",
        "[{}]",
    ),
    "idefics3": Kind(
        {"vision_config": _TOWER | {"image_size": 16}, "scale_factor": 2, "image_token_id": IMAGE_ID},
        {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}},
        ("<image>", "<fake_token_around_image>", "<global-img>", *(f"<row_{r}_col_{c}>" for r in "12" for c in "12")),
        "<image>",
        "idefics3",
        "Idefics3",
    ),
}
_TEXT = {"qwen3_vl": {"num_hidden_layers": 3}, "gemma4": {"pad_token_id": 0}, "idefics3": {"model_type": "llama"}}


@dataclass
class TinyVision(checkpoints.Tiny):
    family: str

    @property
    def kind(self):
        return KINDS[self.family]

    @property
    def mark(self):
        """What a prompt has for one image."""
        return self.kind.in_template.format(self.kind.placeholder)


def add_processor(path: Path, family):
    from transformers import PreTrainedTokenizerFast

    kind = KINDS[family]
    (path / "preprocessor_config.json").write_text(json.dumps(kind.processor))
    tokenizer = PreTrainedTokenizerFast.from_pretrained(path)
    tokenizer.add_tokens(list(kind.tokens), special_tokens=True)
    tokenizer.chat_template = _PARTS.replace("IMAGE", kind.in_template.format(kind.placeholder))
    tokenizer.save_pretrained(path)


def with_tower(family, tied=None):
    """While this is entered, the family's tiny checkpoints get a tower that fits its processor."""
    wrapper = {"tie_word_embeddings": family.startswith("gemma") if tied is None else tied} | KINDS[family].wrapper
    return mock.patch.dict(checkpoints.WRAPPERS, {family: wrapper})


def save_vision(path, family, like=None, **changes):
    """`like` names an entry of `FAMILIES` for the text model, if not the family's own."""
    text = checkpoints.FAMILIES.get(like or family, {})
    with with_tower(family), mock.patch.dict(checkpoints.FAMILIES, {family: text}):
        tiny = checkpoints.save_tiny(path, family, **_TEXT.get(family, {}) | changes)
    for name, tensor in tiny.model.state_dict().items():
        if name.endswith(("input_min", "output_min", "input_max", "output_max")):
            tensor.fill_(1.5 if name.endswith("max") else -1.5)
        elif name.endswith(("mm_input_projection_weight", "position_embedding_table")):  # which start as constants
            tensor.normal_(0.0, 0.2)
    tiny.model.save_pretrained(path)
    add_processor(path, family)
    return TinyVision(path, tiny.model, family)


def picture(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def file_of(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def data_url(content, media_type="image/png"):
    content = content if isinstance(content, bytes) else file_of(content)
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def image_part(image):
    return {"type": "image_url", "image_url": {"url": image if isinstance(image, str) else data_url(image)}}


def _image_processor(family, options):
    kind = KINDS[family]
    module = f"transformers.models.{kind.module}.image_processing_pil_{kind.module}"
    return pkgutil.resolve_name(f"{module}:{kind.name}ImageProcessorPil")(**kind.processor | dict(options))


def _kimi_inputs(images):
    """transformers' own processor needs torchvision. These images are within its limits, so it would only pad them."""
    patches, grids = [], []
    for image in images:
        pixels = torch.tensor(np.array(image)).permute(2, 0, 1).float()
        pixels = torch.nn.functional.pad(pixels, (0, -image.width % 8, 0, -image.height % 8)) / 127.5 - 1
        cut = pixels.unfold(1, 4, 4).unfold(2, 4, 4)
        patches.append(cut.permute(1, 2, 0, 3, 4).flatten(0, 1))
        grids.append([1, *cut.shape[1:3]])
    return {"pixel_values": torch.cat(patches), "image_grid_thw": torch.tensor(grids)}


def processed(model, images, options=()):
    if model.family == "kimi_k25":
        return _kimi_inputs(images)
    processor = _image_processor(model.family, options)
    if model.family == "idefics3":
        return processor([images], return_row_col_info=True, return_tensors="pt")
    return processor(images, return_tensors="pt", **{"patch_size": 8} if model.family == "mistral3" else {})


def spelled(model, text, images, options=()):
    """Return the text with images' tokens, as transformers' `Processor` writes them. Making one needs torchvision."""
    kind = model.kind
    token, *others = kind.tokens
    first, second = (*others, None, None)[:2]
    stand_in = SimpleNamespace(
        image_token=token,
        image_processor=SimpleNamespace(merge_size=2),
        full_image_sequence=f"\n\n{first}{token * 16}{second}\n\n",
        **dict.fromkeys(("boi_token", "image_break_token", "fake_image_token"), first),
        **dict.fromkeys(("eoi_token", "image_end_token", "global_image_tag"), second),
        **{"patch_size": 4, "spatial_merge_size": 2, "image_seq_len": 4},
    )
    module = f"transformers.models.{kind.module}.processing_{kind.module}"
    if kind.module in ("pixtral", "gemma4"):  # whose `Processor` imports an image processor that needs it too
        sys.modules.setdefault(f"transformers.models.{kind.module}.image_processing_{kind.module}", mock.Mock())
    replace = pkgutil.resolve_name(f"{module}:{kind.name}Processor").replace_image_token
    inputs = processed(model, images, options) if images else None
    head, *rest = text.split(kind.placeholder)
    return head + "".join(replace(stand_in, inputs, index) + after for index, after in enumerate(rest))


@torch.inference_mode()
def reference_with_images(model, tokens, images, prompt_len, options=()):
    """[tokens, vocabulary], from transformers' own pixels and one float32 forward pass."""
    device = model.model.device
    ids = torch.tensor([tokens], device=device)
    inputs = dict(processed(model, images, options)) if images else {}
    for name in ("num_crops", "num_soft_tokens_per_image", "rows", "cols"):
        inputs.pop(name, None)
    inputs = {name: value.to(device) for name, value in inputs.items()}
    is_image = (ids == IMAGE_ID) & (torch.arange(len(tokens), device=device) < prompt_len)
    if images and model.family.startswith(("qwen", "gemma")):
        inputs["token_type_ids" if model.family == "gemma3" else "mm_token_type_ids"] = is_image.long()
    model.model.model.rope_deltas = None  # which Qwen keeps from its last call
    return model.model(ids, use_cache=False, **inputs).logits[0].float().log_softmax(dim=-1)


def ask(llm, prompts, **params):
    """`prompts` are each a text and its images. The reply never has the image's token, which would count as one."""
    defaults = {"temperature": 0, "max_tokens": 6, "ignore_eos": True, "logprobs": 5, "logit_bias": {IMAGE_ID: -100}}
    listed = [{"prompt": text, "multi_modal_data": {"image": images} if images else None} for text, images in prompts]
    return llm.generate(listed, SamplingParams(**defaults | params), use_tqdm=False)


def assert_equal_with_images(llm, model, prompts, results, options=()):
    for (text, images), result in zip(prompts, results, strict=True):
        prompt, choice = result.prompt_token_ids, result.outputs[0]
        assert prompt == llm.get_tokenizer().encode(spelled(model, text, images, options))
        wanted = reference_with_images(model, prompt + choice.token_ids, images, len(prompt), options)
        assert len(choice.logprobs) == len(choice.token_ids) > 0
        for position, table in enumerate(choice.logprobs, start=len(prompt) - 1):
            for token, entry in table.items():
                assert abs(entry.logprob - float(wanted[position, token])) < 1e-3, (text, position)
