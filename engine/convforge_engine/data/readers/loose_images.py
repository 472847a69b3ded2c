"""Labels image files by the tables that come with them, or else by their folders."""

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
    by_folder: list[ImageFile] = []
    try:
        by_folder = read_folders(images)
    except UploadError:
        if not (found := _by_tables(images, tables, upload)):
            raise
    else:
        found = _by_tables_or_folders(images, tables, by_folder, upload)
    _report_unlabelled(images, found, upload)
    return sorted(found, key=lambda file: file.member.name)


def _by_tables_or_folders(
    images: list[Member], tables: list[Member], by_folder: list[ImageFile], upload: Upload
) -> list[ImageFile]:
    classes = {file.label for file in by_folder}
    trial = replace(upload, skipped=[], notes=[])
    try:
        by_table = _by_tables(images, tables, trial)
    except NoLabelsError as error:
        # Perhaps a list of sizes or sources, unless the folders are no classes either.
        if (
            len(classes) < 2
            or len({"".join(filter(str.isalpha, name)) for name in classes} - {""}) == 1
        ):
            raise
        upload.notes.append(f"The folders give the classes. {error}")
        return by_folder
    if not by_table and len(classes) < 2 and tables:
        upload.notes.append(
            f"No row of {listed(table.name for table in tables)} both names one of the images, "
            f"such as {images[0].name}, and gives it a label."
        )
    same_classes = bool(classes & {file.label for file in by_table})
    if not by_table or (
        len(classes) > 1 and not same_classes and 2 * len(by_table) < len(by_folder)
    ):
        return by_folder
    upload.skipped += trial.skipped
    upload.notes += trial.notes
    labelled = {file.member for file in by_table}
    return by_table + [file for file in by_folder if same_classes and file.member not in labelled]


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
