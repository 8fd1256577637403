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
_TYPES |= {torch.float8_e8m0fnu: "F8_E8M0", torch.int64: "I64", torch.int8: "I8"}


class WeightFile:
    def __init__(self, path: Path, contents: dict[str, Tensor] | None = None) -> None:
        """With `contents`, it reads those in place of a file."""
        self.path = path
        self._pickled = contents
        if contents is not None:
            return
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
        """Yield where each of the file's tensors lies, and read none."""
        if self._pickled is None:
            for key in self._safe.keys():  # noqa: SIM118 - not a dict
                header = self._safe.get_slice(key)
                yield Stored(self.path, key, tuple(header.get_shape()), header.get_dtype())
            return
        for key, value in self._pickled.items():
            if isinstance(value, Tensor):
                yield Stored(self.path, key, tuple(value.shape), _TYPES.get(value.dtype, str(value.dtype)))

    def whole(self, key: str) -> Tensor:
        return self._safe.get_tensor(key) if self._pickled is None else self._pickled[key]

    def read(self, stored: Stored, rows: range, *columns: range) -> Tensor:
        """Return these rows and columns of a matrix, as [out, in] however it is saved. No `columns` means all."""
        # safetensors takes no step, so alternating rows are read with those between them.
        step = stored.row_step
        rows_before, phase = divmod(stored.first_row, step)
        index = [slice((rows_before + rows.start) * step, (rows_before + rows.stop) * step)]
        if columns:
            index += [slice(wanted.start, wanted.stop) for wanted in columns]
        else:
            index += [slice(None)] * (len(stored.shape) - 1)
        if stored.transposed:
            index.reverse()
        expert_index = [slice(expert, expert + 1) for expert in stored.expert]

        saved = self._safe.get_slice(stored.key) if self._pickled is None else self._pickled[stored.key]
        matrix = saved[(*expert_index, *index)]
        if stored.expert:
            matrix = matrix.squeeze(0)
        if stored.transposed:
            matrix = matrix.T
        return matrix if step == 1 else matrix[phase::step]
