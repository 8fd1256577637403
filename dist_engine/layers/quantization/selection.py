"""Finds the method for each matrix of a checkpoint, which can mix formats."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch

from dist_engine.config.quantization import Format, Fp4Format, Fp8Format, QuantizationSpec
from dist_engine.layers.quantization.base import QuantizationMethod
from dist_engine.layers.quantization.fp4 import Fp4Method
from dist_engine.layers.quantization.fp8 import Fp8Method
from dist_engine.layers.quantization.int4 import AwqMethod, CompressedInt4Method, GptqMethod
from dist_engine.layers.quantization.unquantized import UNQUANTIZED
from dist_engine.layers.source import Stored, WeightSource
from dist_engine.parallel.layout import split_width

# What is saved beside a matrix. The scales for inputs go unread: those keep their 16 bits, or are scaled as they come.
_AUXILIARY = re.compile(
    r"(weight_(scale(_inv|_2)?|global_scale|shape|g_idx)|_proj_scale(s|_inv)?|\.(scales|qzeros|g_idx)"
    r"|[._](input(_global)?_scale|activation_scale|q_scale|prob_scale|zero_point))$"
)


def _method(saved_as: Format) -> QuantizationMethod[Any]:
    if isinstance(saved_as, Fp8Format):
        return Fp8Method(saved_as)
    if isinstance(saved_as, Fp4Format):
        return Fp4Method(saved_as)
    if saved_as.packing == "compressed-tensors":
        return CompressedInt4Method(saved_as)
    if saved_as.packing == "awq":
        return AwqMethod(saved_as)
    return GptqMethod(saved_as)


@lru_cache(maxsize=4096)  # each layout asks about each layer
def _are_alike(spec: QuantizationSpec, experts: tuple[str, ...], matrices: tuple[str, ...]) -> bool:
    return all(len({spec.format_of(f"{expert}.{matrix}") for expert in experts}) <= 1 for matrix in matrices)


class Quantization:
    """The methods for one checkpoint's formats."""

    def __init__(self, spec: QuantizationSpec | None) -> None:
        self._spec = spec
        formats = spec.formats if spec else []
        self._by_format = {saved_as: _method(saved_as) for saved_as in formats}
        self._methods = [UNQUANTIZED, *self._by_format.values()]

    @property
    def methods(self) -> list[QuantizationMethod[Any]]:
        """The methods of the quantized formats."""
        return list(self._by_format.values())

    def prepare(self, device: torch.device, dtype: torch.dtype) -> list[str]:
        """Proves the formats' kernels on this device, and says for the start-up log how each runs there."""
        notes = [note for method in self._methods for note in method.prepare(device, dtype)]
        return list(dict.fromkeys(notes))

    def is_auxiliary(self, name: str) -> bool:
        """Whether a tensor belongs to a format, as a scale does, and not to the model."""
        return self._spec is not None and bool(_AUXILIARY.search(name))

    def is_filler(self, stored: Stored, source: WeightSource) -> bool:
        """Whether this is the bias of zeros that AutoGPTQ saved for a layer that has none."""
        module, _, ending = stored.key.rpartition(".")
        return ending == "bias" and source.find_key(f"{module}.qweight") is not None and not source.read(stored).any()

    def recognize(self, stored: Stored) -> tuple[str, Stored] | None:
        """The key and the shape that a saved tensor would have in 16 bits, if any method knows its form."""
        for method in self._methods:
            recognized = method.recognize(stored)
            if recognized:
                return recognized
        return None

    def reader_of(self, name: str, stored: Stored, source: WeightSource) -> QuantizationMethod[Any] | None:
        """The method that can read a tensor. Where its shapes suit several, the config decides."""
        methods = [method for method in self._methods if method.reads(stored, source)]
        if self._spec and len(methods) > 1:
            # The config names a module as the checkpoint does, which may have fused it with others.
            saved_module = stored.key.rpartition(".")[0]
            for saved_as in (
                self._spec.format_of_saved(saved_module),
                self._spec.format_of(name.removesuffix(".weight")),
            ):
                if saved_as and self._by_format[saved_as] in methods:
                    return self._by_format[saved_as]
        return methods[0] if methods else None

    def method_for(self, name: str, source: WeightSource | None) -> QuantizationMethod[Any]:
        """The method that keeps a matrix. With no `source` at hand, the config decides."""
        if source is None or not self._spec or self._spec.converts:
            return self._configured(name)
        stored = source.find(name)
        if stored is None:
            return UNQUANTIZED
        return self.reader_of(name, stored, source) or UNQUANTIZED

    def are_configured_alike(self, experts: Sequence[str], matrices: tuple[str, ...]) -> bool:
        """Whether the config gives each of these matrices the same format in all the experts."""
        return self._spec is None or _are_alike(self._spec, tuple(experts), matrices)

    def _configured(self, name: str) -> QuantizationMethod[Any]:
        saved_as = self._spec.format_of(name.removesuffix(".weight")) if self._spec else None
        return self._by_format[saved_as] if saved_as else UNQUANTIZED

    def split_width(self, width: int, parts: int) -> list[range]:
        """An MLP's width for each TP rank: along the scales' blocks, unless those are too few to share out evenly."""
        block = max(method.alignment for method in self._methods)
        return split_width(width, parts, block if width >= 4 * block * parts else min(block, 32))
