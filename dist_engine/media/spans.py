"""Puts images into a prompt: their tokens in place of their markers, and their places into the `Prompt`."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
from msgspec import structs

from dist_engine.chat.image_markers import MARKER
from dist_engine.config.vision import VisionSpec
from dist_engine.errors import InvalidRequest
from dist_engine.media.preparing import PreparedImage
from dist_engine.protocol import Image


def expand_text(text: str, images: Mapping[str, PreparedImage]) -> tuple[str, list[Image]]:
    """Return the text with its images' tokens spelled out, and those images in their order."""
    found = []

    def tokens_of(marker: re.Match[str]) -> str:
        if marker[0] not in images:
            return marker[0]
        found.append(images[marker[0]].image)
        return images[marker[0]].text

    return MARKER.sub(tokens_of, text), found


def expand_ids(ids: list[int], placeholder_id: int, expansions: list[list[int]]) -> list[int]:
    """Return the ids with the next of `expansions` in place of each placeholder."""
    remaining = iter(expansions)
    expanded: list[int] = []
    for token in ids:
        expanded += next(remaining) if token == placeholder_id else [token]
    return expanded


def locate(ids: Sequence[int], images: list[Image], vision: VisionSpec) -> list[Image]:
    """Return the images with their runs, which take the prompt's image tokens in turn."""
    places = np.flatnonzero(np.asarray(ids) == vision.image_token_id)
    sizes = [image.num_tokens for image in images]
    if len(places) != sum(sizes):
        message = f"The prompt has {len(places)} image tokens, and its {len(images)} images need {sum(sizes)}."
        raise InvalidRequest(message, "prompt")
    located = []
    for image, its_places in zip(images, np.split(places, np.cumsum(sizes)[:-1]), strict=True):
        runs = np.split(its_places, np.flatnonzero(np.diff(its_places) > 1) + 1)
        if len(runs) > 1 and vision.mrope_section:
            raise InvalidRequest("The prompt has other tokens among those of one image.", "prompt")
        located.append(structs.replace(image, runs=[(int(run[0]), int(run[-1]) + 1) for run in runs]))
    return located
