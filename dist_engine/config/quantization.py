"""Reads a config.json's `quantization_config`. FP8 is supported, in three formats; all else is refused by name."""

import re
from collections.abc import Iterable
from typing import Any

from dist_engine.config.model import Fp8Spec
from dist_engine.errors import Refusal


def _unsupported(what: str) -> Refusal:
    return Refusal(
        f"Quantization {what} is not supported.",
        "Use an FP8 checkpoint of this model, or a 16-bit one, which --quantization fp8 can convert.",
    )


def read_quantization(saved: dict[str, Any] | None) -> Fp8Spec | None:
    if not saved:
        return None
    method = saved.get("quant_method")
    if method == "compressed-tensors":
        return _compressed_tensors(saved)
    if method == "modelopt":
        return _modelopt(saved)
    if method != "fp8" or saved.get("fmt", "e4m3") not in ("e4m3", "float8_e4m3fn"):
        raise _unsupported(repr(saved["fmt"] if method == "fp8" else method or saved))
    ignored = [*(saved.get("modules_to_not_convert") or ()), *(saved.get("ignored_layers") or ())]
    return Fp8Spec(_block(saved.get("weight_block_size")), _patterns(ignored))


def _modelopt(saved: dict[str, Any]) -> Fp8Spec:
    if saved.get("quant_algo") != "FP8":
        raise _unsupported(f"'modelopt' with {saved.get('quant_algo')}")
    return Fp8Spec(None, _patterns(saved.get("exclude_modules") or saved.get("ignore") or ()))


def _compressed_tensors(saved: dict[str, Any]) -> Fp8Spec:
    if (sparsity := (saved.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise _unsupported(f"'compressed-tensors' with {sparsity} sparsity")
    if saved.get("transform_config"):
        raise _unsupported("'compressed-tensors' with transforms")
    blocks = set()
    for weights in filter(None, (group.get("weights") for group in (saved.get("config_groups") or {}).values())):
        kind, strategy = f"{weights.get('type', 'int')}{weights.get('num_bits')}", weights.get("strategy") or "tensor"
        if kind != "float8" or strategy not in ("tensor", "channel", "block") or weights.get("symmetric") is False:
            raise _unsupported(f"'compressed-tensors' with {kind} weights scaled by {strategy}")
        blocks.add(_block(weights["block_structure"]) if strategy == "block" else None)
    if len(blocks - {None}) > 1:
        raise _unsupported("'compressed-tensors' with blocks of several sizes")
    ignored = _patterns(saved.get("ignore") or ()) if blocks else (".*",)  # it can hold the cache's scales alone
    return Fp8Spec(next(filter(None, blocks), None), ignored)


def _block(sizes: Any) -> tuple[int, int] | None:
    if sizes is None:
        return None
    rows, columns = sizes
    if min(rows, columns) < 1:
        raise ValueError(f"FP8 blocks of {rows} by {columns}")
    return rows, columns


def _patterns(names: Iterable[str]) -> tuple[str, ...]:
    names = (re.sub(r"^(model\.)?language_model\.(model\.)?", "", name) for name in names)
    patterns = (name[3:] if name.startswith("re:") else _module_pattern(name) for name in names)
    return tuple(re.compile(pattern).pattern for pattern in patterns)


def _module_pattern(name: str) -> str:
    """A module and all that is in it. A star is any text."""
    return r"(.*\.)?" + ".*".join(map(re.escape, name.split("*"))) + r"(\.|$)"
