"""An embedding table in host memory, which all the ranks of a host share. `models/host_tables.py` fills it.

    | a checksum for each piece | values | NVFP4's group scales |

A checkpoint has it whole or in shards of rows, under these names:

| Format | Rows | One scale for all |
| --- | --- | --- |
| Floats | `weight` or `shard_N.weight` | |
| FP8 | The same | `weight_scale` |
| NVFP4 | `shard_N.weight`, and the groups' scales in `shard_N.weight_scale` | `weight_scale_2` |
"""

import math
import mmap
import secrets
from itertools import accumulate, count, takewhile
from typing import NamedTuple

import torch
from torch import Tensor

from dist_engine.config.ngrams import TableFormat
from dist_engine.config.quantization import NVFP4
from dist_engine.errors import Refusal
from dist_engine.kernels.ngrams import EmbeddingTable
from dist_engine.layers.source import Stored, WeightSource
from dist_engine.parallel.layout import ceil_div
from dist_engine.parallel.shared_memory import SharedMemory

_PIECE_BYTES = 1 << 27
# By safetensors' name for the type of the rows.
_FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_FORMATS: dict[str, TableFormat] = {"F8_E4M3": "fp8", "U8": "nvfp4", **dict.fromkeys(_FLOAT_TYPES, "floats")}
_SCALE_NAMES = {"fp8": "weight_scale", "nvfp4": "weight_scale_2"}


class _Part(NamedTuple):
    """The values, or the groups' scales."""

    columns: int
    dtype: torch.dtype  # in memory
    shards: list[Stored]  # none with dummy weights


class SavedTable(NamedTuple):
    parts: list[_Part]
    scale: float = 1.0

    @classmethod
    def dummy(cls, dim: int, table_format: TableFormat, float_type: torch.dtype) -> "SavedTable":
        if table_format == "nvfp4":
            return cls([_Part(dim // 2, torch.uint8, []), _Part(dim // NVFP4.group, torch.uint8, [])])
        return cls([_Part(dim, torch.uint8 if table_format == "fp8" else float_type, [])])

    @classmethod
    def find(cls, source: WeightSource, name: str, rows: int, dim: int) -> "SavedTable":
        """Refuse unless the tensors under `name` are exactly one table of this size."""
        unclaimed = source.host_tensors(f"{name}.")

        def claim_shards(ending: str) -> list[Stored]:
            names = takewhile(unclaimed.__contains__, (f"shard_{index}.{ending}" for index in count()))
            return [unclaimed.pop(shard) for shard in names]

        values = [unclaimed.pop("weight")] if "weight" in unclaimed else claim_shards("weight")
        if not values or values[0].dtype not in _FORMATS:
            raise _misfit(f"{name} is missing, or is not in floats, FP8 or NVFP4")
        table_format = _FORMATS[values[0].dtype]
        parts = cls.dummy(dim, table_format, _FLOAT_TYPES.get(values[0].dtype, torch.uint8)).parts
        parts[0] = _filled_by(parts[0], values, values[0].dtype, rows, name)
        if table_format == "nvfp4":
            parts[1] = _filled_by(parts[1], claim_shards("weight_scale"), "F8_E4M3", rows, f"{name}'s group scales")

        scale = 1.0
        if table_format in _SCALE_NAMES:
            saved_scale = unclaimed.pop(_SCALE_NAMES[table_format], None)
            if saved_scale is None or math.prod(saved_scale.shape) != 1:
                raise _misfit(f"{name} needs one number in {_SCALE_NAMES[table_format]}")
            scale = float(source.read(saved_scale))
        unclaimed.pop("input_scale", None)  # which ModelOpt can add to any module
        if unclaimed:
            raise _misfit(f"{next(iter(unclaimed.values())).key} is not part of the model")
        return cls(parts, scale)


def _filled_by(part: _Part, shards: list[Stored], saved_type: str, rows: int, name: str) -> _Part:
    for shard in shards:
        if shard.shape[1:] != (part.columns,) or shard.dtype != saved_type:
            raise _misfit(f"{shard.key} is not {saved_type} with {part.columns} columns")
    saved_rows = sum(shard.shape[0] for shard in shards)
    if saved_rows != rows:
        raise _misfit(f"{name} has {saved_rows} rows in place of {rows}")
    return part._replace(shards=shards)


def _misfit(problem: str) -> Refusal:
    return Refusal(
        f"The weights do not match config.json: {problem}.",
        "Check that both come from the same model, and that no file is missing.",
    )


class Piece(NamedTuple):
    """Some rows of a part, which are filled at once."""

    data: Tensor
    shard: Stored | None  # None with dummy weights
    rows: range  # in the shard


class HostTable:
    """Its memory is found by the files that it comes from, so it never changes once it is filled."""

    def __init__(self, saved: SavedTable, rows: int, is_read_by_gpu: bool, is_private: bool = False) -> None:
        self.is_read_by_gpu = is_read_by_gpu
        runs = [_runs_of_rows(part, rows) for part in saved.parts]
        checksums_bytes = sum(map(len, runs)) * torch.int64.itemsize
        sizes = [checksums_bytes, *(rows * part.columns * part.dtype.itemsize for part in saved.parts)]
        starts = list(accumulate((ceil_div(size, mmap.PAGESIZE) * mmap.PAGESIZE for size in sizes), initial=0))
        self.memory = SharedMemory(secrets.token_hex() if is_private else _identity(saved), starts[-1])
        checksums, *regions = (self.memory.bytes[start:][:size] for start, size in zip(starts, sizes, strict=False))
        self.checksums = checksums.view(torch.int64)  # 0 until some rank has filled that piece

        tensors = []
        self.pieces: list[Piece] = []
        for part, region, part_runs in zip(saved.parts, regions, runs, strict=True):
            tensor = region.view(part.dtype).view(rows, part.columns)
            tensors.append(tensor)
            piece_data = tensor.split([len(run) for _, run in part_runs])
            self.pieces += [Piece(data, *run) for data, run in zip(piece_data, part_runs, strict=True)]
        self.table = EmbeddingTable(tensors[0], tensors[1] if len(tensors) > 1 else None, saved.scale)


def _runs_of_rows(part: _Part, rows: int) -> list[tuple[Stored | None, range]]:
    """Return each piece's shard, and its rows there."""
    max_rows = max(_PIECE_BYTES // (part.columns * part.dtype.itemsize), 1)
    runs = []
    shards: list[Stored | None] = [*part.shards] or [None]
    for shard in shards:
        shard_rows = range(shard.shape[0] if shard else rows)
        runs += [(shard, shard_rows[start : start + max_rows]) for start in shard_rows[::max_rows]]
    return runs


def _identity(saved: SavedTable) -> str:
    """Return what changes with the table's contents."""
    described: list[object] = []
    for part in saved.parts:
        described.append((part.columns, part.dtype))
        for shard in part.shards:
            status = shard.file.stat()
            described.append((shard.key, status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns))
    return repr(described)
