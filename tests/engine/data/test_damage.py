"""A damaged file gives a dataset or a clear refusal: never a crash, a hang or leftovers."""

import gzip
import random
import shutil
import zipfile

import numpy as np
import pytest

from convforge_engine.data.images import UnreadableImageError
from convforge_engine.data.upload import UploadError
from tests.engine.data import test_arrays as arrays
from tests.engine.data import test_images as images
from tests.engine.data import test_tables as tables
from tests.engine.data.files import encoded, npy, npz, parquet, photos, table, tarred, zipped

TRIALS = 60
PETS = photos("train/cat", "train/dog", "test/cat", each=2)
RECORDS = (np.arange(6 * 3073) % 251 % 2).astype("u1").tobytes()
UPLOADS = {  # the first file of each is the one damaged
    "zip": {"x.zip": zipped(PETS)},
    "stored zip": {"x.zip": zipped(PETS, zipfile.ZIP_STORED)},
    "tar": {"x.tar": tarred(PETS | {"train/cat/链接.png": "0.png"}).rstrip(b"\0") + bytes(2048)},
    "tar.xz": {"x.tar.xz": tarred(PETS, "xz")},
    "gzip": {"x.csv.gz": gzip.compress(table(tables.PIXEL_ROWS), mtime=0)},
    "idx images": arrays.IDX,
    "idx labels": dict(reversed(arrays.IDX.items())),
    "npz": {"x.npz": npz(x=arrays.X, y=arrays.Y)},
    "npy images": {"x.npy": npy(arrays.X[:, :5, :5] / 255), "y.npy": npy(arrays.Y)},
    "npy labels": {"y.npy": npy(arrays.NAMES[arrays.Y]), "x.npy": npy(arrays.X)},
    "one-hot": {"y.npy": npy(np.eye(3)[arrays.Y]), "x.npy": npy(arrays.X)},
    "cifar": {"data_batch_1.bin": RECORDS, "batches.meta.txt": b"a\nb\n"},
    "cifar names": {"batches.meta.txt": b"a\nb\n", "data_batch_1.bin": RECORDS},
    "parquet": {"x.parquet": parquet(arrays.X[:6], arrays.METADATA, label=arrays.Y[:6])},
    "pixel table": {"x.csv": table(tables.PIXEL_ROWS)},
    "bare pixel table": {"x.csv": table(tables.PIXEL_ROWS[1:])},
    "labels table": {"x.csv": table(tables.LABEL_ROWS)} | tables.FILES,
    "json lines": {"x.jsonl": tables.json_lines(tables.LABEL_ROWS)} | tables.FILES,
    "workbook": {"x.xlsx": tables.workbook(tables.LABEL_ROWS)} | tables.FILES,
}
INSERTS = [
    b"\xff" * 4,
    bytes(4),
    b"\n",
    b'"',
    b",",
    b";",
    b"-",
    b"9" * 12,
    b"1e999",
    b"nan",
    b"\xb2",
]


def damaged(content, seed):
    """Cut short, or with bytes changed, added or lost, most often near either end."""
    chance = random.Random(seed)
    content = bytearray(content)
    for _ in range(chance.choice([1, 1, 2, 8])):
        at = chance.choice([1, 1, -1]) * int(len(content) * chance.random() ** 3)
        insert = chance.choice([*INSERTS, *[chance.randbytes(1)] * 8])
        removed = chance.choice([len(insert)] * 6 + [0, 0, 40, len(content)])
        content[at : at + removed or None] = insert
    return bytes(content)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("kind", UPLOADS)
def test_a_damaged_upload_is_read_or_refused(upload, tmp_path, kind):
    files = UPLOADS[kind]
    name, content = next(iter(files.items()))
    upload(files)
    shutil.rmtree(tmp_path / "dataset-0")
    refusals = []
    for seed in range(TRIALS):
        try:
            summary, dataset = upload(files | {name: damaged(content, seed)})
        except UploadError as error:
            refusals.append(str(error))
        else:
            assert dataset.info == summary.info
            shutil.rmtree(tmp_path / f"dataset-{seed + 1}")
        assert not list(tmp_path.glob("dataset-*"))
        (tmp_path / f"parts-{seed + 1}").unlink()
    assert refusals
    assert all(message.endswith(".") and len(message) < 1500 for message in refusals)


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "HEIF", "AVIF"])
def test_a_damaged_image_is_decoded_or_unreadable(kind):
    content = encoded(images.UPRIGHT, kind)
    unreadable = 0
    for seed in range(TRIALS):
        try:
            assert images.RULE.apply(damaged(content, seed)).shape == (48, 64, 3)
        except UnreadableImageError:
            unreadable += 1
    assert unreadable
