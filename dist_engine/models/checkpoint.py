"""Reads one rank's slices from a checkpoint, however it was saved, and accounts for every tensor in it."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor

from dist_engine.config.model import ModelSpec
from dist_engine.errors import Refusal
from dist_engine.kernels.fp8 import Fp8Tensor, Matrix, dequantized
from dist_engine.models.storage import Stored, WeightFile
from dist_engine.models.weights import Catalog, Slice, Weights
from dist_engine.parallel.layout import ceil_div

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
# Other families' and other versions' names for the same tensors.
_RENAMES = (
    (r"^(?=embed_tokens\.|layers\.|norm\.)", "model."),
    (r"\.block_sparse_moe\.", ".mlp."),
    (r"\.mlp\.router\.(layer\.)?", ".mlp.gate."),
    (r"\.input_linear\.weight$", ".experts.gate_up_proj"),
    (r"\.output_linear\.weight$", ".experts.down_proj"),
    (r"\.w1\.", ".gate_proj."),
    (r"\.w2\.", ".down_proj."),
    (r"\.w3\.", ".up_proj."),
)
# A mapped file's pages count as this process's memory until it is closed, so it is reopened this often.
_MAPPED_ELEMENTS = 1 << 27
_FLOAT_TYPES = {"F64", "F32", "F16", "BF16", "torch.float64", "torch.float32", "torch.float16", "torch.bfloat16"}
_FP8_TYPES = {"F8_E4M3", "torch.float8_e4m3fn"}
# Both multiply the stored values, whatever their names say.
_SCALE_ENDINGS = ("_scale_inv", "_scale")
_WEIGHT_SCALE = re.compile(r"(weight|_proj)_scale(_inv)?$")
# Inputs are scaled as they come, and the zero points of symmetric formats are zero.
_UNUSED_SCALE = re.compile(r"[._](input_scale|activation_scale|q_scale|prob_scale|zero_point)$")
_CACHE_SCALE = re.compile(r"(.*\.self_attn)\.(?:attn\.)?(?:(k|v|kv)_scale|(k|v)_proj\.(?:output|k|v)_scale)")


class Checkpoint(Catalog):
    def __init__(self, paths: list[Path], model: ModelSpec) -> None:
        super().__init__(model.fp8)
        self._model = model
        self._tensors: dict[str, Stored] = {}
        self._scales: dict[str, tuple[Stored, tuple[int, ...]]] = {}  # by their tensor's key, with its shape
        self._cache_scales: dict[tuple[str, str], float] = {}
        found: dict[str, Stored] = {}
        for file in map(WeightFile, paths):
            for stored in file.contents():
                found[stored.key] = stored
                self._list(file, stored)
        for key in (key for key, stored in found.items() if stored.dtype in _FP8_TYPES):
            if scale := next(filter(None, (found.get(key + ending) for ending in _SCALE_ENDINGS)), None):
                self._scales[key] = scale, found[key].shape[-2:]
        if model.tied_embeddings and EMBEDDING not in self._tensors and HEAD in self._tensors:
            self._tensors[EMBEDDING] = self._tensors.pop(HEAD)
        self.has_head = HEAD in self._tensors

    def _list(self, file: WeightFile, stored: Stored) -> None:
        name, saved_in_fp8 = stored.key, self.fp8 is not None and not self.fp8.converted
        for pattern, replacement in _RENAMES:
            name = re.sub(pattern, replacement, name)
        if match := _CACHE_SCALE.fullmatch(name):
            for kind in match[2] or match[3]:
                self._cache_scales[match[1], kind] = float(file.whole(stored.key).float().max())
        elif self._is_unused(name) or (saved_in_fp8 and (_WEIGHT_SCALE.search(name) or _UNUSED_SCALE.search(name))):
            return
        elif stored.dtype in _FLOAT_TYPES or (saved_in_fp8 and stored.dtype in _FP8_TYPES):
            self._tensors.update(self._unfuse(name, stored))
        else:
            raise Refusal(
                f"Tensor {stored.key} in {file.path.name} is {stored.dtype}, which config.json does not explain."
            )

    def is_quantized(self, name: str) -> bool:
        stored = self._tensors.get(name)
        return self.fp8 is not None and (self.fp8.converted or (stored is not None and stored.dtype in _FP8_TYPES))

    def cache_scales(self, attention: str) -> tuple[float, float]:
        keys, values = (self._cache_scales.get((attention, kind), 1.0) for kind in "kv")
        if not (0 < keys < math.inf and 0 < values < math.inf):
            raise Refusal(f"The cache scales of {attention} are {keys} and {values}, and must be above 0.")
        return keys, values

    def _is_unused(self, name: str) -> bool:
        """Old checkpoints store RoPE's frequencies, and DeepSeek's keep a draft layer after the last."""
        layer = re.match(r"model\.layers\.(\d+)\.", name)
        return ".rotary_emb." in name or bool(layer and int(layer[1]) >= self._model.num_layers)

    def _unfuse(self, name: str, stored: Stored) -> Iterator[tuple[str, Stored]]:
        model, shape = self._model, stored.shape
        if name.endswith((".experts.gate_up_proj", ".experts.down_proj")) and len(shape) == 3:
            prefix, _, kind = name.rpartition(".")
            for expert in range(shape[0]):
                matrix = replace(stored, shape=shape[1:], expert=(expert,))
                yield from self._unfuse(f"{prefix}.{expert}.{kind}.weight", matrix)
            return
        if ".gate_up_proj." in name:
            fused, heights = "gate_up_proj", {"gate_proj": shape[0] // 2, "up_proj": shape[0] - shape[0] // 2}
        elif ".qkv_proj." in name:
            kv = model.num_kv_heads * model.head_dim
            fused, heights = "qkv_proj", {"q_proj": shape[0] - 2 * kv, "k_proj": kv, "v_proj": kv}
        else:
            yield name, stored
            return
        row = 0
        for kind, height in heights.items():
            yield name.replace(fused, kind), replace(stored, shape=(height, *shape[1:]), first_row=row)
            row += height

    def verify(self, weights: Weights) -> None:
        wanted = {part.name: part.shape for part, _ in weights.targets}
        problems = [f"{name} is missing" for name in wanted if name not in self._tensors]
        for name, stored in self._tensors.items():
            if name not in wanted and name not in weights.elsewhere:
                problems.append(f"{stored.key} is not part of the model")
            elif wanted.get(name, stored.shape) != stored.shape:
                problems.append(f"{name} has shape {list(stored.shape)} in place of {list(wanted[name])}")
            elif stored.dtype in _FP8_TYPES and self._scale_blocks(stored) is None:
                problems.append(f"{stored.key} is FP8, and has no scales in the shape that config.json gives them")
        if problems:
            more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
            raise Refusal(
                f"The weights do not match config.json: {'; '.join(problems[:5])}{more}.",
                "Check that both come from the same model, and that no file is missing.",
            )

    def load(self, weights: Weights, report: Callable[[float], None]) -> None:
        """Nothing is read unless all of it is there. `report` is told the share that is done."""
        self.verify(weights)
        jobs = sorted(((self._tensors[part.name], part, target) for part, target in weights.targets), key=_file_order)
        total, done = sum(math.prod(target.shape) for _, _, target in jobs), 0
        for path, group in groupby(jobs, key=lambda job: job[0].file):
            file, mapped = WeightFile(path), 0
            for stored, part, target in group:
                if mapped > _MAPPED_ELEMENTS:
                    report(done / total)
                    file, mapped = WeightFile(path), 0
                for piece, destination in _pieces(part, target):
                    self._fill(destination, file, stored, piece)
                    if destination is not target:
                        file = WeightFile(path)
                mapped, done = mapped + math.prod(stored.shape), done + math.prod(target.shape)
            report(done / total)

    def _fill(self, target: Matrix, file: WeightFile, stored: Stored, part: Slice) -> None:
        rows, *columns = part.ranges
        source: Matrix
        if stored.dtype in _FP8_TYPES:
            group = self.group(columns[0])
            source = Fp8Tensor(file.read(stored, rows, *columns), self._read_scales(file, stored, part, group), group)
        elif isinstance(target, Fp8Tensor):
            # A scale comes from the whole row, so that every layout holds the same values.
            whole = Fp8Tensor.of(file.read(stored, rows).to(target.values.device))
            source = Fp8Tensor(whole.values[:, columns[0].start : columns[0].stop], whole.scales, target.group)
        else:
            source = file.read(stored, rows, *columns)
        if isinstance(target, Fp8Tensor) and isinstance(source, Fp8Tensor):
            target.values.copy_(source.values)
            target.scales.copy_(source.scales)
        elif isinstance(target, Tensor):
            target.copy_(dequantized(source, target.dtype))

    def _scale_blocks(self, stored: Stored) -> tuple[int, int] | None:
        """The rows and columns that one of a tensor's scales covers, if their count allows any of the formats."""
        if stored.key not in self._scales or len(stored.shape) != 2:
            return None
        scales, (height, width) = self._scales[stored.key]
        shape = (*scales.shape[len(stored.expert) :], 1, 1)[:2]
        candidates = [(height, width), (1, width), *([self.fp8.block] if self.fp8 and self.fp8.block else [])]
        return next((x for x in candidates if shape == (ceil_div(height, x[0]), ceil_div(width, x[1]))), None)

    def _read_scales(self, file: WeightFile, stored: Stored, part: Slice, group: int) -> Tensor:
        place, blocks = self._scales[stored.key][0], self._scale_blocks(stored)
        assert blocks is not None
        scales = (file if place.file == file.path else WeightFile(place.file)).whole(place.key)[stored.expert].float()
        scales, (rows, columns) = scales.reshape((*scales.shape, 1, 1)[:2]), part.ranges
        down = (torch.arange(rows.start, rows.stop) + stored.first_row) // blocks[0]
        return scales[down[None, :], (torch.arange(columns.start, columns.stop, group) // blocks[1])[:, None]]


def _pieces(part: Slice, target: Matrix) -> Iterator[tuple[Slice, Matrix]]:
    """A slice in runs of rows, so that a huge embedding is never mapped or converted whole."""
    rows, step = part.ranges[0], max(_MAPPED_ELEMENTS // math.prod(part.shape[1:]), 1)
    for start in range(0, len(rows) if math.prod(target.shape) else 0, step):
        piece = slice(start, start + step)
        yield (part, target) if len(rows) <= step else (replace(part, rows=rows[piece]), target[piece])


def _file_order(job: tuple[Stored, Slice, Matrix]) -> tuple[Path, str]:
    return job[0].file, job[0].key
