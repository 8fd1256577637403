"""The weight formats, and the rules that say which layers are in each."""

import re
from typing import Literal

from msgspec import Struct

# vLLM's names. Its `_marlin` and `moe_wna16` choose kernels, and here mean the format alone.
QuantizationName = Literal[
    "fp8", "compressed-tensors", "awq", "awq_marlin", "auto_awq", "gptq", "gptq_marlin", "auto_gptq", "moe_wna16",
    "mxfp4", "gpt_oss_mxfp4", "modelopt", "modelopt_fp4", "modelopt_mixed", "auto-round", "inc",
]  # fmt: skip
# The values of --quantization that each `quant_method` goes by.
_NAMES = {
    "fp8": ("fp8",),
    "compressed-tensors": ("compressed-tensors",),
    "awq": ("awq", "awq_marlin", "auto_awq", "moe_wna16"),
    "gptq": ("gptq", "gptq_marlin", "auto_gptq", "moe_wna16"),
    "mxfp4": ("mxfp4", "gpt_oss_mxfp4"),
    "modelopt": ("modelopt", "modelopt_fp4", "modelopt_mixed"),
    "auto-round": ("auto-round", "inc"),
}
Int4Packing = Literal["compressed-tensors", "awq", "gptq", "gptq_v2"]
EVERY_LAYER = "(?!lm_head)"  # most libraries leave the head out without saying so
# From a checkpoint's names, which can be in a pattern, to those that the layers know.
_SPELLINGS = (
    (r"language_model\\?\.lm_head", "lm_head"),
    (r"(model\\?\.)?language_model\\?\.(model\\?\.)?", "model."),
    (r"\bbackbone\b", "model"),
    (r"block_sparse_moe", "mlp"),
    (r"\bw1\b", "gate_proj"),
    (r"\bw2\b", "down_proj"),
    (r"\bw3\b", "up_proj"),
    (r"\bw\[(123|1-3)\]", "(gate|up|down)_proj"),
)


class Fp8Format(Struct, frozen=True, tag=True):
    """Weights in FP8 E4M3."""

    block: tuple[int, int] | None = None  # the rows and columns that share a scale; None is whole rows
    converted: bool = False  # from 16 bits, while loading


class Int4Format(Struct, frozen=True, tag=True):
    """Weights as 4-bit integers, with a scale and a zero point for each group."""

    packing: Int4Packing
    group: int  # the columns that share a scale; 0 is whole rows
    symmetric: bool = True  # every zero point is 8
    activation_order: bool = False  # a group's columns can lie anywhere in the row


class Fp4Format(Struct, frozen=True, tag=True):
    """Weights in FP4 E2M1."""

    group: int  # the columns that share a scale


MXFP4 = Fp4Format(group=32)
NVFP4 = Fp4Format(group=16)
Format = Fp8Format | Int4Format | Fp4Format


class Rule(Struct, frozen=True):
    """Some layers, and their format."""

    layers: str  # a regular expression for the start of a module's name
    format: Format | None  # None leaves them in 16 bits


class QuantizationSpec(Struct, frozen=True):
    """A checkpoint's formats. A layer takes the first rule that matches, until its own tensors are there to decide."""

    method: str  # `quant_method`
    rules: tuple[Rule, ...]

    @property
    def formats(self) -> list[Format]:
        return list(dict.fromkeys(rule.format for rule in self.rules if rule.format))

    @property
    def has_4_bit_weights(self) -> bool:
        return not all(isinstance(weight_format, Fp8Format) for weight_format in self.formats)

    @property
    def converts(self) -> bool:
        """Whether a 16-bit checkpoint is converted to FP8 while it loads."""
        return self == CONVERTED_TO_FP8

    def format_of(self, module: str) -> Format | None:
        """The format of a module under the layers' name for it. None is 16 bits."""
        for rule in self.rules:
            if re.match(rule.layers, module):
                return rule.format
        return None

    def format_of_saved(self, module: str) -> Format | None:
        """The format of a module under the checkpoint's own name for it, such as a fused `qkv_proj`."""
        return self.format_of(respelled(module))

    def is_called(self, name: str) -> bool:
        """Whether `--quantization` can have this value."""
        return name in _NAMES[self.method] or (name == "fp8" and not self.has_4_bit_weights)


CONVERTED_TO_FP8 = QuantizationSpec("fp8", (Rule(EVERY_LAYER, Fp8Format(converted=True)),))


def respelled(name: str) -> str:
    """A checkpoint's name for a module, or a pattern of such names, in the spelling that the layers use."""
    for saved, known in _SPELLINGS:
        name = re.sub(saved, known, name)
    return name
