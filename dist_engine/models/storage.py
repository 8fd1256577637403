"""One weight file, in safetensors or torch's format, read a slice at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from dist_engine.errors import Refusal, quote
from dist_engine.layers.source import Stored

_TYPES = {torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
_TYPES |= {torch.float8_e4m3fn: "F8_E4M3", torch.int32: "I32", torch.uint8: "U8"}


class WeightFile:
    def __init__(self, path: Path) -> None:
        self.path = path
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

    def contents(self) -> Iterator[Stored]:
        if self._pickled is not None:
            tensors = ((key, x) for key, x in self._pickled.items() if isinstance(x, Tensor))
            return (Stored(self.path, key, tuple(x.shape), _TYPES.get(x.dtype, str(x.dtype))) for key, x in tensors)
        parts = ((key, self._safe.get_slice(key)) for key in self._safe.keys())  # noqa: SIM118 - not a dict
        return (Stored(self.path, key, tuple(part.get_shape()), part.get_dtype()) for key, part in parts)

    def whole(self, key: str) -> Tensor:
        return self._safe.get_tensor(key) if self._pickled is None else self._pickled[key]

    def read(self, stored: Stored, rows: range, *columns: range) -> Tensor:
        first, step = stored.first_row, stored.row_step
        # safetensors takes no step, so alternating rows are read with those between them.
        index = [slice((first // step + rows.start) * step, (first // step + rows.stop) * step)]
        index += [slice(x.start, x.stop) for x in columns] or [slice(None)] * (len(stored.shape) - 1)
        index = [slice(n, n + 1) for n in stored.expert] + (index[::-1] if stored.transposed else index)
        source = self._safe.get_slice(stored.key) if self._pickled is None else self._pickled[stored.key]
        x = source[tuple(index)].squeeze(0) if stored.expert else source[tuple(index)]
        return (x.T if stored.transposed else x)[first % step :: step]
