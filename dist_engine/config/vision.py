"""Whether an engine serves images, and the one description of them that all its parts read."""

import os
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from msgspec import Struct
from safetensors import safe_open

from dist_engine.config.families.vision import VISION_FAMILIES, Bidirectional, VisionFamily, VisionKind, kimi_processor
from dist_engine.config.files import ModelFiles
from dist_engine.config.hf_config import Json, text_model
from dist_engine.config.settings import Settings
from dist_engine.errors import Refusal, quote

# In a checkpoint: the tensors of a vision tower, and of the projector after it.
TOWER_TENSOR = re.compile(
    r"(?:model\.)?((?:visual|vision_(?:tower|model|embedder)|embed_vision|connector|(?:multi_modal|mm)_projector)\..*)"
)
# The layers know such a tensor under this prefix.
TOWER_PREFIX = "vision."
_DEFAULT_MAX_IMAGES = 999


class VisionSpec(Struct, frozen=True, kw_only=True):
    """How one engine serves images. `VisionFamily` and `ImageSizes` explain the fields that come from them."""

    kind: VisionKind
    config: Json  # the whole config.json, from which transformers builds the tower
    processor: Json  # its settings, with --mm-processor-kwargs
    options: tuple[str, ...]
    placeholder: str
    image_token: str
    image_token_id: int
    max_images: int  # in one prompt
    max_tokens: int
    patches_per_token: int
    bidirectional: Bidirectional
    mrope_section: tuple[int, ...] | None
    num_deepstack: int  # so many of the first layers each get one more of the tower's outputs added

    def cache_tokens(self, token_budget: int) -> int:
        """Return how many tokens of encoded images a rank keeps."""
        return 2 * max(self.max_tokens, token_budget)


class Vision(NamedTuple):
    spec: VisionSpec | None
    why_not: str | None = None  # for a model that has a vision half


def read_vision(settings: Settings, files: ModelFiles, saved: Json, max_model_len: int, deterministic: bool) -> Vision:
    overrides = settings.hf_overrides or {}
    config = _overridden(saved, overrides)
    max_images = _max_images(settings.limit_mm_per_prompt or {})
    family = VISION_FAMILIES.get(config.get("model_type", ""))
    if family is None and config.get("vision_config"):
        return Vision(None, "its vision tower is not supported")
    if family is None or not config.get("vision_config"):
        return Vision(None, "its config.json describes no vision tower" if config.get("text_config") else None)
    if settings.language_model_only or max_images == 0:
        return Vision(None, "the flags turn images off")
    if deterministic:
        if settings.mm_processor_kwargs or "image" in (settings.limit_mm_per_prompt or {}):
            raise Refusal("--deterministic serves no images, which other flags ask for.", "Drop one or the other.")
        return Vision(None, "--deterministic serves no images")
    if settings.skip_tokenizer_init:
        return Vision(None, "images need the tokenizer")
    processor = _saved_processor(files)
    if processor is None:
        return Vision(None, "the checkpoint has no preprocessor_config.json")
    if settings.load_format != "dummy" and _lacks_tower(files):
        return Vision(None, "the checkpoint has no weights for its vision tower")
    if config.get("vision_feature_layer", -1) != -1:
        return Vision(None, "its vision_feature_layer is not the last")
    folder = settings.allowed_local_media_path
    if folder and not os.path.isdir(folder):
        raise Refusal(f"--allowed-local-media-path {folder!r} is not a folder.")
    if family.kind == "kimi":
        processor = kimi_processor(processor)
    problem = options_problem(family.options, settings.mm_processor_kwargs or {})
    if problem:
        raise Refusal(f"--mm-processor-kwargs {problem}")
    try:
        processor = processor | (settings.mm_processor_kwargs or {})
        return Vision(_spec(family, config, text_model(saved, overrides), processor, max_images, max_model_len))
    except (KeyError, TypeError, ValueError, ArithmeticError, AttributeError) as error:
        raise Refusal(
            f"The settings for images hold a value that cannot be used: {quote(error)}",
            "Check --mm-processor-kwargs and the checkpoint's files, or add --language-model-only.",
        ) from None


def _overridden(saved: Json, overrides: Json) -> Json:
    """The config that the tower is built from. An override reaches its own top-level keys, and `vision_config`.

    The text model's overrides are left out, since transformers refuses some that we take.
    """
    config = saved | {key: value for key, value in overrides.items() if key in saved and key != "text_config"}
    if saved.get("vision_config") and overrides.get("vision_config"):
        if not isinstance(overrides["vision_config"], dict):
            raise Refusal("--hf-overrides must give vision_config an object of keys and values.")
        config["vision_config"] = saved["vision_config"] | overrides["vision_config"]
    return config


def _mrope_section(text: Json) -> list[int] | None:
    rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
    return rope.get("mrope_section")


def options_problem(known: Iterable[str], given: Json) -> str | None:
    """Return the end of a sentence about `mm_processor_kwargs`, if they have a key that the processor lacks."""
    unknown = sorted(map(str, set(given) - set(known)))
    return f"has {unknown[0]!r:.60}, and this model takes only: {', '.join(known)}." if unknown else None


def _max_images(limits: dict[str, Any]) -> int:
    counts: dict[str, Any] = {
        kind: limit.get("count") if isinstance(limit, dict) else limit for kind, limit in limits.items()
    }
    for kind, count in counts.items():
        if type(count) is not int or count < 0:
            raise Refusal(f"--limit-mm-per-prompt must give {kind!r} a count of 0 or more.")
        if count and kind != "image":
            raise Refusal(f"--limit-mm-per-prompt allows {kind}, which is not supported.", "Set that to 0, or drop it.")
    return counts.get("image", _DEFAULT_MAX_IMAGES)


def _saved_processor(files: ModelFiles) -> Json | None:
    """transformers saves an image processor within its parent's file, or else in one of its own."""
    nested = (files.read_json("processor_config.json") or {}).get("image_processor")
    return nested or files.read_json("preprocessor_config.json")


def _lacks_tower(files: ModelFiles) -> bool:
    """Whether the checkpoint is known to have no tower, without downloading any weights."""
    index = files.read_json("model.safetensors.index.json")
    unsharded = files.find_without_download("model.safetensors")
    if unsharded:
        try:
            with safe_open(unsharded, "numpy") as file:
                names = file.keys()
        except Exception:  # the loader will say what is wrong with it
            return False
    elif index:
        names = index.get("weight_map") or ()
    else:
        return False
    return not any(TOWER_TENSOR.match(name) for name in names)


def _spec(
    family: VisionFamily, config: Json, text: Json, processor: Json, max_images: int, max_model_len: int
) -> VisionSpec:
    """`text` is the text model's config, with its overrides."""
    sizes = family.sizes(config, processor)
    if not isinstance(sizes.max_tokens, int) or sizes.max_tokens < 1:
        raise ValueError("an image would have no whole number of tokens")
    saved_ids = (config[key] for key in family.token_keys if config.get(key) is not None)
    section = _mrope_section(text) or _mrope_section(config["text_config"]) or family.mrope_section
    deepstack_layers = config["vision_config"].get("deepstack_visual_indexes", family.deepstack_layers)
    return VisionSpec(
        kind=family.kind,
        config=config,
        processor=processor,
        options=family.options,
        placeholder=family.placeholder,
        image_token=family.image_token,
        image_token_id=next(saved_ids, family.default_token_id),
        max_images=max_images,
        max_tokens=min(sizes.max_tokens, max_model_len),
        patches_per_token=sizes.patches_per_token,
        bidirectional=family.bidirectional(text),
        mrope_section=tuple(section) if section and family.mrope_section else None,
        num_deepstack=len(deepstack_layers) if family.deepstack_layers else 0,
    )
