"""Reads a checkpoint's `quantization_config`, with one reader for each `quant_method`. All others are refused."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from dist_engine.config.hf_config import Json
from dist_engine.config.quantization import (
    EVERY_LAYER,
    MXFP4,
    NVFP4,
    Format,
    Fp4Format,
    Fp8Format,
    Int4Format,
    Int4Packing,
    QuantizationSpec,
    Rule,
    respelled,
)
from dist_engine.errors import Refusal

# The keys under which libraries list the layers that stay in 16 bits.
_IGNORE_KEYS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")
_AUTO_ROUND_PACKINGS: dict[str, Int4Packing] = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round": "gptq_v2",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
}


def read_quantization(saved: Json | None) -> QuantizationSpec | None:
    """The formats that a `quantization_config` describes, or None for a checkpoint that has none."""
    if not saved:
        return None
    method = "modelopt" if "quant_algo" in saved else saved.get("quant_method", "")
    if method not in _READERS:
        raise _unsupported(repr(method or saved))
    ignored_names = [name for key in _IGNORE_KEYS for name in saved.get(key) or ()]
    ignored = Rule(_any_of(ignored_names), None)
    return QuantizationSpec(method, (ignored, *_READERS[method](saved)))


def _unsupported(what: str) -> Refusal:
    return Refusal(
        f"Quantization {what} is not supported.",
        "Use a checkpoint in FP8, INT4 (AWQ, GPTQ, AutoRound or compressed-tensors), MXFP4 or NVFP4, "
        "or a 16-bit one, which --quantization fp8 can convert.",
    )


def _fp8(saved: Json) -> Iterator[Rule]:
    if saved.get("fmt", "e4m3") not in ("e4m3", "float8_e4m3fn"):
        raise _unsupported(repr(saved["fmt"]))
    if saved.get("expert_dtype") == "fp4":  # DeepSeek-V4
        yield from _mxfp4(saved)
    yield Rule(EVERY_LAYER, Fp8Format(_block(saved.get("weight_block_size"))))


def _mxfp4(saved: Json) -> Iterator[Rule]:
    yield Rule(r".*\.experts\.", MXFP4)


def _awq(saved: Json) -> Iterator[Rule]:
    bits = saved.get("bits", saved.get("w_bit", 4))
    if bits != 4:
        raise _unsupported(f"'awq' with {bits} bits")
    version = str(saved.get("version") or saved.get("format") or "gemm").lower()
    if version != "gemm":
        raise _unsupported(f"'awq' in the {version!r} layout")
    if saved.get("zero_point") is False:
        raise _unsupported("'awq' without zero points")
    group = _group(saved.get("group_size", saved.get("q_group_size", 128)))
    yield Rule(EVERY_LAYER, Int4Format("awq", group, symmetric=False))


def _gptq(saved: Json) -> Iterator[Rule]:
    # GPTQModel's `dynamic` maps a pattern to other settings, or after `-:` leaves its layers out.
    for pattern, changes in (saved.get("dynamic") or {}).items():
        layers = _any_of(["re:" + pattern.removeprefix("+:").removeprefix("-:")])
        yield Rule(layers, None if pattern.startswith("-:") else _gptq_format(saved | changes))
    if saved.get("lm_head"):
        yield Rule("lm_head", _gptq_format(saved))
    chosen = [name for names in saved.get("modules_in_block_to_quantize") or () for name in names]
    yield Rule(_any_of(chosen) if chosen else EVERY_LAYER, _gptq_format(saved))


def _gptq_format(saved: Json) -> Int4Format:
    if saved["bits"] != 4:
        raise _unsupported(f"'gptq' with {saved['bits']} bits")
    packing = "marlin" if saved.get("is_marlin_format") else saved.get("checkpoint_format") or saved.get("format")
    if packing not in (None, "gptq", "gptq_v2"):
        raise _unsupported(f"'gptq' in the {packing!r} layout")
    pack_dtype = saved.get("pack_dtype", "int32")
    if pack_dtype != "int32":
        raise _unsupported(f"'gptq' packed into {pack_dtype}")
    group = _group(saved.get("group_size", 128))
    return Int4Format(
        packing="gptq_v2" if packing == "gptq_v2" else "gptq",
        group=group,
        symmetric=bool(saved.get("sym")),
        activation_order=bool(group and saved.get("desc_act") and not saved.get("static_groups")),
    )


def _auto_round(saved: Json) -> Iterator[Rule]:
    for key in ("rotation_config", "spinquant_config"):
        if saved.get(key):
            raise _unsupported(f"'auto-round' with a {key}")

    # `extra_config` gives other settings to some layers, by their names or by a pattern. A name ranks first.
    names_by_format: dict[Int4Format | None, list[str]] = {}
    pattern_rules = []
    for name, changes in (saved.get("extra_config") or {}).items():
        given = {key: value for key, value in changes.items() if value is not None}
        weight_format = _auto_round_format(saved | given)
        if re.fullmatch(r"[\w.-]+", name):
            names_by_format.setdefault(weight_format, []).append(name)
        else:
            pattern_rules.append(Rule(_any_of([f"re:.*(?:{name})"]), weight_format))
    for weight_format, names in names_by_format.items():
        yield Rule(_any_of(names), weight_format)
    yield from pattern_rules

    blocks = saved.get("block_name_to_quantize") or []
    if isinstance(blocks, str):
        blocks = [name.strip() for name in blocks.split(",")]
    yield Rule(_any_of(blocks) if blocks else EVERY_LAYER, _auto_round_format(saved))


def _auto_round_format(saved: Json) -> Int4Format | None:
    if saved["bits"] >= 16:
        return None
    data_type = saved.get("data_type", "int")
    if (saved["bits"], data_type) != (4, "int"):
        raise _unsupported(f"'auto-round' with {saved['bits']} bits of the type {data_type}")
    packing_format = saved.get("packing_format", "auto_round:auto_gptq")
    if packing_format not in _AUTO_ROUND_PACKINGS:
        raise _unsupported(f"'auto-round' in the {packing_format!r} layout")
    packing = _AUTO_ROUND_PACKINGS[packing_format]
    symmetric = packing != "awq" and saved.get("sym", True)  # AWQ's packing holds true zero points under `sym` too
    return Int4Format(packing, _group(saved["group_size"]), symmetric=symmetric)


def _modelopt(saved: Json) -> Iterator[Rule]:
    if saved["quant_algo"] == "MIXED_PRECISION":
        names_by_format: dict[Format, list[str]] = {}
        for name, layer_settings in saved["quantized_layers"].items():
            names_by_format.setdefault(_modelopt_format(layer_settings), []).append(name)
        for weight_format, names in names_by_format.items():
            yield Rule(_any_of(names), weight_format)
    elif saved["quant_algo"] is not None:  # it can hold the cache's scales alone
        yield Rule(EVERY_LAYER, _modelopt_format(saved))


def _modelopt_format(saved: Json) -> Format:
    algorithm = saved["quant_algo"]
    group = saved.get("group_size") or NVFP4.group
    if algorithm in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"):
        return Fp8Format()
    if algorithm not in ("NVFP4", "W4A16_NVFP4"):
        raise _unsupported(f"'modelopt' with {algorithm}")
    if group != NVFP4.group:
        raise _unsupported(f"'modelopt' with {algorithm} in groups of {group}")
    return NVFP4


def _compressed_tensors(saved: Json) -> Iterator[Rule]:
    sparsity = (saved.get("sparsity_config") or {}).get("format", "dense")
    if sparsity != "dense":
        raise _unsupported(f"'compressed-tensors' with {sparsity} sparsity")
    if saved.get("transform_config"):
        raise _unsupported("'compressed-tensors' with transforms")
    # A target is a name, a pattern or a class such as `Linear`. A class ranks last.
    class_rules = []
    for group in (saved.get("config_groups") or {}).values():
        if not group.get("weights"):
            continue
        weight_format = _compressed_tensors_format(group["weights"], group.get("format") or saved.get("format"))
        targets = group.get("targets") or ["Linear"]
        names = [target for target in targets if not target[0].isupper()]
        yield Rule(_any_of(names), weight_format)
        if len(names) < len(targets):
            class_rules.append(Rule(".*", weight_format))
    yield from class_rules


def _compressed_tensors_format(weights: Json, layout: str | None) -> Format:
    dtype = f"{weights.get('type', 'int')}{weights.get('num_bits')}"
    group_size = weights.get("group_size")
    strategy = weights.get("strategy") or _default_strategy(group_size)
    symmetric = weights.get("symmetric") is not False
    if dtype == "float8" and symmetric and strategy in ("tensor", "channel", "block"):
        return Fp8Format(_block(weights["block_structure"]) if strategy == "block" else None)
    if dtype == "float4" and symmetric and (strategy, group_size) in (("tensor_group", 16), ("group", 32)):
        return Fp4Format(weights["group_size"])
    if dtype != "int4" or strategy not in ("group", "channel"):
        described = dtype if symmetric else f"asymmetric {dtype}"
        raise _unsupported(f"'compressed-tensors' with {described} weights scaled by {strategy}")
    if layout not in (None, "pack-quantized", "mixed-precision"):
        raise _unsupported(f"'compressed-tensors' with int4 weights in the {layout!r} layout")
    return Int4Format(
        packing="compressed-tensors",
        group=_group(group_size) if strategy == "group" else 0,
        symmetric=symmetric,
        activation_order=weights.get("actorder") in (True, "group", "dynamic"),
    )


def _default_strategy(group_size: int | None) -> str:
    """What shares a scale in compressed-tensors, if the config does not say."""
    if group_size is None:
        return "tensor"
    return "group" if group_size > 0 else "channel"


_READERS: dict[str, Callable[[Json], Iterator[Rule]]] = {
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "awq": _awq,
    "gptq": _gptq,
    "auto-round": _auto_round,
    "mxfp4": _mxfp4,
    "modelopt": _modelopt,
}


def _group(size: Any) -> int:
    """A config's group size as `Int4Format.group`. Whole rows are -1 there, and 0 here."""
    if size != -1 and size < 1:
        raise ValueError(f"groups of {size} weights")
    return max(size, 0)


def _block(sizes: Any) -> tuple[int, int] | None:
    if sizes is None:
        return None
    rows, columns = sizes
    if min(rows, columns) < 1:
        raise ValueError(f"FP8 blocks of {rows} by {columns}")
    return rows, columns


def _any_of(names: Iterable[str]) -> str:
    """A regular expression that matches any of these.

    A name stands for a module and all that is in it, and a star for any text. After `re:` comes a pattern.
    """
    patterns = []
    modules = []
    for name in map(respelled, names):
        if name.startswith("re:"):
            patterns.append(name.removeprefix("re:"))
        else:
            literal_parts = name.strip(".").split("*")
            modules.append(".*".join(map(re.escape, literal_parts)))
    if modules:
        patterns.append(rf"(.*\.)?({'|'.join(modules)})(\.|$)")
    pattern = "|".join(patterns) or "(?!)"  # which matches nothing
    re.compile(pattern)  # so that a bad one is refused now
    return pattern
