"""From a backend's name to its class."""

import os
import pkgutil
import sys
from importlib import metadata

import torch
from msgspec import Struct

from dist_engine.attention.backends import flash_attn_backend, flashinfer_backend
from dist_engine.attention.contract import AttentionBackend

ENTRY_POINTS = "dist_engine.attention_backends"
_PACKAGE = "dist_engine.attention.backends"
_BUILT_IN = ("TRITON", "FLASH_ATTN", "FLASHINFER", "TORCH")
_PATHS = {
    "TRITON": f"{_PACKAGE}.triton_backend:TritonBackend",
    "FLASHINFER": f"{_PACKAGE}.flashinfer_backend:FlashInferBackend",
    "TORCH": f"{_PACKAGE}.torch_backend:ReferenceBackend",
}


def _plugins() -> dict[str, str]:
    """The installed plugins' names, each with its module:Class."""
    return {point.name.upper(): point.value for point in metadata.entry_points(group=ENTRY_POINTS)}


def known_names() -> list[str]:
    return list(dict.fromkeys([*_BUILT_IN, *_plugins()]))


def canonical(name: str) -> str:
    """A name in upper case, except for module:Class, which keeps its own. PREFILL+DECODE names two backends."""
    return "+".join(part if ":" in part else part.strip().upper() for part in name.split("+", 1))


def auto_order(device: str) -> list[str]:
    """The backends that `auto` tries, fastest first.

    flash-attn has no split-KV for decode, and is expected to win on prefills except on Hopper.
    """
    if device != "cuda":
        return ["TORCH"]
    is_hopper = torch.cuda.get_device_capability()[0] == 9
    fastest = ["TRITON", "FLASH_ATTN+TRITON"] if is_hopper else ["FLASH_ATTN+TRITON", "TRITON"]
    return [*fastest, "FLASH_ATTN", "FLASHINFER", "TORCH"]


def builds_for_minutes(name: str, device: str) -> bool:
    """Whether trying a backend could start a long build, which only a user who names it should wait for."""
    return name == "FLASHINFER" and device == "cuda" and flashinfer_backend.builds_its_kernels()


class Candidates(Struct, frozen=True):
    """The backends that may be tried without being named. They depend on a node's GPU and on its packages."""

    auto_order: list[str]
    known: list[str]  # which a hint may offer
    slow_to_build: list[str]

    @classmethod
    def here(cls, device: str) -> "Candidates":
        known = known_names()
        slow = [name for name in known if builds_for_minutes(name, device)]
        return cls(auto_order(device), known, slow)

    @classmethod
    def agreed(cls, ranks: list["Candidates"]) -> "Candidates":
        """The first rank's order, the names that all ranks know, and those that any would have to build."""
        known = [name for name in ranks[0].known if all(name in rank.known for rank in ranks)]
        slow = [name for name in known if any(name in rank.slow_to_build for rank in ranks)]
        return cls(ranks[0].auto_order, known, slow)


def not_tried(name: str) -> str:
    return f"{name} was not tried, since its first build takes minutes. Name it to use it."


def find_class(name: str) -> type[AttentionBackend]:
    """Import the backend with this canonical name."""
    if name == "FLASH_ATTN":
        return flash_attn_backend.for_this_gpu()
    path = name if ":" in name else _PATHS.get(name) or _plugins().get(name)
    if path is None:
        raise LookupError(f"no backend has this name. Known: {', '.join(known_names())}, or module:Class")
    if ":" in name and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # a console script does not look there by itself
    found = pkgutil.resolve_name(path)
    if not (isinstance(found, type) and issubclass(found, AttentionBackend)):
        raise TypeError(f"{path} is not a subclass of dist_engine.attention.AttentionBackend")
    return found
