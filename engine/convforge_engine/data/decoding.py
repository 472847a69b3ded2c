"""Decodes image files on every core, into a scratch file rather than memory."""

from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from convforge_engine.data.copies import group_copies
from convforge_engine.data.dataset import Digests, Shape, SplitName, digests_of
from convforge_engine.data.images import ImageRule, Original, UnreadableImageError, measure
from convforge_engine.data.limits import MAX_FILE_BYTES
from convforge_engine.data.members import Member
from convforge_engine.data.pool import TASK_BYTES, Pool
from convforge_engine.data.readers.examples import ImageFile
from convforge_engine.data.sizing import Originals, Size, choose_rule
from convforge_engine.data.upload import Upload

TASK_FILES = 500
SAMPLE_FILES = 100
HEADER_BYTES = 2**17


@dataclass(frozen=True)
class Decoded:
    """The usable images of an upload, whose pixels lie one after another in `path`."""

    path: Path
    rule: ImageRule
    names: list[str]
    labels: list[str]
    splits: list[SplitName]
    digests: Digests
    groups: Digests
    originals: Originals


def decode_files(files: list[ImageFile], size: Size | None, path: Path, upload: Upload) -> Decoded:
    with closing(Pool(files, upload)) as pool:
        # Images that all look alike need no survey: a wrong guess is caught below.
        sample = files[:: 1 + len(files) // SAMPLE_FILES]
        originals = _survey(sample, pool)
        if len(sample) < len(files) and len(np.unique(originals, axis=0)) > 1 and not size:
            originals = _survey(files, pool)
        if not len(originals):
            originals = np.ones((1, 3), np.int32)
        rule = choose_rule(originals, len(files), size, upload.limits)
        while True:
            files, digests, originals = _decode(files, rule, path, pool, upload)
            if rule == (right := choose_rule(originals, len(files), size, upload.limits)):
                break
            rule = right
    names = [file.member.name for file in files]
    labels, splits = [file.label for file in files], [file.split for file in files]
    groups = group_copies(path, Shape(rule.height, rule.width, rule.channels), digests, labels)
    return Decoded(path, rule, names, labels, splits, digests, groups, originals)


def _survey(files: list[ImageFile], pool: Pool) -> Originals:
    tasks = pool.run(_measure_task, files, TASK_FILES, "measuring")
    return np.concatenate([originals for _, originals in tasks])


def _decode(
    files: list[ImageFile], rule: ImageRule, path: Path, pool: Pool, upload: Upload
) -> tuple[list[ImageFile], Digests, Originals]:
    kept, digests, originals = [], [], []
    most = min(TASK_FILES, 1 + TASK_BYTES // (rule.height * rule.width * rule.channels))
    with path.open("wb") as scratch:
        for task, result in pool.run(partial(_decode_task, rule), files, most, "decoding"):
            pixels, task_digests, task_originals, reasons = result
            scratch.write(pixels)
            digests.append(task_digests)
            originals.append(task_originals)
            for file, reason in zip(task, reasons, strict=True):
                if reason:
                    upload.skip(file.member.name, reason)
                else:
                    kept.append(file)
    if not kept:
        raise upload.nothing_usable()
    return kept, np.concatenate(digests), np.concatenate(originals)


def _measure_task(members: list[Member]) -> Originals:
    originals = []
    for member in members:
        with suppress(UnreadableImageError):
            try:
                originals.append(measure(member.read(HEADER_BYTES)))
            except UnreadableImageError:
                originals.append(measure(_content(member)))
    return np.array(originals, np.int32).reshape(-1, 3)


def _decode_task(
    rule: ImageRule, members: list[Member]
) -> tuple[bytes, Digests, Originals, list[str | None]]:
    images = np.empty((len(members), rule.height, rule.width, rule.channels), np.uint8)
    originals: list[Original] = []
    reasons: list[str | None] = []
    for member in members:
        try:
            images[len(originals)], original = rule.decode(_content(member))
        except UnreadableImageError as error:
            reasons.append(str(error))
        else:
            originals.append(original)
            reasons.append(None)
    images = images[: len(originals)]
    sizes = np.array(originals, np.int32).reshape(-1, 3)
    return images.tobytes(), digests_of(images), sizes, reasons


def _content(member: Member) -> bytes:
    if member.size > MAX_FILE_BYTES:
        raise UnreadableImageError(f"it is over the limit of {MAX_FILE_BYTES // 10**6} MB a file")
    return member.read()
