"""Runs one attempt at turning an upload into a dataset."""

from contextlib import ExitStack, suppress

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
from convforge_server.worker.outages import Patience


class _UnwantedError(Exception):
    """The dataset was deleted, or given to another worker."""


class Decoder:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._datasets = services.datasets
        self._patience = Patience()

    def run(self, attempt: Attempt) -> None:
        """If this raises, the process cannot be trusted with another upload."""
        with recording_failure(attempt, self._fail), suppress(_UnwantedError, NotFoundError):
            try:
                self._decode(attempt)
            except QuotaError as error:
                self._fail(attempt, Failure(code=error.code, message=str(error)))

    def _decode(self, attempt: Attempt) -> None:
        services, patiently = self._services, self._patience.database

        def report(progress: Progress) -> None:
            if not patiently(
                self._datasets.report, attempt, DatasetProgress.model_validate(progress)
            ):
                raise _UnwantedError

        report(Progress("unpacking", 0, None))
        row = patiently(services.dataset_queries.row, attempt.id)
        services.scratch.sweep()  # the last worker here may have died decoding
        with ExitStack() as stack:
            key, limits = upload_key(row.id), services.settings.limits
            upload = self._patience.storage(
                lambda: stack.enter_context(services.files.on_disk(key))
            )
            arrays = stack.enter_context(services.scratch.folder()) / "arrays"
            manifest, spool = Manifest.read(upload), upload / SPOOL
            files = (Member(name, spool, offset, size) for name, offset, size in manifest.parts)
            summary = ingest(files, arrays, size=manifest.size, limits=limits, progress=report)
            stored_bytes = folder_bytes(arrays)
            patiently(services.quotas.check_storage, row.owner, stored_bytes - row.stored_bytes)
            self._patience.storage(lambda: self._datasets.store_arrays(attempt, arrays))
        patiently(self._datasets.succeed, attempt, row.owner, summary, stored_bytes)

    def _fail(self, attempt: Attempt, failure: Failure) -> None:
        self._patience.database(self._datasets.fail, attempt, failure)
