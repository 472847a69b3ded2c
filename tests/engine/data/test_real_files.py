"""Uploads as people make them, and PngSuite. They come from CONVFORGE_TEST_FILES."""

import json

import numpy as np
import pytest

from convforge_engine.data.images import ImageRule
from convforge_engine.data.upload import UploadError


def check_case(case, upload):
    expected = json.loads((case / "expected.json").read_text())
    left_out = ("expected.json", "reference.npz", "predict")
    files = {path.name: path.read_bytes() for path in case.iterdir() if path.name not in left_out}
    if not expected["accept"]:
        with pytest.raises(UploadError) as refusal:
            upload(files)
        assert all(word in str(refusal.value) for word in expected["message_mentions"])
        return
    summary, dataset = upload(files)
    for key in ("classes", "class_counts", "examples", "channels"):
        assert getattr(summary, key) == expected[key]
    assert len(summary.skipped) == expected["skipped"]
    assert summary.splits == expected.get("given_splits", summary.splits)
    images = np.concatenate([split.images for split in dataset.splits.values()]).astype(int)
    labels = np.concatenate([split.labels for split in dataset.splits.values()])
    reference = np.load(case / "reference.npz")
    for image, label in zip(reference["x"], reference["y"], strict=True):
        candidates = images[labels == summary.classes.index(label)]
        assert np.abs(candidates - image).max(axis=(1, 2, 3)).min() <= expected["tolerance"]


def test_every_case_gives_its_right_result(test_files, upload, subtests):
    cases = sorted((test_files / "cases").iterdir())
    assert cases
    for case in cases:
        with subtests.test(case.name):
            check_case(case, upload)


def test_every_kind_of_png_decodes_and_interlacing_changes_nothing(test_files, upload):
    paths = sorted((test_files / "data" / "pngsuite").glob("*.png"))
    summary, _ = upload({f"{at % 2}/{p.name}": p.read_bytes() for at, p in enumerate(paths)})
    assert (summary.examples, summary.skipped) == (161, [])
    pixels = {path.stem: ImageRule(32, 32, 3).apply(path.read_bytes()) for path in paths}
    for name in (name for name in pixels if name.startswith("basi")):
        assert np.array_equal(pixels[name], pixels[name.replace("basi", "basn")])


@pytest.mark.parametrize("name", ["tbbn0g04", "tbwn0g16", "tbrn2c08", "tbbn2c16", "tbbn3p08"])
def test_a_transparent_colour_of_any_depth_becomes_white(test_files, name):
    content = (test_files / "data" / "pngsuite" / f"{name}.png").read_bytes()
    assert ImageRule(32, 32, 3).apply(content)[0, 0].tolist() == [255, 255, 255]
