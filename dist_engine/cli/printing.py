"""Tables and JSON on standard output."""

import sys
from collections.abc import Sequence
from typing import Any

import msgspec


def print_json(content: Any) -> None:
    print(msgspec.json.format(msgspec.json.encode(content)).decode(), flush=True)


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], numbers: bool = False) -> None:
    """With `numbers`, all columns but the first are aligned to the right."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, title in enumerate(header):
        table.add_column(title, justify="right" if numbers and index > 0 else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    width = None if sys.stdout.isatty() else 240  # so that no row is folded in a file or a pipe
    Console(markup=False, highlight=False, emoji=False, width=width).print(table)
