"""The datasets that a job can ask for by name."""

import io
import tarfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from convforge_engine.data.dataset import Dataset, DatasetInfo, Shape, Split, SplitName
from convforge_engine.data.holdout import hold_out
from convforge_engine.data.idx import read_idx
from convforge_engine.data.published import PublishedFile
from convforge_engine.data.readers import cifar
from convforge_engine.errors import DatasetError

_DIGITS = tuple("0123456789")
_CLOTHES = (
    "T-shirt/top", "Trouser", "Pullover", "Dress", "Coat",
    "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot",
)  # fmt: skip
_THINGS = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")

NAMED: Mapping[str, DatasetInfo] = {
    "digits": DatasetInfo(Shape(8, 8, 1), _DIGITS, {"train": 1438, "validation": 359}, True),
    "mnist": DatasetInfo(Shape(28, 28, 1), _DIGITS, {"train": 60_000, "test": 10_000}),
    "fashion-mnist": DatasetInfo(Shape(28, 28, 1), _CLOTHES, {"train": 60_000, "test": 10_000}),
    "cifar10": DatasetInfo(Shape(32, 32, 3), _THINGS, {"train": 50_000, "test": 10_000}),
}

MIRRORS = {
    "mnist": (
        "https://storage.googleapis.com/cvdf-datasets/mnist",
        "https://ossci-datasets.s3.amazonaws.com/mnist",
    ),
    "fashion-mnist": (
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion",
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
    ),
}

FILES: Mapping[SplitName, tuple[str, str]] = {
    "train": ("train-images-idx3-ubyte", "train-labels-idx1-ubyte"),
    "test": ("t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"),
}

SHA256: dict[str, Mapping[SplitName, tuple[str, str]]] = {
    "mnist": {
        "train": (
            "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
            "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
        ),
        "test": (
            "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
            "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
        ),
    },
    "fashion-mnist": {
        "train": (
            "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
            "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
        ),
        "test": (
            "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
            "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
        ),
    },
}

CIFAR10 = PublishedFile(
    "cifar10",
    "cifar-10-binary.tar.gz",
    "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
    ("https://www.cs.toronto.edu/~kriz", "https://cave.cs.toronto.edu/kriz"),
)


def load_named(name: str, *, search_dir: Path | None, cache_dir: Path) -> Dataset:
    """Looks in `search_dir/name/` first, then downloads into `cache_dir/name/`, once."""
    if name not in NAMED:
        raise DatasetError(f"There is no dataset named {name!r}. Use one of {', '.join(NAMED)}.")
    if name == "digits":
        return Dataset(_DIGITS, hold_out(_digits()), held_out=True)
    if name == "cifar10":
        return Dataset(_THINGS, _cifar10(CIFAR10.read(search_dir, cache_dir)))
    splits = {split: _published(name, split, search_dir, cache_dir) for split in FILES}
    return Dataset(NAMED[name].classes, splits)


def _digits() -> Split:
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = np.rint(digits.images * (255 / 16)).astype(np.uint8)  # the originals run to 16
    return Split(pixels[..., None], digits.target.astype(np.int32))


def _cifar10(archive: bytes) -> dict[SplitName, Split]:
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        files = {Path(i.name).name: file.read() for i in tar if (file := tar.extractfile(i))}

    def split(prefix: str) -> Split:
        content = b"".join(files[name] for name in sorted(files) if name.startswith(prefix))
        records = np.frombuffer(content, np.uint8).reshape(-1, 1 + cifar.PIXELS)
        return Split(np.ascontiguousarray(cifar.images_of(records)), records[:, 0].astype(np.int32))

    return {"train": split("data_batch_"), "test": split("test_batch")}


def _published(name: str, split: SplitName, search_dir: Path | None, cache_dir: Path) -> Split:
    images, labels = (
        read_idx(PublishedFile(name, file, sha256, MIRRORS[name]).read(search_dir, cache_dir), file)
        for file, sha256 in zip(FILES[split], SHA256[name][split], strict=True)
    )
    return Split(images[..., None], labels.astype(np.int32))
