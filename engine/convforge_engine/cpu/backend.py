"""Training steps and evaluation, shared out among a crew."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import lru_cache, partial

import numpy as np
from numpy.typing import DTypeLike

from convforge_engine.backend import Evaluation, State, StepsDone, class_weights
from convforge_engine.cpu import partition, passes
from convforge_engine.cpu.bench import Bench, Chunk, Setting
from convforge_engine.cpu.crew import Crew, Job
from convforge_engine.data.dataset import Dataset, SplitName
from convforge_engine.network import Floats, Network
from convforge_engine.randomness import Bits, shuffled
from convforge_engine.schedule import Steps
from convforge_engine.spec import TrainingSpec, Views


@contextmanager
def open_backend(
    crew: Crew, network: Network, spec: TrainingSpec, dataset: Dataset, dtype: DTypeLike
) -> Iterator["CpuBackend"]:
    rounds = partition.rounds(network, spec.batch_size)
    setting = Setting(
        network,
        dataset.normalisation,
        class_weights(spec, dataset),
        spec.augment,
        spec.optimizer,
        spec.label_smoothing,
        spec.batch_size,
        round_chunks=len(rounds[0]),
        round_images=max(chunks[-1].stop - chunks[0].start for chunks in rounds),
        dtype=dtype,
    )
    with crew.job(partial(Bench, setting), setting.shared_bytes, len(rounds[0])) as job:
        yield CpuBackend(job, network, spec, dataset, rounds)


class CpuBackend:
    def __init__(
        self,
        job: Job[Bench],
        network: Network,
        spec: TrainingSpec,
        dataset: Dataset,
        rounds: list[list[slice]],
    ) -> None:
        self._job = job
        self._network = network
        self._dataset = dataset
        self._rounds = rounds
        self._filter_pieces = partition.filter_pieces(network, spec.optimizer)
        self._views = spec.test_augment

    def get_state(self) -> State:
        return deepcopy(self._job.bench.state)

    def get_parameters(self) -> Floats:
        return self._job.bench.state.parameters.copy()

    def set_state(self, state: State) -> None:
        for name, shared in vars(self._job.bench.state).items():
            shared[:] = getattr(state, name)

    def start_steps(self, steps: Steps) -> Callable[[], StepsDone]:
        def run() -> StepsDone:
            began = time.perf_counter()
            losses = [self._step(step) for step in steps]
            return StepsDone(sum(losses) / len(losses), time.perf_counter() - began)

        return run

    def evaluate(self, split: SplitName, all_views: bool = False) -> Evaluation:
        data, views = self._dataset.splits[split], self._views if all_views else Views()
        chunks, size = partition.chunks(self._network, len(data)), partition.ROUND_CHUNKS
        logits = []
        for start in range(0, len(chunks), size):
            pieces = [(np.asarray(data.images[own]), views) for own in chunks[start : start + size]]
            logits += self._job.map(Bench.logits, pieces)
        scores = np.concatenate(logits)
        with np.errstate(all="ignore"):
            losses, _ = passes.cross_entropy(scores, data.labels)
        return Evaluation(scores.argmax(axis=1).astype(np.int32), losses)

    def _step(self, step: np.void) -> float:
        data, packed, loss = self._dataset.splits["train"], step.tobytes(), 0.0
        order = _order(int(step["order_key"]), len(data))
        for chunks in self._rounds:
            first, stop = chunks[0].start, chunks[-1].stop
            picked = order.take(step["position"] + np.arange(first, stop), mode="wrap")
            images, labels = np.asarray(data.images[picked]), np.asarray(data.labels[picked])
            rows = [slice(chunk.start - first, chunk.stop - first) for chunk in chunks]
            loss += self._train_round(
                packed,
                [
                    Chunk(
                        number, own.start, first + own.start, picked[own], images[own], labels[own]
                    )
                    for number, own in enumerate(rows)
                ],
            )
            ending = len(chunks), stop - first, packed if chunks is self._rounds[-1] else None
            self._job.map(Bench.settle_filters, [(*own, *ending) for own in self._filter_pieces])
        return loss / int(stop)

    def _train_round(self, step: bytes, chunks: list[Chunk]) -> float:
        """The chunks go side by side from one norm to the next. Returns their summed loss."""
        found, totals = self._job.map(Bench.start_chunk, [(step, chunk) for chunk in chunks]), []
        with np.errstate(all="ignore"):  # divergence shows in the loss
            while isinstance(total := sum(found), np.ndarray):
                totals.append(total)
                pieces = [(chunk.number, total) for chunk in chunks]
                found = self._job.map(Bench.continue_chunk, pieces)
            self._job.bench.settle_norms(step, totals)
        return float(total)


@lru_cache(maxsize=4)
def _order(key: int, count: int) -> Bits:
    return shuffled(key, np.arange(count), count)
