"""`dist-engine generate`: completes prompts, or a file of requests, with no server."""

import json
from argparse import Namespace
from contextlib import ExitStack, closing
from pathlib import Path

import msgspec

from dist_engine.cli import results
from dist_engine.cli.flags import FlagParser, add_serve_flags, given_values
from dist_engine.cli.output import ResultWriter, open_output, refuse_earlier_results
from dist_engine.cli.results import EarlierResults, Json, SideFiles
from dist_engine.cli.signals import postponed
from dist_engine.config.lora import read_modules
from dist_engine.config.server import ApiSettings
from dist_engine.config.settings import Settings
from dist_engine.errors import Refusal


def add_flags(parser: FlagParser) -> None:
    parser.usage = "%(prog)s MODEL (--prompt TEXT | --input-file FILE) [flags]"
    group = parser.add_argument_group("Input and output")
    source = group.add_mutually_exclusive_group(required=True)
    source.add_argument("-p", "--prompt", action="append", metavar="TEXT", help="A text to complete. Can be repeated.")
    source.add_argument(
        "-i", "--input-file", "--input", metavar="FILE", help="JSON Lines of prompts or requests. - is standard input."
    )
    group.add_argument("-o", "--output-file", "--output", metavar="FILE", help="Default: standard output.")
    existing = group.add_mutually_exclusive_group()
    existing.add_argument(
        "--resume", action="store_true", help="Keep the results that the output file holds, and run the other lines."
    )
    existing.add_argument("--overwrite", action="store_true", help="Replace an output file that is not empty.")
    group.add_argument("--max-tokens", type=int, metavar="N", help="For requests that give none.")
    group.add_argument("--temperature", type=float, metavar="N", help="For requests that give none.")
    add_serve_flags(parser, (Settings, ApiSettings))


def run(arguments: Namespace) -> int:
    values = given_values(arguments)
    settings = Settings.of(values)
    api_settings = ApiSettings.of(values)
    given = {"max_tokens": arguments.max_tokens, "temperature": arguments.temperature}
    defaults = {name: value for name, value in given.items() if value is not None}
    lines = _prompt_lines(arguments.prompt) if arguments.prompt else _read_input(arguments.input_file)
    digests = {number: results.digest(line, defaults) for number, line in lines.items()}

    def encode(number: int, result: Json) -> bytes:
        """A line's result as it is written: for --prompt the text alone, and else JSON."""
        if arguments.prompt:
            return result["choices"][0]["text"].encode() if "choices" in result else b""
        return results.encode(result, digests[number])

    with ExitStack() as stack:
        output = stack.enter_context(open_output(arguments.output_file, arguments.input_file))
        earlier = EarlierResults()
        if arguments.resume:
            if arguments.prompt or output.file is None:
                raise Refusal("--resume needs an --input-file, and an --output-file that is a regular file.")
            model_name = api_settings.served_model_name[0] if api_settings.served_model_name else settings.model
            adapters = [module.name for module in read_modules(settings.lora_modules)]
            earlier = results.read_earlier(output.file, lines, digests, model_name, adapters)
            _log_resumption(earlier, output.file, len(lines))
        elif output.file and not arguments.overwrite:
            refuse_earlier_results(output.file)

        from dist_engine.engine.core import Engine
        from dist_engine.server.api import Api
        from dist_engine.server.batch import BatchRunner, unfinished_result

        writer = ResultWriter(output, lines, resumable=not arguments.prompt)
        to_run = {number: line for number, line in lines.items() if number not in earlier.kept}
        batch = None
        if to_run or not earlier.kept:  # a resumed run that is already complete needs no engine
            engine = stack.enter_context(closing(Engine(settings, offline=True)))
            api = Api(engine, api_settings)
            batch = BatchRunner(
                api,
                defaults,
                finish=lambda number, result: writer.add(number, encode(number, result)),
                log_causes=bool(arguments.prompt),
            )

        # The output changes only from here on, so an engine that refuses to start leaves it alone.
        stack.enter_context(postponed(batch.stop if batch else lambda: None))
        stack.callback(writer.close, lambda number: encode(number, unfinished_result(number, lines[number])))
        if arguments.resume:
            writer.start_from(earlier)
        else:
            writer.start_empty()
        if batch:
            batch.run(to_run)
    return 1 if batch and batch.failures else 0


def _prompt_lines(prompts: list[str]) -> dict[int, bytes]:
    """The --prompt texts, as the numbered lines of an input file would give them."""
    return {number: json.dumps(text).encode() for number, text in enumerate(prompts, start=1)}


def _read_input(path: str) -> dict[int, bytes]:
    """The input's lines by their numbers. A JSON document that is spread over several lines is refused."""
    lines = dict(results.read_lines(path))
    try:
        msgspec.json.decode(b"\n".join(lines.values()), type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return lines
    if len(lines) > 1:
        hint = "Put each request on a line of its own. For an array: jq -c '.[]'"
        raise Refusal(f"--input-file {path} is one JSON document, and not JSON Lines.", hint)
    return lines


def _log_resumption(earlier: EarlierResults, output: Path, total: int) -> None:
    from dist_engine.console import log

    log.info("Resuming: %d of %d lines are done", len(earlier.kept), total)
    if earlier.by_position:
        log.warning("An earlier version wrote %s, so its results are matched to the lines by position alone", output)
    if earlier.outdated:
        outdated = SideFiles.of(output).outdated
        log.warning("%d results answer no line of this input, and go to %s", len(earlier.outdated), outdated)
