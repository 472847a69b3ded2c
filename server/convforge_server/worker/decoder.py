"""Runs one attempt at turning an upload into a dataset."""

from contextlib import suppress

from convforge_engine.data.ingest import ingest
from convforge_engine.data.members import Member
from convforge_engine.data.upload import Progress
from convforge_server.datasets import folder_bytes, upload_key
from convforge_server.errors import NotFoundError, QuotaError
from convforge_server.queue import Attempt
from convforge_server.records import DatasetProgress, Failure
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
        with recording_failure(attempt, self._datasets.fail):
            try:
                with suppress(_UnwantedError, NotFoundError):
                    self._decode(attempt)
            except QuotaError as error:
                self._datasets.fail(attempt, Failure(code=error.code, message=str(error)))

    def _decode(self, attempt: Attempt) -> None:
        def report(progress: Progress) -> None:
            if not self._datasets.report(attempt, DatasetProgress.model_validate(progress)):
                raise _UnwantedError

        report(Progress("unpacking", 0, None))
        services = self._services
        row = services.dataset_queries.row(attempt.id)
        services.scratch.sweep()  # the last worker here may have died decoding
        with services.files.on_disk(upload_key(row.id)) as upload, services.scratch.folder() as own:
            manifest, spool, arrays = Manifest.read(upload), upload / SPOOL, own / "arrays"
            files = (Member(name, spool, offset, size) for name, offset, size in manifest.parts)
            limits = services.settings.limits
            summary = ingest(files, arrays, size=manifest.size, limits=limits, progress=report)
            services.quotas.check_storage(row.owner, folder_bytes(arrays) - row.stored_bytes)
            self._datasets.succeed(attempt, row.owner, summary, arrays)
