"""dist-engine generate"""

import json
import sys
from argparse import Namespace
from contextlib import AbstractContextManager, closing, nullcontext
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from dist_engine.cli.flags import Parser, add_serve_flags, build, given_values
from dist_engine.config.server import ApiSettings
from dist_engine.config.settings import Settings
from dist_engine.errors import Refusal, quote


def add_flags(parser: Parser) -> None:
    parser.usage = "%(prog)s MODEL (--prompt TEXT | --input-file FILE) [flags]"
    group = parser.add_argument_group("Input and output")
    source = group.add_mutually_exclusive_group(required=True)
    source.add_argument("-p", "--prompt", action="append", metavar="TEXT", help="A text to complete. Can be repeated.")
    source.add_argument(
        "-i", "--input-file", "--input", metavar="FILE", help="JSON Lines of prompts or requests. - is standard input."
    )
    group.add_argument("-o", "--output-file", "--output", metavar="FILE", help="Default: standard output.")
    group.add_argument("--max-tokens", type=int, metavar="N", help="For requests that give none.")
    group.add_argument("--temperature", type=float, metavar="N", help="For requests that give none.")
    add_serve_flags(parser, (Settings, ApiSettings))


def run(arguments: Namespace) -> int:
    values = given_values(arguments)
    settings, api_settings = build(Settings, values), build(ApiSettings, values)
    defaults = {
        name: value for name in ("max_tokens", "temperature") if (value := getattr(arguments, name)) is not None
    }
    prompts = [json.dumps(text).encode() for text in arguments.prompt or ()]
    lines = list(enumerate(prompts, start=1)) or _read_lines(arguments.input_file)
    from dist_engine.engine.core import Engine
    from dist_engine.server.api import Api
    from dist_engine.server.batch import run_batch

    with _open_output(arguments.output_file, arguments.input_file) as output, closing(Engine(settings)) as engine:
        if arguments.output_file not in (None, "-") and Path(output.name).is_file():
            output.truncate(0)  # only now, so that a refusal leaves an earlier result alone

        def write(result: dict[str, Any]) -> None:
            text = result["choices"][0]["text"] if "choices" in result and prompts else ""
            output.write((text.encode() if prompts else msgspec.json.encode(result)) + b"\n")
            output.flush()

        return 1 if run_batch(Api(engine, api_settings), lines, defaults, write) else 0


def _read_lines(path: str) -> list[tuple[int, bytes]]:
    """The lines that are not blank, with their numbers, as UTF-8."""
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).expanduser().read_bytes()
        if data.startswith((b"\xff\xfe", b"\xfe\xff")):  # as PowerShell saves it
            data = data.decode("utf-16").encode()
    except (OSError, UnicodeError) as error:
        raise Refusal(f"--input-file {path} cannot be read. {quote(error)}") from None
    lines = data.removeprefix(b"\xef\xbb\xbf").splitlines()
    return [(number, line) for number, line in enumerate(lines, start=1) if line.strip()]


def _open_output(path: str | None, source: str | None) -> AbstractContextManager[BinaryIO]:
    if path is None or path == "-":
        return nullcontext(sys.stdout.buffer)
    target = Path(path).expanduser()
    if source and target.resolve() == Path(source).expanduser().resolve():
        raise Refusal(f"--output-file {path} is the input file.")
    try:
        return target.open("ab")
    except OSError as error:
        raise Refusal(f"--output-file {path} cannot be written. {quote(error)}") from None
