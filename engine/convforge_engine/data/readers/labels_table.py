"""Images with a table that names each one and gives its label."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice, takewhile, zip_longest

from convforge_engine.data.dataset import SplitName
from convforge_engine.data.members import Member
from convforge_engine.data.naming import listed, split_mentioned, words
from convforge_engine.data.readers import tables
from convforge_engine.data.readers.examples import ImageFile, label_text
from convforge_engine.data.readers.image_index import (
    ImageIndex,
    choose_image,
    folder_split,
    without_suffix,
)
from convforge_engine.data.readers.tables import Row
from convforge_engine.data.upload import Upload, UploadError

SAMPLE_ROWS = 1000
MAX_COLUMNS = 50  # searched for file names

_FILE_WORDS = {"file", "filename", "filepath", "path", "image", "img", "name", "photo", "id"}
_QUOTED = r"""(?:'[^']*'|"[^"]*")"""
_LIST = re.compile(rf"\[(?:{_QUOTED}(?:,? ?{_QUOTED})*)?\]")  # as JSON, Python or NumPy writes one


def read_labels_table(table: Member, index: ImageIndex, upload: Upload) -> list[ImageFile]:
    """Nothing, if the table is about something else."""
    remaining = tables.rows(table)
    try:
        sample = list(islice(remaining, SAMPLE_ROWS))
    except UploadError as error:
        raise tables.NoLabelsError(error) from error
    file_column = _file_column(sample, index)
    if file_column is None:
        return []
    header, body = _header_and_body(sample, file_column, index)
    upload.check_count(len(body := body + list(islice(remaining, upload.limits.files))))
    split_column = tables.split_column(header)
    if split_column is not None and not any(split_mentioned(_cell(r, split_column)) for r in body):
        split_column = None
    labels = _labels(table, header, body, {file_column, split_column})
    table_split = split_mentioned(table.base) or folder_split(table.name)
    found = []
    for row, label in zip(body, labels, strict=True):
        name = _cell(row, file_column)
        if not name or row == header:
            continue
        split = None if split_column is None else _row_split(table, _cell(row, split_column))
        # A row's split may pick images from another split's folder.
        matches = index.find(name, split or table_split) or (index.find(name) if split else [])
        image = choose_image(table, name, matches, split or table_split)
        if image is None:
            upload.skip(
                tables.check_text(table.name, name), f"{table.base} lists it, but it is missing"
            )
        elif label is not None:
            split = split or split_mentioned(table.base) or folder_split(image.name) or "train"
            found.append(ImageFile(image, tables.check_text(table.name, label), split))
    return found


def _cell(row: Row, column: int) -> str:
    return row[column].strip() if column < len(row) else ""


def _row_split(table: Member, cell: str) -> SplitName | None:
    if cell and not split_mentioned(cell):
        raise UploadError(
            f"{table.name} gives {cell[:80]!r} as a split. Use train, validation or test."
        )
    return split_mentioned(cell)


def _file_column(sample: list[Row], index: ImageIndex) -> int | None:
    """The column that names the most images. Row numbers can match too, so they rank last."""
    ranks = {}
    for at, cells in enumerate(islice(zip_longest(*sample, fillvalue=""), MAX_COLUMNS)):
        if len(hits := {cell for cell in cells if index.find(cell)}) > 1:
            numbers = all(cell.strip().isdigit() for cell in hits)
            if not numbers or 2 * len(set(cells)) > len(cells):
                named = any(_FILE_WORDS & set(words(cell)) for cell in cells[:5])
                ranks[at] = (not numbers, named, len(hits))
    return max(ranks, key=ranks.__getitem__, default=None)


def _header_and_body(sample: list[Row], column: int, index: ImageIndex) -> tuple[Row, list[Row]]:
    """Above the first row that names an image lie titles, a header, and rows of missing images."""
    above = list(takewhile(lambda row: not index.find(_cell(row, column)), sample))
    below = {cell.strip() for row in sample if row not in above for cell in row} - {""}
    width = Counter(map(_filled, sample[len(above) :])).most_common(1)[0][0]
    headings = [
        at
        for at, row in enumerate(above)
        if without_suffix(name := _cell(row, column)) == name and not below & set(row)
    ]
    named = [at for at in headings if _filled(above[at]) > 1 and tables.label_columns(above[at])]
    if candidates := named or [at for at in headings if _filled(above[at]) >= max(2, width - 1)]:
        return sample[candidates[-1]], sample[candidates[-1] + 1 :]
    return [], [row for at, row in enumerate(sample) if at not in headings]


def _filled(row: Row) -> int:
    return sum(1 for cell in row if cell.strip())


def _labels(table: Member, header: Row, body: list[Row], used: set[int | None]) -> list[str | None]:
    if header and _filled(longest := max(body, key=_filled)) > len(header):
        raise UploadError(
            f"A row of {table.name} has more cells than its header: {listed(longest)}. "
            "Put quotes around cells that hold the separator."
        )
    columns = {
        at: [label_text(cell) for cell in cells]
        for at, cells in enumerate(zip_longest(*body, fillvalue=""))
        if at not in used and any(map(str.strip, cells))
    }
    named = [at for at in tables.label_columns(header) if at not in used]
    if named:
        columns = {at: columns[at] for at in named if at in columns}
    elif len(columns) > 1:
        if header and all(set(cells) <= {"0", "1"} for cells in columns.values()):
            return list(_one_hot(table, header, columns))
        columns = {at: cells for at, cells in columns.items() if len(set(cells)) < len(cells)}
    candidates = list(columns.values())
    if not columns:
        return [None] * len(body)
    # Columns that sort the rows alike are a class's number and its name.
    groups = len(set(zip(*candidates, strict=True)))
    if any(len(set(cells)) != groups for cells in candidates):
        names = [name.strip() for name in header] or ["no header"]
        raise tables.no_label_column(table.name, names)
    labels = min(candidates, key=lambda cells: all(str(cell).isdigit() for cell in set(cells)))
    return [_out_of_list(table, label) for label in labels]


def _out_of_list(table: Member, label: str | None) -> str | None:
    if not (label and _LIST.fullmatch(label)):
        return label
    name = _only_class(table, [quoted[1:-1] for quoted in re.findall(_QUOTED, label)])
    return label_text(name or "")


def _one_hot(
    table: Member, header: Row, columns: dict[int, list[str | None]]
) -> Iterator[str | None]:
    for marks in zip(*columns.values(), strict=True):
        names = [_cell(header, at) for at, mark in zip(columns, marks, strict=True) if mark == "1"]
        yield _only_class(table, names)


def _only_class(table: Member, names: list[str]) -> str | None:
    if len(names) > 1:
        raise tables.NoLabelsError(
            f"A row of {table.name} marks several classes ({listed(names)}). "
            "An image can have only one label."
        )
    return names[0] if names else None
