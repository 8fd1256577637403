"""dist-engine generate"""

import json
import sys
from argparse import Namespace
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from pathlib import Path
from typing import BinaryIO

import msgspec

from dist_engine.cli import results
from dist_engine.cli.flags import Parser, add_serve_flags, given_values
from dist_engine.cli.results import Earlier, Json, ResultWriter
from dist_engine.cli.signals import postponed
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
    group.add_argument(
        "--resume", action="store_true", help="Keep the results that the output file holds, and run the other lines."
    )
    group.add_argument("--max-tokens", type=int, metavar="N", help="For requests that give none.")
    group.add_argument("--temperature", type=float, metavar="N", help="For requests that give none.")
    add_serve_flags(parser, (Settings, ApiSettings))


def run(arguments: Namespace) -> int:
    values = given_values(arguments)
    settings, api_settings = Settings.of(values), ApiSettings.of(values)
    defaults = {
        name: value for name in ("max_tokens", "temperature") if (value := getattr(arguments, name)) is not None
    }
    prompts = [json.dumps(text).encode() for text in arguments.prompt or ()]
    lines = dict(enumerate(prompts, start=1)) if prompts else _read_input(arguments.input_file)
    digests = {number: results.digest(line, defaults) for number, line in lines.items()}
    target = _target(arguments)
    earlier = Earlier({}, [])
    if arguments.resume:
        if prompts or target is None or (target.exists() and not target.is_file()):
            raise Refusal("--resume needs an --input-file, and an --output-file that is a regular file.")
        earlier = results.read_earlier(target, lines, digests, (*api_settings.served_model_name, settings.model)[0])
        _log_resumption(earlier, target, len(lines))
    left = {number: line for number, line in lines.items() if number not in earlier.kept}

    def encode(number: int, result: Json) -> bytes:
        if prompts:
            return result["choices"][0]["text"].encode() if "choices" in result else b""
        return results.encode(result, digests[number])

    from dist_engine.engine.core import Engine
    from dist_engine.server.api import Api
    from dist_engine.server.batch import Batch, unfinished_result

    with ExitStack() as stack:
        output = stack.enter_context(_open_output(target))
        writer = ResultWriter(output.fileno(), f"--output-file {target}" if target else "Standard output", lines)
        batch = None
        if left or not earlier.kept:
            api = Api(stack.enter_context(closing(Engine(settings, offline=True))), api_settings)
            batch = Batch(api, defaults, lambda number, result: writer.add(number, encode(number, result)))
        stack.enter_context(postponed(batch.stop if batch else lambda: None))
        stack.callback(writer.close, lambda number: encode(number, unfinished_result(number, lines[number])))
        if target and target.is_file():
            writer.start_file(target, earlier)  # only now, so that a refusal leaves an earlier result alone
        if batch:
            batch.run(left)
    return 1 if batch and batch.failures else 0


def _read_input(path: str) -> dict[int, bytes]:
    lines = dict(results.read_lines(path))
    try:
        msgspec.json.decode(b"\n".join(lines.values()), type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return lines
    if len(lines) > 1:
        hint = "Put each request on a line of its own. For an array: jq -c '.[]'"
        raise Refusal(f"--input-file {path} is one JSON document, and not JSON Lines.", hint)
    return lines


def _target(arguments: Namespace) -> Path | None:
    if arguments.output_file in (None, "-"):
        return None
    target, source = Path(arguments.output_file).expanduser(), arguments.input_file
    if source and Path(source).expanduser().resolve() in (target.resolve(), results.journal_of(target)):
        raise Refusal(f"--output-file {arguments.output_file} is the input file, or would replace it.")
    return target


def _open_output(target: Path | None) -> AbstractContextManager[BinaryIO]:
    try:
        return target.open("ab") if target else nullcontext(sys.stdout.buffer)
    except OSError as error:
        raise Refusal(f"--output-file {target} cannot be written. {quote(error)}") from None


def _log_resumption(earlier: Earlier, target: Path, total: int) -> None:
    from dist_engine.engine.console import log

    log.info("Resuming: %d of %d lines are done", len(earlier.kept), total)
    if earlier.by_position:
        log.warning("An earlier version wrote %s, so its results are matched to the lines by position alone", target)
    if earlier.outdated:
        log.warning("%d results answer no line of this input, and go to %s.outdated", len(earlier.outdated), target)
