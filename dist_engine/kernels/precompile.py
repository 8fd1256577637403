"""Compiles Triton kernels side by side, where their first launches would compile one after the other."""

from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch

_THREADS = 8
# What a launch calls in place of its kernel, while this thread is precompiling.
_precompile: ContextVar[Callable[..., None] | None] = ContextVar("precompile", default=None)


def launch(kernel: Any, *grid: int) -> Callable[..., Any]:
    """Return `kernel[grid]`, or a call that only compiles if this thread is precompiling.

    Multiplies and adds are fused unless the call says otherwise. Triton's own default depends on its release.
    Most launches pass their arguments by position, since each keyword costs the host about 0.2 µs.
    """
    precompile = _precompile.get()
    if precompile is not None:
        return partial(precompile, kernel, enable_fp_fusion=True)
    return partial(kernel[grid], enable_fp_fusion=True)


@contextmanager
def precompiling(device: torch.device) -> Iterator[None]:
    """Make launches only start their kernel's compilation, and leave their outputs unwritten. The exit waits for all.

    A compilation that fails is ignored, since the first real launch repeats it and raises.
    """
    seen: set[Hashable] = set()
    compilations: list[Future[Any]] = []
    pool = ThreadPoolExecutor(_THREADS, initializer=torch.cuda.set_device, initargs=(device,))

    def precompile(kernel: Any, *arguments: Any, **options: Any) -> None:
        variant = _variant(kernel, arguments, options)
        if variant not in seen:
            seen.add(variant)
            compilations.append(pool.submit(_compile, kernel, arguments, options))

    token = _precompile.set(precompile)
    try:
        yield
        pool.shutdown()
        for compilation in compilations:
            with suppress(Exception):
                _ = compilation.result().run  # asking for it loads the kernel and its launcher
    finally:
        _precompile.reset(token)
        pool.shutdown(wait=False, cancel_futures=True)


def _compile(kernel: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Compile a kernel, and put its launcher into Triton's cache, for which 3.6 calls the C compiler.

    The launcher that this loads is dropped. In 3.6 all launchers share one module, so a thread can get another's.
    """
    from triton.runtime import driver  # Triton is imported only where it runs

    compiled = kernel.warmup(*arguments, grid=(1,), **options)
    driver.active.launcher_cls(compiled.src, compiled.metadata)
    return compiled


def _variant(kernel: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Hashable:
    """Return what of a launch can make Triton compile the kernel again."""
    specialized: list[Any] = []
    for argument, parameter in zip(arguments, kernel.params, strict=False):
        if parameter.do_not_specialize:
            continue
        if isinstance(argument, int | str | None):
            specialized.append(argument)
        else:  # only its type counts
            specialized.append(getattr(argument, "dtype", type(argument)))
    return (kernel, *specialized, *options.items())
