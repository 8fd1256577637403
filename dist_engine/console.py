"""The log and the progress bars. Both go to standard error."""

import logging
import threading

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from dist_engine.json_log import inherit_json_log, is_json_log

console = Console(stderr=True)
log = logging.getLogger("dist_engine")
# Engines can be started from several threads.
_log_setup = threading.Lock()
_terminal = threading.Lock()  # held by the one bar that a terminal has room for


class _ConsoleHandler(logging.Handler):
    """Writes through the console, so that a line does not tear a bar."""

    def emit(self, record: logging.LogRecord) -> None:
        console.out(self.format(record), highlight=False)


def start_log(name: str = "dist_engine") -> None:
    """Log at INFO, unless the program has set up logging itself."""
    logger = logging.getLogger(name)
    with _log_setup:
        if is_json_log():
            inherit_json_log()
            logger.setLevel(logging.INFO)
        elif not logger.hasHandlers():
            handler = _ConsoleHandler()
            handler.setFormatter(logging.Formatter("%(levelname)s %(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
            logger.addHandler(handler)
            logger.setLevel(logging.INFO)


class ProgressBar:
    """A bar on a terminal. Elsewhere, a log line for each phase and each tenth of it."""

    def __init__(self, enabled: bool = True) -> None:
        self._enabled = enabled
        self._bar: Progress | None = None
        self._phase = ""
        self._tenths = -1

    def __enter__(self) -> "ProgressBar":
        if not self._enabled or is_json_log() or not (console.is_terminal or console.is_jupyter):
            return self
        has_terminal = _terminal.acquire(blocking=False)
        if has_terminal:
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
        """Report that the share `done`, from 0 to 1, of a phase is complete. A new phase completes the earlier ones."""
        title = phase[:1].upper() + phase[1:]
        is_new_phase = phase != self._phase
        tenths = int(done * 10)
        if self._bar is not None:
            if is_new_phase:
                for earlier in self._bar.task_ids:
                    self._bar.update(earlier, completed=1)
                self._bar.add_task(title, total=1)
            self._bar.update(self._bar.task_ids[-1], completed=done, description=f"{title}{detail}")
        elif self._enabled and (is_new_phase or tenths != self._tenths):
            percent = f": {done:.0%}" if done else ""
            log.info("%s%s%s", title, percent, detail)
        self._phase = phase
        self._tenths = tenths
