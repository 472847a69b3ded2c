"""The GPU back end for one job: its state, its training steps and its evaluation."""

import struct
from collections.abc import Callable

import numpy as np

from convforge_engine.backend import ADAM_EPSILON, Evaluation, State, StepsDone, class_weights
from convforge_engine.cuda.geometry import divide_up
from convforge_engine.cuda.graphs import Graphs
from convforge_engine.cuda.layout import ParameterLayout
from convforge_engine.cuda.operations import Operations
from convforge_engine.cuda.plan import (
    GRAPH_STEPS,
    EvaluationPlan,
    TrainingPlan,
)
from convforge_engine.cuda.runtime import Runtime
from convforge_engine.cuda.tiler import Tiler
from convforge_engine.data.dataset import Dataset, SplitName
from convforge_engine.network import Network
from convforge_engine.schedule import STEP, Steps
from convforge_engine.spec import TrainingSpec

GRAPH_SIZES = (GRAPH_STEPS, 8, 1)
EVALUATION_VALUES = 2**25  # in one layer, for one batch
MAX_EVALUATION_BATCH = 2048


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
        self.layout = layout = ParameterLayout(network)
        operations = Operations(tiler)
        adamw = spec.optimizer.name == "adamw"
        plan = TrainingPlan(operations, network, layout, spec.batch_size, adamw)
        batch_size = _evaluation_batch(network, len(dataset.splits[dataset.scored_split]))
        self._evaluation_plan = EvaluationPlan(operations, network, layout, batch_size)
        runtime.load({launch.kernel for launch in (*plan.step, *self._evaluation_plan.step)})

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
        self.training = Graphs(
            runtime, plan, dataset.splits["train"], self._shared, plan.images, GRAPH_SIZES
        )
        runtime.upload(self.training.addresses["tasks"], plan.tasks)
        self._evaluations: dict[SplitName, Graphs] = {}

    def start_steps(self, steps: Steps) -> Callable[[], StepsDone]:
        training = self.training
        self._runtime.upload(training.addresses["losses"], np.zeros_like(training.losses))
        read_seconds = self._runtime.stopwatch(lambda: training.run(steps))

        def wait() -> StepsDone:
            seconds = read_seconds()
            self._runtime.download(training.addresses["losses"], training.losses)
            return StepsDone(float(training.losses.mean()) / len(steps), seconds)

        return wait

    def evaluate(self, split: SplitName) -> Evaluation:
        plan, images = self._evaluation_plan, self._dataset.splits[split]
        # The last batch wraps round to the first images, whose second scores are not read.
        steps = np.zeros(divide_up(len(images), plan.images), STEP)
        steps["position"] = plan.images * np.arange(len(steps))
        if split not in self._evaluations:
            scores = plan.images * len(steps)
            sizes = [
                size for size in (GRAPH_STEPS, len(steps) % GRAPH_STEPS) if 0 < size <= len(steps)
            ]
            self._evaluations[split] = Graphs(
                self._runtime, plan, images, self._shared, scores, sizes
            )
        evaluation = self._evaluations[split]
        evaluation.run(steps)
        predictions = np.empty(len(images), np.int32)
        self._runtime.download(evaluation.addresses["predictions"], predictions)
        self._runtime.download(evaluation.addresses["losses"], evaluation.losses)
        return Evaluation(predictions, evaluation.losses[: len(images)].astype(np.float32))

    def get_state(self) -> State:
        packed, values = np.empty(self.layout.count, np.float32), []
        for name in ("parameters", "first_moment", "second_moment"):
            self._runtime.download(self._shared[name], packed)
            values.append(self.layout.unpack(packed))
        return State(*values)

    def set_state(self, state: State) -> None:
        for name, values in vars(state).items():
            packed = self.layout.pack(values)
            self._runtime.upload(self._shared[name], packed)
            if name == "parameters":
                self._runtime.upload(self._shared["weights"], packed.astype(np.float16))

    def _constant(self, array: np.ndarray) -> int:
        address = self._runtime.allocate(array.nbytes)
        self._runtime.upload(address, array)
        return address


def _evaluation_batch(network: Network, images: int) -> int:
    """As large as memory comfortably allows, in batches of nearly equal size."""
    most = max(1, min(MAX_EVALUATION_BATCH, EVALUATION_VALUES // network.largest_map))
    return int(divide_up(images, divide_up(images, most)))


def _recipe(spec: TrainingSpec) -> np.ndarray:
    """Laid out as `Recipe` in kernels/types.cuh."""
    optimizer = spec.optimizer
    packed = struct.pack(
        "6f3i",
        optimizer.momentum,
        optimizer.beta2,
        optimizer.weight_decay,
        ADAM_EPSILON,
        spec.label_smoothing,
        1 / spec.batch_size,
        optimizer.nesterov,
        spec.augment.shift,
        spec.augment.flip,
    )
    return np.frombuffer(packed, np.uint8)
