"""The tower of Idefics3 and SmolVLM. It takes an image's tiles, and then the whole image at a tile's size."""

from typing import Any

from torch import Tensor, nn
from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector, Idefics3VisionTransformer

from dist_engine.models.vision.tower import ImageForm, Tower, most_tiles


class Idefics3Tower(Tower):
    def build_modules(self, config: Any) -> dict[str, nn.Module]:
        return {"vision_model": Idefics3VisionTransformer(config.vision_config), "connector": Idefics3Connector(config)}

    def forward(self, pixels: Tensor, grid: tuple[int, int]) -> Tensor:
        patches = self.modules["vision_model"](pixel_values=pixels).last_hidden_state
        return self.modules["connector"](patches).flatten(0, 1)

    def largest_form(self) -> ImageForm:
        tower = self.config.vision_config
        return most_tiles(self.vision, tower.image_size, tower.patch_size)
