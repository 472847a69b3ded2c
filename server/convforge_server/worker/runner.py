"""Runs one attempt at a job, and records what the engine reports."""

import math
import time
from contextlib import closing
from datetime import UTC, datetime

from convforge_engine import training
from convforge_engine.backend import Device
from convforge_server import VERSION
from convforge_server.jobs import Jobs
from convforge_server.queue import Attempt
from convforge_server.records import Epoch, JobSpec, Progress, Result
from convforge_server.services import Services
from convforge_server.store.database import Row
from convforge_server.worker.datasets import RecentDatasets
from convforge_server.worker.failures import recording_failure

PROGRESS_SECONDS = 0.3  # the least time from any event to a progress event


class Runner:
    def __init__(
        self, services: Services, worker_id: str, device: Device, datasets: RecentDatasets
    ) -> None:
        self._services = services
        self._jobs = services.jobs
        self._worker_id = worker_id
        self._device = device
        self._datasets = datasets

    def run(self, attempt: Attempt) -> None:
        """If this raises, the process cannot be trusted with another job."""
        row = self._jobs.start(attempt, self._worker_id)
        if row is None:
            return
        with recording_failure(attempt, self._jobs.fail):
            self._train(attempt, row)

    def _train(self, attempt: Attempt, row: Row) -> None:
        began = time.perf_counter()
        spec = JobSpec.model_validate(row.spec | {"model": row.blocks})
        dataset = self._datasets.get(spec.dataset)
        parent = self._services.trained_model(spec.parent) if spec.parent else None
        load_seconds = time.perf_counter() - began
        known_epochs = len(self._services.queries.describe(row).history) if row.attempt > 1 else 0
        reporter = _Reporter(self._jobs, attempt, Progress(**row.progress), known_epochs)
        with closing(training.train(spec, dataset, self._device, parent)) as events:
            for event in events:
                if isinstance(event, training.Finished):
                    setup = {"setup_seconds": event.result.setup_seconds + load_seconds}
                    result = Result(**vars(event.result) | setup, build=VERSION)
                    model, report = event.model.to_safetensors(), event.report.model_dump_json()
                    self._jobs.succeed(attempt, reporter.final_progress, result, model, report)
                elif not reporter.report(event):
                    return


class _Reporter:
    """Writes each epoch once, and progress now and then."""

    def __init__(self, jobs: Jobs, attempt: Attempt, progress: Progress, known_epochs: int) -> None:
        self.progress = progress
        self._jobs = jobs
        self._attempt = attempt
        self._known_epochs = known_epochs  # an earlier attempt recorded these, and they repeat
        self._written_at = -math.inf
        self.final_progress = progress  # should the latest epoch be the last

    def report(self, event: training.Progress | training.Epoch) -> bool:
        """Returns whether the job should go on."""
        epoch = None
        if isinstance(event, training.Progress):
            self.progress = Progress.model_validate(event)
        else:
            self.progress = self._progress_after(event)
            self.final_progress = self.progress.model_copy(
                update={"epoch": event.epoch, "seconds_left": 0.0}
            )
            if event.epoch > self._known_epochs:
                epoch = Epoch(**vars(event), finished_at=datetime.now(UTC))
        if epoch is None and time.monotonic() - self._written_at < PROGRESS_SECONDS:
            return self._jobs.is_wanted(self._attempt)
        self._written_at = time.monotonic()
        return self._jobs.report(self._attempt, self.progress, epoch)

    def _progress_after(self, epoch: training.Epoch) -> Progress:
        epochs = self.progress.epochs
        return Progress(
            epoch=min(epoch.epoch + 1, epochs),
            epochs=epochs,
            step=epoch.epoch * epoch.steps,
            steps=self.progress.steps,
            seconds_left=(epochs - epoch.epoch) * (epoch.seconds + epoch.eval_seconds),
        )
