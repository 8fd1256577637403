"""The towers of Qwen3-VL, Qwen3.5 and its successors, and GLM-5.3-Flash. They make a square of patches one token."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel

from dist_engine.models.vision.tower import ImageForm, Tower, square_of_patches


class QwenTower(Tower):
    def build_modules(self, config: Any) -> dict[str, nn.Module]:
        # Published files give the tower its parent's model type, so it is taken from the class of its config.
        return {"visual": AutoModel._model_mapping[type(config.vision_config)](config.vision_config)}

    def forward(self, pixels: Tensor, grid: tuple[int, int]) -> Tensor:
        tower = self.config.vision_config
        # An image is a video whose frames are all the same.
        frames = pixels.unsqueeze(2).expand(-1, -1, tower.temporal_patch_size, -1, -1)
        patch_grid = [1, *(side * tower.spatial_merge_size for side in grid)]
        output = self.modules["visual"](frames.flatten(1), grid_thw=torch.tensor([patch_grid], device=self.device))
        deepstack = output.deepstack_features if self.vision.num_deepstack else []
        return torch.stack([output.pooler_output, *deepstack], dim=1)

    def largest_form(self) -> ImageForm:
        return square_of_patches(self.vision, self.config.vision_config.patch_size)
