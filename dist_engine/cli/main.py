"""The `dist-engine` command. Each subcommand imports the engine only when it runs, so that --help is quick."""

import errno
import logging
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from dist_engine import __version__
from dist_engine.cli.flags import FlagParser
from dist_engine.cli.signals import StopSignals
from dist_engine.errors import EngineError, Refusal, quote
from dist_engine.json_log import is_json_log

COMMANDS = {
    "serve": "Serve a model over an OpenAI-compatible API.",
    "generate": "Complete prompts, or a JSON Lines file of requests, with no server.",
    "check": "Prove the attention backends for a model and a layout, or the whole layout. Reads no weights.",
    "plan": "List the layouts that fit some GPUs. Needs no GPU and no weights.",
    "bench": "Measure any OpenAI-compatible server.",
}


def parser_for(command: str) -> FlagParser:
    parser = FlagParser(prog=f"dist-engine {command}", description=COMMANDS[command])
    import_module(f"dist_engine.cli.{command}").add_flags(parser)
    return parser


def _top_level_parser() -> FlagParser:
    parser = FlagParser(prog="dist-engine", description="Serve language models across TP, DP and DCP workers.")
    parser.add_argument("-v", "--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND", parser_class=FlagParser)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser


def run(words: Sequence[str]) -> int:
    """Run a command line, without the program's name. Returns its exit status."""
    if not words or words[0] not in COMMANDS:
        _top_level_parser().read(words[:1])  # prints the help or the version and exits, or refuses
    command = words[0]
    arguments = parser_for(command).read(words[1:])
    return import_module(f"dist_engine.cli.{command}").run(arguments)


def main(words: Sequence[str] | None = None) -> NoReturn:
    """Run a command line and exit. A signal or an expected error ends it with no traceback."""
    words = sys.argv[1:] if words is None else words
    signals = StopSignals()
    try:
        try:
            status = run(words)
            sys.stdout.flush()
        finally:
            signals.ignore()
    except BaseException as error:
        # Whatever follows a signal is its effect: an interrupted import, for one, can raise anything.
        if signals.first or isinstance(error, KeyboardInterrupt):
            # For a server, being told to stop is the normal end.
            status = 0 if "serve" in words[:1] else 128 + (signals.first or signal.SIGINT)
        elif isinstance(error, EngineError):
            _report(str(error))
            status = 2 if isinstance(error, Refusal) else 1
        elif isinstance(error, BrokenPipeError):  # as after `| head`
            _discard_output()
            status = 128 + signal.SIGPIPE
        elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            _discard_output()
            _report(f"A disk is full. {quote(error)}")
            status = 1
        else:
            raise
    sys.exit(status)


def _report(cause: str) -> None:
    if is_json_log():
        logging.getLogger("dist_engine").error("%s", cause)
    else:
        print(cause, file=sys.stderr)


def _discard_output() -> None:
    """Send standard output to /dev/null, since Python would try to flush it again at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
