"""Builds small uploads in memory."""

import io
import struct
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image


def picture(seed, height=8, width=8, channels=3):
    """Smooth, as photos are, and different for every seed."""
    coarse = np.random.default_rng(seed).integers(0, 256, (3, 3, 3), np.uint8)
    image = Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)
    return np.asarray(image)[..., :channels]


def pictures(count, *shape):
    return np.array([picture(seed, *shape) for seed in range(count)])


def encoded(pixels, kind="PNG", **options):
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels.squeeze())
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def photos(*folders, each=3):
    """{path: PNG} with different images in every folder."""
    names = [f"{folder}/{at}.png".lstrip("/") for folder in folders for at in range(each)]
    return {name: encoded(picture(seed)) for seed, name in enumerate(names)}


def zipped(files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, method)
    return file.getvalue()


def tarred(files, compression=""):
    """A content given as text is a symbolic link's target."""
    with tarfile.open(fileobj=(file := io.BytesIO()), mode=f"w:{compression}") as archive:
        for name, content in files.items():
            info = tarfile.TarInfo(name)
            if isinstance(content, str):
                info.type, info.linkname, content = tarfile.SYMTYPE, content, b""
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return file.getvalue()


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def npz(**arrays):
    return zipped({f"{name}.npy": npy(array) for name, array in arrays.items()})


def table(rows, delimiter=","):
    return "".join(delimiter.join(map(str, row)) + "\n" for row in rows).encode()


def parquet(images, metadata=None, **columns):
    cells = [{"bytes": encoded(image), "path": None} for image in images]
    pq.write_table(pa.table({"image": cells, **columns}, metadata=metadata), file := io.BytesIO())
    return file.getvalue()


def contents(dataset):
    """{pixels: class}, over all splits."""
    return {
        image.tobytes(): dataset.classes[label]
        for split in dataset.splits.values()
        for image, label in zip(split.images, split.labels, strict=True)
    }


def labelled(images, labels):
    return {image.tobytes(): str(label) for image, label in zip(images, labels, strict=True)}
