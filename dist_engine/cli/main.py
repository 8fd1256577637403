"""The `dist-engine` command. Each subcommand imports the engine only when it runs, so that --help is quick."""

import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from types import FrameType
from typing import NoReturn

from dist_engine import __version__
from dist_engine.cli.flags import Parser
from dist_engine.errors import EngineError, Refusal

COMMANDS = {
    "serve": "Serve a model over an OpenAI-compatible API.",
    "generate": "Complete prompts, or a JSON Lines file of requests, with no server.",
    "check": "Prove the attention backends for a model and a layout. Reads no weights.",
    "plan": "List the layouts that fit some GPUs. Needs no GPU and no weights.",
    "bench": "Measure any OpenAI-compatible server.",
}


class Terminated(KeyboardInterrupt):
    """SIGTERM, raised so that it unwinds as Ctrl-C does."""


def _terminate(number: int, frame: FrameType | None) -> None:
    signal.signal(number, signal.SIG_IGN)  # a second one must not cut the clean-up short
    raise Terminated


def parser_for(command: str) -> Parser:
    parser = Parser(prog=f"dist-engine {command}", description=COMMANDS[command])
    import_module(f"dist_engine.cli.{command}").add_flags(parser)
    return parser


def run(words: Sequence[str]) -> int:
    if not words or words[0] not in COMMANDS:
        top = Parser(prog="dist-engine", description="Serve language models across TP, DP and DCP workers.")
        top.add_argument("-v", "--version", action="version", version=__version__)
        commands = top.add_subparsers(title="commands", required=True, metavar="COMMAND", parser_class=Parser)
        for name, summary in COMMANDS.items():
            commands.add_parser(name, help=summary)
        top.read(words[:1])
    return import_module(f"dist_engine.cli.{words[0]}").run(parser_for(words[0]).read(words[1:]))


def main(words: Sequence[str] | None = None) -> NoReturn:
    words = sys.argv[1:] if words is None else words
    signal.signal(signal.SIGTERM, _terminate)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
    try:
        status = run(words)
    except EngineError as error:
        print(error, file=sys.stderr)
        status = 2 if isinstance(error, Refusal) else 1
    except KeyboardInterrupt as stop:
        # For a server, being told to stop is the normal end.
        status = 0 if words[0] == "serve" else 128 + (signal.SIGTERM if isinstance(stop, Terminated) else signal.SIGINT)
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        status = 128 + signal.SIGPIPE
    sys.exit(status)
