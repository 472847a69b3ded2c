"""Runs one attempt at turning an upload into a dataset."""

from contextlib import suppress

from convforge_engine.data.ingest import ingest
from convforge_engine.data.members import Member
from convforge_engine.data.upload import Progress
from convforge_server.datasets import UPLOADS
from convforge_server.queue import Attempt
from convforge_server.records import DatasetProgress
from convforge_server.services import Services
from convforge_server.upload import SPOOL, Manifest
from convforge_server.worker.failures import recording_failure


class _UnwantedError(Exception):
    """The dataset was deleted, or given to another worker."""


class Decoder:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._datasets = services.datasets

    def run(self, attempt: Attempt) -> None:
        """If this raises, the process cannot be trusted with another upload."""
        with recording_failure(attempt, self._datasets.fail), suppress(_UnwantedError):
            self._decode(attempt)

    def _decode(self, attempt: Attempt) -> None:
        def report(progress: Progress) -> None:
            if not self._datasets.report(attempt, DatasetProgress.model_validate(progress)):
                raise _UnwantedError

        report(Progress("unpacking", 0, None))
        upload = self._services.files.path(f"{UPLOADS}/{attempt.id}")
        manifest, spool = Manifest.read(upload), upload / SPOOL
        files = (Member(name, spool, offset, size) for name, offset, size in manifest.parts)
        limits = self._services.settings.limits
        with self._services.scratch.folder() as scratch:
            arrays = scratch / "arrays"
            summary = ingest(files, arrays, size=manifest.size, limits=limits, progress=report)
            self._datasets.succeed(attempt, summary, arrays)
