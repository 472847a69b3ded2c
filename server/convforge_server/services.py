"""Wires one process to the data folder. The API and the workers share nothing else."""

import fcntl

from sqlalchemy.exc import DatabaseError

from convforge_engine.checkpoint import TrainedModel
from convforge_server.arrays import Arrays
from convforge_server.bell import Bell
from convforge_server.datasets import Datasets
from convforge_server.errors import StartupError
from convforge_server.files import Files
from convforge_server.jobs import Jobs
from convforge_server.queue import Queue
from convforge_server.scratch import Scratch
from convforge_server.settings import Settings
from convforge_server.store.database import open_database
from convforge_server.store.dataset_queries import DatasetQueries
from convforge_server.store.job_queries import JobQueries
from convforge_server.store.workers import Workers


class Services:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.database = open_database(settings.data_dir / "convforge.sqlite")
        self.bell = Bell(settings.data_dir / "bells")
        self.files = Files(settings.data_dir / "files")
        self.queue = Queue(self.database, self.bell)
        self.workers = Workers(self.database, settings.worker_timeout_seconds)
        self.queries = JobQueries(self.database, self.workers)
        self.jobs = Jobs(self.database, self.queries, self.queue, self.files, self.bell)
        self.scratch = Scratch(settings.data_dir / "scratch")
        self.dataset_queries = DatasetQueries(self.database, self.workers)
        self.datasets = Datasets(
            self.database, self.dataset_queries, self.queue, self.files, self.scratch, self.bell
        )
        self.arrays = Arrays(settings, self.dataset_queries, self.files)

    def trained_model(self, job_id: str) -> TrainedModel:
        return TrainedModel.from_safetensors(self.files.read(self.queries.model_file(job_id)))

    def prepare(self) -> None:
        """Creates or upgrades the data folder. Servers that start together take turns."""
        from convforge_server.store.schema import upgrade  # workers start sooner without Alembic

        folder = self.settings.data_dir
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with (folder / "upgrade.lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                upgrade(self.database)
                self.queue.prepare()
        except (OSError, DatabaseError) as error:
            cause = error.orig if isinstance(error, DatabaseError) else error.strerror
            raise StartupError(
                f"Cannot use {folder} as the data folder: {cause}. Choose another with "
                "--data-dir or CONVFORGE_DATA_DIR."
            ) from error
