"""The rows of a table, however it was saved, and which of its columns holds the labels."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice

from convforge_engine.data.members import Member
from convforge_engine.data.naming import clean_text, listed, words
from convforge_engine.data.upload import UploadError, reading

Row = list[str]

_DELIMITERS = "\t;|, "  # the comma and the space also occur inside the cells of the others
_MAX_LINE = 2**23  # characters
_MAX_SPARE_FIELDS = 100  # beyond the widest record's; each becomes a cell of every row
_JSON_ADVICE = 'Write each line like {"file": "1.jpg", "label": "cat"}.'
_LABEL_NAMES = (  # the first group that a table has a column from decides
    {"label", "labels", "labelname", "finelabel", "class", "classname", "classlabel"},
    {"category", "categoryname", "target", "y", "classes", "classid", "labelid", "categoryid"},
    {"breed", "species", "diagnosis", "digit", "emotion", "tag", "type"},
)
_SPLIT_NAMES = {"split", "set", "subset", "usage", "partition", "dataset", "datasets", "phase"}


class NoLabelsError(UploadError):
    """No labels can be taken from a table. That is no fault if they come from elsewhere."""


def column_key(name: str) -> str:
    return "".join(words(name))


def label_columns(header: Sequence[str]) -> list[int]:
    """The columns whose names say most plainly that they hold labels."""
    keys = [column_key(name) for name in header]
    groups = ([at for at, key in enumerate(keys) if key in names] for names in _LABEL_NAMES)
    return next(filter(None, groups), [])


def split_column(header: Sequence[str]) -> int | None:
    return next((at for at, name in enumerate(header) if column_key(name) in _SPLIT_NAMES), None)


def no_label_column(file: str, columns: Iterable[str]) -> UploadError:
    return NoLabelsError(
        f"It is not clear which column of {file} holds the labels: it has {listed(columns, 8)}. "
        "Name one column label, and no other label or class."
    )


def check_text(file: str, cell: str) -> str:
    if "\ufffd" in cell:
        raise UploadError(
            f"{file} is not in the UTF-8 encoding, so {cell[:80]!r} cannot be read. "
            "Save it as CSV UTF-8."
        )
    if "\n" in cell:
        raise UploadError(
            f"A cell of {file} runs over several lines: {cell[:80]!r}. Close its quotation mark, "
            "or remove the line break."
        )
    return cell


def rows(table: Member) -> Iterator[Row]:
    """Every row that is not blank. Cells keep their spaces."""
    reader = {"xlsx": _sheet, "xlsm": _sheet, "jsonl": _json_lines}.get(table.suffix, _delimited)
    with reading(table.name, "a table"):
        yield from (row for row in reader(table) if any(map(str.strip, row)))


def _lines(table: Member) -> Iterator[str]:
    with table.open() as file:
        encoding = json.detect_encoding(file.peek(4))  # by the byte-order mark; UTF-8 without one
        text = io.TextIOWrapper(file, encoding, errors="replace")
        while line := text.readline(_MAX_LINE):
            yield line


def _delimited(table: Member) -> Iterator[Row]:
    lines = filter(str.strip, _lines(table))
    first = list(islice(lines, 30))
    counts = {mark: sum(mark in line.strip(" ") for line in first) for mark in _DELIMITERS}
    delimiter = next((mark for mark in _DELIMITERS if 2 * counts[mark] > len(first)), ",")
    return csv.reader(chain(first, lines), delimiter=delimiter, skipinitialspace=True)


def _json_lines(table: Member) -> Iterator[Row]:
    """Any record may leave fields out, so a first pass gathers the header."""
    header: dict[str, None] = {}
    widest = 0
    with suppress(UploadError):  # the second pass raises it, after the rows before it
        for record in _records(table):
            header |= dict.fromkeys(record)
            widest = max(widest, len(record))
    if len(header) > widest + _MAX_SPARE_FIELDS:
        raise UploadError(f"The lines of {table.name} do not share their fields. {_JSON_ADVICE}")
    yield _cells(header)
    yield from (_cells(map(record.get, header)) for record in _records(table))


def _records(table: Member) -> Iterator[dict[str, object]]:
    for number, line in enumerate(_lines(table), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except ValueError:
            record = None
        if not isinstance(record, dict):
            raise UploadError(
                f"Line {number:,} of {table.name} is not a JSON object. {_JSON_ADVICE}"
            )
        yield record


def _sheet(table: Member) -> Iterator[Row]:
    """The workbook's longest sheet, since others hold notes."""
    from openpyxl import load_workbook

    with table.open() as file:
        sheets = load_workbook(file, read_only=True, data_only=True).worksheets
        sheet = max(sheets, key=lambda sheet: sheet.max_row or 0)
        sheet.reset_dimensions()  # some programs state them wrongly
        yield from map(_cells, sheet.iter_rows(values_only=True))


def _cells(values: Iterable[object]) -> Row:
    return ["" if value is None else clean_text(str(value)) for value in values]
