"""Finds the files that the user's paths stand for."""

import os
import stat
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from convforge_client.errors import ConvforgeError

AnyPath = str | os.PathLike[str]
SYSTEM_NAMES = {"__macosx", "@eadir", "thumbs.db", "desktop.ini"}


class LocalFile(NamedTuple):
    path: str
    size: int
    problem: str | None = None  # why it cannot be read


def as_list(paths: AnyPath | Iterable[AnyPath]) -> list[str]:
    """Raises unless each exists."""
    several = [paths] if isinstance(paths, str | os.PathLike) else paths
    found = [os.path.expanduser(path) for path in several]
    for path in found:
        if not os.path.exists(path):
            raise ConvforgeError(f"There is no file or folder {path}.")
    return found


def walk(path: str, above: tuple[str, ...] = ()) -> Iterator[LocalFile]:
    """The file, or all in the folder but hidden and system ones, in order. Follows links."""
    try:
        status = os.stat(path)
        if stat.S_ISREG(status.st_mode):
            readable = os.access(path, os.R_OK)
            yield LocalFile(path, status.st_size, None if readable else "permission denied")
        elif not stat.S_ISDIR(status.st_mode):
            yield LocalFile(path, 0, "not an ordinary file")
        elif (real := os.path.realpath(path)) not in above:
            for name in sorted(os.listdir(path)):
                if not name.startswith(".") and name.lower() not in SYSTEM_NAMES:
                    yield from walk(os.path.join(path, name), (*above, real))
    except FileNotFoundError:
        yield LocalFile(path, 0, "a link to nothing")
    except OSError as error:
        yield LocalFile(path, 0, str(error.strerror).lower())
