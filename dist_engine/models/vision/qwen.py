"""The tower of Qwen3-VL, and of Qwen3.5 and its successors. It merges each square of patches into one token.

The modules are transformers', but the pass through them is not. Theirs waits for the GPU in every block, and takes a
dozen kernels for RoPE.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModel

from dist_engine.kernels import registry as kernels
from dist_engine.kernels.rotary import Rotary
from dist_engine.models.vision.tower import ImageForm, Tower, square_of_patches


class QwenTower(Tower):
    def build_modules(self, config: Any) -> dict[str, nn.Module]:
        # Published files give the tower its parent's model type, so it is taken from the class of its config.
        return {"visual": AutoModel._model_mapping[type(config.vision_config)](config.vision_config)}

    def forward(self, pixels: Tensor, grid: tuple[int, int]) -> Tensor:
        visual: Any = self.modules["visual"]
        deepstack_layers = self.config.vision_config.deepstack_visual_indexes if self.vision.num_deepstack else []
        hidden = self._embed_patches(visual.patch_embed.proj, pixels)
        hidden += self._position_embeddings(visual.pos_embed.weight, grid)
        rotary = self._rotary(grid)
        patches = torch.arange(len(hidden), dtype=torch.int32, device=self.device)
        deepstack = {}
        for layer, block in enumerate(visual.blocks):
            hidden += _attend(block.attn, block.norm1(hidden), patches, rotary)
            hidden += block.mlp(block.norm2(hidden))
            if layer in deepstack_layers:
                deepstack[layer] = visual.deepstack_merger_list[deepstack_layers.index(layer)](hidden)
        return torch.stack([visual.merger(hidden), *deepstack.values()], dim=1)

    def largest_form(self) -> ImageForm:
        return square_of_patches(self.vision, self.config.vision_config.patch_size)

    def as_video(self, pixels: Tensor) -> Tensor:
        """Return [patches, values]. An image is a video whose frames are all the same."""
        return pixels.unsqueeze(2).expand(-1, -1, self.config.vision_config.temporal_patch_size, -1, -1).flatten(1)

    def patch_grid(self, grid: tuple[int, int]) -> list[int]:
        """From the rows and columns of an image's tokens to those of its patches."""
        return [side * self.config.vision_config.spatial_merge_size for side in grid]

    def _embed_patches(self, convolution: nn.Conv3d, pixels: Tensor) -> Tensor:
        """A convolution over one whole patch is a linear layer."""
        return F.linear(self.as_video(pixels), convolution.weight.flatten(1), convolution.bias)

    def _position_embeddings(self, table: Tensor, grid: tuple[int, int]) -> Tensor:
        """Stretch a square table [positions, hidden] over the image's patches."""
        side = round(len(table) ** 0.5)
        square = table.float().view(1, side, side, -1).permute(0, 3, 1, 2)
        stretched = F.interpolate(square, self.patch_grid(grid), mode="bilinear", align_corners=True)
        return self._in_token_order(stretched[0].permute(1, 2, 0).to(table.dtype))

    def _rotary(self, grid: tuple[int, int]) -> Rotary:
        """Return a row for each patch. Half of a head's angles follow the patch's row, and half its column."""
        tower = self.config.vision_config
        num_frequencies = tower.hidden_size // tower.num_heads // 4
        exponents = torch.arange(num_frequencies, device=self.device) / num_frequencies
        frequencies = 1 / tower.rope_parameters["rope_theta"] ** exponents
        axes = [torch.arange(side, device=self.device) for side in self.patch_grid(grid)]
        coordinates = self._in_token_order(torch.stack(torch.meshgrid(axes, indexing="ij"), dim=2))
        angles = (coordinates[:, :, None] * frequencies).flatten(1)
        return Rotary(torch.cat([angles.cos(), angles.sin()], dim=1))

    def _in_token_order(self, by_patch: Tensor) -> Tensor:
        """From [rows, columns, width] to [patches, width], with the patches of each token side by side."""
        merge = self.config.vision_config.spatial_merge_size
        rows, columns, width = by_patch.shape
        squares = by_patch.reshape(rows // merge, merge, columns // merge, merge, width)
        return squares.transpose(1, 2).reshape(-1, width)


def _attend(attention: Any, x: Tensor, patches: Tensor, rotary: Rotary) -> Tensor:
    """Every patch attends to every other. The keys and values go into a cache of one block, which lasts one call."""
    q, k, v = attention.qkv(x).view(len(x), 3, attention.num_heads, -1).unbind(1)
    keys, values = k.new_empty(2, 1, *k.shape)
    queries = kernels.rotate_and_cache(q, k, v, keys, values, patches, patches, rotary)
    output = F.scaled_dot_product_attention(queries[None].transpose(1, 2), keys.transpose(1, 2), values.transpose(1, 2))
    return attention.proj(output[0].transpose(0, 1).flatten(1))
