"""Wires one process to the database and the file store. Processes share nothing else."""

from collections.abc import Iterator
from contextlib import contextmanager

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError

from convforge_engine.checkpoint import TrainedModel
from convforge_server.arrays import Arrays
from convforge_server.bell import Bell, FolderBell
from convforge_server.datasets import Datasets
from convforge_server.errors import StartupError, cause
from convforge_server.files import open_files
from convforge_server.jobs import Jobs
from convforge_server.new_jobs import NewJob
from convforge_server.pairing import pair
from convforge_server.queue import Queue
from convforge_server.records import Job
from convforge_server.scratch import Scratch
from convforge_server.settings import Settings
from convforge_server.store.batches import Batches
from convforge_server.store.database import open_postgres, open_sqlite, read_all, upgrading
from convforge_server.store.dataset_queries import DatasetQueries
from convforge_server.store.job_queries import JobQueries
from convforge_server.store.quotas import Quotas
from convforge_server.store.tables import jobs
from convforge_server.store.workers import Workers
from convforge_server.sweeps.queries import SweepQueries
from convforge_server.sweeps.writes import Sweeps


class Services:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        with _needing("postgres"):
            self.database, self.bell = _open_database(settings)
        self.scratch = Scratch(settings.data_dir / "scratch")
        location = settings.storage_url or str(settings.data_dir / "files")
        with _needing("s3"):
            self.files = open_files(location, self.scratch)
        self.queue = Queue(self.database, self.bell)
        self.workers = Workers(self.database, settings.worker_timeout_seconds)
        self.queries = JobQueries(self.database, self.workers)
        self.jobs = Jobs(self.database, self.queries, self.queue, self.files, self.bell)
        self.sweep_queries = SweepQueries(self.database, self.workers)
        self.sweeps = Sweeps(self.database, self.sweep_queries, self.jobs)
        self.dataset_queries = DatasetQueries(self.database, self.workers)
        self.new_jobs = Batches[NewJob, Job](
            lambda new_jobs: self.queries.describe_all(self.jobs.create(new_jobs))
        )
        self.datasets = Datasets(
            self.database, self.dataset_queries, self.queue, self.files, self.bell
        )
        self.quotas = Quotas(self.database, settings)
        self.arrays = Arrays(settings, self.dataset_queries, self.files)

    def trained_model(self, job_id: str) -> TrainedModel:
        return TrainedModel.from_safetensors(self.files.read(self.queries.model_file(job_id)))

    def prepare(self) -> None:
        """Creates or upgrades what the server keeps. Servers that start together take turns."""
        from convforge_server.store.schema import upgrade  # workers start sooner without Alembic

        folder = self.settings.data_dir
        in_folder = f"{folder} as the data folder", "--data-dir or CONVFORGE_DATA_DIR"
        in_postgres = "PostgreSQL", "CONVFORGE_DATABASE_URL, and that the server is running"
        in_store = f"{self.files.location} for files", "CONVFORGE_STORAGE_URL, and access to it"
        with _explaining(OSError, *in_folder):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.scratch.sweep()
            with (
                _explaining(DBAPIError, *in_postgres if self.settings.database_url else in_folder),
                upgrading(self.database),
            ):
                upgrade(self.database)
                self.queue.prepare()
                with _explaining(OSError, *in_store):
                    pair(self.database, self.files)

    def sweep(self) -> None:
        """Removes what killed processes left. Safe at any time, and on several machines at once."""
        self.scratch.sweep()
        self.datasets.sweep()
        # Listed first: a job has its row before it has any file.
        folders = self.files.keys("jobs")
        known = {f"jobs/{row.id}" for row in read_all(self.database, sa.select(jobs.c.id))}
        for key in folders - known:
            self.files.delete(key)


def _open_database(settings: Settings) -> tuple[sa.Engine, Bell]:
    folder = settings.data_dir
    if not settings.database_url:
        return open_sqlite(folder / "convforge.sqlite"), FolderBell(folder / "bells")
    from convforge_server.postgres_bell import PostgresBell

    database = open_postgres(settings.database_url)
    return database, PostgresBell(database.url)


@contextmanager
def _needing(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        advice = f'From the project\'s folder, run: pip install ".[server,{extra}]"'
        raise StartupError(f"These settings need the {extra} extra. {advice}") from error


@contextmanager
def _explaining(kind: type[Exception], what: str, setting: str) -> Iterator[None]:
    try:
        yield
    except kind as error:
        why = (getattr(error, "strerror", None) or cause(error)).rstrip(".")
        raise StartupError(f"Cannot use {what}: {why}. Check {setting}.") from error
