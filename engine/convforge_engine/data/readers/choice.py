"""Picks the reader for an upload: that of the format which holds most of its bytes."""

from collections.abc import Mapping

from convforge_engine.data.kinds import Kind
from convforge_engine.data.members import Member, Spool
from convforge_engine.data.naming import listed
from convforge_engine.data.readers.arrays import read_arrays
from convforge_engine.data.readers.cifar import read_cifar
from convforge_engine.data.readers.examples import ImageArray, ImageFile
from convforge_engine.data.readers.loose_images import read_loose_images
from convforge_engine.data.readers.parquet import read_parquet
from convforge_engine.data.readers.pixel_table import is_pixel_table, read_pixel_table
from convforge_engine.data.upload import Upload, UploadError

MAX_TEXT_FILES = 50  # more than this are captions or boxes, one for each image

_UNSUPPORTED = {
    "7z", "rar", "zst", "xls", "ods", "numbers", "json", "h5", "hdf5", "mat", "pkl", "arrow"
}  # fmt: skip


def read(
    files: Mapping[Kind, list[Member]], spool: Spool, upload: Upload
) -> tuple[list[ImageFile], list[ImageArray]]:
    """One of the two lists is empty."""
    tables = files["table"]
    if files["image"] and sum(table.suffix == "txt" for table in tables) > MAX_TEXT_FILES:
        tables = [table for table in tables if table.suffix != "txt"]
    # A table beside many images gives their labels or their features, not pixels.
    pixel_tables = [t for t in tables if is_pixel_table(t)] if len(files["image"]) < 20 else []
    formats = [
        files["image"], files["parquet"], files["npy"] + files["idx"], files["cifar"], pixel_tables
    ]  # fmt: skip
    chosen = max(formats, key=lambda members: (sum(m.size for m in members), len(members)))
    if not chosen:
        raise _nothing_to_read(files["other"] + tables)
    unused = [member for members in formats if members is not chosen for member in members]
    if unused := unused + [member for member in files["other"] if member.suffix in _UNSUPPORTED]:
        upload.notes.append(f"These files were not used: {listed(m.name for m in unused)}.")
    if chosen is files["image"]:
        return read_loose_images(chosen, tables, upload), []
    if chosen is files["parquet"]:
        return read_parquet(chosen, spool, upload), []
    if chosen is files["cifar"]:
        return [], read_cifar(chosen, tables, upload)
    if chosen is pixel_tables:
        return [], [array for table in chosen for array in read_pixel_table(table, spool, upload)]
    return [], read_arrays(files["npy"], files["idx"], upload)


def _nothing_to_read(others: list[Member]) -> UploadError:
    if any(member.base in ("data_batch_1", "batches.meta", "meta") for member in others):
        return UploadError(
            "This is CIFAR's Python version, whose pickles are not safe to load. "
            "Upload its binary version."
        )
    held = listed(member.name for member in others) or "no files but hidden ones"
    return UploadError(
        f"The upload has no images: it holds {held}. Upload images in class folders or with a "
        "labels table (loose, or in a zip or tar), or a pixel CSV, .npz, IDX, Parquet or CIFAR "
        "binary file."
    )
