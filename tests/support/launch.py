"""Reads a launch line as `serve` does, and starts nothing."""

import shlex

from dist_engine.cli.flags import given_values
from dist_engine.cli.main import parser_for
from dist_engine.config.settings import Settings


def read(line, kind=Settings):
    return kind.of(given_values(parser_for("serve").read(shlex.split(line))))
