"""What the checker found, as data that ranks exchange and `check --json` prints."""

from typing import Any

from msgspec import Struct


class Need(Struct, frozen=True):
    """Something that a configuration asks of a backend."""

    what: str
    why: str = ""  # the flag, spelled in full, or the part of the model that asks for it

    def __str__(self) -> str:
        return f"{self.what}, needed by {self.why}" if self.why else self.what


class Failure(Struct, frozen=True):
    """A need that a backend does not meet."""

    need: Need
    seen: str  # what happened, and what the backend's author, or whoever installed it, can do
    remedy: dict[str, Any] | None = None  # settings under which the need would not arise


class Verdict(Struct):
    """All that one rank found about one backend."""

    backend: str
    versions: dict[str, str] = {}
    failures: list[Failure] = []
    proven: list[str] = []  # the `what` of each need that was put to the test and met
    errors: dict[str, float] = {}  # the largest measured errors, by the `what` of their need
    notes: list[str] = []  # the slower paths that this rank will take

    def fail(self, need: Need, seen: str, remedy: dict[str, Any] | None = None) -> None:
        """Record a failure. Only a need's first is kept, since later ones mostly follow from it."""
        if not self.fails(need):
            self.failures.append(Failure(need, seen, remedy))
        self.proven = [what for what in self.proven if what != need.what]

    def meet(self, need: Need) -> None:
        """Record a test that was passed, unless another has failed for the same need."""
        if not self.fails(need) and need.what not in self.proven:
            self.proven.append(need.what)

    def fails(self, need: Need) -> bool:
        return any(failure.need == need for failure in self.failures)

    def measure(self, need: Need, error: float) -> None:
        self.errors[need.what] = max(self.errors.get(need.what, 0.0), error)
