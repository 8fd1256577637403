"""The tower of GLM-5.3-Flash. It takes patches as Qwen's does, and runs transformers' own pass through its blocks."""

import torch
from torch import Tensor

from dist_engine.models.vision.qwen import QwenTower


class GlmTower(QwenTower):
    def forward(self, pixels: Tensor, grid: tuple[int, int]) -> Tensor:
        frames_rows_columns = torch.tensor([[1, *self.patch_grid(grid)]], device=self.device)
        return self.modules["visual"](self.as_video(pixels), grid_thw=frames_rows_columns).pooler_output
