"""Kimi K2.5's tower. transformers' modules have other names and another layout than the published tensors."""

import re
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.kimi_k25.modeling_kimi_k25 import Kimi_K25MultimodalProjection, Kimi_K25VisionModel

from dist_engine.layers.source import Slice
from dist_engine.models.vision.tower import ImageForm, Tower, square_of_patches

# From transformers' names to the published ones, in this order.
_RENAMES = (
    (r"\.layers\.(\d+)\.", r".encoder.blocks.\1."),
    (r"vision_tower\.final_layernorm\.", "vision_tower.encoder.final_layernorm."),
    (r"\.(norm|fc)1\.", r".\g<1>0."),
    (r"\.(norm|fc)2\.", r".\g<1>1."),
    (r"\.attn\.proj\.", ".wo."),
    (r"\.in_proj\.", ".proj.0."),
    (r"\.out_proj\.", ".proj.2."),
    (r"\.position_embeddings$", ".weight"),
)
_QKV = re.compile(r"\.attn\.([qkv])_proj\.")


def _pair_across_halves(num_heads: int, module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    """The published queries and keys rotate neighbouring columns, and transformers' RoPE rotates the two halves."""
    return output.unflatten(-1, (num_heads, -1, 2)).transpose(-1, -2).flatten(-3)


class KimiTower(Tower):
    def build_modules(self, config: Any) -> dict[str, nn.Module]:
        tower = Kimi_K25VisionModel(config.vision_config)
        for layer in tower.layers:
            for projection in (layer.attn.q_proj, layer.attn.k_proj):
                projection.register_forward_hook(partial(_pair_across_halves, config.vision_config.num_attention_heads))
        return {"vision_tower": tower, "mm_projector": Kimi_K25MultimodalProjection(config)}

    def saved_as(self, name: str, shape: tuple[int, ...]) -> Slice:
        for pattern, replacement in _RENAMES:
            name = re.sub(pattern, replacement, name)
        projection = _QKV.search(name)
        if projection is None:
            return Slice(name, shape)
        height, *columns = shape
        first_row = "qkv".index(projection[1]) * height
        return Slice(_QKV.sub(".wqkv.", name), (3 * height, *columns), range(first_row, first_row + height))

    def forward(self, pixels: Tensor, grid: tuple[int, int]) -> Tensor:
        merge_rows, merge_columns = self.config.vision_config.merge_kernel_size
        patch_grid = torch.tensor([[1, grid[0] * merge_rows, grid[1] * merge_columns]], device=self.device)
        merged = self.modules["vision_tower"](pixels, grid_thw=patch_grid).pooler_output
        return self.modules["mm_projector"](merged)

    def largest_form(self) -> ImageForm:
        return square_of_patches(self.vision, self.config.vision_config.patch_size)
