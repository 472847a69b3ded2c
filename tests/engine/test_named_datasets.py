"""Named datasets: their files, their downloads and their splits."""

import dataclasses
import gzip
import hashlib
import os
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

from convforge_engine.cpu.device import Cpu
from convforge_engine.data import named
from convforge_engine.data.dataset import Split
from convforge_engine.data.holdout import hold_out
from convforge_engine.data.idx import read_idx
from convforge_engine.data.named import NAMED, load_named
from convforge_engine.errors import DatasetError
from convforge_engine.spec import TrainingSpec
from convforge_engine.training import train
from tests.engine.data.files import idx, tarred

IMAGES = np.arange(24, dtype=np.uint8).reshape(4, 2, 3)
LABELS = np.uint8([3, 1, 4, 1])
FIRST_FILE = "train-images-idx3-ubyte"


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """The folder behind a tiny `mnist`'s second mirror. Its first mirror has no files."""
    folder = tmp_path / "served" / "mnist"
    folder.mkdir(parents=True)
    contents = idx(IMAGES), idx(LABELS)
    for files in named.FILES.values():
        for file, content in zip(files, contents, strict=True):
            (folder / f"{file}.gz").write_bytes(gzip.compress(content))
    hashes = tuple(hashlib.sha256(content).hexdigest() for content in contents)
    monkeypatch.setitem(named.SHA256, "mnist", dict.fromkeys(named.FILES, hashes))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = partial(SimpleHTTPRequestHandler, directory=folder.parent)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setitem(named.MIRRORS, "mnist", (f"{address}/gone", f"{address}/mnist"))
        yield folder
        server.shutdown()


@pytest.fixture
def load(tmp_path):
    return partial(load_named, search_dir=None, cache_dir=tmp_path / "cache")


def test_a_dataset_is_downloaded_once(mirror, load):
    load("mnist")
    for file in mirror.iterdir():
        file.unlink()

    test = load("mnist").splits["test"]

    assert np.array_equal(test.images, IMAGES[..., None])
    assert np.array_equal(test.labels, LABELS)


def test_a_damaged_cache_is_downloaded_again(mirror, load, tmp_path):
    load("mnist")
    cached = tmp_path / "cache" / "mnist" / FIRST_FILE
    cached.write_bytes(b"")
    load("mnist")
    assert cached.read_bytes() == idx(IMAGES)


@pytest.mark.parametrize(
    ("served", "reason"),
    [
        (gzip.compress(idx(IMAGES + 1)), "not that of"),
        (gzip.compress(idx(IMAGES))[:-12], "cut short"),
        (b"<html>Sign in to this network</html>", "not that of"),
    ],
    ids=["other images", "cut short", "web page"],
)
def test_a_bad_download_says_what_to_do_and_is_not_kept(mirror, load, tmp_path, served, reason):
    (mirror / f"{FIRST_FILE}.gz").write_bytes(served)
    with pytest.raises(DatasetError, match=f"404.*{reason}.*CONVFORGE_DATASET_DIR"):
        load("mnist")
    assert not list(tmp_path.glob("cache/*/*"))


def test_a_cache_that_cannot_be_written_is_named(mirror, load, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(DatasetError, match=r"Could not keep mnist in .*cache"):
        load("mnist")


def test_the_search_folder_comes_first_packed_or_not(mirror, load, tmp_path):
    (mirror / f"{FIRST_FILE}.gz").unlink()
    (mirror / FIRST_FILE).write_bytes(idx(IMAGES))
    assert len(load("mnist", search_dir=mirror.parent).splits["train"]) == 4
    assert not (tmp_path / "cache").exists()


def test_a_wrong_file_in_the_search_folder_is_named(mirror, load):
    (mirror / FIRST_FILE).write_bytes(idx(IMAGES + 1))
    with pytest.raises(DatasetError, match=f"{FIRST_FILE}: .*Replace it"):
        load("mnist", search_dir=mirror.parent)


def test_cifar10_is_read_from_its_binary_archive(mirror, load, monkeypatch):
    images = np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3), np.uint8)
    records = [bytes([at]) + image.transpose(2, 0, 1).tobytes() for at, image in enumerate(images)]
    names = "data_batch_1", "data_batch_2", "test_batch"
    batches = {f"cifar-10-batches-bin/{n}.bin": r for n, r in zip(names, records, strict=True)}
    archive = tarred(dict(reversed(batches.items())), "gz")
    (mirror / named.CIFAR10.name).write_bytes(archive)
    source = dataclasses.replace(
        named.CIFAR10, sha256=hashlib.sha256(archive).hexdigest(), mirrors=named.MIRRORS["mnist"]
    )
    monkeypatch.setattr(named, "CIFAR10", source)

    splits = load("cifar10").splits

    assert np.array_equal(splits["train"].images, images[:2])
    assert (splits["train"].labels.tolist(), splits["test"].labels.tolist()) == ([0, 1], [2])


def test_an_unknown_name_lists_the_known_ones(load):
    with pytest.raises(DatasetError, match="digits, mnist, fashion-mnist"):
        load("minst")


def test_the_real_mnist_files_load(load):
    if not (folder := os.environ.get("CONVFORGE_TEST_FILES")):
        pytest.skip("CONVFORGE_TEST_FILES is not set")
    assert Path(folder, "data", "mnist").is_dir()
    dataset = load("mnist", search_dir=Path(folder, "data"))
    assert dataset.info == NAMED["mnist"]
    assert dataset.splits["test"].labels[:5].tolist() == [7, 2, 1, 0, 4]
    assert np.ravel(dataset.normalisation) / 255 == pytest.approx([0.1307, 0.3081], abs=0.003)


def test_digits_trains_to_97_percent_with_no_options(load):
    dataset = load("digits")
    *_, finished = train(TrainingSpec(seed=0), dataset, Cpu())
    assert dataset.info == NAMED["digits"]
    assert finished.result.split == "validation"
    assert finished.result.accuracy >= 0.97


def test_an_idx_file_of_any_wrong_length_is_refused():
    whole = idx(IMAGES)
    assert np.array_equal(read_idx(whole, "x.idx"), IMAGES)
    for content in [whole + b"\0", *(whole[:length] for length in range(len(whole)))]:
        with pytest.raises(DatasetError, match=r"x\.idx"):
            read_idx(content, "x.idx")


@pytest.mark.parametrize(
    ("counts", "held"),
    [([500, 100, 10], [100, 20, 2]), ([15_000, 5000], [1500, 500]), ([1, 1, 2], [0, 0, 1])],
)
def test_a_held_out_split_takes_the_same_share_of_each_class(counts, held):
    labels = np.repeat(np.arange(len(counts)), counts)
    splits = hold_out(Split(np.arange(len(labels)), labels))  # an "image" is its own index
    assert np.bincount(splits["validation"].labels).tolist() == held
    assert sorted([*splits["train"].images, *splits["validation"].images]) == [*range(len(labels))]
    assert all(np.array_equal(labels[part.images], part.labels) for part in splits.values())
