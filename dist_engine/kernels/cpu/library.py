"""Builds kernels.c for this processor, and loads it."""

import ctypes
import logging
import os
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from torch import Tensor

from dist_engine.errors import quote

_SIGNATURES = {"gemv": (6, 6, 2), "rotate_and_cache": (11, 6, 1)}  # pointers, integers, floats


@cache
def library() -> ctypes.CDLL | None:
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
    for name, (pointers, integers, floats) in _SIGNATURES.items():
        loaded_function = getattr(loaded, name)
        loaded_function.argtypes = (
            [ctypes.c_void_p] * pointers + [ctypes.c_int64] * integers + [ctypes.c_double] * floats
        )
        loaded_function.restype = None
    return loaded


def addresses(*tensors: Tensor | None) -> list[int | None]:
    return [None if tensor is None else tensor.data_ptr() for tensor in tensors]
