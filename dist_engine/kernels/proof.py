"""Start-up runs what depends on the hardware against a reference, on the real device. Each comparison is a `Proof`."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from dist_engine.errors import Refusal, quote


def relative_error(seen: Tensor, wanted: Tensor) -> float:
    """Over the whole tensor. It is NaN, which no tolerance allows, if either holds a NaN."""
    return float((seen.float() - wanted.float()).norm() / wanted.float().norm())


def count_differences(seen: Tensor, wanted: Tensor) -> float:
    """For results that must be equal, with a tolerance of 0."""
    return float((seen.cpu() != wanted.cpu()).sum())


@dataclass(frozen=True, kw_only=True)
class Proof:
    name: str  # the subject of the sentence that reports a failure
    run: Callable[[], Tensor]
    reference: Callable[[], Tensor]
    tolerance: float
    # Is told what failed, and arranges for something else to serve. With none, a failure refuses to start.
    fallback: Callable[[str], None] | None = None
    measure: Callable[[Tensor, Tensor], float] = relative_error
    if_wrong: str = "is off by {error:.0%}"  # the rest of that sentence
    remedy: str = ""  # the refusal's hint

    def check(self) -> bool:
        """Return whether it holds. With a fallback, an error such as a compiler's counts as a failure too."""
        try:
            error = self.measure(self.run(), self.reference())
        except Exception as exception:
            if self.fallback is None:
                raise
            self.fallback(f"{self.name} failed with {quote(exception)}")
            return False
        if error <= self.tolerance:
            return True
        problem = f"{self.name} {self.if_wrong.format(error=error)}"
        if self.fallback is None:
            raise Refusal(f"{problem}.", self.remedy)
        self.fallback(problem)
        return False
