"""The one epoch loop, for both back ends."""

import hashlib
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass

import numpy as np

from convforge_engine import start
from convforge_engine.backend import Backend, Device, Evaluation, State
from convforge_engine.checkpoint import TrainedModel
from convforge_engine.data.dataset import Dataset, SplitName
from convforge_engine.errors import DivergedError, OutOfMemoryError
from convforge_engine.network import Floats
from convforge_engine.presets import complete, network_of
from convforge_engine.records import Epoch, Progress, Result, Score
from convforge_engine.report import Report, SplitReport, class_mean, split_report
from convforge_engine.resumption import Checkpoint, Kept, Position
from convforge_engine.schedule import Schedule
from convforge_engine.spec import TrainingSpec

SLICE_SECONDS = 0.2  # how long the loop aims to go without yielding


@dataclass(frozen=True)
class Finished:
    result: Result
    model: TrainedModel
    report: Report


Event = Progress | Epoch | Checkpoint | Finished


def train(
    spec: TrainingSpec,
    dataset: Dataset,
    device: Device,
    parent: TrainedModel | None = None,
    *,
    resume: Checkpoint | None = None,
    checkpoint_due: Callable[[], bool] = lambda: False,
) -> Generator[Event, None, None]:
    """Yields `Progress` once set up and about five times a second, each `Epoch`, then `Finished`.

    A GPU goes on training while the caller handles an event. Close the generator to stop early.
    With a `parent`, training starts from its weights.

    `checkpoint_due` is asked between slices of steps. If it says so, a `Checkpoint` is yielded.
    Given as `resume` with the same spec, dataset and parent, that leads to the same weights.
    """
    began = time.perf_counter()
    spec = complete(spec, dataset.info, parent)
    network = network_of(spec, dataset.info)
    try:
        dataset = start.job_dataset(spec, dataset, parent)
        trained_on = start.trained_on(dataset, parent)
        copies = start.copies(dataset)
        with device.open(network, spec, dataset) as backend:
            if resume is None:
                parameters = start.first_parameters(network, spec.seed, dataset.classes, parent)
                resume = Checkpoint(Position(), State.starting_at(parameters), kept=None)
            run = _Run(spec, dataset, backend, device.name, resume)
            del resume  # as large as three models
            setup_seconds = time.perf_counter() - began
            yield from run.epochs(checkpoint_due)
            trained = time.perf_counter()
            kept = run.kept()
            report = run.report(dataset, kept, copies)
    except MemoryError as error:
        raise OutOfMemoryError(
            f"{device.name} ran out of memory. Use a smaller batch_size, network or dataset."
        ) from error
    result = run.result(kept, report, setup_seconds, time.perf_counter() - trained)
    model = TrainedModel(
        network,
        kept.parameters,
        dataset.classes,
        dataset.normalisation,
        trained_on,
        spec.test_augment,
    )
    yield Finished(result, model, report)


class _Run:
    """Runs each epoch in slices of steps, short enough for the caller to cancel between them."""

    evaluation: Evaluation

    def __init__(
        self, spec: TrainingSpec, dataset: Dataset, backend: Backend, device: str, at: Checkpoint
    ) -> None:
        self.spec = spec
        self.has_views = len(spec.test_augment.changes) > 1
        self.backend = backend
        self.split = dataset.scored_split
        self.labels = dataset.splits[self.split].labels
        self.schedule = Schedule(spec, len(dataset.splits["train"]))
        self.devices = tuple(dict.fromkeys((*at.position.devices, device)))
        self.history = list(at.position.history)
        self.step = at.position.step
        self.seconds, self.loss = at.position.epoch_seconds, at.position.epoch_loss
        self.step_seconds: float | None = None
        # Stays None where there is no validation split to choose by.
        choices = self.history if self.split == "validation" else []
        self.best = min(choices, key=lambda epoch: epoch.balanced_loss, default=None)
        self._kept = at.kept
        backend.set_state(at.state)

    def epochs(self, checkpoint_due: Callable[[], bool]) -> Iterator[Progress | Epoch | Checkpoint]:
        # News waits until the next slice has started, so that reporting it costs a GPU no time.
        news: Progress | Epoch | None = self._progress()
        while not self._is_over():
            if self.step_seconds and checkpoint_due():
                if news:
                    yield news
                news = None
                yield self._checkpoint()
            end = (len(self.history) + 1) * self.schedule.epoch_steps
            count = min(end - self.step, self._slice_steps())
            wait = self.backend.start_steps(self.schedule.steps(self.step, self.step + count))
            if news:
                yield news
            done = wait()
            self.check_finite(done.loss)
            self.step += count
            news = self._progress() if self.step_seconds else None
            self.step_seconds = done.seconds / count
            self.seconds += done.seconds
            self.loss += done.loss * count / self.schedule.epoch_steps
            if self.step == end:
                news = self._finish_epoch()
        yield self.history[-1]

    def _is_over(self) -> bool:
        done = len(self.history)
        out_of_patience = self.best is not None and done - self.best.epoch == self.spec.patience
        return done == self.spec.epochs or out_of_patience

    def _checkpoint(self) -> Checkpoint:
        state = self.backend.get_state()
        self.check_finite(state.parameters)
        position = Position(self.step, tuple(self.history), self.seconds, self.loss, self.devices)
        return Checkpoint(position, state, self._kept)

    def check_finite(self, values: float | Floats) -> None:
        if not np.isfinite(values).all():
            raise DivergedError(
                f"Training diverged in epoch {self._progress().epoch}: its numbers are no longer "
                "finite. Lower optimizer.learning_rate, which was "
                f"{self.spec.optimizer.learning_rate:g}."
            )

    def kept(self) -> Kept:
        kept = self._kept or self._snapshot(len(self.history))
        self.check_finite(kept.parameters)
        return kept

    def report(self, dataset: Dataset, kept: Kept, copies: start.Copies) -> Report:
        """The test split beside a validation split is looked at only now, when all is settled."""
        has_test = {"validation", "test"} <= dataset.splits.keys()
        if kept.epoch < len(self.history) and (has_test or self.has_views):
            self.backend.set_state(State.starting_at(kept.parameters))

        def on(split: SplitName) -> SplitReport:
            is_known = split == self.split and not self.has_views
            found = kept.evaluation if is_known else self.backend.evaluate(split, self.has_views)
            return split_report(dataset, split, found, copies[split])

        return Report.model_construct(**vars(on(self.split)), test=on("test") if has_test else None)

    def result(
        self, kept: Kept, report: Report, setup_seconds: float, report_seconds: float
    ) -> Result:
        test, history = report.test, self.history
        return Result(
            accuracy=report.accuracy,
            balanced_accuracy=report.balanced_accuracy,
            plain_accuracy=history[kept.epoch - 1].accuracy if self.has_views else None,
            split=report.split,
            split_size=report.size,
            test=Score.model_validate(test) if test else None,
            kept_epoch=kept.epoch,
            stopped_early=len(history) < self.spec.epochs,
            warnings=tuple(dict.fromkeys(report.warnings + (test.warnings if test else []))),
            train_seconds=sum(epoch.seconds for epoch in history),
            eval_seconds=sum(epoch.eval_seconds for epoch in history) + report_seconds,
            setup_seconds=setup_seconds,
            device=" and ".join(self.devices),
            weights_sha256=hashlib.sha256(kept.parameters.data).hexdigest(),
        )

    def _snapshot(self, epoch: int) -> Kept:
        return Kept(epoch, self.backend.get_parameters(), self.evaluation)

    def _slice_steps(self) -> int:
        """The first slice is one step, which shows how long a step takes."""
        return max(1, int(SLICE_SECONDS / self.step_seconds)) if self.step_seconds else 1

    def _progress(self) -> Progress:
        steps = self.schedule.total_steps
        epoch = min(len(self.history) + 1, self.spec.epochs)
        left = (steps - self.step) * self.step_seconds if self.step_seconds else None
        return Progress(
            epoch=epoch, epochs=self.spec.epochs, step=self.step, steps=steps, seconds_left=left
        )

    def _finish_epoch(self) -> Epoch:
        began = time.perf_counter()
        self.evaluation = self.backend.evaluate(self.split)
        self.check_finite(self.evaluation.losses)
        number, right = len(self.history) + 1, self.evaluation.predictions == self.labels
        balanced_loss = class_mean(self.labels, self.evaluation.losses)
        is_best = self.split == "validation" and (
            self.best is None or balanced_loss < self.best.balanced_loss
        )
        if is_best and self.spec.keep_best:
            self._kept = self._snapshot(number)
        epoch = Epoch(
            epoch=number,
            seconds=self.seconds,
            eval_seconds=time.perf_counter() - began,
            steps=self.schedule.epoch_steps,
            loss=self.loss,
            accuracy=float(right.mean()),
            balanced_accuracy=class_mean(self.labels, right),
            balanced_loss=balanced_loss,
            split=self.split,
        )
        self.history.append(epoch)
        self.seconds = self.loss = 0.0
        if is_best:
            self.best = epoch
        return epoch
