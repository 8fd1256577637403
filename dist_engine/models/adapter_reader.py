"""Fits a PEFT adapter to the model's layers, and accounts for every tensor in it.

Whatever is wrong with an adapter is found here, so none that reaches a rank can harm it.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator

import safetensors.torch
import torch
from torch import Tensor

from dist_engine.config.engine import EngineConfig
from dist_engine.config.files import ModelFiles
from dist_engine.config.lora import FUSED_MODULES
from dist_engine.config.peft import MERGE_HINT, PeftConfig
from dist_engine.config.vision import TOWER_PREFIX
from dist_engine.errors import Refusal
from dist_engine.layers.embedding import EMBEDDING
from dist_engine.layers.lora.slots import Capacity, Matrices
from dist_engine.layers.quantization import Quantization
from dist_engine.layers.source import Slice
from dist_engine.models.adapter_files import SavedAdapter
from dist_engine.models.checkpoint import Checkpoint, is_of_other_model, layer_name
from dist_engine.models.loader import build_model, model_class
from dist_engine.parallel.groups import Groups
from dist_engine.parallel.layout import ParallelRank
from dist_engine.protocol import Adapter

# PEFT adapts all of a layer's experts at once. With two such parameters, the first one's wrapper is the base layer.
_ALL_EXPERTS = re.compile(r"(?P<experts>.+\.experts)(?P<inner>\.base_layer)?")
# Before transformers 5, each expert was a module.
_ONE_EXPERT = re.compile(r"(?P<experts>.+\.experts)\.(?P<index>\d+)\.(?P<kind>gate|up|down)_proj")
# A copy of the base's embedding can have been rounded to 16 bits.
_COPY_TOLERANCE = 2**-7


class AdapterReader:
    def __init__(self, config: EngineConfig) -> None:
        assert config.lora is not None
        self._config = config
        self._lora = config.lora
        self._family = model_class(config.model)
        self._capacities = _capacities(config)

    def read(self, files: ModelFiles) -> Adapter:
        """Return the adapter in the form that the ranks take, or refuse."""
        peft = PeftConfig.read(files)
        try:
            saved = SavedAdapter.read(files, peft)
            for module, copy in saved.base_copies.items():
                self._check_base_copy(module, copy)
            modules: dict[str, bytes] = {}
            for name, matrices in self._fit(saved, peft):
                if name in modules:
                    raise Refusal(f"It has two sets of matrices for {name}.")
                modules[name] = self._encode(name, matrices)
        except Refusal as refusal:
            raise Refusal(f"Adapter {files.name!r} cannot be used. {refusal}") from None
        digest = hashlib.sha256()
        for name in sorted(modules):
            digest.update(name.encode() + hashlib.sha256(modules[name]).digest())
        return Adapter(digest.hexdigest(), modules)

    def _fit(self, saved: SavedAdapter, peft: PeftConfig) -> Iterator[tuple[str, Matrices]]:
        """Yield scaled matrices, by the names that the layers know."""
        single_experts: defaultdict[str, dict[tuple[int, str], Matrices]] = defaultdict(dict)
        for module, matrices in saved.modules.items():
            name = self._rename(module)
            if name.startswith(TOWER_PREFIX) or is_of_other_model(name):
                if matrices.b.any():  # training on text alone leaves it at zero
                    hint = "Train the language model alone, or merge the adapter into its base model."
                    raise Refusal(f"It changes {module!r:.200}, and towers and projectors take no adapter.", hint)
            elif match := _ALL_EXPERTS.fullmatch(name):
                yield self._fit_all_experts(match["experts"], module, matrices, peft)
            elif match := _ONE_EXPERT.fullmatch(name):
                single_experts[match["experts"]][int(match["index"]), match["kind"]] = _scaled(matrices, module, peft)
            else:
                yield from self._unfuse(name, _scaled(matrices, module, peft))
        for experts, by_expert in single_experts.items():
            yield from self._stack_experts(experts, by_expert)

    def _rename(self, module: str) -> str:
        return layer_name(f"{module}.weight", self._family).removesuffix(".weight")

    def _unfuse(self, name: str, matrices: Matrices) -> Iterator[tuple[str, Matrices]]:
        """Yield a module, or its parts if the checkpoint stacks several."""
        parent, _, kind = name.rpartition(".")
        if kind not in FUSED_MODULES:
            yield name, matrices
            return
        parts = [f"{parent}.{part}" for part in FUSED_MODULES[kind]]
        heights = [self._capacity(part).shape[0] for part in parts]
        _check_shape(name, matrices, (sum(heights), self._config.model.hidden_size))
        for part, b in zip(parts, matrices.b.split(heights), strict=True):
            yield part, Matrices(matrices.a, b)

    def _fit_all_experts(self, experts: str, module: str, saved: Matrices, peft: PeftConfig) -> tuple[str, Matrices]:
        """PEFT's A is [experts * rank, in], and its B is [out, rank * experts]. Only their shapes tell the matrix."""
        num_experts, hidden, width = self._capacity(f"{experts}.down_proj").shape
        is_down = (len(saved.b), saved.a.shape[1]) == (hidden, width)
        kind = "down_proj" if is_down else "gate_up_proj"
        parameter = f"{module.removesuffix('.base_layer')}.{kind}"
        a, b = _scaled(saved, parameter, peft, num_experts)
        a = a.unflatten(0, (num_experts, -1))
        b = b.unflatten(1, (-1, num_experts)).permute(2, 0, 1)
        if not is_down and self._family.interleaved_experts:
            b = torch.cat([b[:, 0::2], b[:, 1::2]], dim=1)
        return f"{experts}.{kind}", Matrices(a, b)

    def _stack_experts(self, experts: str, saved: dict[tuple[int, str], Matrices]) -> Iterator[tuple[str, Matrices]]:
        """The gate takes the first half of the fused matrix's ranks and rows, and the up projection the second."""
        capacity = self._capacity(f"{experts}.down_proj")
        num_experts, hidden, width = capacity.shape
        rank = max(len(matrices.a) for matrices in saved.values())
        _check_rank(experts, rank, capacity)
        gate_up = Matrices(torch.zeros(num_experts, 2 * rank, hidden), torch.zeros(num_experts, 2 * width, 2 * rank))
        down = Matrices(torch.zeros(num_experts, rank, width), torch.zeros(num_experts, hidden, rank))
        places = {
            "gate": Matrices(gate_up.a[:, :rank], gate_up.b[:, :width, :rank]),
            "up": Matrices(gate_up.a[:, rank:], gate_up.b[:, width:, rank:]),
            "down": down,
        }
        for (index, kind), matrices in saved.items():
            name = f"{experts}.{index}.{kind}_proj"
            if index >= num_experts:
                raise Refusal(f"It has {name}, and the layer has {num_experts} experts.")
            _check_shape(name, matrices, (hidden, width) if kind == "down" else (width, hidden))
            places[kind].a[index, : len(matrices.a)] = matrices.a
            places[kind].b[index, :, : len(matrices.a)] = matrices.b
        yield f"{experts}.gate_up_proj", gate_up
        yield f"{experts}.down_proj", down

    def _capacity(self, name: str) -> Capacity:
        if name in self._capacities:
            return self._capacities[name]
        if ".experts." in name and self._lora.expert_obstacle:
            hint = "Drop that flag, or merge the adapter into its base model."
            raise Refusal(f"It changes routed experts, and {self._lora.expert_obstacle}.", hint)
        within = " within --lora-target-modules" if self._lora.target_modules else ""
        raise Refusal(
            f"Its {name!r:.200} matches no layer of this model{within}.", "Check that this is its base model."
        )

    def _encode(self, name: str, matrices: Matrices) -> bytes:
        """Check a module's matrices against its slots, and return them in the model's type."""
        capacity = self._capacity(name)
        _check_shape(name, matrices, capacity.shape)
        _check_rank(name, matrices.b.shape[-1], capacity)
        dtype = getattr(torch, self._config.dtype)
        tensors = {key: tensor.to(dtype).contiguous() for key, tensor in matrices._asdict().items()}
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise Refusal(f"Its {name} has values that are not finite in {self._config.dtype}.")
        return safetensors.torch.save(tensors)

    def _check_base_copy(self, module: str, copy: Tensor) -> None:
        """PEFT would load it in place of the base's own, so it must be the same."""
        config = self._config
        if config.settings.load_format == "dummy":
            return
        files = config.files.indexed_weights(config.settings.load_format)
        checkpoint = Checkpoint(files, config.model, self._family, Quantization(config.model.quantization))
        name = f"{self._rename(module)}.weight"
        if config.model.tied_embeddings and not checkpoint.find(name):
            name = EMBEDDING
        stored = checkpoint.find(name)
        if stored and stored.shape == copy.shape:
            base = checkpoint.read_dequantized(stored, Slice(name, stored.shape), copy.dtype).to(copy.dtype)
            if torch.allclose(copy, base, rtol=_COPY_TOLERANCE, atol=1e-6):
                return
        raise Refusal(f"It replaces the whole of {module!r:.200}, as modules_to_save or added tokens do.", MERGE_HINT)


def _capacities(config: EngineConfig) -> dict[str, Capacity]:
    """Return the modules that have slots, in all pipeline stages."""
    capacities: dict[str, Capacity] = {}
    for first_rank in range(0, config.settings.replica_size, config.tp):
        model = build_model(config, ParallelRank.of(config, first_rank), Groups(), torch.device("meta"))
        assert model.context.lora is not None
        for layer in model.context.lora.layers:
            capacities |= layer.capacities
    return capacities


def _scaled(saved: Matrices, module: str, peft: PeftConfig, num_experts: int = 1) -> Matrices:
    """The scale depends on the config's rank, so the tensors must have that rank."""
    rank = peft.rank(module)
    if not len(saved.a) == saved.b.shape[1] == rank * num_experts:
        shapes = f"{list(saved.a.shape)} and {list(saved.b.shape)}"
        raise Refusal(f"Its config gives {module!r:.200} rank {rank}, but the matrices are {shapes}.")
    return Matrices(saved.a.float(), saved.b.float() * peft.scale(module))


def _check_rank(name: str, rank: int, capacity: Capacity) -> None:
    if rank > capacity.max_rank:
        flag = "--max-expert-lora-rank" if len(capacity.shape) == 3 else "--max-lora-rank"
        raise Refusal(f"Its {name} has rank {rank}, and a slot holds {capacity.max_rank}.", f"Raise {flag}.")


def _check_shape(name: str, matrices: Matrices, wanted: tuple[int, ...]) -> None:
    shape = (*matrices.b.shape[:-1], matrices.a.shape[-1])
    if shape != wanted:
        raise Refusal(
            f"Its {name} is for a weight of {list(shape)}, and the model's is {list(wanted)}.",
            "Check that this is its base model.",
        )
