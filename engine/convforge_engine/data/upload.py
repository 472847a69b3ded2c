"""What the stages of reading an upload share: its errors, and the account given of it."""

import errno
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from convforge_engine.data.limits import Limits
from convforge_engine.errors import EngineError

Stage = Literal["unpacking", "measuring", "decoding", "storing"]

PROGRESS_SECONDS = 0.2


class UploadError(EngineError):
    code = "invalid_upload"


class LimitError(UploadError):
    code = "upload_too_large"


class Progress(NamedTuple):
    stage: Stage
    done: int  # files or images
    total: int | None


@dataclass(frozen=True, slots=True)
class Skipped:
    file: str
    reason: str


class Interrupted(BaseException):
    """Carries an error that is no fault of the upload past the handlers of those that are."""


@dataclass
class Upload:
    limits: Limits
    listener: Callable[[Progress], None]
    skipped: list[Skipped] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    _told_at: float = 0

    def skip(self, file: str, reason: str) -> None:
        self.skipped.append(Skipped(file, reason))

    def skip_unlabelled(self, file: str) -> None:
        """For a file of many images, none of which has a label."""
        self.notes.append(f"The images in {file} have no labels, and were left out.")

    def progress(self, stage: Stage, done: int, total: int | None = None) -> None:
        if (now := time.monotonic()) - self._told_at >= PROGRESS_SECONDS:
            self._told_at = now
            try:
                self.listener(Progress(stage, done, total))
            except Exception as error:
                raise Interrupted from error

    def account(self) -> str:
        """What has been left out so far, for a refusal that it may explain."""
        first = [f"{skipped.file}: {skipped.reason}." for skipped in self.skipped[:3]]
        return " ".join([*first, *self.notes[:3]])

    def nothing_usable(self) -> UploadError:
        message = f"The upload has no readable image with a label. {self.account()}"
        return UploadError(message.strip())

    def check_count(self, count: int) -> None:
        if count > self.limits.files:
            raise LimitError(
                f"The upload holds more than {self.limits.files:,} files or images, the limit. "
                "Upload a part of it."
            )


@contextmanager
def reading(name: str, kind: str) -> Iterator[None]:
    """Libraries raise all kinds of error on a damaged file. This names the file instead."""
    try:
        yield
    except EngineError:
        raise
    except Exception as error:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EMFILE):
            raise  # the machine's fault, not the file's
        cause = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        raise UploadError(
            f"{name} cannot be read as {kind}: it is damaged or cut short ({cause}). "
            "Save or copy it again."
        ) from error
