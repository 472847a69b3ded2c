"""The GPU back end for one job: its state, its training steps and its evaluation."""

import struct
from collections.abc import Callable

import numpy as np

from convforge_engine.backend import ADAM_EPSILON, Evaluation, State, StepsDone, class_weights
from convforge_engine.cuda.footprint import evaluation_batch
from convforge_engine.cuda.geometry import divide_up
from convforge_engine.cuda.graphs import Graphs
from convforge_engine.cuda.operations import Operations
from convforge_engine.cuda.plan import GRAPH_STEPS, EvaluationPlan
from convforge_engine.cuda.runtime import Runtime
from convforge_engine.cuda.tiler import Tiler
from convforge_engine.cuda.training_plan import TrainingPlan
from convforge_engine.data.dataset import Dataset, SplitName
from convforge_engine.network import Floats, Network
from convforge_engine.schedule import STEP, Steps
from convforge_engine.spec import TrainingSpec, Views

GRAPH_SIZES = (GRAPH_STEPS, 8, 1)
GRAPH_FLOP = 2e12  # a longer graph costs more to build than it saves


class Trainer:
    def __init__(
        self,
        runtime: Runtime,
        tiler: Tiler,
        network: Network,
        spec: TrainingSpec,
        dataset: Dataset,
    ) -> None:
        self._runtime = runtime
        self._dataset = dataset
        self._views = spec.test_augment
        scored = len(dataset.splits[dataset.scored_split])
        plan, self._evaluation_plans = _plans(tiler, runtime, network, spec, scored)
        self.layout = layout = plan.layout

        mean, deviation = dataset.normalisation
        self._shared = {
            "parameters": runtime.allocate(4 * layout.count),
            "first_moment": runtime.allocate(4 * layout.count),
            "second_moment": runtime.allocate(4 * layout.count),
            "weights": runtime.allocate(2 * layout.count),
            "recipe": self._constant(_recipe(spec)),
            "class_weights": self._constant(class_weights(spec, dataset)),
            "channels": self._constant(np.stack([1 / deviation, -mean / deviation], axis=1)),
        }
        flop = network.training_flop * spec.batch_size
        sizes = [size for size in GRAPH_SIZES if size == 1 or size * flop <= GRAPH_FLOP]
        self.training = Graphs(
            runtime, plan, dataset.splits["train"], self._shared, plan.images, sizes
        )
        self._evaluations: dict[tuple[SplitName, Views], Graphs] = {}

    def start_steps(self, steps: Steps) -> Callable[[], StepsDone]:
        training = self.training
        self._runtime.upload(training.addresses["losses"], np.zeros_like(training.losses))
        read_seconds = self._runtime.stopwatch(lambda: training.run(steps))

        def wait() -> StepsDone:
            seconds = read_seconds()
            self._runtime.download(training.addresses["losses"], training.losses)
            return StepsDone(float(training.losses.mean()) / len(steps), seconds)

        return wait

    def evaluate(self, split: SplitName, all_views: bool = False) -> Evaluation:
        views = self._views if all_views else Views()
        plan, images = self._evaluation_plans[views], self._dataset.splits[split]
        # The last batch wraps round to the first images, whose second scores are not read.
        scored = plan.images // plan.views
        steps = np.zeros(divide_up(len(images), scored), STEP)
        steps["position"] = scored * np.arange(len(steps))
        if (split, views) not in self._evaluations:
            longest = min(len(steps), GRAPH_SIZES[1])
            sizes = [size for size in (longest, len(steps) % longest) if size]
            self._evaluations[split, views] = Graphs(
                self._runtime, plan, images, self._shared, scored * len(steps), sizes
            )
        evaluation = self._evaluations[split, views]
        evaluation.run(steps)
        predictions = np.empty(len(images), np.int32)
        self._runtime.download(evaluation.addresses["predictions"], predictions)
        self._runtime.download(evaluation.addresses["losses"], evaluation.losses)
        return Evaluation(predictions, evaluation.losses[: len(images)].astype(np.float32))

    def get_parameters(self) -> Floats:
        return self._download("parameters")

    def get_state(self) -> State:
        return State(*map(self._download, ("parameters", "first_moment", "second_moment")))

    def set_state(self, state: State) -> None:
        for name, values in vars(state).items():
            packed = self.layout.pack(values)
            self._runtime.upload(self._shared[name], packed)
            if name == "parameters":
                self._runtime.upload(self._shared["weights"], packed.astype(np.float16))

    def _download(self, name: str) -> Floats:
        packed = np.empty(self.layout.count, np.float32)
        self._runtime.download(self._shared[name], packed)
        return self.layout.unpack(packed)

    def _constant(self, array: np.ndarray) -> int:
        address = self._runtime.allocate(array.nbytes)
        self._runtime.upload(address, array)
        return address


def _plans(
    tiler: Tiler, runtime: Runtime, network: Network, spec: TrainingSpec, scored: int
) -> tuple[TrainingPlan, dict[Views, EvaluationPlan]]:
    """Kept for the next job, which often differs only in its seed or rate."""
    operations, optimizer, all_views = Operations(tiler), spec.optimizer.name, spec.test_augment
    images = evaluation_batch(network, scored, len(all_views.changes))

    def make() -> tuple[TrainingPlan, dict[Views, EvaluationPlan]]:
        training = TrainingPlan(operations, network, spec.batch_size, optimizer, runtime.prepare)
        return training, {
            views: EvaluationPlan(operations, network, images, views, runtime.prepare)
            for views in dict.fromkeys([Views(), all_views])
        }

    key = tiler, network, spec.batch_size, optimizer, images, all_views
    return tiler.cache.in_memory(key, make)


def _recipe(spec: TrainingSpec) -> np.ndarray:
    """Laid out as `Recipe` in kernels/types.cuh."""
    optimizer = spec.optimizer
    shares = (optimizer.adamw_share, optimizer.bias_share) if optimizer.name == "muon" else (1, 1)
    packed = struct.pack(
        "10f4i",
        optimizer.momentum,
        optimizer.beta2,
        optimizer.weight_decay,
        ADAM_EPSILON,
        spec.label_smoothing,
        1 / spec.batch_size,
        spec.augment.brightness,
        spec.augment.contrast,
        *shares,
        optimizer.nesterov,
        spec.augment.shift,
        spec.augment.flip,
        spec.augment.cutout,
    )
    return np.frombuffer(packed, np.uint8)
