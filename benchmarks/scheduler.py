"""The scheduler's time for a decode step, with 10,000 requests waiting.

python benchmarks/scheduler.py
"""

import random
import sys
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from dist_engine.cache.layout import CacheLayout
from dist_engine.parallel.layout import TokenLayout
from dist_engine.protocol import NewRequest, Prompt, Sampling
from dist_engine.replica.collector import tune_gc
from dist_engine.scheduler.scheduler import Scheduler
from dist_engine.step import StepResult

WAITING, STEPS = 10_000, 320


def decode_step(running: int) -> Callable[[], None]:
    scheduler, sampling = Scheduler(CacheLayout(TokenLayout(16)), 200_000, running, 8192), Sampling(max_tokens=10_000)
    for index in range(running + WAITING):
        scheduler.add(NewRequest(index, Prompt.of(random.choices(range(50000), k=random.randint(100, 200))), sampling))

    def step() -> None:
        scheduler.finish(StepResult([[0]] * len(scheduler.schedule().sampled)))

    for _ in range(50):  # the prefills
        step()
    return step


def step_bytecodes(running: int) -> float:
    """The work alone, whether or not the requests fit in the processor's cache."""
    step, count = decode_step(running), 0

    def trace(frame: FrameType, event: str, _: object) -> Any:
        nonlocal count
        frame.f_trace_opcodes = True
        count += event == "opcode"
        return trace

    sys.settrace(trace)
    for _ in range(STEPS):
        step()
    sys.settrace(None)
    return count / STEPS


def step_microseconds(running: int) -> float:
    step = decode_step(running)
    started = time.perf_counter()
    for _ in range(STEPS):
        step()
    return (time.perf_counter() - started) / STEPS * 1e6


if __name__ == "__main__":
    tune_gc()  # as a rank does
    for running in (100, 1000):
        best = min(step_microseconds(running) for _ in range(7))
        print(f"{running} running: {best:.0f} us a step, {best / running:.2f} for each request")
        print(f"{running} running: {step_bytecodes(running):.0f} bytecodes a step")
