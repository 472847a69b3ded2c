"""Turns the engine's events into a job's: each epoch once, and progress now and then."""

import math
import time
from datetime import UTC, datetime

from convforge_engine import records as engine
from convforge_server.jobs import Jobs
from convforge_server.queue import Attempt
from convforge_server.records import Epoch, Progress

PROGRESS_SECONDS = 0.3  # the least time from any event to a progress event


class Reporter:
    def __init__(self, jobs: Jobs, attempt: Attempt, progress: Progress, known_epochs: int) -> None:
        self._progress = progress
        self._jobs = jobs
        self._attempt = attempt
        self._known_epochs = known_epochs  # an earlier turn recorded these, and they may repeat
        self._written_at = -math.inf
        self.final_progress = progress  # should the latest epoch be the last

    def report(self, event: engine.Progress | engine.Epoch) -> bool:
        """Returns whether the job should go on."""
        epoch = None
        if isinstance(event, engine.Progress):
            self._progress = Progress.model_validate(event)
        else:
            self._progress = self._progress_after(event)
            self.final_progress = self._progress.model_copy(
                update={"epoch": event.epoch, "seconds_left": 0.0}
            )
            if event.epoch > self._known_epochs:
                epoch = Epoch(**vars(event), finished_at=datetime.now(UTC))
        if epoch is None and time.monotonic() - self._written_at < PROGRESS_SECONDS:
            return self._jobs.is_wanted(self._attempt)
        self._written_at = time.monotonic()
        return self._jobs.report(self._attempt, self._progress, epoch)

    def _progress_after(self, epoch: engine.Epoch) -> Progress:
        epochs = self._progress.epochs
        return Progress(
            epoch=min(epoch.epoch + 1, epochs),
            epochs=epochs,
            step=epoch.epoch * epoch.steps,
            steps=self._progress.steps,
            seconds_left=(epochs - epoch.epoch) * (epoch.seconds + epoch.eval_seconds),
        )
