"""Opens archives and compressed files, however nested, and tells what kind each file is."""

import bz2
import gzip
import lzma
import posixpath
import re
import stat
import struct
import tarfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import IO, Any

from joblib import cpu_count

from convforge_engine.data.kinds import Kind, is_image_suffix, kind_of
from convforge_engine.data.members import CHUNK_BYTES, Member, Spool
from convforge_engine.data.naming import clean_path, clean_text, is_clutter, split_mentioned
from convforge_engine.data.upload import LimitError, Upload, UploadError, reading

MAX_DEPTH = 8
THREADED_BYTES = 2**18  # a zip's smaller files unpack faster than a thread can be handed them

_OPENERS: dict[Kind, Callable[..., Any]] = {"gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open}
_PACKED_SUFFIX = re.compile(r"\.(gz|gzip|bz2|xz)$", re.IGNORECASE)


def unpack(files: Iterable[Member], spool: Spool, upload: Upload) -> dict[Kind, list[Member]]:
    """The upload's files by kind, in order of name, without clutter."""
    unpacker = _Unpacker(spool, upload)
    files = list(files)
    for file in files:
        name = clean_path(file.name) or "upload"
        unpacker.add(file._replace(name=name), 0, alone=len(files) == 1)
    for members in unpacker.found.values():
        members.sort(key=lambda member: member.name)
    return unpacker.found


class _Unpacker:
    def __init__(self, spool: Spool, upload: Upload) -> None:
        self.found: dict[Kind, list[Member]] = defaultdict(list)
        self._spool = spool
        self._upload = upload
        self._count = 0

    def add(self, member: Member, depth: int, *, alone: bool = False) -> None:
        if is_clutter(member.name):
            return
        if depth > MAX_DEPTH:
            raise LimitError(f"{member.name} lies in more than {MAX_DEPTH} nested archives.")
        kind = kind_of(member)
        if kind in _OPENERS:
            with reading(member.name, kind), member.open() as file, _OPENERS[kind](file) as stream:
                inner = self._spool.add(_PACKED_SUFFIX.sub("", member.name), self._chunks(stream))
            self.add(inner, depth + 1, alone=alone)
        elif kind in ("zip", "tar"):
            with reading(member.name, f"a {kind} archive"), member.open() as file:
                entries = self._zip(member, file) if kind == "zip" else self._tar(member, file)
            for entry in entries:
                self.add(entry._replace(name=_placed(entry.name, member, alone)), depth + 1)
        else:
            self.found[kind].append(member)
            if depth == 0:
                self._count_file()

    def _count_file(self) -> None:
        self._count += 1
        self._upload.check_count(self._count)
        self._upload.progress("unpacking", self._count)

    def _chunks(self, stream: IO[bytes], size: int = CHUNK_BYTES) -> Iterator[bytes]:
        while chunk := stream.read(size):
            self._upload.progress("unpacking", self._count)
            yield chunk

    def _tar(self, archive: Member, file: IO[bytes]) -> list[Member]:
        entries, links = [], {}
        with tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as tar:
            while info := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]  # or it keeps every header
                self._count_file()
                name = _tar_name(info.name)
                if info.size < 0:
                    raise ValueError("a file's length is negative")
                if info.issym() or info.islnk():
                    folder = posixpath.dirname(name) if info.issym() else ""
                    links[name] = posixpath.normpath(posixpath.join(folder, info.linkname))
                elif info.issparse() and (stream := tar.extractfile(info)):
                    self._spool.check_room(info.size)
                    entries.append(self._spool.add(name, self._chunks(stream)))
                elif info.isreg():
                    offset = archive.offset + info.offset_data
                    entries.append(Member(name, archive.path, offset, info.size))
            file.seek(tar.offset)  # tarfile takes a bad header for the end
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise EOFError("it has no proper end")
        return entries + self._linked(links, entries)

    def _zip(self, archive: Member, file: IO[bytes]) -> list[Member]:
        if end := zipfile._EndRecData(file):  # type: ignore[attr-defined]
            # Before the list of files is read, since that takes memory in step with its length.
            self._upload.check_count(max(end[4], end[5] // 500))
        with zipfile.ZipFile(file) as zipped:
            places, links = [], {}
            for info in zipped.infolist():
                self._count_file()
                name = _zip_name(info)
                if info.filename.endswith(("/", "\\")) or is_clutter(name):
                    continue
                if info.flag_bits & 1:
                    raise UploadError(f"{archive.name} needs a password. Zip it without one.")
                if stat.S_ISLNK(info.external_attr >> 16):
                    with zipped.open(info) as stream:
                        target = stream.read(4096).decode(errors="replace")
                    links[name] = posixpath.normpath(posixpath.join(name, "..", target))
                else:
                    places.append((info, self._spool.reserve(name, info.file_size)))
            entries = self._unzip(zipped, places)
        return entries + self._linked(links, entries)

    def _unzip(
        self, zipped: zipfile.ZipFile, places: list[tuple[zipfile.ZipInfo, Member]]
    ) -> list[Member]:
        def extract(place: tuple[zipfile.ZipInfo, Member]) -> Member | None:
            info, member = place
            try:
                with zipped.open(info) as stream:
                    size = CHUNK_BYTES
                    if info.compress_type > zipfile.ZIP_DEFLATED:
                        # With these methods zipfile unpacks all it reads, however large that gets.
                        size = stream.MIN_READ_SIZE = 128  # type: ignore[attr-defined]
                    self._spool.fill(member, self._chunks(stream, size))
            except NotImplementedError as error:
                raise UploadError(
                    f"{member.name} is zipped by a method that cannot be read here, such as "
                    "Deflate64. Unpack the archive and upload the folder."
                ) from error
            except (zipfile.BadZipFile, zlib.error, EOFError):
                if not is_image_suffix(member.suffix):
                    raise
                self._upload.skip(member.name, "it is damaged in the archive")
                return None
            return member

        entries = [extract(place) for place in places if place[1].size < THREADED_BYTES]
        with ThreadPoolExecutor(cpu_count()) as pool:
            entries += pool.map(extract, (p for p in places if p[1].size >= THREADED_BYTES))
        return [entry for entry in entries if entry]

    def _linked(self, links: dict[str, str], entries: list[Member]) -> list[Member]:
        """A link counts only where it names a file in its own archive."""
        by_name = {entry.name: entry for entry in entries} if links else {}
        linked = []
        for name, target in links.items():
            if entry := by_name.get(clean_text(target)):
                linked.append(entry._replace(name=name))
            elif not is_clutter(name):
                self._upload.skip(name, "it is a link, and not to a file in the archive")
        return linked


def _placed(name: str, archive: Member, alone: bool) -> str:
    """An archive counts as a folder where its name may be a class or a split, as in `cats.zip`."""
    stem = re.sub(r"(\.tar)?\.\w+$", "", archive.base)
    is_folder = not alone and ("/" not in name or split_mentioned(stem))
    return "/".join([*archive.folders, *([stem] if is_folder else []), name])


def _tar_name(name: str) -> str:
    return _legacy_name(name.encode(errors="surrogateescape"), "latin-1")


def _zip_name(info: zipfile.ZipInfo) -> str:
    extra = info.extra
    while len(extra) >= 4:
        tag, length = struct.unpack_from("<HH", extra)
        if tag == 0x7075 and length > 5:  # Info-ZIP's Unicode Path: a version, a checksum, the name
            return clean_path(extra[9 : 4 + length].decode(errors="replace"))
        extra = extra[4 + length :]
    if info.flag_bits & 0x800:
        return clean_path(info.filename)
    return _legacy_name(info.filename.encode("cp437"), "cp437")


def _legacy_name(name: bytes, encoding: str) -> str:
    """Most archivers write UTF-8 without saying so."""
    with suppress(UnicodeDecodeError):
        return clean_path(name.decode())
    return clean_path(name.decode(encoding))
