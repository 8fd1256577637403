"""Joins a torch function to its kernels."""

from collections.abc import Callable
from functools import cached_property
from importlib import import_module, util
from typing import Any, Generic, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


class Fused(Generic[P, R]):
    """Runs the function of the same module and name under `kernels.triton` or `kernels.cpu`, or else the reference."""

    def __init__(self, reference: Callable[P, R]) -> None:
        self.reference = reference

    def _under(self, kind: str) -> Callable[P, R] | None:
        package, _, module = self.reference.__module__.rpartition(".")
        path = f"{package}.{kind}.{module}"
        return getattr(import_module(path), self.reference.__name__) if util.find_spec(path) else None

    @cached_property
    def kernel(self) -> Callable[P, R]:
        return self._under("triton") or self.reference

    @cached_property
    def on_cpu(self) -> Callable[P, R]:
        return self._under("cpu") or self.reference

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        first: Any = args[0]
        return (self.kernel if first.is_cuda else self.on_cpu)(*args, **kwargs)
