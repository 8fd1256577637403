"""Writes new weights over a loaded model's, through the targets that its first load used. No tensor moves."""

from collections import defaultdict
from collections.abc import Callable, Collection
from copy import copy

from dist_engine.errors import Refusal
from dist_engine.layers.embedding import EMBEDDING, HEAD
from dist_engine.layers.quantization import UNQUANTIZED
from dist_engine.layers.weights import Target
from dist_engine.models.base import Model
from dist_engine.models.checkpoint import Checkpoint, list_problems
from dist_engine.models.checksum import checksum
from dist_engine.models.prefetch import PrefetchShare

_RESTART_HINT = "An update keeps the shapes and the formats. For others, start a new engine."


def _refuse(problems: list[str]) -> None:
    if problems:
        raise Refusal(f"The new weights do not fit the model: {list_problems(problems)}.", _RESTART_HINT)


class ModelUpdate:
    """One update of one model. Its tensors can come in several checkpoints, and a few at a time."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._weights = model.context.weights
        self._targets: defaultdict[str, list[Target]] = defaultdict(list)  # by name
        for target in self._weights.targets:
            self._targets[target.part.name].append(target)
        self._unwritten = set(self._targets)
        self._tied_checksums: set[str] = set()  # of the embedding and the head, where both come for one tensor

    @property
    def has_written(self) -> bool:
        return len(self._unwritten) < len(self._targets)

    def check_shapes(self, checkpoint: Checkpoint, is_whole: bool) -> None:
        """Refuse tensors that the model lacks, or has in another shape or format. This needs none of their values."""
        missing = checkpoint.find_missing(self._weights) if is_whole else []
        _refuse(missing + checkpoint.find_misfits(self._weights))
        method_for = self._weights.quantization.method_for
        _refuse(
            [
                f"{name} is not in the format that the engine started with"
                for name in checkpoint.names
                for target in self._targets.get(name, ())
                if target.method not in (UNQUANTIZED, method_for(name, checkpoint))
            ]
        )

    def check_values(self, checkpoint: Checkpoint, keys: Collection[str]) -> None:
        """Refuse those of these saved tensors that contradict what the layers were built with."""
        problems = []
        for name, stored in checkpoint.weights_in(keys):
            for part, method, data in self._targets.get(name, ()):
                if not method.fits(data, checkpoint, stored, part):
                    problems.append(f"{name} has other scale blocks or another activation order")
            if name in (EMBEDDING, HEAD):
                problems += self._check_tie(checkpoint, name)
        if self.model.context.config.fp8_cache:
            for (attention, kind), scale in checkpoint.read_cache_scales(keys).items():
                if scale != self._weights.cache_scales.get((attention, kind), 1.0):
                    problems.append(f"{attention} has another {kind}_scale, which the CUDA graphs hold")
        _refuse(problems)

    def _check_tie(self, checkpoint: Checkpoint, name: str) -> list[str]:
        """Where the head shares the embedding's tensor, a new head must equal the new embedding."""
        model = self.model
        if not (model.context.has_last_layer and model.context.model.tied_embeddings) or HEAD in self._targets:
            return []
        if HEAD not in checkpoint.names:
            return []
        stored = checkpoint.find(name)
        assert stored is not None
        rows = checkpoint.read(stored, model.lm_head.shard.ids).to(self._weights.dtype, copy=True)
        self._tied_checksums.add(checksum([rows]))
        return [f"{HEAD} differs from {EMBEDDING}, to which it is tied"] if len(self._tied_checksums) > 1 else []

    def write(
        self,
        checkpoint: Checkpoint,
        keys: Collection[str],
        report: Callable[[float], None],
        share: PrefetchShare | None = None,
    ) -> None:
        """Write the weights that these saved tensors hold. With a `share`, their files are read ahead."""
        names = [name for name, _ in checkpoint.weights_in(keys) if name in self._targets]
        if not names:
            return
        if not self.has_written:
            for expert_map in self.model.context.expert_maps:  # the targets know only the experts' first slots
                expert_map.place(expert_map.first_placement)
        some_weights = copy(self._weights)
        some_weights.targets = [target for name in names for target in self._targets[name]]
        checkpoint.fill(some_weights, report, share)
        self._unwritten.difference_update(names)

    def finish(self) -> None:
        """Refuse unless every weight was written."""
        if self._unwritten:
            missing = list_problems([f"{name} is missing" for name in sorted(self._unwritten)])
            raise Refusal(f"The update is incomplete: {missing}.", "Send every weight of the model.")
