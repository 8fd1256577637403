from dataclasses import replace

import numpy as np
import pytest
import torch

from dist_engine.kernels.choices import rank_choices


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def interpreter_skips_unused_overflow_checks(monkeypatch):
    """It repeats all integer arithmetic in 64 bits, and then looks at the result only in debug mode."""
    from triton.runtime.interpreter import interpreter_builder as builder

    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))


@pytest.fixture(autouse=True)
def interpreter_patches_once_in_a_launch(monkeypatch):
    """It patches all of `triton.language` again whenever a kernel calls a function, which takes much of its time."""
    from triton.runtime import interpreter

    patch = interpreter._patch_lang
    launch = interpreter.GridExecutor.__call__
    patched_modules = set()

    def patch_once(function):
        if function.__module__ in patched_modules:
            return None  # only a launch uses the result, and its call is the first
        patched_modules.add(function.__module__)
        return patch(function)

    def launch_unpatched(executor, *arguments, **options):
        patched_modules.clear()  # the last launch has undone its patches
        return launch(executor, *arguments, **options)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_unpatched)


@pytest.fixture(autouse=True)
def interpreter_rounds_to_fp8_as_gpus_do(monkeypatch):
    """Its own rounding loses the carry into the exponent, which makes 15.9 into 8."""
    import triton.language as tl
    from triton.runtime import interpreter

    own = interpreter._convert_float

    def convert(data, source, target, rounding):
        if target != tl.float8e4nv:
            return own(data, source, target, rounding)
        return torch.tensor(data).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", convert)


@pytest.fixture
def interpreter_sums_as_tensor_cores_do(monkeypatch):
    """Its own dot is NumPy's, whose order follows the tile and a row's place. These add 16 exact products at a time."""
    from triton.runtime import interpreter

    def dot(self, left, right, sums, *_):
        a, b, total = left.data.astype(np.float64), right.data.astype(np.float64), sums.data
        for start in range(0, a.shape[-1], 16):
            total = (total + a[:, start : start + 16] @ b[start : start + 16]).astype(np.float32)
        return interpreter.TensorHandle(total, sums.dtype.scalar)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)


@pytest.fixture
def fresh_choices(monkeypatch):
    """The rank's kernel choices, whose failures last only for this test."""
    choices = rank_choices()
    monkeypatch.setattr(choices, "failed_kernels", set())
    monkeypatch.setattr(choices, "fit_in_graphs", True)
    return choices
