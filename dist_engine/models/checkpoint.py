"""Reads one rank's slices from a checkpoint, however it was saved, and accounts for every tensor in it."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from dist_engine.config.model import ModelSpec
from dist_engine.errors import Refusal, quote
from dist_engine.models.weights import Slice, Weights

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


@dataclass(frozen=True)
class _Stored:
    """Where a tensor lies: a whole stored tensor, or some rows of it, or of one expert's matrix in it."""

    file: Path
    key: str
    shape: tuple[int, ...]
    expert: tuple[int, ...] = ()
    first_row: int = 0


class _File:
    def __init__(self, path: Path) -> None:
        self._pickled: dict[str, Tensor] | None = None
        try:
            if path.suffix == ".safetensors":
                self._safe: Any = safe_open(path, framework="pt")
            else:
                with path.open("rb") as file:
                    zipped = file.read(2) == b"PK"  # only that layout can be mapped
                self._pickled = dict(torch.load(path, "cpu", weights_only=True, mmap=zipped))
        except Exception as error:
            raise Refusal(
                f"{path} cannot be read. {quote(error).splitlines()[0]}",
                "It is cut off, or holds something other than tensors. Download or copy it again.",
            ) from None

    def contents(self) -> Iterator[tuple[str, tuple[int, ...], str]]:
        if self._pickled is not None:
            return ((key, tuple(x.shape), str(x.dtype)) for key, x in self._pickled.items() if isinstance(x, Tensor))
        parts = ((key, self._safe.get_slice(key)) for key in self._safe.keys())  # noqa: SIM118 - not a dict
        return ((key, tuple(part.get_shape()), part.get_dtype()) for key, part in parts)

    def read(self, stored: _Stored, part: Slice) -> Tensor:
        rows, *columns = part.ranges
        index = [slice(rows.start + stored.first_row, rows.stop + stored.first_row)]
        index = [slice(n, n + 1) for n in stored.expert] + index + [slice(x.start, x.stop) for x in columns]
        source = self._safe.get_slice(stored.key) if self._pickled is None else self._pickled[stored.key]
        return source[tuple(index)].squeeze(0) if stored.expert else source[tuple(index)]


class Checkpoint:
    def __init__(self, paths: list[Path], model: ModelSpec) -> None:
        self._model = model
        self._tensors: dict[str, _Stored] = {}
        for path in paths:
            for key, shape, dtype in _File(path).contents():
                name = key
                for pattern, replacement in _RENAMES:
                    name = re.sub(pattern, replacement, name)
                if self._is_unused(name):
                    continue
                if dtype not in _FLOAT_TYPES:
                    raise Refusal(f"Tensor {key} in {path.name} is {dtype}. Quantized weights are not supported.")
                self._tensors.update(self._unfuse(name, _Stored(path, key, shape)))
        if model.tied_embeddings and EMBEDDING not in self._tensors and HEAD in self._tensors:
            self._tensors[EMBEDDING] = self._tensors.pop(HEAD)

    @property
    def has_head(self) -> bool:
        return HEAD in self._tensors

    def _is_unused(self, name: str) -> bool:
        """Old checkpoints store RoPE's frequencies, and DeepSeek's keep a draft layer after the last."""
        layer = re.match(r"model\.layers\.(\d+)\.", name)
        return ".rotary_emb." in name or bool(layer and int(layer[1]) >= self._model.num_layers)

    def _unfuse(self, name: str, stored: _Stored) -> Iterator[tuple[str, _Stored]]:
        model, shape = self._model, stored.shape
        if name.endswith((".experts.gate_up_proj", ".experts.down_proj")) and len(shape) == 3:
            prefix, _, kind = name.rpartition(".")
            for expert in range(shape[0]):
                matrix = _Stored(stored.file, stored.key, shape[1:], (expert,))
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
            yield name.replace(fused, kind), _Stored(stored.file, stored.key, (height, *shape[1:]), stored.expert, row)
            row += height

    def verify(self, weights: Weights) -> None:
        wanted = {part.name: part.shape for part, _ in weights.targets}
        problems = [f"{name} is missing" for name in wanted if name not in self._tensors]
        for name, stored in self._tensors.items():
            if name not in wanted and name not in weights.elsewhere:
                problems.append(f"{stored.key} is not part of the model")
            elif wanted.get(name, stored.shape) != stored.shape:
                problems.append(f"{name} has shape {list(stored.shape)} in place of {list(wanted[name])}")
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
        total, done = sum(target.numel() for _, _, target in jobs), 0
        for path, group in groupby(jobs, key=lambda job: job[0].file):
            file, mapped = _File(path), 0
            for stored, part, target in group:
                if mapped > _MAPPED_ELEMENTS:
                    report(done / total)
                    file, mapped = _File(path), 0
                if target.numel():
                    target.copy_(file.read(stored, part))
                mapped, done = mapped + math.prod(stored.shape), done + target.numel()
            report(done / total)


def _file_order(job: tuple[_Stored, Slice, Tensor]) -> tuple[Path, str]:
    return job[0].file, job[0].key
