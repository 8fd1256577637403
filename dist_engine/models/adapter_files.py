"""An adapter's tensors, as PEFT saves them."""

import io
import re
from collections import defaultdict
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from dist_engine.config.files import ModelFiles
from dist_engine.config.peft import MERGE_HINT, PeftConfig
from dist_engine.errors import Refusal, quote
from dist_engine.layers.lora.slots import Matrices

_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_PREFIX = "base_model.model."
_MATRIX = re.compile(r"(?P<module>.+)\.lora_(?:embedding_)?(?P<matrix>[AB])(?:\.weight)?")
# With an adapter on the embedding or the head, PEFT saves a copy of the base's too.
_BASE_COPY = re.compile(r"(?P<module>(?:.+\.)?(?:embed_tokens|lm_head))(?:\.base_layer)?\.weight")


class SavedAdapter(NamedTuple):
    """Its modules have transformers' names, and its matrices are not scaled."""

    modules: dict[str, Matrices]
    base_copies: dict[str, Tensor]

    @classmethod
    def read(cls, files: ModelFiles, config: PeftConfig) -> "SavedAdapter":
        by_module: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
        base_copies = {}
        for key, tensor in _read_tensors(files).items():
            name = key.removeprefix(_PREFIX)
            matrix = _MATRIX.fullmatch(name)
            base_copy = _BASE_COPY.fullmatch(name)
            if matrix and tensor.ndim == 2 and tensor.is_floating_point():
                by_module[matrix["module"]][matrix["matrix"].lower()] = tensor
            elif base_copy:
                base_copies[base_copy["module"]] = tensor
            else:
                why = " Whole modules (modules_to_save) are not supported." if config.modules_to_save else ""
                raise Refusal(f"Its tensor {key!r:.200} is no LoRA matrix.{why}", MERGE_HINT)
        if not by_module:
            raise Refusal("It has no LoRA matrices.")
        for module, matrices in by_module.items():
            if len(matrices) < 2:
                raise Refusal(f"It has only one of lora_A and lora_B for {module!r:.200}.")
        return cls({module: Matrices(**matrices) for module, matrices in by_module.items()}, base_copies)


def _read_tensors(files: ModelFiles) -> dict[str, Tensor]:
    """The file is read and not mapped, since a trainer may write it again at any time."""
    path = next(filter(None, map(files.find, _FILES)), None)
    if path is None:
        raise Refusal(f"It has no {' or '.join(_FILES)}.")
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load(path.read_bytes())
        pickled = torch.load(io.BytesIO(path.read_bytes()), "cpu", weights_only=True)
        return {str(key): torch.as_tensor(value) for key, value in pickled.items()}
    except Exception as error:
        raise Refusal(f"Its {path.name} cannot be read. {quote(error).splitlines()[0]}") from None
