"""Writes to the terminal. Text from users or a server is never read as markup or as escapes."""

import json
import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

PIPED_WIDTH = 500  # wide enough that nothing wraps

console = Console(
    markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else PIPED_WIDTH
)


def plain(value: object, style: str = "") -> Text:
    """Control characters are spelled out, as in a Python string."""
    text = "" if value is None else str(value)
    return Text("".join(c if c.isprintable() else repr(c)[1:-1] for c in text), style)


def say(message: str, style: str = "") -> None:
    console.print(plain(message, style), soft_wrap=True)


def warn(*lines: str) -> None:
    for line in lines:
        print(plain(line).plain, file=sys.stderr)


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A header that starts with `>` aligns its column to the right. An id is never split."""
    table = Table(box=None, pad_edge=False, show_header=any(headers))
    for header in headers:
        table.add_column(
            header.removeprefix(">"),
            justify="right" if header.startswith(">") else "left",
            overflow="fold",
            no_wrap=header in ("id", "status") or header.startswith(">"),
        )
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else plain(cell) for cell in row))
    console.print(table)


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.1f} ms"
    if seconds < 600:
        return f"{seconds:.2f} s"
    return f"{seconds / 60:.0f} min"
