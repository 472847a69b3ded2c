"""A table with an image in each row: a label, and a column for each pixel."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from operator import itemgetter

import numpy as np
from numpy.typing import NDArray

from convforge_engine.data.members import Member, Spool
from convforge_engine.data.naming import natural_order, split_mentioned
from convforge_engine.data.readers import tables
from convforge_engine.data.readers.examples import ImageArray, label_text
from convforge_engine.data.readers.layout import as_images, square_side
from convforge_engine.data.readers.tables import Row
from convforge_engine.data.upload import Upload, UploadError

MIN_PIXELS = 9
SAMPLE_ROWS = 20

_NUMBER = re.compile(r"\s*[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?\s*", re.IGNORECASE)
_LEVELS = {f"{level}{end}": level for level in range(256) for end in ("", ".0")}
_ID_NAMES = {"", "id", "index", "unnamed0", "imageid", "row", "file", "filename", "name", "path"}


@dataclass(frozen=True)
class _Columns:
    pixels: list[int]
    label: int | None
    split: int | None = None
    size: tuple[int, int] | None = None  # where the header states it


def is_pixel_table(table: Member) -> bool:
    with suppress(UploadError):
        return any(map(_is_pixels, islice(tables.rows(table), SAMPLE_ROWS)))
    return False


def _is_pixels(row: Row) -> bool:
    numbers = sum(1 for cell in row if _NUMBER.fullmatch(cell))
    return numbers >= max(MIN_PIXELS, 0.7 * _width(row))


def _width(row: Row) -> int:
    """Without the empty cells that a spreadsheet leaves at the end."""
    return next((at for at in range(len(row), 0, -1) if row[at - 1].strip()), 0)


def read_pixel_table(table: Member, spool: Spool, upload: Upload) -> list[ImageArray]:
    header, width, body = _header_and_body(table)
    columns = _named_columns(table, header) if header else _unnamed_columns(table, width)
    if columns.label is None:
        upload.notes.append(f"{table.name} has no label column, and was left out.")
        return []
    labels: list[str | None] = []
    splits = []
    pick, label_at = itemgetter(*columns.pixels), columns.label

    def pixel_rows() -> Iterator[bytes]:
        for row in body:
            if row == header or _width(row) == 1:  # joined files repeat it; notes below a table
                continue
            row += [""] * (width - len(row))
            label = label_text(tables.check_text(table.name, row[label_at]))
            labels.append(label)
            splits.append(None if columns.split is None else split_mentioned(row[columns.split]))
            upload.check_count(len(labels))
            upload.progress("unpacking", len(labels))
            values = _numbers(pick(row))
            if _width(row) > width:
                values[:] = np.nan
            yield values.tobytes()

    stored = spool.add(table.name, pixel_rows())
    if not labels:
        raise UploadError(f"{table.name} has a header but no rows of pixels.")
    shape = len(labels), *(columns.size or [len(columns.pixels)])
    values = as_images(
        table.name,
        lambda: np.asarray(np.memmap(stored.path, np.float32, "r", stored.offset, shape)),
    )
    default = split_mentioned(table.name) or "train"
    return [ImageArray(table.name, values, labels, [split or default for split in splits])]


def _numbers(cells: tuple[str, ...]) -> NDArray[np.float32]:
    """All NaN if any cell is not a number, which gets the row reported."""
    with suppress(KeyError):  # several times faster than parsing
        return np.frombuffer(bytes(itemgetter(*cells)(_LEVELS)), np.uint8).astype(np.float32)
    with suppress(ValueError), np.errstate(over="ignore"):
        return np.array([float(cell.replace(",", ".")) for cell in cells]).astype(np.float32)
    return np.full(len(cells), np.nan, np.float32)


def _header_and_body(table: Member) -> tuple[Row, int, Iterator[Row]]:
    remaining = tables.rows(table)
    sample = list(islice(remaining, SAMPLE_ROWS))
    start = next(at for at, row in enumerate(sample) if _is_pixels(row))
    width = Counter(_width(row) for row in sample if _is_pixels(row)).most_common(1)[0][0]
    # pandas names columns 0, 1, 2 and so on.
    counting = [cell.strip() for cell in sample[start] if _NUMBER.fullmatch(cell)]
    if any(counting == [str(n + first) for n in range(len(counting))] for first in (0, 1)):
        start += 1
    wide = [row for row in reversed(sample[:start]) if 2 * _width(row) > width]
    header = max(wide, key=lambda row: len(set(row)), default=[])  # not a row of units
    return header, _width(header) or width, chain(sample[start:], remaining)


def _named_columns(table: Member, header: Row) -> _Columns:
    """The pixels are the columns whose names differ only in their numbers."""
    keys = [tables.column_key(name) for name in header[: _width(header)]]
    patterns = [re.sub(r"\d+", "#", key) for key in keys]
    counts = Counter(pattern for pattern in patterns if "#" in pattern)
    pixels = [at for at, pattern in enumerate(patterns) if counts[pattern] >= MIN_PIXELS]
    if len({patterns[at] for at in pixels}) == 1:  # some tools sort pixel10 before pixel2
        pixels.sort(key=lambda at: natural_order(header[at].strip()))
    named = tables.label_columns(header)
    split = tables.split_column(header)
    rest = [at for at, key in enumerate(keys) if key not in _ID_NAMES and at != split]
    pixels = pixels or [at for at in rest if at not in named]
    labels = named or sorted(set(rest) - set(pixels))
    if len(labels) > 1 or len(pixels) < MIN_PIXELS:
        raise tables.no_label_column(table.name, [header[at] for at in labels] or header)
    if not labels and not square_side(len(pixels)) and square_side(len(pixels) - 1):
        label = _label_end(table, min(pixels), max(pixels))
        return _Columns([at for at in pixels if at != label], label, split)
    return _Columns(pixels, labels[0] if labels else None, split, _stated_size(header, pixels))


def _stated_size(header: Row, pixels: list[int]) -> tuple[int, int] | None:
    """From names such as 1x1 to 28x28, or pixel_0_0 to pixel_7_7."""
    first, last = ([int(n) for n in re.findall(r"\d{1,9}", header[pixels[at]])] for at in (0, -1))
    if len(first) == len(last) == 2:
        height, width = (end - start + 1 for start, end in zip(first, last, strict=True))
        if height > 0 and height * width == len(pixels):
            return height, width
    return None


def _unnamed_columns(table: Member, width: int) -> _Columns:
    if square_side(width):
        return _Columns(list(range(width)), None)
    label = _label_end(table, 0, width - 1)
    return _Columns([at for at in range(width) if at != label], label)


def _label_end(table: Member, first: int, last: int) -> int:
    """Which end of the rows holds labels: text, or small whole numbers that vary."""
    seen = {first: Counter[str](), last: Counter[str]()}
    for row in _header_and_body(table)[2]:
        if len(row) > last:
            for at, counts in seen.items():
                counts[label_text(row[at]) or "0"] += 1

    def likelihood(counts: Counter[str]) -> int:
        texts = sum(count for cell, count in counts.items() if not _NUMBER.fullmatch(cell))
        if 2 * texts > counts.total():
            return 3
        numbers = [float(cell.replace(",", ".")) for cell in counts if _NUMBER.fullmatch(cell)]
        if len(numbers) < 2 or any(n % 1 for n in numbers) or max(numbers) > 2 * len(numbers) + 10:
            return 0
        return 1 if max(counts.values()) > 0.9 * counts.total() else 2  # a corner is mostly blank

    if likelihood(seen[first]) == likelihood(seen[last]):
        raise UploadError(
            f"The labels in {table.name} could be in its first column or its last. "
            "Add a header row in which that column is named label."
        )
    return max(seen, key=lambda at: likelihood(seen[at]))
