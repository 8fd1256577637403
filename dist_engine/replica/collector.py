"""Python's garbage collector, for a process that is all the engine's."""

import gc
import threading
from importlib import import_module
from types import ModuleType


def owns_process() -> bool:
    """Whether the calling rank is a process. One that is a thread shares the collector with the user's program."""
    return threading.current_thread() is threading.main_thread()


def import_without_gc(name: str) -> ModuleType:
    """Import a large module. Collections would take a fifth of the time that torch needs, and free little."""
    gc.disable()
    try:
        return import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def tune_gc() -> None:
    """Make collections rare and short. Call it once start-up is over."""
    gc.freeze()  # a full collection over all that was imported would stall a step
    # By default, each step of over 700 requests starts a collection, and some of those walk the whole queue.
    gc.set_threshold(50_000)
