"""Joins a torch function to its Triton kernel."""

from collections.abc import Callable
from functools import cached_property
from importlib import import_module
from typing import Any, Generic, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


class Fused(Generic[P, R]):
    """Runs the kernel of the same module and name under `kernels.triton` if the first argument is on a GPU."""

    def __init__(self, twin: Callable[P, R]) -> None:
        self.twin = twin

    @cached_property
    def kernel(self) -> Callable[P, R]:
        package, _, module = self.twin.__module__.rpartition(".")
        return getattr(import_module(f"{package}.triton.{module}"), self.twin.__name__)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        first: Any = args[0]
        return (self.kernel if first.is_cuda else self.twin)(*args, **kwargs)
