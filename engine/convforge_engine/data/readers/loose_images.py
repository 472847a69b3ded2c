"""Labels image files by the tables that come with them, or else by their folders."""

import re
from collections import Counter
from dataclasses import replace

from convforge_engine.data.members import Member
from convforge_engine.data.naming import listed
from convforge_engine.data.readers.examples import ImageFile
from convforge_engine.data.readers.folders import read_folders
from convforge_engine.data.readers.image_index import ImageIndex
from convforge_engine.data.readers.labels_table import read_labels_table
from convforge_engine.data.readers.tables import NoLabelsError
from convforge_engine.data.upload import Upload, UploadError


def read_loose_images(
    images: list[Member], tables: list[Member], upload: Upload
) -> list[ImageFile]:
    try:
        by_folder = read_folders(images)
    except UploadError as error:
        if not (found := _by_tables(images, tables, upload)):
            raise UploadError(f"{error} {upload.account()}".strip()) from error
    else:
        if _look_like_classes({file.label for file in by_folder}):
            found = _by_folders_or_tables(by_folder, images, tables, upload)
        else:
            found = _by_tables(images, tables, upload) or by_folder
    _report_unlabelled(images, found, upload)
    return sorted(found, key=lambda file: file.member.name)


def _look_like_classes(folders: set[str]) -> bool:
    """Not `images` alone, nor `images_1` beside `images_2`."""
    return len({re.sub(r"(?<=\D)\d+$", "", name) for name in folders}) > 1


def _by_folders_or_tables(
    by_folder: list[ImageFile], images: list[Member], tables: list[Member], upload: Upload
) -> list[ImageFile]:
    """Both where they agree. Otherwise the tables, if they label most of the images."""
    trial = replace(upload, skipped=[], notes=[])
    try:
        by_table = _by_tables(images, tables, trial)
    except NoLabelsError as error:  # perhaps a list of sizes or sources
        upload.notes.append(f"The folders give the classes. {error}")
        return by_folder
    if not by_table:
        return by_folder
    labels = {file.member: file.label for file in by_table}
    agree = all(labels.get(file.member, file.label) == file.label for file in by_folder)
    agree &= not {file.label for file in by_folder}.isdisjoint(labels.values())
    if not agree and 2 * len(by_table) < len(by_folder):
        upload.notes.append(
            f"The folders give the classes, since {listed(table.name for table in tables)} "
            f"labels only {len(by_table):,} of the images."
        )
        return by_folder
    upload.skipped += trial.skipped
    upload.notes += trial.notes
    return by_table + [file for file in by_folder if agree and file.member not in labels]


def _by_tables(images: list[Member], tables: list[Member], upload: Upload) -> list[ImageFile]:
    # A competition's sample submission labels the test images with made-up values.
    tables = [table for table in tables if "submission" not in table.base.casefold()]
    if not tables:
        return []
    index = ImageIndex(images)
    found: dict[Member, ImageFile] = {}
    used, unclear = [], []
    for table in tables:
        try:
            files = read_labels_table(table, index, upload)
        except NoLabelsError as error:
            unclear.append(error)
            continue
        used += [table.name] if files else []
        for file in files:
            earlier = found.setdefault(file.member, file)
            if earlier.label.casefold() != file.label.casefold():
                raise UploadError(
                    f"{file.member.name} has two labels in {listed(used)}: {earlier.label[:80]!r} "
                    f"and {file.label[:80]!r}. An image can have only one."
                )
            if earlier.split == "train":  # one table may list all, and another the test images
                found[file.member] = file
    if unclear and not found:
        raise unclear[0]
    upload.notes += [f"A table was not used. {error}" for error in unclear]
    if used:
        upload.notes.append(f"The labels come from {listed(used)}.")
    else:
        upload.notes.append(
            f"No row of {listed(table.name for table in tables)} both names one of the images, "
            f"such as {images[0].name}, and gives it a label."
        )
    return list(found.values())


def _report_unlabelled(images: list[Member], found: list[ImageFile], upload: Upload) -> None:
    """A whole folder without labels, such as a competition's test images, takes one note."""
    if len(found) == len(images):
        return
    labelled = {file.member for file in found}
    in_use = {member.folders for member in labelled}
    left = [image for image in images if image not in labelled]
    counts = Counter(image.folders for image in left)
    whole = {folder: n for folder, n in counts.items() if folder not in in_use and folder and n > 1}
    for image in left:
        if image.folders not in whole:
            upload.skip(image.name, "it has no label: no class folder or table row gives it one")
    if whole:
        upload.notes.append(
            f"{sum(whole.values()):,} images in {listed('/'.join(folder) for folder in whole)} "
            "have no labels, and were left out."
        )
