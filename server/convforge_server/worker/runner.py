"""Runs one turn of a job: from its checkpoint, if any, until it ends or has to let go."""

import logging
import math
import threading
import time
from collections.abc import Callable, Generator
from contextlib import closing
from typing import TypeVar

from convforge_engine import records as engine
from convforge_engine import start, training
from convforge_engine.backend import Device
from convforge_engine.errors import GpuFaultError, InvalidModelError, OutOfMemoryError
from convforge_engine.resumption import Checkpoint
from convforge_server import VERSION
from convforge_server.logs import about
from convforge_server.queue import Attempt
from convforge_server.records import Failure, JobSpec, Progress, Result
from convforge_server.services import Services
from convforge_server.store.database import Row
from convforge_server.worker.datasets import RecentDatasets
from convforge_server.worker.failures import SharedFaultError, recording_failure
from convforge_server.worker.fairness import Fairness
from convforge_server.worker.outages import Patience
from convforge_server.worker.places import Places
from convforge_server.worker.pulse import Doing, Pulse
from convforge_server.worker.reporter import Reporter

log = logging.getLogger(__name__)

T = TypeVar("T")
Launch = Callable[[Callable[[], None]], object]

CHECKPOINT_SHARE = 0.05  # of a job's time at most; a large network's checkpoints are spaced out
STORAGE_WAIT_SECONDS = (10.0, 300.0)  # the least and most, for a file store that is full or away


class Runner:
    """What a worker keeps from one job to the next. It has `places` for small jobs."""

    def __init__(
        self,
        services: Services,
        worker_id: str,
        device: Device,
        datasets: RecentDatasets,
        places: int = 1,
    ) -> None:
        self.services = services
        self.worker_id = worker_id
        self.device = device
        self.datasets = datasets
        self.pulse = Pulse()
        self.patience = Patience(self.pulse.again)
        self.fairness = Fairness(services.database, services.settings.turn_seconds)
        self.stopping = threading.Event()
        self.training = Places(places)  # held while there is progress to lose
        self._places = Places(places)

    def run(self, attempt: Attempt, launch: Launch = lambda turn: turn()) -> None:
        """Starts the job, has `launch` run its turn, and returns once there is room for another.

        If the turn raises, the process cannot be trusted with another job, and gets no room.
        """
        alone = self._places.count == 1 or not self._may_share(attempt)
        self._places.take(attempt, alone=alone)
        if not self.stopping.is_set() and (row := self.patience.database(self._start, attempt)):
            launch(lambda: self._run_turn(attempt, row, alone))
        else:
            self._places.leave(attempt)
        self._places.wait_for_room()

    def stop(self, seconds: float) -> None:
        """From another thread. Waits until jobs that are training have been saved and requeued."""
        self.stopping.set()
        self.training.wait_until_empty(seconds)

    def _may_share(self, attempt: Attempt) -> bool:
        """Only in its first turn: one that comes back may have cost a worker, or still be here."""
        row = self.patience.database(self.services.jobs.row_if, attempt, "queued")
        return row is None or (row.small and row.turn == 1)

    def _run_turn(self, attempt: Attempt, row: Row, alone: bool) -> None:
        with about(attempt.id), recording_failure(attempt, self._fail):
            if alone:
                _Turn(self, attempt, row).run()
            elif not self._run_beside_others(attempt, row):
                self.pulse(Doing.WAITING)
                self._places.take(attempt, alone=True)
                if latest := self.patience.database(self.services.jobs.row_if, attempt, "running"):
                    _Turn(self, attempt, latest).run()
        self.pulse(Doing.WAITING)
        self._places.leave(attempt)

    def _run_beside_others(self, attempt: Attempt, row: Row) -> bool:
        """False if it lacked memory, which it may find alone."""
        try:
            _Turn(self, attempt, row).run()
        except (OutOfMemoryError, MemoryError):
            log.info("lacks memory beside other jobs, and goes on alone")
            return False
        except GpuFaultError as error:
            raise SharedFaultError from error
        return True

    def _start(self, attempt: Attempt) -> Row | None:
        jobs = self.services.jobs
        row = jobs.row_if(attempt, "queued") if self.fairness.someone_rests else None
        if row and self.fairness.must_pass(row):
            jobs.pass_turn(attempt)
            return None
        return jobs.start(attempt, self.worker_id)

    def _fail(self, attempt: Attempt, failure: Failure) -> None:
        if self.stopping.is_set():  # the signal may have ended the processes that it trains in
            self.patience.database(self.services.jobs.requeue, attempt, worker_lost=False)
        else:
            self.patience.database(self.services.jobs.fail, attempt, failure)


class _Turn:
    def __init__(self, runner: Runner, attempt: Attempt, row: Row) -> None:
        self._runner = runner
        self._services = runner.services
        self._jobs = runner.services.jobs
        self._database = runner.patience.database
        self._attempt = attempt
        self._row = row
        self._checkpoint_at = math.inf
        self._wanted = True  # until the job is found paused, cancelled or with another worker
        self._giving_way = False
        self._began = time.perf_counter()
        self._known_epochs = 0
        if row.turn > 1 or row.progress["step"]:
            self._known_epochs = len(self._database(self._services.queries.describe, row).history)
        self._reporter = Reporter(self._jobs, attempt, Progress(**row.progress), self._known_epochs)

    def run(self) -> None:
        runner = self._runner
        with closing(self._database(self._load)) as events:
            load_seconds = time.perf_counter() - self._began
            runner.pulse(Doing.COMPUTING)
            event = next(events)
            runner.fairness.begin_turn()
            self._checkpoint_at = time.monotonic() + self._services.settings.checkpoint_seconds
            with runner.training.shared(self._attempt):
                while not isinstance(event, training.Finished):
                    runner.pulse(Doing.ON_GPU if self._row.type == "gpu" else Doing.COMPUTING)
                    if not self._handle(event):
                        self._database(self._let_go)
                        return
                    event = next(events)
                self._succeed(event, load_seconds)

    def _load(self) -> Generator[training.Event, None, None]:
        spec = JobSpec.model_validate(self._row.spec | {"model": self._row.blocks})
        dataset = self._storage(self._runner.datasets.get, spec.dataset)
        parent = self._storage(self._services.trained_model, spec.parent) if spec.parent else None
        with self._runner.datasets.lock:  # or each job beside this one would draw its own splits
            start.copies(start.job_dataset(spec, dataset, parent))
        resume = self._read_checkpoint()
        # An epoch that ended just as the job was paused is in the checkpoint alone.
        for epoch in resume.position.history[self._known_epochs :] if resume else ():
            self._reporter.report(epoch)
        device, due = self._runner.device, self._checkpoint_due
        return training.train(spec, dataset, device, parent, resume=resume, checkpoint_due=due)

    def _read_checkpoint(self) -> Checkpoint | None:
        if not (key := self._row.checkpoint_file):
            return None
        try:
            checkpoint = Checkpoint.from_safetensors(self._storage(self._services.files.read, key))
        except (FileNotFoundError, InvalidModelError) as error:
            log.warning("starts again, which gives the same weights. The cause: %s", error)
            return None
        log.info("goes on from step %d", checkpoint.position.step)
        return checkpoint

    def _must_leave(self) -> bool:
        return not self._wanted or self._giving_way or self._runner.stopping.is_set()

    def _checkpoint_due(self) -> bool:
        return self._must_leave() or time.monotonic() >= self._checkpoint_at

    def _handle(self, event: engine.Progress | engine.Epoch | Checkpoint) -> bool:
        """Returns whether to go on, if only as far as the next checkpoint."""
        if isinstance(event, Checkpoint):
            if not self._save(event):
                self._giving_way = False  # or the job would never get further
            return not self._must_leave()
        self._wanted = self._wanted and self._database(self._reporter.report, event)
        if not self._wanted:
            return self._database(self._jobs.takes_checkpoint, self._row.id, self._runner.worker_id)
        self._giving_way |= self._database(self._runner.fairness.must_give_way, self._row)
        return True

    def _save(self, checkpoint: Checkpoint) -> bool:
        """A job goes on without one, and the one before stays."""
        self._runner.pulse(Doing.WAITING)
        began, name = time.monotonic(), f"checkpoint-{checkpoint.position.step}"
        try:
            saved = self._jobs.files.save(self._attempt, name, checkpoint.to_safetensors())
        except OSError as error:
            log.warning("could not save a checkpoint: %s", error)
            self._runner.fairness.begin_turn()
            saved = None
        spacing = min(time.monotonic() - began, 30) / CHECKPOINT_SHARE
        if saved:
            self._database(self._jobs.keep_checkpoint, self._attempt, self._runner.worker_id, saved)
        spacing = max(spacing, self._services.settings.checkpoint_seconds)
        self._checkpoint_at = time.monotonic() + spacing
        return saved is not None

    def _let_go(self) -> None:
        if self._giving_way:
            log.info("gives way to another user's job")
            self._runner.fairness.gave_way(self._row)
        if self._wanted:
            self._jobs.requeue(self._attempt, worker_lost=False)

    def _succeed(self, finished: training.Finished, load_seconds: float) -> None:
        self._runner.pulse(Doing.WAITING)
        setup = {"setup_seconds": finished.result.setup_seconds + load_seconds}
        result = Result(**vars(finished.result) | setup, build=VERSION)
        content, report = finished.model.to_safetensors(), finished.report.model_dump_json()
        model = self._storage(self._jobs.files.save, self._attempt, "model", content)
        progress = self._reporter.final_progress
        self._database(self._jobs.succeed, self._attempt, progress, result, model, report)

    def _storage(self, call: Callable[..., T], *arguments: object) -> T:
        """Waits for the store about as long as it would take to run the job again."""
        least, most = STORAGE_WAIT_SECONDS
        seconds = min(max(least, time.time() - self._row.started_at), most)
        return self._runner.patience.storage(lambda: call(*arguments), seconds)
