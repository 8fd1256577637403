"""Python's garbage collector, for a process that is all the engine's."""

import gc


def tune_gc() -> None:
    """Make collections rare and short. Call it once start-up is over."""
    gc.freeze()  # a full collection over all that was imported would stall a step
    # By default, each step of over 700 requests starts a collection, and some of those walk the whole queue.
    gc.set_threshold(50_000)
