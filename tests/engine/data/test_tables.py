"""Labels tables and pixel tables, as people and spreadsheets save them."""

import io
import json

import numpy as np
import pytest
from openpyxl import Workbook

from convforge_engine.data.upload import UploadError
from tests.engine.data.files import contents, encoded, labelled, photos, pictures, table

COLOUR = pictures(12)
GREY = COLOUR[..., :1]
NAMES = ["café", "tea", "iced tea"] * 4
NUMBERS = [1, 3, 7] * 4
FILES = {f"images/{at:03}.png": encoded(image) for at, image in enumerate(COLOUR)}
LABEL_ROWS = [["file", "label"], *([f"{at:03}.png", name] for at, name in enumerate(NAMES))]
PIXEL_ROWS = [
    ["label", *(f"pixel{at}" for at in range(64))],
    *([name, *image.ravel()] for name, image in zip(NAMES, GREY, strict=True)),
]


def workbook(rows):
    book = Workbook()
    for row in rows:
        book.active.append([cell if isinstance(cell, str) else int(cell) for cell in row])
    book.save(file := io.BytesIO())
    return file.getvalue()


def json_lines(rows):
    records = (dict(zip(rows[0], map(str, row), strict=True)) for row in rows[1:])
    return "\n".join(map(json.dumps, records)).encode()


SAVED = {
    "semicolons.csv": lambda rows: table(rows, ";"),
    "tabs.txt": lambda rows: table(rows, "\t").decode().encode("utf-16"),
    "spaced.csv": lambda rows: table(rows, ", "),
    "mark.csv": lambda rows: b"\xef\xbb\xbf" + table(rows),
    "crlf.csv": lambda rows: table(rows).replace(b"\n", b"\r\n"),
    "cr.csv": lambda rows: table(rows).replace(b"\n", b"\r"),
    "quoted.csv": lambda rows: table([f'"{cell}"' for cell in row] for row in rows),
    "CASE.CSV": lambda rows: table([[name.upper() for name in rows[0]], *rows[1:]]),
    "blank.csv": lambda rows: table([[], *rows[:3], [], [""] * len(rows[0]), *rows[3:], []]),
    "title.csv": lambda rows: table([["Drinks", " May 2024"], [], *rows]),
    "padded title.csv": lambda rows: table([["Labels", *[""] * (len(rows[0]) - 1)], *rows], ";"),
    "sep.csv": lambda rows: b"sep=;\n" + table(rows, ";"),
    "empty columns.csv": lambda rows: table(["", *row, "", ""] for row in rows),
    "pandas.csv": lambda rows: table([at - 1 if at else "", *row] for at, row in enumerate(rows)),
    "headerless.csv": lambda rows: table(rows[1:]),
    "joined.csv": lambda rows: table([*rows[:5], rows[0], *rows[5:]]),
    "label moved.csv": lambda rows: table([*row[1:], row[0]] for row in rows),
    "book.xlsx": workbook,
    "metadata.jsonl": json_lines,
}


@pytest.mark.parametrize("name", SAVED)
@pytest.mark.parametrize(
    ("rows", "files", "images"),
    [(LABEL_ROWS, FILES, COLOUR), (PIXEL_ROWS, {}, GREY)],
    ids=["labels", "pixels"],
)
def test_a_table_gives_the_same_dataset_however_it_is_saved(upload, name, rows, files, images):
    summary, dataset = upload(files | {name: SAVED[name](rows)})
    assert contents(dataset) == labelled(images, NAMES)
    assert summary.digest == upload(files | {"clean.csv": table(rows)})[0].digest
    assert not summary.skipped


@pytest.mark.parametrize(
    "spelling", ["{:03}", "{}", "{:03}.PNG", "./images/{:03}.jpg", r"C:\me\Images\{:03}.png"]
)
def test_a_row_finds_its_image_by_any_spelling(upload, spelling):
    rows = [[spelling.format(at), number] for at, number in enumerate(NUMBERS)]
    _, dataset = upload(FILES | {"t.csv": table([["Bild", "Klasse"], *reversed(rows)])})
    assert contents(dataset) == labelled(COLOUR, NUMBERS)


def test_missing_images_and_unlabelled_ones_are_named(upload):
    rows = [LABEL_ROWS[0], ["gone.png", "tea"], ["000.png", ""], *LABEL_ROWS[3:]]
    summary, _ = upload(FILES | {"t.csv": table(rows)})
    assert [each.file for each in summary.skipped] == ["gone.png", *list(FILES)[:2]]
    assert summary.examples == 10


def test_a_missing_image_is_not_replaced_by_a_namesake(upload):
    files = photos("a", "b")
    rows = table([name, name[0]] for name in files)
    del files["b/1.png"]
    summary, _ = upload(files | {"t.csv": rows})
    assert [each.file for each in summary.skipped] == ["b/1.png"]


def test_one_hot_columns_are_classes(upload):
    rows = [[f"{at:03}.png", at % 2, 1 - at % 2] for at in range(12)]
    _, dataset = upload(FILES | {"_classes.csv": table([["filename", "odd", "even"], *rows])})
    assert contents(dataset) == labelled(COLOUR, ["even", "odd"] * 6)


def test_splits_come_from_a_column(upload):
    splits = ["Split", *["train"] * 9, *["Val"] * 3]
    rows = [[*row, split] for row, split in zip(LABEL_ROWS, splits, strict=True)]
    assert upload(FILES | {"t.csv": table(rows)})[0].splits == {"train": 9, "validation": 3}


def test_json_lines_may_leave_fields_out_of_their_first_records(upload):
    records = [{"file": name, "camera": "ab"[at % 2]} for at, name in enumerate(FILES)]
    for record, label in zip(records[1:], NAMES[1:], strict=True):
        record["label"] = label
    for record in records[-3:]:
        record["split"] = "val"
    summary, _ = upload(FILES | {"t.jsonl": "\n".join(map(json.dumps, records)).encode()})
    assert summary.classes == sorted(set(NAMES))
    assert summary.splits == {"train": 8, "validation": 3}
    assert [each.file for each in summary.skipped] == ["images/000.png"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("\n".join(map(json.dumps, LABEL_ROWS)), "Line 1 of t.jsonl is not a JSON object"),
        (json_lines(LABEL_ROWS).decode()[:-5], "Line 12 of t.jsonl is not a JSON object"),
        ("\n".join(json.dumps({f"{at:03}.png": "tea"}) for at in range(200)), "share their fields"),
    ],
    ids=["lists", "cut short", "keyed by file"],
)
def test_json_lines_that_are_no_table_are_refused_with_the_cause(upload, content, cause):
    with pytest.raises(UploadError, match=cause):
        upload(FILES | {"t.jsonl": content.encode()})


@pytest.mark.parametrize(
    ("name", "write"), [("t.jsonl", json_lines), ("t.csv", lambda rows: table(rows, ";"))]
)
def test_a_label_may_be_a_list_of_one_class_but_not_of_two(upload, name, write):
    rows = [["file", "label"], *([file, [label]] for file, label in zip(FILES, NAMES, strict=True))]
    assert contents(upload(FILES | {name: write(rows)})[1]) == labelled(COLOUR, NAMES)
    rows[-1][1].append("other")
    with pytest.raises(UploadError, match="marks several classes"):
        upload(FILES | {name: write(rows)})


def test_labels_in_plain_json_are_named_as_unused(upload):
    with pytest.raises(UploadError, match=r"not used: labels\.json"):
        upload(FILES | {"labels.json": json.dumps(dict(LABEL_ROWS[1:])).encode()})


def test_each_split_may_have_its_own_table_and_reuse_file_names(upload):
    rows = table([["id", "label"], [0, "a"], [1, "b"], [2, "b"]])
    files = photos("train", "test") | {"train.csv": rows, "sample_submission.csv": rows}
    assert upload(files)[0].examples == 3
    assert upload(files | {"test.csv": rows})[0].splits == {"train": 3, "test": 3}


def test_a_table_that_gives_no_labels_leaves_class_folders_in_charge(upload):
    files = photos("cat", "dog")
    rows = [["file", "width", "author"], *([n, at % 2, at % 3] for at, n in enumerate(files))]
    assert upload(files | {"credits.csv": table(rows)})[0].classes == ["cat", "dog"]


@pytest.mark.parametrize(
    ("folders", "labels", "counts"),
    [
        (["cat", "dog"], ["cat", "cat"], {"cat": 6, "dog": 6}),
        (["cat", "dog"], ["x", "y"] * 2, {"cat": 6, "dog": 6}),
        (["images_1", "images_2"], ["x", "y"] * 2, {"x": 2, "y": 2}),
        (["0", "1"], [0, 1] * 4, {"0": 4, "1": 4}),
    ],
)
def test_folders_label_what_a_table_leaves_only_if_they_are_classes(
    upload, folders, labels, counts
):
    files = photos(*folders, each=6)
    rows = [["file", "label"], *zip(files, labels, strict=False)]
    assert upload(files | {"t.csv": table(rows)})[0].class_counts == counts


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (table([*LABEL_ROWS, ["000.png", "tea"]]), "000.png has two labels"),
        (table(LABEL_ROWS).decode().encode("cp1252"), "Save it as CSV UTF-8"),
        (table([*LABEL_ROWS[:-1], ["011.png", "tea", "hot"]]), "more cells than its header"),
        (table([["id", "a", "b"], *([n, n % 2, n % 3] for n in range(12))]), "which column"),
        (table([["id", "label"], *([n, n + 0.5] for n in range(12))]), "measurements"),
        (table(LABEL_ROWS).replace(b",tea", b',"tea', 1), "quotation mark"),
        (table(LABEL_ROWS).replace(b"0", b"x"), r"No row of t\.csv"),
    ],
    ids=range(7),
)
def test_an_unclear_labels_table_is_refused_with_the_cause(upload, content, cause):
    with pytest.raises(UploadError, match=cause):
        upload(FILES | {"t.csv": content})


def test_a_name_that_fits_two_images_is_refused(upload):
    with pytest.raises(UploadError, match=r"could be a/0\.png or b/0\.png"):
        upload(photos("a", "b") | {"t.csv": table([["0.png", "x"], ["1.png", "y"]])})


@pytest.mark.parametrize("header", [[], [range(65)]], ids=["none", "numbers"])
@pytest.mark.parametrize("place", [0, 64])
def test_unnamed_labels_are_found_at_either_end(upload, header, place):
    rows = np.insert(GREY.reshape(12, -1), place, NUMBERS, axis=1)
    assert contents(upload({"t.csv": table([*header, *rows])})[1]) == labelled(GREY, NUMBERS)


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)], ids=["by pixel", "by plane"])
def test_colour_rows_are_read_in_the_order_that_makes_pictures(upload, axes):
    rows = np.insert(COLOUR.transpose(axes).reshape(12, -1), 0, NUMBERS, axis=1)
    assert contents(upload({"t.csv": table(rows)})[1]) == labelled(COLOUR, NUMBERS)


def test_a_table_from_numpy_has_whole_labels(upload):
    np.savetxt(file := io.BytesIO(), np.insert(GREY.reshape(12, -1), 0, NUMBERS, axis=1))
    assert contents(upload({"t.txt": file.getvalue()})[1]) == labelled(GREY, NUMBERS)


def test_pixel_columns_are_ordered_by_their_numbers(upload):
    rows = zip(*sorted(zip(*PIXEL_ROWS, strict=True)), strict=True)
    assert contents(upload({"t.csv": table(rows)})[1]) == labelled(GREY, NAMES)


def test_fractions_may_have_decimal_commas(upload):
    rows = [
        [row[0], *(f"{n / 255:.4f}".replace(".", ",") for n in row[1:])] for row in PIXEL_ROWS[1:]
    ]
    assert contents(upload({"t.csv": table(rows, ";")})[1]) == labelled(GREY, NAMES)


def test_a_header_can_state_a_size_that_is_not_square(upload):
    header = ["label", *(f"{y + 1}x{x + 1}" for y in range(4) for x in range(16))]
    assert upload({"t.csv": table([header, *PIXEL_ROWS[1:]])})[1].info.image == (4, 16, 1)


def test_bad_rows_of_pixels_are_named_and_an_unlabelled_file_is_left_out(upload):
    row = PIXEL_ROWS[1]
    bad = [row[:40], [*row, 1], ["", *row[1:]], [*row[:-1], "#REF!"]]
    unlabelled = table(row[1:] for row in PIXEL_ROWS)
    summary, _ = upload({"train.csv": table(PIXEL_ROWS + bad), "test.csv": unlabelled})
    assert [each.file for each in summary.skipped] == [f"train.csv row {n}" for n in range(13, 17)]
    assert summary.examples == 12
    assert "test.csv has no label column" in summary.notes[0]


def test_a_pixel_out_of_range_is_refused_by_its_row(upload):
    with pytest.raises(UploadError, match=r"to 2550 \(see row 13\)"):
        upload({"t.csv": table([*PIXEL_ROWS, [*PIXEL_ROWS[1][:-1], 2550]])})
