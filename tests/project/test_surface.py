"""What docs/python.md and docs/flags.md promise. A name can be added to surface.txt, but never taken out."""

import re
from pathlib import Path

from tests.support.flag_reference import flag_reference
from tests.support.processes import ROOT
from tests.support.surface import surface


def test_the_public_surface_is_frozen():
    lines = Path(__file__).with_name("surface.txt").read_text().splitlines()
    assert dict(surface()) == {name: words for name, *words in map(str.split, lines)}


def test_the_flag_reference_is_current():
    assert (ROOT / "docs/flags.md").read_text() == flag_reference()


def test_links_in_the_docs_lead_to_files():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [page.parent / link for page in pages for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links and [link for link in links if not link.exists()] == []
