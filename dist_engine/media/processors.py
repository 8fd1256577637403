"""Resizes an image as its family does, and spells its tokens. This runs in the helper processes.

The processors are transformers' PIL ones, but for Kimi's, which needs torchvision there. They leave the pixels as
bytes, a quarter of their size as floats, and the device normalizes them.
"""

import copy
import math
import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from dist_engine.config.families.vision import VisionKind
from dist_engine.config.hf_config import Json
from dist_engine.config.vision import VisionSpec

_CLASSES: dict[VisionKind, str] = {
    "qwen": "qwen2_vl.image_processing_pil_qwen2_vl:Qwen2VLImageProcessorPil",
    "glm": "glm5_next.image_processing_pil_glm5_next:Glm5NextImageProcessorPil",
    "gemma3": "gemma3.image_processing_pil_gemma3:Gemma3ImageProcessorPil",
    "gemma4": "gemma4.image_processing_pil_gemma4:Gemma4ImageProcessorPil",
    "mistral3": "pixtral.image_processing_pil_pixtral:PixtralImageProcessorPil",
    "idefics3": "idefics3.image_processing_pil_idefics3:Idefics3ImageProcessorPil",
}
_AS_BYTES = {"do_rescale": False, "do_normalize": False}
# The defaults of Gemma 3's processor, which its image processor lacks.
_PAN_AND_SCAN = {
    "pan_and_scan_min_crop_size": 256,
    "pan_and_scan_max_num_crops": 4,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}


class Resized(NamedTuple):
    pixels: np.ndarray  # [patches or tiles, 3, height, width]
    grid: tuple[int, int]  # as in `protocol.Image`
    text: str  # what replaces the placeholder


class _KimiProcessor:
    do_rescale = True
    rescale_factor = 1 / 255
    do_normalize = True

    def __init__(self, settings: Json) -> None:
        self.settings = settings
        self.image_mean = settings["image_mean"]
        self.image_std = settings["image_std"]


def make_processor(vision: VisionSpec, options: Json) -> Any:
    merged = copy.deepcopy(vision.processor | options)  # since Qwen's processor writes into the `size` that it is given
    settings = {name: value for name, value in merged.items() if value is not None}
    if vision.kind == "kimi":
        return _KimiProcessor(settings)
    if vision.kind == "gemma3":
        settings = _PAN_AND_SCAN | settings
    return pkgutil.resolve_name(f"transformers.models.{_CLASSES[vision.kind]}").from_dict(settings)


def normalization(processor: Any) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return each channel's factor, and what is then added."""
    rescale = processor.rescale_factor if processor.do_rescale else 1.0
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)
    std = np.broadcast_to(std, 3)
    return tuple((rescale / std).tolist()), tuple((-np.asarray(mean) / std).tolist())


def _qwen(vision: VisionSpec, processor: Any, image: Image.Image) -> Resized:
    output = processor(image, **_AS_BYTES)
    _, rows, columns = (np.asarray(output["image_grid_thw"][0]) // processor.merge_size).tolist()
    size = processor.patch_size
    frames = np.asarray(output["pixel_values"]).reshape(-1, 3, processor.temporal_patch_size, size, size)
    return Resized(frames[:, :, 0], (rows, columns), vision.image_token * (rows * columns))


def _gemma3(vision: VisionSpec, processor: Any, image: Image.Image) -> Resized:
    tiles = np.asarray(processor(image, **_AS_BYTES)["pixel_values"])
    tile_tokens = vision.config.get("mm_tokens_per_image", 256)
    tile = f"\n\n{vision.placeholder}{vision.image_token * tile_tokens}<end_of_image>\n\n"
    text = tile
    if len(tiles) > 1:  # in the words that the model was trained on
        crops = " ".join([tile] * (len(tiles) - 1))
        text = f"Here is the original image {tile} and here are some crops to help you see better {crops}"
    return Resized(tiles, (len(tiles), tile_tokens), text)


def _gemma4(vision: VisionSpec, processor: Any, image: Image.Image) -> Resized:
    output = processor(image, **_AS_BYTES)
    patch_columns, patch_rows = (np.asarray(output["image_position_ids"][0]).max(axis=0) + 1).tolist()
    unpadded = np.asarray(output["pixel_values"][0])[: patch_rows * patch_columns]
    patches = unpadded.reshape(-1, processor.patch_size, processor.patch_size, 3).transpose(0, 3, 1, 2)
    grid = (patch_rows // processor.pooling_kernel_size, patch_columns // processor.pooling_kernel_size)
    return Resized(patches, grid, f"<|image>{vision.image_token * math.prod(grid)}<image|>")


def _mistral3(vision: VisionSpec, processor: Any, image: Image.Image) -> Resized:
    token_size = vision.config["vision_config"].get("patch_size", 16) * math.isqrt(vision.patches_per_token)
    longest = processor.size["longest_edge"]
    if max(image.size) > longest * min(image.size):  # the processor would round its short side down to nothing
        image.thumbnail((longest, longest))
    pixels = np.asarray(processor(image, patch_size=token_size, **_AS_BYTES)["pixel_values"])
    rows, columns = (side // token_size for side in pixels.shape[2:])
    return Resized(pixels, (rows, columns), "[IMG_BREAK]".join([vision.image_token * columns] * rows) + "[IMG_END]")


def _kimi(vision: VisionSpec, processor: _KimiProcessor, image: Image.Image) -> Resized:
    """Shrink the image to the limits on its patches and on its sides, and pad it with black to whole tokens."""
    settings = processor.settings
    size = settings["patch_size"]
    longest = settings["max_side_patches"] * size
    num_patches = math.prod(max(side // size, 1) for side in image.size)
    factor = min(1.0, math.sqrt(settings["max_patches"] / num_patches), longest / max(image.size))
    width, height = (min(max(int(side * factor), 1), longest) for side in image.size)
    token_size = size * settings["merge_size"]
    rows = math.ceil(height / token_size)
    columns = math.ceil(width / token_size)
    padded = Image.new("RGB", (columns * token_size, rows * token_size))
    padded.paste(image.resize((width, height), Image.Resampling.BICUBIC))
    patches = np.asarray(padded).reshape(-1, size, padded.width // size, size, 3).transpose(0, 2, 4, 1, 3)
    return Resized(patches.reshape(-1, 3, size, size), (rows, columns), vision.image_token * (rows * columns))


def _idefics3(vision: VisionSpec, processor: Any, image: Image.Image) -> Resized:
    output = processor([[image]], return_row_col_info=True, **_AS_BYTES)
    tiles = np.asarray(output["pixel_values"][0])
    tile_patches = (tiles.shape[2] // vision.config["vision_config"].get("patch_size", 32)) ** 2
    tile_tokens = tile_patches // vision.patches_per_token
    border = "<fake_token_around_image>"

    def tile(label: str) -> str:
        return f"{border}<{label}>{vision.image_token * tile_tokens}"

    text = ""
    for row in range(1, output["rows"][0][0] + 1):
        text += "".join(tile(f"row_{row}_col_{column}") for column in range(1, output["cols"][0][0] + 1)) + "\n"
    if text:
        text += "\n"
    return Resized(tiles, (len(tiles), tile_tokens), text + tile("global-img") + border)


RESIZERS: dict[VisionKind, Callable[[VisionSpec, Any, Image.Image], Resized]] = {
    "qwen": _qwen,
    "glm": _qwen,  # its patches have the same form
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "mistral3": _mistral3,
    "kimi": _kimi,
    "idefics3": _idefics3,
}
