"""Builds kernels.c for this processor, and loads it."""

import ctypes
import logging
import os
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

from torch import Tensor

from dist_engine.errors import quote

_ARGUMENT_TYPES: dict[str, list[Any]] = {
    "gemv": [ctypes.c_void_p] * 6 + [ctypes.c_int64] * 6 + [ctypes.c_double] * 2,
    "rotate_and_cache": [ctypes.c_void_p] * 11 + [ctypes.c_int64] * 6 + [ctypes.c_double],
}


@cache
def library() -> ctypes.CDLL | None:
    """Return the loaded kernels, or warn and return None if they cannot be built."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            flags = ["-O3", "-march=native", "-fopenmp", "-shared", "-fPIC", "-o", f"{folder}/kernels.so"]
            source = Path(__file__).with_name("kernels.c")
            subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-lm"], check=True, capture_output=True)
            loaded = ctypes.CDLL(f"{folder}/kernels.so")
    except (OSError, subprocess.CalledProcessError) as error:
        message = "bfloat16 decoding would be faster with a C compiler that has OpenMP. %.200s"
        logging.getLogger("dist_engine").warning(message, quote(error))
        return None
    for name, argument_types in _ARGUMENT_TYPES.items():
        function = getattr(loaded, name)
        function.argtypes = argument_types
        function.restype = None
    return loaded


def addresses(*tensors: Tensor | None) -> list[int | None]:
    return [None if tensor is None else tensor.data_ptr() for tensor in tensors]
