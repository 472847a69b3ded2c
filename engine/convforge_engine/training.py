"""The one epoch loop, for both back ends."""

import hashlib
import math
import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass

import numpy as np

from convforge_engine.backend import Backend, Device, Evaluation, State
from convforge_engine.checkpoint import TrainedModel
from convforge_engine.data.dataset import Dataset, SplitName
from convforge_engine.errors import DivergedError, OutOfMemoryError
from convforge_engine.presets import complete, network_of
from convforge_engine.schedule import Schedule
from convforge_engine.spec import TrainingSpec

SLICE_SECONDS = 0.2  # how long the loop aims to go without yielding


@dataclass(frozen=True)
class Progress:
    epoch: int  # the one under way, from 1
    epochs: int
    step: int  # finished, over the whole job
    steps: int
    seconds_left: float | None


@dataclass(frozen=True)
class Epoch:
    epoch: int
    seconds: float
    eval_seconds: float
    steps: int
    loss: float
    accuracy: float
    split: SplitName


@dataclass(frozen=True)
class Result:
    accuracy: float
    balanced_accuracy: float
    split: SplitName
    split_size: int
    train_seconds: float
    eval_seconds: float
    setup_seconds: float
    device: str
    weights_sha256: str


@dataclass(frozen=True)
class Finished:
    result: Result
    model: TrainedModel


Event = Progress | Epoch | Finished


def train(spec: TrainingSpec, dataset: Dataset, device: Device) -> Generator[Event, None, None]:
    """Yields `Progress` once set up and about five times a second, each `Epoch`, then `Finished`.

    A GPU goes on training while the caller handles an event. Close the generator to stop early.
    """
    began = time.perf_counter()
    spec = complete(spec, dataset.info)
    network = network_of(spec, dataset.info)
    try:
        with device.open(network, spec, dataset) as backend:
            backend.set_state(State.starting_at(network.initial_parameters(spec.seed)))
            setup_seconds = time.perf_counter() - began
            run = _Run(spec, dataset, backend)
            yield from run.epochs()
            parameters = backend.get_state().parameters
    except MemoryError as error:
        raise OutOfMemoryError(
            f"{device.name} ran out of memory. Use a smaller batch_size, network or dataset."
        ) from error
    run.check_finite(float(np.abs(parameters).max()))
    result = Result(
        accuracy=run.history[-1].accuracy,
        balanced_accuracy=run.balanced_accuracy(),
        split=dataset.scored_split,
        split_size=len(run.labels),
        train_seconds=sum(epoch.seconds for epoch in run.history),
        eval_seconds=sum(epoch.eval_seconds for epoch in run.history),
        setup_seconds=setup_seconds,
        device=device.name,
        weights_sha256=hashlib.sha256(parameters.data).hexdigest(),
    )
    model = TrainedModel(network, parameters, dataset.classes, dataset.normalisation)
    yield Finished(result, model)


class _Run:
    """Runs each epoch in slices of steps, short enough for the caller to cancel between them."""

    evaluation: Evaluation

    def __init__(self, spec: TrainingSpec, dataset: Dataset, backend: Backend) -> None:
        self.spec = spec
        self.backend = backend
        self.split = dataset.scored_split
        self.labels = dataset.splits[self.split].labels
        self.schedule = Schedule(spec, len(dataset.splits["train"]))
        self.history: list[Epoch] = []
        self.step = 0
        self.step_seconds: float | None = None

    def epochs(self) -> Iterator[Progress | Epoch]:
        # News waits until the next slice has started, so that reporting it costs a GPU no time.
        news: Progress | Epoch | None = self._progress()
        for _ in range(self.spec.epochs):
            end = self.step + self.schedule.epoch_steps
            seconds = loss = 0.0
            while self.step < end:
                count = min(end - self.step, self._slice_steps())
                wait = self.backend.start_steps(self.schedule.steps(self.step, self.step + count))
                if news:
                    yield news
                done = wait()
                self.check_finite(done.loss)
                self.step += count
                news = self._progress() if self.step_seconds else None
                self.step_seconds = done.seconds / count
                seconds += done.seconds
                loss += done.loss * count / self.schedule.epoch_steps
            news = self._finish_epoch(seconds, loss)
        yield self.history[-1]

    def check_finite(self, value: float) -> None:
        if not math.isfinite(value):
            raise DivergedError(
                f"Training diverged in epoch {self._progress().epoch}: its numbers are no longer "
                "finite. Lower optimizer.learning_rate, which was "
                f"{self.spec.optimizer.learning_rate:g}."
            )

    def balanced_accuracy(self) -> float:
        """The mean recall over the classes that the scored split has."""
        totals = np.bincount(self.labels)
        hits = np.bincount(self.labels, self.evaluation.predictions == self.labels)
        return float(np.mean(hits[totals > 0] / totals[totals > 0]))

    def _slice_steps(self) -> int:
        """The first slice is one step, which shows how long a step takes."""
        return max(1, int(SLICE_SECONDS / self.step_seconds)) if self.step_seconds else 1

    def _progress(self) -> Progress:
        steps = self.schedule.total_steps
        epoch = min(len(self.history) + 1, self.spec.epochs)
        left = (steps - self.step) * self.step_seconds if self.step_seconds else None
        return Progress(epoch, self.spec.epochs, self.step, steps, left)

    def _finish_epoch(self, seconds: float, loss: float) -> Epoch:
        began = time.perf_counter()
        self.evaluation = self.backend.evaluate(self.split)
        self.check_finite(float(self.evaluation.losses.max()))
        epoch = Epoch(
            epoch=len(self.history) + 1,
            seconds=seconds,
            eval_seconds=time.perf_counter() - began,
            steps=self.schedule.epoch_steps,
            loss=loss,
            accuracy=float(np.mean(self.evaluation.predictions == self.labels)),
            split=self.split,
        )
        self.history.append(epoch)
        return epoch
