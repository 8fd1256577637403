"""Tables and JSON on standard output."""

import sys
from collections.abc import Sequence
from typing import Any

import msgspec


def print_json(content: Any) -> None:
    print(msgspec.json.format(msgspec.json.encode(content)).decode(), flush=True)


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], numbers: bool = False) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, title in enumerate(header):
        table.add_column(title, justify="right" if numbers and index else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 240).print(table)
