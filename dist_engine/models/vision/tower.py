"""What every family's tower is: some of transformers' modules, from an image's pixels to its tokens' embeddings."""

import copy
import math
from abc import ABC, abstractmethod
from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from dist_engine.buffers import upload
from dist_engine.config.vision import TOWER_PREFIX, VisionSpec
from dist_engine.layers.context import BuildContext
from dist_engine.layers.source import Slice
from dist_engine.protocol import Image

# An image's shape and grid, as in `Image`.
ImageForm = tuple[tuple[int, ...], tuple[int, int]]

_READY_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# On an H100, cuDNN saves a megapixel image 4 ms, but takes 50 ms to plan for each new number of patches.
_USES_TO_REPAY_CUDNN = 12


class Tower(ABC):
    """Every TP rank holds all of it."""

    def __init__(self, context: BuildContext, vision: VisionSpec) -> None:
        from transformers import AutoConfig

        self.vision = vision
        self._weights = context.weights
        self.device = context.weights.device
        self._uses_by_size: Counter[int] = Counter()  # by an image's tokens
        saved = {key: value for key, value in vision.config.items() if key not in ("auto_map", "quantization_config")}
        self.config = AutoConfig.for_model(**copy.deepcopy(saved))
        self.config.vision_config._attn_implementation = "sdpa"
        with torch.device("meta"):
            self.modules = nn.ModuleDict(self.build_modules(self.config)).eval()
        self._compute_buffers()
        self._declare_weights()

    @abstractmethod
    def build_modules(self, config: Any) -> dict[str, nn.Module]:
        """Return the modules by their names in a checkpoint. The tower proper comes first."""

    @abstractmethod
    def forward(self, pixels: Tensor, grid: tuple[int, int]) -> Tensor:
        """Return [tokens, hidden], or with deepstack [tokens, outputs, hidden]."""

    @abstractmethod
    def largest_form(self) -> ImageForm:
        """Return the form of an image with about the most tokens."""

    def saved_as(self, name: str, shape: tuple[int, ...]) -> Slice:
        """Return where a checkpoint keeps one of the modules' tensors."""
        return Slice(name, shape)

    def encode(self, image: Image) -> Tensor:
        """Return [tokens, 1 + deepstack outputs, hidden]."""
        (data,) = upload(self.device, np.frombuffer(image.pixels, dtype=np.uint8).view(np.int32))
        channels = data.view(torch.uint8)[: math.prod(image.shape)].view(image.shape[0], 3, -1)
        scales, shifts = torch.tensor([image.scales, image.shifts]).to(self.device, non_blocking=True)[..., None]
        pixels = torch.addcmul(shifts, channels, scales).view(image.shape).to(self._weights.dtype)
        self._uses_by_size[image.num_tokens] += 1
        is_common = self._uses_by_size[image.num_tokens] >= _USES_TO_REPAY_CUDNN
        with sdpa_kernel([*_READY_BACKENDS, SDPBackend.CUDNN_ATTENTION] if is_common else _READY_BACKENDS):
            embeddings = self.forward(pixels, image.grid)
        return embeddings.reshape(image.num_tokens, 1 + self.vision.num_deepstack, -1)

    def _compute_buffers(self) -> None:
        """Make the tables that no checkpoint holds, such as RoPE's, in the way that `from_pretrained` does."""
        if self.device.type == "meta":
            return
        tower: Any = next(iter(self.modules.values()))
        for module in self.modules.modules():
            names = module._non_persistent_buffers_set
            for name in names:
                module._buffers[name] = torch.empty_like(getattr(module, name), device="cpu")
            if names:
                tower._init_weights(module)
            for name in names:
                module._buffers[name] = getattr(module, name).to(self.device)

    def _declare_weights(self) -> None:
        for name, placeholder in self.modules.state_dict().items():
            part = self.saved_as(TOWER_PREFIX + name, tuple(placeholder.shape) or (1,))
            tensor = self._weights.tensor(part).view(placeholder.shape)
            owner, _, attribute = name.rpartition(".")
            module = self.modules.get_submodule(owner)
            held: Any = module._parameters if attribute in module._parameters else module._buffers
            held[attribute] = tensor


def square_of_patches(vision: VisionSpec, patch_size: int) -> ImageForm:
    """Return the form of the largest square image, for a tower that takes a list of patches."""
    side = math.ceil(math.sqrt(vision.max_tokens))
    return (side * side * vision.patches_per_token, 3, patch_size, patch_size), (side, side)


def most_tiles(vision: VisionSpec, tile_size: int, patch_size: int) -> ImageForm:
    """Return the form of the largest image, for a tower that takes tiles of one size."""
    tile_tokens = (tile_size // patch_size) ** 2 // vision.patches_per_token
    num_tiles = max(vision.max_tokens // tile_tokens, 1)
    return (num_tiles, 3, tile_size, tile_size), (num_tiles, tile_tokens)
