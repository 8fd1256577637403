"""Compiles Triton kernels side by side, where their first launches would compile one after the other."""

from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch

_THREADS = 8
_divert: ContextVar[Callable[..., None] | None] = ContextVar("divert", default=None)


def launch(kernel: Any, *grid: int) -> Callable[..., Any]:
    """Return `kernel[grid]`, or a call that only compiles if this thread is compiling ahead.

    Multiplies and adds are fused unless the call says otherwise. Triton's own default depends on its release.
    """
    divert = _divert.get()
    if divert is not None:
        return partial(divert, kernel, enable_fp_fusion=True)
    return partial(kernel[grid], enable_fp_fusion=True)


@contextmanager
def precompiling(device: torch.device) -> Iterator[None]:
    """Inside, a launch only starts its kernel's compilation, and leaves its outputs unwritten. The exit waits.

    A compilation that fails is ignored, since the first real launch repeats it and raises.
    """
    seen: set[Hashable] = set()
    compilations: list[Future[Any]] = []
    pool = ThreadPoolExecutor(_THREADS, initializer=torch.cuda.set_device, initargs=(device,))

    def divert(kernel: Any, *arguments: Any, **options: Any) -> None:
        fixed = (
            each for each, parameter in zip(arguments, kernel.params, strict=False) if not parameter.do_not_specialize
        )
        if (variant := (kernel, *map(_kind, fixed), *options.items())) not in seen:
            seen.add(variant)
            compilations.append(pool.submit(_compile, kernel, arguments, options))

    token = _divert.set(divert)
    try:
        yield
        pool.shutdown()
        for compilation in compilations:
            with suppress(Exception):
                _ = compilation.result().run  # asking for it loads the kernel and its launcher
    finally:
        _divert.reset(token)
        pool.shutdown(wait=False, cancel_futures=True)


def _compile(kernel: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Compile a kernel, and put its launcher into Triton's cache, for which 3.6 calls the C compiler.

    The launcher that this loads is dropped. In 3.6 all launchers share one module, so a thread can get another's.
    """
    from triton.runtime import driver  # Triton is imported only where it runs

    compiled = kernel.warmup(*arguments, grid=(1,), **options)
    driver.active.launcher_cls(compiled.src, compiled.metadata)
    return compiled


def _kind(argument: Any) -> Any:
    """Integers, strings and None can choose a variant. Of the other arguments, only the type can."""
    return argument if isinstance(argument, int | str | None) else getattr(argument, "dtype", type(argument))
