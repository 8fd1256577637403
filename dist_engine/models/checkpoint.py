"""Reads one rank's slices from a checkpoint, however it was saved, and accounts for every tensor in it."""

import math
import re
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from dist_engine.config.files import WeightFiles
from dist_engine.config.model import ModelSpec
from dist_engine.config.vision import TOWER_PREFIX, TOWER_TENSOR
from dist_engine.errors import Refusal
from dist_engine.layers.embedding import EMBEDDING, HEAD
from dist_engine.layers.quantization import Quantization
from dist_engine.layers.source import Slice, Stored
from dist_engine.layers.weights import Weights
from dist_engine.models.base import Model
from dist_engine.models.filling import fill_weights
from dist_engine.models.prefetch import ALONE, Prefetcher, PrefetchShare
from dist_engine.models.storage import WeightFile

_RENAMES = (
    # A multimodal model's text model, as published and as transformers names it.
    (r"^language_model\.lm_head\.", "lm_head."),
    (r"^(model\.)?language_model\.(model\.)?", "model."),
    (r"^model\.text_model\.", "model."),
    # Its vision tower. Some of SigLIP's and Kimi's tensors are saved both with and without one more level.
    (f"^{TOWER_TENSOR.pattern}", rf"{TOWER_PREFIX}\1"),
    (r"\.vision_tower\.vision_model\.", ".vision_tower."),
    (r"\.vision_tower\.encoder\.patch_embed\.", ".vision_tower.patch_embed."),
    # A model that was saved without its head has no prefix.
    (r"^(?=embed_tokens\.|layers\.|norm\.)", "model."),
)
# The audio tower, its projector, and a draft head.
_OTHER_MODELS = re.compile(r"(model\.)?(audio_tower|embed_audio|mtp)\.")
# In the names of an n-gram table and of its hash's constants, which their layer reads and checks itself.
_HOST_TENSOR = ".ple_embedding."
_FUSED_EXPERTS = re.compile(r"(?P<prefix>.*\.experts)\.(?P<kind>gate_up_proj|up_proj|down_proj)(?P<bias>_bias)?")
_CACHE_SCALE = re.compile(r"(.*\.(?:self_attn|mixer))\.(?:attn\.)?(?:(k|v|kv)_scale|(k|v)_proj\.(?:output|k|v)_scale)")


def layer_name(key: str, family: type[Model]) -> str:
    """From the name that a tensor is saved under to the one that the layers know."""
    for pattern, replacement in (*_RENAMES, *family.renames):
        key = re.sub(pattern, replacement, key)
    return key


def is_of_other_model(name: str) -> bool:
    return bool(_OTHER_MODELS.match(name))


class Checkpoint:
    """The `WeightSource` of some files. `quantization` has the formats that config.json gives them."""

    def __init__(
        self,
        files: WeightFiles,
        model: ModelSpec,
        family: type[Model],
        quantization: Quantization,
        open_file: Callable[[Path], WeightFile] = WeightFile,
    ) -> None:
        self._open_file = open_file
        self._model = model
        self._family = family
        self._quantization = quantization
        self._by_key: dict[str, Stored] = {}  # whole tensors, by the names that they were saved under
        self._by_name: dict[str, Stored] = {}  # single matrices, by the names that the layers know
        self._host_tensors: dict[str, Stored] = {}  # by the names that the layers know
        self._cache_scales: dict[tuple[str, str], Stored] = {}  # by attention layer, and "k" or "v"
        self._open_files: dict[Path, WeightFile] = {}
        self._opening = threading.Lock()
        for path in files.paths:
            for stored in self._file(path).contents():
                # Where several files hold a tensor, the index says which one counts.
                if stored.key not in self._by_key or path.match(files.index.get(stored.key, "*")):
                    self._register(stored)
            self._open_files.clear()
        if model.tied_embeddings and EMBEDDING not in self._by_name and HEAD in self._by_name:
            self._by_name[EMBEDDING] = self._by_name.pop(HEAD)

    def _register(self, stored: Stored) -> None:
        """Index a saved tensor as the weights or cache scales that it holds, unless the model has no use for it."""
        self._by_key[stored.key] = stored
        if _HOST_TENSOR in stored.key:
            self._host_tensors[layer_name(stored.key, self._family)] = stored
            return
        recognized = self._quantization.recognize(stored)
        key, stored = recognized or (stored.key, stored)
        name = self.select(layer_name(key, self._family))
        if name is None:
            return
        if match := _CACHE_SCALE.fullmatch(name):
            attention = match[1]
            for kind in match[2] or match[3]:  # "k", "v" or both
                self._cache_scales[attention, kind] = stored
            return
        is_rope_table = ".rotary_emb." in name  # which old files have
        if is_rope_table or self._quantization.is_auxiliary(name):
            return
        if name.startswith(TOWER_PREFIX):
            if recognized:  # if not, and the tower needs it, it is reported as missing
                self._by_name[name] = replace(stored, shape=stored.shape or (1,))
            return
        if not recognized:
            raise Refusal(
                f"Tensor {stored.key} in {stored.file.name} is {stored.dtype}, which config.json does not explain."
            )
        self._by_name.update(self._unstack(name, stored))

    def select(self, name: str) -> str | None:
        """The name that the layers know a tensor by. None for another model's, such as a draft layer after the last."""
        layer = re.match(r"model\.layers\.(\d+)\.", name)
        is_after_last_layer = layer is not None and int(layer[1]) >= self._model.num_layers
        return None if is_after_last_layer or is_of_other_model(name) else name

    def _unstack(self, name: str, stored: Stored) -> Iterator[tuple[str, Stored]]:
        """Yield each matrix or bias in a saved tensor, with its name. Experts and projections can be saved stacked."""
        shape = stored.shape
        fused = _FUSED_EXPERTS.fullmatch(name)
        if fused and len(shape) == (2 if fused["bias"] else 3):
            transposed = not (fused["bias"] or stored.packed) and self._is_transposed(fused["kind"], shape)
            expert_shape = shape[1:][::-1] if transposed else shape[1:]
            ending = "bias" if fused["bias"] else "weight"
            for expert in range(shape[0]):
                of_expert = replace(stored, shape=expert_shape, transposed=transposed, expert=(expert,))
                yield from self._unstack(f"{fused['prefix']}.{expert}.{fused['kind']}.{ending}", of_expert)
        elif ".gate_up_proj." in name and stored.expert and self._family.interleaved_experts:
            for row, kind in enumerate(("gate_proj", "up_proj")):
                half = replace(stored, shape=(shape[0] // 2, *shape[1:]), first_row=row, row_step=2)
                yield name.replace("gate_up_proj", kind), half
        elif ".gate_up_proj." in name:
            yield from _split(name, stored, "gate_up_proj", gate_proj=shape[0] // 2, up_proj=shape[0] - shape[0] // 2)
        elif ".qkv_proj." in name:
            kv = self._model.num_kv_heads * self._model.layers[0].attention.head_dim
            yield from _split(name, stored, "qkv_proj", q_proj=shape[0] - 2 * kv, k_proj=kv, v_proj=kv)
        else:
            yield name, stored

    def _is_transposed(self, kind: str, shape: tuple[int, ...]) -> bool:
        """Qwen3-VL's fused experts are saved either way round, so transformers too goes by their shape."""
        hidden_axis = 1 if kind == "down_proj" else 2
        return self._family.interleaved_experts or shape[hidden_axis] != self._model.routed_size

    def _file(self, path: Path) -> WeightFile:
        with self._opening:
            if path not in self._open_files:
                self._open_files[path] = self._open_file(path)
            return self._open_files[path]

    @property
    def names(self) -> Collection[str]:
        """Its weights, as the layers know them."""
        return self._by_name.keys()

    @property
    def keys(self) -> Collection[str]:
        """Its tensors, as they are saved."""
        return self._by_key.keys()

    def weights_in(self, keys: Collection[str]) -> list[tuple[str, Stored]]:
        """Return the weights that these saved tensors hold, with their names."""
        return [(name, stored) for name, stored in self._by_name.items() if stored.key in keys]

    def find(self, name: str) -> Stored | None:
        return self._by_name.get(name)

    def find_key(self, key: str) -> Stored | None:
        return self._by_key.get(key)

    def host_tensors(self, prefix: str) -> dict[str, Stored]:
        named = self._host_tensors.items()
        return {name.removeprefix(prefix): stored for name, stored in named if name.startswith(prefix)}

    def read(self, stored: Stored, *ranges: range) -> Tensor:
        file = self._file(stored.file)
        if ranges and not self._by_key[stored.key].shape:  # a scalar, which the layers hold as a vector
            return file.whole(stored.key).view(1)
        return file.read(stored, *ranges) if ranges else file.whole(stored.key)

    def read_dequantized(self, stored: Stored, part: Slice, dtype: torch.dtype) -> Tensor:
        method = self._quantization.reader_of(part.name, stored, self)
        assert method is not None
        return method.read_dequantized(self, stored, part, dtype)

    def cache_scales(self, attention: str) -> tuple[float, float]:
        saved = [self._cache_scales.get((attention, kind)) for kind in "kv"]
        keys, values = (self._read_scale(stored) if stored else 1.0 for stored in saved)
        if not (0 < keys < math.inf and 0 < values < math.inf):
            raise Refusal(f"The cache scales of {attention} are {keys} and {values}, and must be above 0.")
        return keys, values

    def read_cache_scales(self, keys: Collection[str] | None = None) -> dict[tuple[str, str], float]:
        """Return those that these saved tensors hold, or all."""
        saved = self._cache_scales.items()
        return {scale: self._read_scale(stored) for scale, stored in saved if keys is None or stored.key in keys}

    def _read_scale(self, stored: Stored) -> float:
        return float(self.read(stored).float().max())

    def verify(self, weights: Weights) -> None:
        """Refuse unless every weight is there, in its shape and format, and every tensor belongs to the model."""
        problems = self.find_missing(weights) + self.find_misfits(weights)
        if not problems:
            return
        hint = "Check that both come from the same model, and that no file is missing."
        if any(problem.startswith(TOWER_PREFIX) for problem in problems):
            hint += " To serve text without the vision tower, add --language-model-only."
        raise Refusal(f"The weights do not match config.json: {list_problems(problems)}.", hint)

    def find_missing(self, weights: Weights) -> list[str]:
        wanted = {target.part.name for target in weights.targets}
        return [f"{name} is missing" for name in sorted(wanted - self._by_name.keys())]

    def find_misfits(self, weights: Weights) -> list[str]:
        """Describe each tensor that is not the model's, or is in the wrong shape or format."""
        wanted = {target.part.name: target.part.shape for target in weights.targets}
        problems = []
        for name, stored in self._by_name.items():
            if name not in wanted and name not in weights.elsewhere and not name.startswith(weights.skipped_prefixes):
                if not self._quantization.is_filler(stored, self):
                    problems.append(f"{stored.key} is not part of the model")
            elif wanted.get(name, stored.shape) != stored.shape:
                problems.append(f"{name} has shape {list(stored.shape)} in place of {list(wanted[name])}")
            elif not self._quantization.reader_of(name, stored, self):
                kind = "in 4 bits" if stored.packed else "FP8"
                problems.append(f"{stored.key} is {kind}, and has no scales in the shape that config.json gives them")
        return problems

    def load(self, weights: Weights, report: Callable[[float], None], share: PrefetchShare) -> None:
        """Fill the weights, if all of them are there. `report` is told the fraction that is done."""
        self.verify(weights)
        self.fill(weights, report, share)

    def fill(self, weights: Weights, report: Callable[[float], None], share: PrefetchShare | None) -> None:
        """Fill weights that were verified. With no `share`, nothing is read ahead."""
        paths = self._files_of_stage(weights) if share else []
        with closing(Prefetcher(paths, share or ALONE)) as prefetcher:
            fill_weights(weights, self, prefetcher, self._open_files.clear, report)

    def _files_of_stage(self, weights: Weights) -> list[Path]:
        """Return the files that any rank of this pipeline stage reads, in the order of loading."""
        wanted = {target.part.name for target in weights.targets}
        names = [name for name in self._by_name if name in wanted or not name.startswith(weights.skipped_prefixes)]
        return sorted({self._by_name[name].file for name in names})


def list_problems(problems: list[str]) -> str:
    more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
    return "; ".join(problems[:5]) + more


def _split(name: str, stored: Stored, stacked: str, **heights: int) -> Iterator[tuple[str, Stored]]:
    """Yield the projections that are saved one below the other as `stacked`, which have these heights."""
    row = stored.first_row
    for kind, height in heights.items():
        yield name.replace(stacked, kind), replace(stored, shape=(height, *stored.shape[1:]), first_row=row)
        row += height
