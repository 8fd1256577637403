"""Updates a rank's weights in place, from a folder or from tensors that arrive a few at a time."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from dist_engine.config.files import WeightFiles
from dist_engine.errors import Refusal
from dist_engine.layers.draft_logits import RescoredLinear
from dist_engine.models.base import Model
from dist_engine.models.checkpoint import Checkpoint
from dist_engine.models.drafter_loader import DrafterCheckpoint
from dist_engine.models.loader import model_class, record_checksum
from dist_engine.models.prefetch import ALONE
from dist_engine.models.storage import WeightFile
from dist_engine.models.update import ModelUpdate
from dist_engine.weight_commands import TensorSpec
from dist_engine.worker.tensor_chunks import dtype_of, num_bytes

Report = Callable[[float], None]
_IN_MEMORY = Path("the update")  # as messages name it


def _module_of(key: str) -> str:
    return key.rpartition(".")[0]


def _placeholder(spec: TensorSpec) -> Tensor:
    """Return zeros that take no memory."""
    return torch.zeros((), dtype=dtype_of(spec)).expand(spec.shape)


class _ExpectedTensors:
    """Tensors that were announced. A module's are kept until all are there, since a matrix needs its scales."""

    def __init__(self, specs: Sequence[TensorSpec]) -> None:
        self._placeholders = {spec.name: _placeholder(spec) for spec in specs}
        if len(self._placeholders) < len(specs):
            raise Refusal("The update names a tensor twice.")
        self.contents = dict(self._placeholders)  # what a checkpoint of them reads
        self._keys: defaultdict[str, list[str]] = defaultdict(list)  # by module
        for spec in specs:
            if num_bytes(spec):
                self._keys[_module_of(spec.name)].append(spec.name)
        self._num_absent = {module: len(keys) for module, keys in self._keys.items()}

    def add(self, tensors: dict[str, Tensor]) -> list[str]:
        """Keep tensors that have arrived, and return the keys of the modules that are now complete."""
        self.contents |= tensors
        complete = []
        for key in tensors:
            module = _module_of(key)
            self._num_absent[module] -= 1
            if self._num_absent[module] == 0:
                complete += self._keys[module]
        for key in tensors.keys() - set(complete):  # a view would keep its whole chunk
            self.contents[key] = tensors[key].clone()
        return complete

    def release(self, keys: list[str]) -> None:
        for key in keys:
            self.contents[key] = self._placeholders[key]


class WeightUpdater:
    """The target takes every update. An MTP head takes one that has its tensors, and any other drafter takes none."""

    def __init__(self, models: list[Model]) -> None:
        """`models` are the target, and then any drafter."""
        self.models = models
        self._updates: list[ModelUpdate] = []
        self._expected = _ExpectedTensors([])
        self._sources: list[tuple[ModelUpdate, Checkpoint]] = []  # of the expected tensors

    @property
    def checksum(self) -> str | None:
        """The target's checksum, and then its drafter's."""
        checksums = [model.context.weights.checksum for model in self.models]
        return "+".join(filter(None, checksums)) or None

    def begin(self) -> None:
        config = self.models[0].context.config
        if config.model.ngrams:
            raise Refusal(
                f"{config.model.architecture} takes no update, since a host's ranks share its n-gram table.",
                "Start a new engine on the new weights.",
            )
        speculation = config.speculation
        has_mtp_head = speculation is not None and speculation.method == "mtp"
        self._updates = [ModelUpdate(model) for model in (self.models if has_mtp_head else self.models[:1])]

    def check_folder(self, files: WeightFiles) -> list[tuple[ModelUpdate, Checkpoint]]:
        sources = self._open(files, WeightFile)
        for update, checkpoint in sources:
            update.check_shapes(checkpoint, is_whole=True)
            update.check_values(checkpoint, checkpoint.keys)
            lost_scales = update.model.context.weights.cache_scales.keys() - checkpoint.read_cache_scales().keys()
            if lost_scales:
                raise Refusal("The new weights lack the FP8 cache's scales, which the CUDA graphs hold.")
        return sources

    def load_folder(self, files: WeightFiles, report: Report) -> None:
        for update, checkpoint in self.check_folder(files):
            update.write(checkpoint, checkpoint.keys, report, ALONE)

    def expect(self, specs: Sequence[TensorSpec], is_whole: bool) -> None:
        """Refuse tensors that do not fit, before any of them is sent. `is_whole` says that no others will follow."""
        self._expected = _ExpectedTensors(specs)
        contents = self._expected.contents
        self._sources = self._open(WeightFiles([_IN_MEMORY], {}), lambda path: WeightFile(path, contents))
        for update, checkpoint in self._sources:
            update.check_shapes(checkpoint, is_whole)

    def write_tensors(self, tensors: dict[str, Tensor], report: Report) -> None:
        """Take some of the expected tensors."""
        keys = self._expected.add(tensors)
        for update, checkpoint in self._sources:
            update.check_values(checkpoint, set(keys))
            update.write(checkpoint, set(keys), report)
        self._expected.release(keys)

    def finish(self) -> None:
        """Refuse unless the update is complete."""
        target, *drafters = self._updates
        for update in (target, *(drafter for drafter in drafters if drafter.has_written)):
            update.finish()
            record_checksum(update.model.context.weights)
        self.rebuild_derived_copies()
        self._updates = []
        self._sources = []

    def rebuild_derived_copies(self) -> None:
        for drafter in self.models[1:]:
            if isinstance(drafter.lm_head.linear, RescoredLinear):
                drafter.lm_head.linear.quantize()

    def _open(
        self, files: WeightFiles, open_file: Callable[[Path], WeightFile]
    ) -> list[tuple[ModelUpdate, Checkpoint]]:
        """Return the update of each model that has tensors in these files, with its view of them."""
        sources = []
        for update in self._updates:
            context = update.model.context
            is_target = update.model is self.models[0]
            kind = Checkpoint if is_target else DrafterCheckpoint
            checkpoint = kind(files, context.model, model_class(context.model), context.weights.quantization, open_file)
            if is_target or checkpoint.names:
                sources.append((update, checkpoint))
        return sources
