"""Lists the public surface. After adding to it: python -m tests.support.surface > tests/project/surface.txt"""

import inspect
import re
from enum import EnumType
from importlib import import_module
from typing import is_typeddict

from dist_engine.cli.main import COMMANDS, parser_for
from dist_engine.server import bodies
from dist_engine.server.messages import Messages
from dist_engine.server.responses import Responses
from tests.support.processes import ROOT

MODULES = [
    "dist_engine",
    "dist_engine.attention",
    "dist_engine.inputs",
    "dist_engine.sampling_params",
    "dist_engine.lora.request",
]


def parts_of(kind):
    if isinstance(kind, EnumType):
        return list(kind.__members__)
    return list(kind.__annotations__ if is_typeddict(kind) else inspect.signature(kind).parameters)


def surface():
    """Each public name, with its arguments, members, flags or fields."""
    for module in map(import_module, MODULES):
        for name in module.__all__:
            kind = getattr(module, name)
            yield f"{module.__name__}.{name}", parts_of(kind)
            for method, function in inspect.getmembers(kind, inspect.isfunction):
                if not method.startswith("_"):
                    yield f"{name}.{method}", parts_of(function)
    for command in COMMANDS:
        yield command, sorted(parser_for(command)._option_string_actions)
    for body in (bodies.Completion, bodies.Chat, bodies.Tokenize, bodies.Detokenize, Responses, Messages):
        yield f"body.{body.__name__}", sorted(body.__struct_fields__)
    yield "routes", sorted(re.findall(r'"(/[\w/]+)"', (ROOT / "dist_engine/server/app.py").read_text()))


if __name__ == "__main__":
    for name, words in dict(surface()).items():
        print(name, *words)
