"""What docs/python.md and docs/flags.md promise. A name can be added to surface.txt, but never taken out."""

import inspect
import re
from importlib import import_module
from pathlib import Path

from dist_engine.cli.main import COMMANDS, parser_for
from dist_engine.server import bodies
from tests.support.flag_reference import flag_reference
from tests.support.processes import ROOT


def surface():
    for module in map(import_module, ["dist_engine", "dist_engine.attention", "dist_engine.sampling_params"]):
        for name in module.__all__:
            kind = getattr(module, name)
            yield f"{module.__name__}.{name}", list(inspect.signature(kind).parameters)
            for method, function in inspect.getmembers(kind, inspect.isfunction):
                if not method.startswith("_"):
                    yield f"{name}.{method}", list(inspect.signature(function).parameters)
    for command in COMMANDS:
        yield command, sorted(parser_for(command)._option_string_actions)
    for body in (bodies.Completion, bodies.Chat, bodies.Tokenize, bodies.Detokenize):
        yield f"body.{body.__name__}", sorted(body.__struct_fields__)
    yield "routes", sorted(re.findall(r'"(/[\w/]+)"', (ROOT / "dist_engine/server/app.py").read_text()))


def test_the_public_surface_is_frozen():
    lines = Path(__file__).with_name("surface.txt").read_text().splitlines()
    assert dict(surface()) == {name: words for name, *words in map(str.split, lines)}


def test_the_flag_reference_is_current():
    assert (ROOT / "docs/flags.md").read_text() == flag_reference()


def test_links_in_the_docs_lead_to_files():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [page.parent / link for page in pages for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links and [link for link in links if not link.exists()] == []
