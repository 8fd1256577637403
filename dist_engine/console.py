"""The log and the progress bars. Both go to standard error."""

import logging
import threading

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

console = Console(stderr=True)
log = logging.getLogger("dist_engine")
# Engines can be started from several threads, and a terminal has room for one bar.
_log_setup, _terminal = threading.Lock(), threading.Lock()


class _ConsoleHandler(logging.Handler):
    """Writes through the console, so that a line does not tear a bar."""

    def emit(self, record: logging.LogRecord) -> None:
        console.out(self.format(record), highlight=False)


def start_log(name: str = "dist_engine") -> None:
    """Log at INFO, unless the program has set up logging itself."""
    logger = logging.getLogger(name)
    with _log_setup:
        if not logger.hasHandlers():
            handler = _ConsoleHandler()
            handler.setFormatter(logging.Formatter("%(levelname)s %(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
            logger.addHandler(handler)
            logger.setLevel(logging.INFO)


class ProgressBar:
    """A bar on a terminal. Elsewhere, a log line for each phase and each tenth of it."""

    def __init__(self, enabled: bool = True) -> None:
        self._enabled = enabled
        self._bar: Progress | None = None
        self._phase, self._tenths = "", -1

    def __enter__(self) -> "ProgressBar":
        if self._enabled and (console.is_terminal or console.is_jupyter) and _terminal.acquire(blocking=False):
            description = TextColumn("{task.description}", markup=False)
            columns = (description, BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
            self._bar = Progress(*columns, console=console, redirect_stdout=False)
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.stop()
            _terminal.release()

    def show(self, phase: str, done: float, detail: str = "") -> None:
        text = phase[:1].upper() + phase[1:]
        if self._bar is not None:
            if phase != self._phase:
                for earlier in self._bar.task_ids:
                    self._bar.update(earlier, completed=1)
                self._bar.add_task(text, total=1)
            self._bar.update(self._bar.task_ids[-1], completed=done, description=f"{text}{detail}")
        elif self._enabled and (phase, int(done * 10)) != (self._phase, self._tenths):
            log.info("%s%s%s", text, f": {done:.0%}" if done else "", detail)
        self._phase, self._tenths = phase, int(done * 10)
