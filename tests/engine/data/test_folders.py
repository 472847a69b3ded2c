"""Class folders, and the archives that carry them."""

import gzip
import struct
import zipfile

import pytest

from convforge_engine.data import pool
from convforge_engine.data.limits import Limits
from convforge_engine.data.upload import LimitError, UploadError
from tests.engine.data.files import photos, tarred, zipped

PETS = photos("cat", "dog")
SPLIT = {"train": 6, "test": 6}


@pytest.mark.parametrize(
    ("folders", "classes", "splits"),
    [
        ("a/b/cat a/b/dog", "cat dog", None),
        ("train/cat train/dog", "cat dog", None),
        ("test/cat test/dog", "cat dog", None),
        ("bus train", "bus train", None),
        ("valid invalid", "invalid valid", None),
        ("toy_train real_train", "real_train toy_train", None),
        ("cat cat/kittens dog/old dog/young", "cat dog", None),
        ("part1/cat part1/dog part2/cat part2/dog", "cat dog", None),
        ("10 2 -1 b10 B2", "-1 2 10 B2 b10", None),
        ("A a", "A a", None),
        ("猫 كلب cafe\u0301", "café كلب 猫", None),
        ("train/train train/bus test/train test/bus", "bus train", SPLIT),
        ("Training/Cat Training/Dog Testing/cat Testing/dog", "Cat Dog", SPLIT),
        ("cat/train cat/test dog/train dog/test", "cat dog", SPLIT),
        ("x_train/img/cat x_train/img/dog x_test/img/cat x_test/img/dog", "cat dog", SPLIT),
        ("train/train/a train/train/b test/test/a test/test/b seg_pred/seg_pred", "a b", SPLIT),
        ("train/a/img train/b/img val/a/img", "a b", {"train": 6, "validation": 3}),
        ("train/cat train/dog test", "cat dog", None),
        ("train/cat train/dog test/unknown", "cat dog", None),
    ],
)
def test_classes_and_splits_are_read_from_folders(upload, folders, classes, splits):
    summary, _ = upload({"x.zip": zipped(photos(*folders.split()))})
    assert summary.classes == classes.split()
    assert (None if summary.held_out else summary.splits) == splits
    assert not summary.skipped


@pytest.mark.parametrize(
    ("folders", "cause"),
    [
        (["photos"], "at least two classes"),
        ([""], "no classes"),
        (["train", "val"], "no classes"),
        (["day/cat", "day/dog", "night/cat", "night/dog"], "day, night, or the folders cat, dog"),
        (["train/cat", "train/dog", "more/cat"], "train looks like a split, but more"),
        (["train/cat", "train/dog", "test/0", "test/1"], "none of the training classes"),
        (["val/cat", "val/dog", "test/cat", "test/dog"], "none to train on"),
    ],
)
def test_unclear_folders_are_refused_with_the_cause(upload, folders, cause):
    with pytest.raises(UploadError, match=cause):
        upload(photos(*folders))


def test_images_without_a_class_are_accounted_for(upload):
    summary, _ = upload(photos("train/a", "train/b", "test") | photos("", each=1))
    assert [skipped.file for skipped in summary.skipped] == ["0.png"]
    assert summary.notes == ["3 images in test have no labels, and were left out."]


def part(folder, flat=False):
    names = [name for name in PETS if name.startswith(folder)]
    return {name.partition("/")[2] if flat else name: PETS[name] for name in names}


@pytest.mark.parametrize(
    "files",
    [
        dict(reversed(PETS.items())),
        {"x": zipped(PETS, zipfile.ZIP_LZMA)},
        {"x.tar.bz2": tarred(PETS, "bz2")},
        {"x.tgz": gzip.compress(tarred(PETS, "xz"))},
        {"x.zip": zipped({name.replace("/", "\\"): content for name, content in PETS.items()})},
        {"x.tar": tarred({f"/../../{name}": content for name, content in PETS.items()})},
        {"x.zip": zipped({"y.tar": tarred(PETS)})},
        {"one.zip": zipped(part("cat")), "two.zip": zipped(part("dog"))},
        {"cat.zip": zipped(part("cat", flat=True)), "dog.tar.gz": tarred(part("dog", True), "gz")},
        PETS | photos("@eaDir", "cat/.git") | {"cat/Thumbs.db": b"\xff\xd8\xff", "README": b"hi"},
    ],
    ids=range(10),
)
def test_the_same_files_give_the_same_dataset_however_they_are_packed(upload, files):
    assert upload(files)[0] == upload(PETS)[0]


def test_decoding_in_processes_gives_the_same_dataset(upload, monkeypatch):
    expected, _ = upload(files := PETS | {"cat/empty.png": b""})
    monkeypatch.setattr(pool, "SMALL_FILES", 0)
    assert upload(files)[0] == expected


def test_archives_can_be_splits(upload):
    assert upload({"train.zip": zipped(PETS), "test.zip": zipped(PETS)})[0].splits == SPLIT


def test_zip_names_need_not_be_flagged_as_utf_8(upload):
    archive = zipped(photos("AAA", "dog"), zipfile.ZIP_STORED).replace(b"AAA", "猫".encode())
    assert upload({"x.zip": archive})[0].classes == ["dog", "猫"]


def test_a_link_is_followed_only_within_its_archive(upload, tmp_path):
    (outside := tmp_path / "outside.png").write_bytes(PETS["cat/0.png"])
    links = {"cat/in.png": "../cat/1.png", "cat/out.png": str(outside)}
    summary, _ = upload({"x.tar": tarred(PETS | links)})
    assert summary.class_counts == {"cat": 4, "dog": 3}
    assert [skipped.file for skipped in summary.skipped] == ["cat/out.png"]


def test_a_link_is_followed_however_its_accents_are_spelt(upload):
    name = "cafe\u0301.png"  # as macOS writes it
    files = PETS | {f"cat/{name}": PETS["cat/0.png"], "cat/link.png": name}
    summary, _ = upload({"x.tar": tarred(files)})
    assert (summary.class_counts, summary.skipped) == ({"cat": 5, "dog": 3}, [])


@pytest.mark.parametrize("length", [1024, 1100, 1600, 4096])
def test_a_tar_that_is_cut_short_is_refused_not_read_in_part(upload, length):
    with pytest.raises(UploadError, match=r"x\.tar .* cut short"):
        upload({"x.tar": tarred(PETS)[:length]})


def test_an_image_damaged_inside_a_zip_is_named(upload):
    content = PETS["dog/1.png"]
    summary, _ = upload({"x.zip": zipped(PETS, zipfile.ZIP_STORED).replace(content, content[::-1])})
    assert [skipped.file for skipped in summary.skipped] == ["dog/1.png"]


@pytest.mark.parametrize(
    "limit", [{"upload_bytes": 99}, {"unpacked_bytes": 999}, {"files": 5}, {"decoded_bytes": 999}]
)
@pytest.mark.parametrize("archive", [zipped(PETS), tarred(PETS, "gz")], ids=["zip", "tar"])
def test_an_upload_over_a_limit_is_refused_and_leaves_nothing(upload, tmp_path, archive, limit):
    with pytest.raises(LimitError, match="limit"):
        upload({"x": archive}, limits=Limits(**limit))
    assert not list(tmp_path.glob("dataset-*"))


def test_a_small_zip_that_would_fill_a_disk_is_refused_by_its_headers(upload):
    archive = zipped({"cat/0.png": bytes(123_456)})
    with pytest.raises(LimitError, match="1,000 MB"):
        upload({"x.zip": archive.replace(struct.pack("<I", 123_456), struct.pack("<I", 2**31))})


def test_an_error_from_the_listener_cancels_and_leaves_nothing(upload, tmp_path):
    def cancel(progress):
        raise KeyError(progress.stage)

    with pytest.raises(KeyError, match="unpacking"):
        upload({"x.zip": zipped(PETS)}, progress=cancel)
    assert not list(tmp_path.glob("dataset-*"))
