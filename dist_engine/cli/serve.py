"""`dist-engine serve`: runs the HTTP server, or with --headless this host's ranks for another's."""

from argparse import Namespace

from dist_engine.cli.flags import FlagParser, add_serve_flags, given_values
from dist_engine.config.server import ApiSettings, ServerSettings
from dist_engine.config.settings import Settings


def add_flags(parser: FlagParser) -> None:
    parser.usage = "%(prog)s MODEL [flags]"
    add_serve_flags(parser)


def run(arguments: Namespace) -> int:
    values = given_values(arguments)
    settings = Settings.of(values)
    if settings.headless:
        from dist_engine.launch.machine import run_headless

        run_headless(settings)
    else:
        from dist_engine.server.run import serve

        serve(settings, ApiSettings.of(values), ServerSettings.of(values))
    return 0
