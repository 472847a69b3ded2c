"""NumPy, IDX, CIFAR and Parquet files."""

import gzip
import json

import numpy as np
import pytest

from convforge_engine.data.upload import UploadError
from tests.engine.data.files import contents, idx, labelled, npy, npz, parquet, pictures

X = pictures(12)
Y = np.array([0, 2, 1] * 4)
NAMES = np.array(["pear", "fig", "apple"])
FEATURES = {"label": {"_type": "ClassLabel", "names": NAMES.tolist()}}
METADATA = {"huggingface": json.dumps({"info": {"features": FEATURES}})}


@pytest.mark.parametrize(
    "images",
    [
        X.transpose(0, 3, 1, 2),
        np.asfortranarray(X),
        X.reshape(12, -1),
        X.astype(">i8"),
        X.astype(np.float16),
        X / 255,
        X / 127.5 - 1,
        X.astype(np.uint16) * 257,
        np.concatenate([X, np.full_like(X[..., :1], 255)], axis=-1),
    ],
    ids=range(9),
)
def test_images_of_any_layout_and_range_are_the_same(upload, images):
    assert contents(upload({"a.npz": npz(x=images, y=Y)})[1]) == labelled(X, Y)


@pytest.mark.parametrize(
    ("arrays", "labels"),
    [
        ({"arr_0": X, "arr_1": Y[:, None]}, Y),
        ({"x": X, "y": Y[None] * 1.0}, Y),
        ({"x": X, "y": np.eye(3)[Y]}, Y),
        ({"x": X, "y": Y * 10 - 1}, Y * 10 - 1),
        ({"x": X, "y": NAMES[Y].astype("S")}, NAMES[Y]),
        ({"data": X, "target": Y, "target_names": NAMES}, NAMES[Y]),
        ({"images": X, "masks": X[..., 0], "ids": np.arange(12), "labels": Y}, Y),
        ({"images": X, "data": X.reshape(12, -1), "target": Y}, Y),
    ],
    ids=range(8),
)
def test_labels_are_found_in_any_form(upload, arrays, labels):
    summary, dataset = upload({"a.npz": npz(**arrays)})
    assert contents(dataset) == labelled(X, labels)
    assert summary.examples == 12


A, B = slice(0, 6), slice(6, 12)
IDX = {
    "train-images-idx3-ubyte": idx(X[A]),
    "train-labels-idx1-ubyte": idx(Y[A].astype("u1")),
    "t10k-images-idx3-ubyte": idx(X[B]),
    "t10k-labels-idx1-ubyte": idx(Y[B].astype("u1")),
}


@pytest.mark.parametrize(
    "files",
    [
        {"a.npz": npz(x_train=X[A], y_train=Y[A], x_test=X[B], y_test=Y[B])},
        {"a.npz": npz(trainX=X[A], trainY=Y[A], test_images=X[B], test_labels=Y[B], x_val=X)},
        {"train.npz": npz(x=X[A], y=Y[A]), "test.npz": npz(x=X[B], y=Y[B])},
        {"Xtrain.npy": npy(X[A]), "ytrain.npy": npy(Y[A]), "test.npz": npz(x=X[B], y=Y[B])},
        IDX | {f"{name}.gz": gzip.compress(content) for name, content in IDX.items()},
        {
            "train-0.parquet": parquet(X[:3], label=Y[:3]),
            "train-1.parquet": parquet(X[3:6], label=Y[3:6]),
            "test/0000.parquet": parquet(X[B], label=Y[B]),
        },
    ],
    ids=range(6),
)
def test_splits_come_from_the_names_of_arrays_and_files(upload, files):
    summary, dataset = upload(files)
    assert summary.splits == {"train": 6, "test": 6}
    assert contents(dataset) == labelled(X, Y)


def test_shards_are_paired_with_their_own_labels(upload):
    shards = {"x_1": X[A], "x_2": X[B], "y_1": Y[A], "y_2": Y[B][::-1]}
    _, dataset = upload({f"{name}.npy": npy(array) for name, array in shards.items()})
    assert contents(dataset) == labelled(X, [*Y[A], *Y[B][::-1]])


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": X}, "no labels"),
        ({"x": X, "y": Y[:7]}, "12 images, but y has 7 labels"),
        ({"x": X, "age": Y, "sex": Y % 2}, "could be age or sex"),
        ({"x": X, "y": Y.astype(object)}, "pickled"),
        ({"x": X, "y": np.ones((12, 3))}, "not one-hot"),
        ({"x": (X - X.mean()) / X.std(), "y": Y}, "not standardised"),
        ({"x": X[:, :3], "y": Y}, "channels"),
        ({"x": X.reshape(12, -1)[:, :50], "y": Y}, "no square"),
    ],
    ids=range(8),
)
def test_unclear_arrays_are_refused_with_the_cause(upload, arrays, cause):
    with pytest.raises(UploadError, match=cause):
        upload({"a.npz": npz(**arrays)})


def test_cifar_100_gives_its_fine_labels(upload):
    images = pictures(12, 32, 32)
    records = np.column_stack([Y * 0, Y, images.transpose(0, 3, 1, 2).reshape(12, -1)])
    files = {
        "train.bin": records.astype("u1").tobytes(),
        "fine_label_names.txt": b"pear\nfig\napple",
    }
    assert contents(upload(files)[1]) == labelled(images, NAMES[Y])
    with pytest.raises(UploadError, match=r"train\.bin is cut short"):
        upload({"train.bin": files["train.bin"][:-5]})


def test_parquet_rows_without_labels_are_no_class(upload):
    train = parquet(X, METADATA, label=[-1, None, *Y[2:].tolist()], width=range(12))
    test = parquet(X, METADATA, label=[-1] * 12)
    summary, dataset = upload({"train.parquet": train, "test.parquet": test})
    assert contents(dataset) == labelled(X[2:], NAMES[Y[2:]])
    assert [each.file for each in summary.skipped] == ["train.parquet row 1", "train.parquet row 2"]
    assert "test.parquet have no labels" in summary.notes[0]
