"""Gemma 3's tower, which is SigLIP on squares of one size, and Gemma 4's, which keeps an image's aspect ratio."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.gemma3.modeling_gemma3 import Gemma3MultiModalProjector
from transformers.models.gemma4.modeling_gemma4 import Gemma4MultimodalEmbedder, Gemma4VisionModel
from transformers.models.siglip.modeling_siglip import SiglipVisionModel

from dist_engine.models.vision.tower import ImageForm, Tower, most_tiles, square_of_patches


class Gemma3Tower(Tower):
    def build_modules(self, config: Any) -> dict[str, nn.Module]:
        config.vision_config.vision_use_head = False  # only its patches' outputs are read
        return {
            "vision_tower": SiglipVisionModel(config.vision_config),
            "multi_modal_projector": Gemma3MultiModalProjector(config),
        }

    def forward(self, pixels: Tensor, grid: tuple[int, int]) -> Tensor:
        patches = self.modules["vision_tower"](pixel_values=pixels).last_hidden_state
        return self.modules["multi_modal_projector"](patches).flatten(0, 1)

    def largest_form(self) -> ImageForm:
        tower = self.config.vision_config
        return most_tiles(self.vision, tower.image_size, tower.patch_size)


class Gemma4Tower(Tower):
    def build_modules(self, config: Any) -> dict[str, nn.Module]:
        return {
            "vision_tower": Gemma4VisionModel(config.vision_config),
            "embed_vision": Gemma4MultimodalEmbedder(config.vision_config, config.text_config),
        }

    def forward(self, pixels: Tensor, grid: tuple[int, int]) -> Tensor:
        pooling = self.config.vision_config.pooling_kernel_size
        rows, columns = (torch.arange(side * pooling, device=self.device) for side in grid)
        positions = torch.cartesian_prod(rows, columns).flip(1)  # each patch's column, and then its row
        patches = pixels.permute(0, 2, 3, 1).flatten(1)
        output = self.modules["vision_tower"](pixel_values=patches[None], pixel_position_ids=positions[None])
        return self.modules["embed_vision"](inputs_embeds=output.last_hidden_state)

    def largest_form(self) -> ImageForm:
        return square_of_patches(self.vision, self.config.vision_config.patch_size)
