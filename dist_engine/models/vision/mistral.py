"""Mistral 3's tower, which is Pixtral's. Its projector merges each square of patches into one token."""

import math
from typing import Any

from torch import Tensor, nn
from transformers.models.mistral3.modeling_mistral3 import Mistral3MultiModalProjector
from transformers.models.pixtral.modeling_pixtral import PixtralVisionModel

from dist_engine.models.vision.tower import ImageForm, Tower


class Mistral3Tower(Tower):
    def build_modules(self, config: Any) -> dict[str, nn.Module]:
        return {
            "vision_tower": PixtralVisionModel(config.vision_config),
            "multi_modal_projector": Mistral3MultiModalProjector(config),
        }

    def forward(self, pixels: Tensor, grid: tuple[int, int]) -> Tensor:
        sizes = [tuple(pixels.shape[2:])]
        patches = self.modules["vision_tower"](pixels, image_sizes=sizes).last_hidden_state
        return self.modules["multi_modal_projector"](patches[0], sizes)

    def largest_form(self) -> ImageForm:
        side = math.isqrt(self.vision.max_tokens)
        pixels = side * self.config.spatial_merge_size * self.config.vision_config.patch_size
        return (1, 3, pixels, pixels), (side, side)
