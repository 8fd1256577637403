"""The log as one JSON object on each line, for `--logging-config.formatter json`."""

import json
import logging
import os
import sys
from datetime import UTC, datetime
from types import TracebackType

_VARIABLE = "DIST_ENGINE_JSON_LOG"  # tells the processes that this one starts


class _JsonFormatter(logging.Formatter):
    """The keys are `logging`'s own names, as in vLLM. The line is ASCII, so no message can break it."""

    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "asctime": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "levelname": record.levelname,
            "name": record.name,
            "process": record.process,
            "message": record.getMessage(),
        }
        if record.exc_info:
            fields["exc_info"] = self.formatException(record.exc_info)
        return json.dumps(fields)


def is_json_log() -> bool:
    return _VARIABLE in os.environ


def use_json_log() -> None:
    """Log as JSON, in this process and in those that it starts."""
    os.environ[_VARIABLE] = "1"
    inherit_json_log()


def inherit_json_log() -> None:
    """Log as JSON if the parent process does. That covers libraries' loggers, warnings and crashes."""
    if is_json_log():
        handler = logging.StreamHandler()
        handler.setFormatter(_JsonFormatter())
        logging.basicConfig(handlers=[handler], force=True)
        logging.captureWarnings(True)
        sys.excepthook = _log_crash


def _log_crash(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    logging.getLogger("dist_engine").critical("The process has crashed", exc_info=error)
