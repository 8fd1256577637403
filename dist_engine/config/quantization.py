"""The weight formats, and which layers a checkpoint's `quantization_config` puts in each. All else is refused."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

from msgspec import Struct

from dist_engine.errors import Refusal

Json = dict[str, Any]
# vLLM's names. Its `_marlin` and `moe_wna16` choose kernels, and here mean the format alone.
QuantizationName = Literal[
    "fp8", "compressed-tensors", "awq", "awq_marlin", "auto_awq", "gptq", "gptq_marlin", "auto_gptq", "moe_wna16",
    "mxfp4", "gpt_oss_mxfp4", "modelopt", "modelopt_fp4", "modelopt_mixed", "auto-round", "inc",
]  # fmt: skip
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
_AUTO_ROUND_PACKINGS: dict[str, Int4Packing] = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round": "gptq_v2",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
}
_EVERY_LAYER = "(?!lm_head)"  # most libraries leave the head out without saying so
# From a checkpoint's names, which can be in a pattern, to those that the layers know.
_SPELLINGS = (
    (r"language_model\\?\.lm_head", "lm_head"),
    (r"(model\\?\.)?language_model\\?\.(model\\?\.)?", "model."),
    (r"block_sparse_moe", "mlp"),
    (r"\bw1\b", "gate_proj"),
    (r"\bw2\b", "down_proj"),
    (r"\bw3\b", "up_proj"),
    (r"\bw\[(123|1-3)\]", "(gate|up|down)_proj"),
)


class Fp8Format(Struct, frozen=True, tag=True):
    block: tuple[int, int] | None = None  # the rows and columns that share a scale; None is whole rows
    converted: bool = False  # from 16 bits, while loading


class Int4Format(Struct, frozen=True, tag=True):
    packing: Int4Packing
    group: int  # the columns that share a scale; 0 is whole rows
    symmetric: bool = True  # every zero point is 8
    activation_order: bool = False  # a group's columns can lie anywhere in the row


class Fp4Format(Struct, frozen=True, tag=True):
    group: int


MXFP4, NVFP4 = Fp4Format(32), Fp4Format(16)
Format = Fp8Format | Int4Format | Fp4Format


class Rule(Struct, frozen=True):
    layers: str  # a regular expression for the start of a module's name
    format: Format | None  # None leaves them in 16 bits


class QuantizationSpec(Struct, frozen=True):
    """A layer takes the first rule that matches. Once the weights are at hand, their tensors decide."""

    method: str  # `quant_method`
    rules: tuple[Rule, ...]

    @property
    def formats(self) -> list[Format]:
        return list(dict.fromkeys(rule.format for rule in self.rules if rule.format))

    @property
    def has_4_bit_weights(self) -> bool:
        return not all(isinstance(each, Fp8Format) for each in self.formats)

    @property
    def converts(self) -> bool:
        return self == CONVERTED_TO_FP8

    def format_of(self, module: str) -> Format | None:
        return next((rule.format for rule in self.rules if re.match(rule.layers, module)), None)

    def format_of_saved(self, module: str) -> Format | None:
        """The format of a module under the checkpoint's own name for it, such as a fused `qkv_proj`."""
        return self.format_of(_respelled(module))

    def is_called(self, name: str) -> bool:
        """Whether `--quantization` can have this value."""
        return name in _NAMES[self.method] or (name == "fp8" and not self.has_4_bit_weights)


CONVERTED_TO_FP8 = QuantizationSpec("fp8", (Rule(_EVERY_LAYER, Fp8Format(converted=True)),))


def read_quantization(saved: Json | None) -> QuantizationSpec | None:
    if not saved:
        return None
    method = "modelopt" if "quant_algo" in saved else saved.get("quant_method", "")
    if method not in _READERS:
        raise _unsupported(repr(method or saved))
    keys = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")
    ignored = Rule(_any_of(name for key in keys for name in saved.get(key) or ()), None)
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
    yield Rule(_EVERY_LAYER, Fp8Format(_block(saved.get("weight_block_size"))))


def _mxfp4(saved: Json) -> Iterator[Rule]:
    yield Rule(r".*\.experts\.", MXFP4)


def _awq(saved: Json) -> Iterator[Rule]:
    if (bits := saved.get("bits", saved.get("w_bit", 4))) != 4:
        raise _unsupported(f"'awq' with {bits} bits")
    if (version := str(saved.get("version") or saved.get("format") or "gemm").lower()) != "gemm":
        raise _unsupported(f"'awq' in the {version!r} layout")
    if saved.get("zero_point") is False:
        raise _unsupported("'awq' without zero points")
    yield Rule(_EVERY_LAYER, Int4Format("awq", _group(saved.get("group_size", saved.get("q_group_size", 128))), False))


def _gptq(saved: Json) -> Iterator[Rule]:
    """GPTQModel's `dynamic` maps a pattern to other settings, or after `-:` leaves its layers out."""
    for pattern, changes in (saved.get("dynamic") or {}).items():
        layers = _any_of(["re:" + pattern.removeprefix("+:").removeprefix("-:")])
        yield Rule(layers, None if pattern.startswith("-:") else _gptq_format(saved | changes))
    if saved.get("lm_head"):
        yield Rule("lm_head", _gptq_format(saved))
    chosen = [name for names in saved.get("modules_in_block_to_quantize") or () for name in names]
    yield Rule(_any_of(chosen) if chosen else _EVERY_LAYER, _gptq_format(saved))


def _gptq_format(saved: Json) -> Int4Format:
    if saved["bits"] != 4:
        raise _unsupported(f"'gptq' with {saved['bits']} bits")
    packing = "marlin" if saved.get("is_marlin_format") else saved.get("checkpoint_format") or saved.get("format")
    if packing not in (None, "gptq", "gptq_v2"):
        raise _unsupported(f"'gptq' in the {packing!r} layout")
    if (word := saved.get("pack_dtype", "int32")) != "int32":
        raise _unsupported(f"'gptq' packed into {word}")
    group = _group(saved.get("group_size", 128))
    ordered = bool(group and saved.get("desc_act") and not saved.get("static_groups"))
    return Int4Format(
        packing="gptq_v2" if packing == "gptq_v2" else "gptq",
        group=group,
        symmetric=bool(saved.get("sym")),
        activation_order=ordered,
    )


def _auto_round(saved: Json) -> Iterator[Rule]:
    """AutoRound's `extra_config` gives other settings to some layers, by their names or by a pattern."""
    for key in ("rotation_config", "spinquant_config"):
        if saved.get(key):
            raise _unsupported(f"'auto-round' with a {key}")
    named: dict[Format | None, list[str]] = {}
    by_pattern = []
    for name, changes in (saved.get("extra_config") or {}).items():
        saved_as = _auto_round_format(saved | {key: value for key, value in changes.items() if value is not None})
        if re.fullmatch(r"[\w.-]+", name):
            named.setdefault(saved_as, []).append(name)
        else:
            by_pattern.append(Rule(_any_of([f"re:.*(?:{name})"]), saved_as))
    yield from (Rule(_any_of(names), saved_as) for saved_as, names in named.items())
    yield from by_pattern
    blocks = saved.get("block_name_to_quantize") or []
    if isinstance(blocks, str):
        blocks = [name.strip() for name in blocks.split(",")]
    yield Rule(_any_of(blocks) if blocks else _EVERY_LAYER, _auto_round_format(saved))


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
    # AWQ's packing holds true zero points under `sym` too.
    return Int4Format(packing, _group(saved["group_size"]), symmetric=packing != "awq" and saved.get("sym", True))


def _modelopt(saved: Json) -> Iterator[Rule]:
    if saved["quant_algo"] == "MIXED_PRECISION":
        layers: dict[Format, list[str]] = {}
        for name, each in saved["quantized_layers"].items():
            layers.setdefault(_modelopt_format(each), []).append(name)
        yield from (Rule(_any_of(names), each) for each, names in layers.items())
    elif saved["quant_algo"] is not None:  # it can hold the cache's scales alone
        yield Rule(_EVERY_LAYER, _modelopt_format(saved))


def _modelopt_format(saved: Json) -> Format:
    algorithm, group = saved["quant_algo"], saved.get("group_size") or NVFP4.group
    if algorithm in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"):
        return Fp8Format()
    if algorithm not in ("NVFP4", "W4A16_NVFP4"):
        raise _unsupported(f"'modelopt' with {algorithm}")
    if group != NVFP4.group:
        raise _unsupported(f"'modelopt' with {algorithm} in groups of {group}")
    return NVFP4


def _compressed_tensors(saved: Json) -> Iterator[Rule]:
    if (sparsity := (saved.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise _unsupported(f"'compressed-tensors' with {sparsity} sparsity")
    if saved.get("transform_config"):
        raise _unsupported("'compressed-tensors' with transforms")
    by_class = []
    for group in (saved.get("config_groups") or {}).values():
        if group.get("weights"):
            own = _compressed_tensors_format(group["weights"], group.get("format") or saved.get("format"))
            targets = group.get("targets") or ["Linear"]
            # A target is a name, a pattern or a class, and a class ranks last.
            yield Rule(_any_of(target for target in targets if not target[0].isupper()), own)
            by_class += [Rule(".*", own)] * any(target[0].isupper() for target in targets)
    yield from by_class


def _compressed_tensors_format(weights: Json, layout: str | None) -> Format:
    kind, group = f"{weights.get('type', 'int')}{weights.get('num_bits')}", weights.get("group_size")
    strategy = weights.get("strategy") or ("tensor" if group is None else "group" if group > 0 else "channel")
    symmetric = weights.get("symmetric") is not False
    if kind == "float8" and symmetric and strategy in ("tensor", "channel", "block"):
        return Fp8Format(_block(weights["block_structure"]) if strategy == "block" else None)
    if kind == "float4" and symmetric and (strategy, group) in (("tensor_group", 16), ("group", 32)):
        return Fp4Format(weights["group_size"])
    if kind != "int4" or strategy not in ("group", "channel"):
        raise _unsupported(
            f"'compressed-tensors' with {'asymmetric ' * (not symmetric)}{kind} weights scaled by {strategy}"
        )
    if layout not in (None, "pack-quantized", "mixed-precision"):
        raise _unsupported(f"'compressed-tensors' with int4 weights in the {layout!r} layout")
    ordered = weights.get("actorder") in (True, "group", "dynamic")
    return Int4Format("compressed-tensors", _group(group) if strategy == "group" else 0, symmetric, ordered)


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


def _respelled(name: str) -> str:
    for saved, known in _SPELLINGS:
        name = re.sub(saved, known, name)
    return name


def _any_of(names: Iterable[str]) -> str:
    """A name stands for a module and all that is in it, and a star for any text. After `re:` comes a pattern."""
    patterns, modules = [], []
    for name in map(_respelled, names):
        if name.startswith("re:"):
            patterns.append(name[3:])
        else:
            modules.append(".*".join(map(re.escape, name.strip(".").split("*"))))
    patterns += [rf"(.*\.)?({'|'.join(modules)})(\.|$)"] * bool(modules)
    return re.compile("|".join(patterns) or "(?!)").pattern
