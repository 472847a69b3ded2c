"""No image that a model trained on is scored, and the stored dataset comes back whole."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from convforge_engine.data.dataset import Dataset, Split
from convforge_engine.data.holdout import choose_held_out, for_scoring, hold_out
from convforge_engine.data.stored import load
from convforge_engine.errors import DatasetError, InvalidSpecError
from tests.engine.data.files import encoded, photos, picture, pictures

WHOLE = Split(pictures(100), np.arange(100, dtype=np.int32) % 2)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 40), min_size=1, max_size=80), st.integers(1, 6), st.randoms())
def test_copies_stay_together_and_every_class_is_on_both_sides(images, classes, random):
    digests = np.uint64(images)
    labels = (digests % classes).astype(np.int32)
    held = choose_held_out(labels, digests)
    assert not set(digests[held]) & set(digests[~held])
    assert set(labels[~held]) == set(labels)
    assert set(labels[held]) == {n for n in labels if len(set(digests[labels == n])) > 1}
    order = random.sample(range(len(images)), len(images))
    assert np.array_equal(choose_held_out(labels[order], digests[order]), held[order])


def test_copies_in_other_formats_stay_on_one_side(upload):
    files = {
        f"{at % 2}/{at}.{kind}": encoded(picture(at), kind)
        for at in range(40)
        for kind in ("png", "bmp")
    }
    _, dataset = upload(files)
    train, held = ({name[:-4] for name in split.names} for split in dataset.splits.values())
    assert (len(train), len(held)) == (32, 8)


def test_copies_that_were_resized_or_compressed_again_stay_on_one_side(upload):
    files = {}
    for at in range(40):
        photo = Image.fromarray(picture(at, 150, 200))
        files[f"{at % 2}/{at}.png"] = encoded(photo)
        files[f"{at % 2}/{at}.jpg"] = encoded(photo.resize((160, 120)), "JPEG", quality=60)
    _, dataset = upload(files)
    for splits in (dataset.splits, for_scoring(dataset, 0.5).splits):
        train, held = ({name[:-4] for name in split.names} for split in splits.values())
        assert len(train) + len(held) == 40


@pytest.mark.parametrize("count", [10, 80])
def test_a_series_of_similar_frames_is_not_taken_for_copies(upload, count):
    frames = {f"{at % 2}/{at}.png": encoded(picture(at % 2) // 2 + at // 2) for at in range(count)}
    assert upload(frames)[0].splits["validation"] == count // 5


def test_an_image_in_two_given_splits_is_reported(upload):
    files = photos("train/a", "train/b", "test/a")
    summary, _ = upload(files | {"test/a/again.png": files["train/a/1.png"]})
    assert [(each.file, each.copy_of) for each in summary.duplicates] == [
        ("test/a/again.png", "train/a/1.png")
    ]


def test_a_fraction_draws_a_validation_split_once():
    dataset = Dataset(("a", "b"), {"train": WHOLE.take(np.arange(80)), "test": WHOLE})
    scored = for_scoring(dataset, 0.25)
    assert scored.info.splits == {"train": 60, "validation": 20, "test": 100}
    assert for_scoring(dataset, 0.25) is scored


def test_a_grown_dataset_is_scored_on_new_images_and_trains_on_some_of_them():
    dataset = Dataset(("a", "b"), hold_out(WHOLE), held_out=True)
    seen = WHOLE.digests[:80]
    splits = for_scoring(dataset, seen=seen).splits
    assert not np.isin(splits["validation"].digests, seen).any()
    assert (len(splits["train"]), len(splits["validation"])) == (90, 10)


def test_images_seen_before_leave_a_given_split():
    dataset = Dataset(("a", "b"), {"train": WHOLE.take(np.arange(50)), "test": WHOLE})
    assert len(for_scoring(dataset, seen=WHOLE.digests[:70]).splits["test"]) == 30
    with pytest.raises(InvalidSpecError, match="trained on every image"):
        for_scoring(dataset, seen=WHOLE.digests)


def test_the_digest_follows_pixels_labels_and_size(upload):
    files = photos("a", "b")
    uploads = files, photos("a", "c"), files | {"a/0.png": encoded(picture(99))}
    digests = {upload(each)[0].digest for each in uploads} | {upload(files, size=4)[0].digest}
    assert len(digests) == 4


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [("dataset.json", b'{"version": 2}', "format 2"), ("train.images.npy", b"", "damaged")],
)
def test_a_stored_dataset_that_cannot_be_read_says_why(upload, tmp_path, file, content, message):
    upload(photos("a", "b"))
    (tmp_path / "dataset-0" / file).write_bytes(content)
    with pytest.raises(DatasetError, match=message):
        load(tmp_path / "dataset-0")
