"""Logs go to standard error. Warnings and errors are also kept in the data folder."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from logging.handlers import RotatingFileHandler

from convforge_server.settings import Settings

LOG_FILE = "server.log"
LOG_FILE_BYTES = 10**7  # then it replaces server.log.1

_subject = ContextVar("subject", default="")


@contextmanager
def about(id_: str, kind: str = "job") -> Iterator[None]:
    """Every line that this thread logs meanwhile names the job, whichever library logs it."""
    token = _subject.set(f"{kind} {id_}")
    try:
        yield
    finally:
        _subject.reset(token)


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        if (subject := _subject.get()) not in record.message:
            record.message = f"{subject}: {record.message}"
        return super().formatMessage(record)


def configure_logging(settings: Settings) -> None:
    kept = RotatingFileHandler(
        settings.data_dir / LOG_FILE, "a", LOG_FILE_BYTES, 1, encoding="utf-8", delay=True
    )
    kept.setLevel(logging.WARNING)
    handlers: list[logging.Handler] = [logging.StreamHandler(), kept]
    for handler in handlers:
        handler.setFormatter(_Formatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(handlers=handlers)
    logging.raiseExceptions = False  # on a full disk, standard error still has the line
    logging.getLogger("convforge_server").setLevel(logging.INFO)
    # With a handler, DBOS adds none of its own. The supervisor reports an outage, and only once.
    queue = logging.getLogger("dbos")
    queue.addHandler(logging.NullHandler())
    queue.addFilter(lambda record: "OperationalError" not in record.getMessage())
    logging.getLogger("python_multipart").setLevel(logging.ERROR)  # its sender is told instead
