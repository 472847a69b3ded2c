"""Writes to the terminal. Text from users or a server is never read as markup or as escapes."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.table import Table
from rich.text import Text

EXIT_INTERRUPTED = 130
PIPED_WIDTH = 500  # wide enough that nothing wraps
SPELLING = "\u00a0\u200c\u200d\u202f\u3000"  # spaces and joiners that ordinary names hold

console = Console(
    markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else PIPED_WIDTH
)


def printable(value: object) -> str:
    """Control characters are spelled out, as in a Python string."""
    text = "" if value is None else str(value)
    return "".join(c if c.isprintable() or c in SPELLING else repr(c)[1:-1] for c in text)


def plain(value: object, style: str = "") -> Text:
    return Text(printable(value), style)


@contextmanager
def aside(to_stderr: bool) -> Iterator[None]:
    """Keeps standard output for a program to read."""
    console.stderr = to_stderr
    try:
        yield
    finally:
        console.stderr = False


def say(message: str, style: str = "") -> None:
    console.print(plain(message, style), soft_wrap=True)


def warn(*lines: str) -> None:
    for line in lines:
        print(printable(line), file=sys.stderr)


def detach_from(kind: str, id_: str, local: bool) -> int:
    """After Ctrl-C, says how to come back. Returns the status to exit with."""
    state = "waits in the data folder for the next server" if local else "goes on"
    arguments = f"{id_} --local" if local else id_
    warn(
        "",
        f"Detached. {kind} {id_} {state}.",
        f"  Follow it:  convforge watch {arguments}",
        f"  Cancel it:  convforge cancel {arguments}",
    )
    return EXIT_INTERRUPTED


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2))


def answer(as_json: bool, data: object, in_words: str) -> None:
    if as_json:
        print_json(data)
    else:
        say(in_words)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A header that starts with `>` aligns its column to the right. An id is never split."""
    table = Table(box=None, pad_edge=False, show_header=any(headers))
    for header in headers:
        table.add_column(
            plain(header.removeprefix(">")),
            justify="right" if header.startswith(">") else "left",
            overflow="fold",
            no_wrap=header in ("id", "status") or header.startswith(">"),
        )
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else plain(cell) for cell in row))
    console.print(table)


def counted(count: int, one: str, many: str | None = None) -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.1f} ms"
    if seconds < 600:
        return f"{seconds:.2f} s"
    return f"{seconds / 60:.0f} min"
