"""Uploads as people really make them, each with its right result, through a real server."""

import io
import json
import os
from pathlib import Path

import numpy as np
import pytest

from convforge_client import UploadFailedError

NOT_UPLOADED = {"expected.json", "reference.npz", "predict"}
ROOT = os.environ.get("CONVFORGE_TEST_FILES")
CASES = sorted(case.name for case in Path(ROOT, "cases").iterdir()) if ROOT else ["none"]


@pytest.mark.parametrize("name", CASES)
def test_an_upload_gives_its_right_result(test_files, client, http, name):
    case = test_files / "cases" / name
    expected = json.loads((case / "expected.json").read_bytes())
    paths = [path for path in case.iterdir() if path.name not in NOT_UPLOADED]
    if not expected["accept"]:
        with pytest.raises(UploadFailedError) as refusal:
            client.upload(paths, name="upload")
        assert all(word in str(refusal.value) for word in expected["message_mentions"])
        return
    dataset = client.upload(paths)
    for fact in ("classes", "class_counts", "examples", "channels"):
        assert getattr(dataset, fact) == expected[fact]
    assert dataset.splits == expected.get("given_splits", dataset.splits)
    assert len(dataset.skipped) == expected["skipped"]

    arrays = np.load(io.BytesIO(http.get(f"/datasets/{dataset.id}/arrays").content))
    images, labels = (np.concatenate([arrays[f"{a}_{s}"] for s in dataset.splits]) for a in "xy")
    reference = np.load(case / "reference.npz")
    distances = np.abs(images[:, None].astype(int) - reference["x"]).max(axis=(2, 3, 4))
    same_class = np.array(dataset.classes)[labels][:, None] == reference["y"]
    matches = (distances <= expected["tolerance"]) & same_class
    assert matches.any(axis=0).all()
    assert matches.any(axis=1).all()

    if "predict" in expected:
        job = client.train(dataset, seed=1)
        job.wait()
        predictions = job.predict(case / file for file in expected["predict"])
        assert [each.label for each in predictions] == list(expected["predict"].values())
