"""What each family's config.json and processor files say about its images."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from dist_engine.config.hf_config import Json

VisionKind = Literal["qwen", "glm", "gemma3", "gemma4", "mistral3", "kimi", "idefics3"]
# The layers in which an image's tokens also attend to its later ones.
Bidirectional = Literal["none", "windowed", "all"]
_GEMMA4_SOFT_TOKENS = (70, 140, 280, 560, 1120)


class ImageSizes(NamedTuple):
    max_tokens: int  # that one image can have, without the text around and between them
    patches_per_token: int  # that the tower works on


@dataclass(frozen=True, kw_only=True)
class VisionFamily:
    kind: VisionKind
    placeholder: str  # what the chat template writes for an image
    image_token: str  # what the tower's output replaces
    default_token_id: int  # transformers', for a config.json with none of `token_keys`
    token_keys: tuple[str, ...] = ("image_token_id", "image_token_index")  # for that token's id
    options: tuple[str, ...] = ()  # the processor's settings that `mm_processor_kwargs` may change
    sizes: Callable[[Json, Json], ImageSizes]  # takes the config and the processor's settings
    bidirectional: Callable[[Json], Bidirectional] = lambda text: "none"  # takes the text model's config
    mrope_section: tuple[int, ...] | None = None  # the default, in a family with three positions for a token
    deepstack_layers: tuple[int, ...] = ()  # the default of `deepstack_visual_indexes`


def _qwen_sizes(config: Json, processor: Json) -> ImageSizes:
    merge = processor.get("merge_size", 2)
    token_pixels = (processor.get("patch_size", 14) * merge) ** 2
    size = processor.get("size") or {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280}
    min_pixels = processor.get("min_pixels") or size.get("shortest_edge")
    max_pixels = processor.get("max_pixels") or size.get("longest_edge")
    if min_pixels is None or max_pixels is None:
        raise ValueError("size needs both shortest_edge and longest_edge")
    # A very long image keeps one row of tokens, however few pixels that leaves it.
    max_tokens = max_pixels // token_pixels
    return ImageSizes(max(max_tokens, math.ceil(math.sqrt(200 * max_tokens))), merge**2)


def _glm_sizes(config: Json, processor: Json) -> ImageSizes:
    max_tokens = processor.get("max_image_tokens", 8000)
    if not isinstance(processor.get("min_image_tokens", 16), int):
        raise ValueError("min_image_tokens must be a whole number")
    return ImageSizes(max_tokens, processor.get("merge_size", 2) ** 2)


def _gemma3_sizes(config: Json, processor: Json) -> ImageSizes:
    tower = config["vision_config"]
    tokens = config.get("mm_tokens_per_image", 256)
    patches = (tower.get("image_size", 224) // tower.get("patch_size", 16)) ** 2
    num_crops = (processor.get("pan_and_scan_max_num_crops") or 4) if processor.get("do_pan_and_scan") else 0
    return ImageSizes((1 + num_crops) * tokens, patches // tokens)


def _gemma4_sizes(config: Json, processor: Json) -> ImageSizes:
    max_tokens = processor.get("max_soft_tokens", 280)
    if max_tokens not in _GEMMA4_SOFT_TOKENS:
        raise ValueError(f"max_soft_tokens must be one of {', '.join(map(str, _GEMMA4_SOFT_TOKENS))}")
    return ImageSizes(max_tokens, processor.get("pooling_kernel_size", 3) ** 2)


def _gemma4_bidirectional(text: Json) -> Bidirectional:
    return "windowed" if text.get("use_bidirectional_attention") == "vision" else "none"


def _mistral3_sizes(config: Json, processor: Json) -> ImageSizes:
    merge = config.get("spatial_merge_size", 2)
    longest_edge = (processor.get("size") or {}).get("longest_edge", 1024)
    side = math.ceil(longest_edge / (config["vision_config"].get("patch_size", 16) * merge))
    return ImageSizes(side**2, merge**2)


def _kimi_sizes(config: Json, processor: Json) -> ImageSizes:
    merge = processor["merge_size"]
    # The limit counts whole patches before the padding, which can add so many rows and columns.
    longest_side = processor["max_side_patches"]
    padding = 2 * merge * (longest_side + processor["max_patches"] // longest_side + 2 * merge)
    return ImageSizes((processor["max_patches"] + padding) // merge**2, merge**2)


def _idefics3_sizes(config: Json, processor: Json) -> ImageSizes:
    tile_edge = (processor.get("max_image_size") or {}).get("longest_edge", 364)
    longest_edge = (processor.get("size") or {}).get("longest_edge", 4 * 364)
    num_tiles = 1 + math.ceil(longest_edge / tile_edge) ** 2 if processor.get("do_image_splitting", True) else 1
    patches_per_token = config.get("scale_factor", 2) ** 2
    tile_patches = (tile_edge // config["vision_config"].get("patch_size", 32)) ** 2
    return ImageSizes(num_tiles * tile_patches // patches_per_token, patches_per_token)


def _qwen(
    default_token_id: int, mrope_section: tuple[int, ...], deepstack_layers: tuple[int, ...] = ()
) -> VisionFamily:
    return VisionFamily(
        kind="qwen",
        placeholder="<|image_pad|>",
        image_token="<|image_pad|>",
        default_token_id=default_token_id,
        options=("min_pixels", "max_pixels", "size"),
        sizes=_qwen_sizes,
        mrope_section=mrope_section,
        deepstack_layers=deepstack_layers,
    )


_QWEN3_5 = _qwen(default_token_id=248056, mrope_section=(11, 11, 10))
_QWEN3_VL = _qwen(default_token_id=151655, mrope_section=(24, 20, 20), deepstack_layers=(8, 16, 24))

# By `model_type`.
VISION_FAMILIES = {
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5,
    "qwen4_exp": _QWEN3_5,
    "qwen3_vl": _QWEN3_VL,
    "qwen3_vl_moe": _QWEN3_VL,
    "glm5_next": VisionFamily(
        kind="glm",
        placeholder="<|image|>",
        image_token="<|image|>",
        default_token_id=154854,
        options=("min_image_tokens", "max_image_tokens"),
        sizes=_glm_sizes,
    ),
    "gemma3": VisionFamily(
        kind="gemma3",
        placeholder="<start_of_image>",
        image_token="<image_soft_token>",
        default_token_id=262144,
        options=(
            "do_pan_and_scan",
            "pan_and_scan_max_num_crops",
            "pan_and_scan_min_crop_size",
            "pan_and_scan_min_ratio_to_activate",
        ),
        sizes=_gemma3_sizes,
        bidirectional=lambda text: "all",
    ),
    "gemma4": VisionFamily(
        kind="gemma4",
        placeholder="<|image|>",
        image_token="<|image|>",
        default_token_id=258880,
        options=("max_soft_tokens",),
        sizes=_gemma4_sizes,
        bidirectional=_gemma4_bidirectional,
    ),
    "mistral3": VisionFamily(
        kind="mistral3",
        placeholder="[IMG]",
        image_token="[IMG]",
        default_token_id=10,
        options=("size",),
        sizes=_mistral3_sizes,
    ),
    "kimi_k25": VisionFamily(
        kind="kimi",
        placeholder="<|media_pad|>",
        image_token="<|media_pad|>",
        default_token_id=163605,
        token_keys=("media_placeholder_token_id", "image_token_id"),
        options=("max_patches",),
        sizes=_kimi_sizes,
    ),
    "idefics3": VisionFamily(
        kind="idefics3",
        placeholder="<image>",
        image_token="<image>",
        default_token_id=128257,
        options=("size", "do_image_splitting"),
        sizes=_idefics3_sizes,
    ),
}


def kimi_processor(saved: Json) -> Json:
    """Return Kimi's processor settings under one set of names, from the publisher's file or from transformers'."""
    published = saved.get("media_proc_cfg") or {}
    return {
        "patch_size": published.get("patch_size") or saved.get("patch_size", 14),
        "merge_size": published.get("merge_kernel_size") or saved.get("merge_size", 2),
        "max_patches": published.get("in_patch_limit") or saved.get("max_patches", 16384),
        "max_side_patches": published.get("patch_limit_on_one_side") or saved.get("size", {}).get("max_height", 512),
        "image_mean": published.get("image_mean") or saved.get("image_mean", [0.5] * 3),
        "image_std": published.get("image_std") or saved.get("image_std", [0.5] * 3),
    }
