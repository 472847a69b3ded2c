"""The launches of one training step or one evaluation batch, and the buffers they need."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from convforge_engine.cuda.geometry import VECTOR_BYTES, divide_up
from convforge_engine.cuda.kernel import Kernel
from convforge_engine.cuda.layout import ParameterLayout, convolutions_of
from convforge_engine.cuda.operations import UPDATE_THREADS, Operations
from convforge_engine.cuda.tiles import GradientTiling
from convforge_engine.network import Network

GRAPH_STEPS = 32
GATHERED_BYTES = 12 * 2**20  # small enough to stay in the GPU's cache until it is read
LABEL_BYTES = 8
UPDATE_BLOCKS = 5  # that one multiprocessor holds
MAX_ROWS = 32  # of threads in an update block; narrower rows would read part of a cache line


class Pointer(NamedTuple):
    """A kernel's argument. graphs.py binds `step`, `batch` and `labels` anew for each step."""

    buffer: str
    offset: int = 0  # bytes


@dataclass(frozen=True)
class Launch:
    label: str
    kernel: Kernel
    arguments: tuple[Pointer | None, ...]


def _launch(label: str, kernel: Kernel, *arguments: str | Pointer | None) -> Launch:
    pointers = (Pointer(each) if isinstance(each, str) else each for each in arguments)
    return Launch(label, kernel, tuple(pointers))


class Plan:
    """The launches of a step. Its `gather` makes the batches of the next `gathered` steps, in the
    other of two buffers, and is left out of the steps in between."""

    def __init__(
        self, operations: Operations, network: Network, layout: ParameterLayout, images: int
    ) -> None:
        self.operations = operations
        self.network = network
        self.layout = layout
        self.images = images
        self.convolutions = convolutions_of(network, images)
        self.last = len(network.layers) - 1
        self.buffers: dict[str, int] = {}  # sizes in bytes
        self.batch_bytes = VECTOR_BYTES * self.convolutions[0].input.vectors
        fitting = max(1, min(GRAPH_STEPS, GATHERED_BYTES // self.batch_bytes))
        self.gathered: int = 1 << (fitting.bit_length() - 1)  # divides a graph's steps
        for parity in "01":
            self.buffers[f"batch{parity}"] = self.gathered * self.batch_bytes
            self.buffers[f"labels{parity}"] = self.gathered * LABEL_BYTES * images
        self.buffers |= {"parts": 4, "arrivals": 4}
        self.step: list[Launch] = []

    def _gather(self, training: bool) -> Launch:
        kernel = self.operations.gather(self.network, self.convolutions[0], training)
        sources = "step", "recipe", "channels", "split_size", "images", "image_labels"
        return _launch("gather", kernel, *sources, "class_weights", "batch", "labels")

    def _map(self, kind: str, index: int, bytes_per_vector: int = VECTOR_BYTES) -> str:
        """The buffer for a layer's `output`, or for the `gradient` or `places` there."""
        name = f"{kind}{index}"
        self.buffers[name] = bytes_per_vector * self.convolutions[index].output.vectors
        return name

    def _input(self, index: int) -> str:
        return self._map("output", index - 1) if index else "batch"

    def _places(self, index: int) -> str | None:
        return self._map("places", index, 8) if self.network.layers[index].pool > 1 else None

    def _team_buffers(self, kernel: Kernel) -> tuple[str, str]:
        """Shared by all convolutions, since no two of them run at once."""
        for name, size in (("parts", kernel.part_bytes), ("arrivals", kernel.part_bytes // 256)):
            self.buffers[name] = max(self.buffers[name], size)
        return "parts", "arrivals"

    def _weights(self, index: int) -> Pointer:
        return Pointer("weights", 2 * self.layout.starts[index])

    def _biases(self, index: int) -> Pointer:
        start = self.layout.starts[index] + self.convolutions[index].weight_count
        return Pointer("parameters", 4 * start)

    def _forward_pass(self, training: bool) -> list[Launch]:
        hidden = [self._forward(index, training) for index in range(self.last)]
        scores = "losses", None if training else "predictions"
        gradient = self._map("gradient", self.last) if training else None
        if kernel := self.operations.classify(self.network, self.convolutions[-1], training):
            back = self._map("gradient", self.last - 1) if training and self.last else None
            layer = self._input(self.last), self._weights(self.last), self._biases(self.last)
            arguments = "step", "recipe", "labels", *layer, gradient, back, *scores
            return [*hidden, _launch("classify", kernel, *arguments)]
        kernel = self.operations.softmax(self.network, self.images, training)
        logits = self._map("output", self.last)
        softmax = _launch("softmax", kernel, "step", "recipe", "labels", logits, gradient, *scores)
        return [*hidden, self._forward(self.last, training), softmax]

    def _forward(self, index: int, training: bool) -> Launch:
        layer = self.network.layers[index]
        kernel = self.operations.forward(self.convolutions[index], layer, index, training)
        inputs = "step", self._input(index), self._weights(index), self._biases(index)
        outputs = self._map("output", index), self._places(index) if training else None
        scratch = self._team_buffers(kernel)
        return _launch(f"{layer.name} forward", kernel, *inputs, *outputs, *scratch)


class EvaluationPlan(Plan):
    def __init__(
        self, operations: Operations, network: Network, layout: ParameterLayout, images: int
    ) -> None:
        super().__init__(operations, network, layout, images)
        self.gather = self._gather(training=False)
        self.step = self._forward_pass(training=False)
        self.step.insert(1, self.gather)  # not last: the first layer reads its input early


class TrainingPlan(Plan):
    """Forward, back through the input gradients, all weight gradients together, the update."""

    def __init__(
        self,
        operations: Operations,
        network: Network,
        layout: ParameterLayout,
        images: int,
        adamw: bool,
    ) -> None:
        super().__init__(operations, network, layout, images)
        self.partials: list[tuple[int, int]] = []  # by layer: the first float, and how many
        self.buffers["partials"] = 0
        self.gather = self._gather(training=True)
        self.step = self._forward_pass(training=True)
        first_unfused = self.last - (self.step[-1].label == "classify")
        self.step += [self._input_gradient(index) for index in range(first_unfused, 0, -1)]
        self.step.append(self.gather)
        for tilings in operations.tiler.for_weight_gradients(self.convolutions):
            self.step.append(self._weight_gradients(tilings))
        # Few partials a thread spread the loads best, if all the blocks can still run at once.
        options = [self._update_tasks(each) for each in (2, 4, 8)]
        room = UPDATE_BLOCKS * operations.target.multiprocessors
        self.tasks = next((tasks for tasks in options if len(tasks) <= room), options[-1])
        self.buffers["tasks"] = self.tasks.nbytes
        kernel = operations.update(len(self.tasks), adamw)
        state = "parameters", "first_moment", "second_moment", "weights"
        self.step.append(_launch("update", kernel, "step", "recipe", "tasks", "partials", *state))

    def _input_gradient(self, index: int) -> Launch:
        source, layer = self.network.layers[index - 1 : index + 1]
        kernel = self.operations.input_gradient(self.convolutions[index], source)
        inputs = self._map("gradient", index), self._places(index), self._weights(index)
        outputs = self._input(index), self._map("gradient", index - 1)
        scratch = self._team_buffers(kernel)
        return _launch(f"{layer.name} input gradient", kernel, *inputs, *outputs, *scratch)

    def _weight_gradients(self, tilings: Sequence[GradientTiling]) -> Launch:
        """For the next layers that have none yet."""
        layers = []
        for index, tiling in enumerate(tilings, start=len(self.partials)):
            partials = Pointer("partials", self.buffers["partials"])
            self.partials.append((partials.offset // 4, int(tiling.workers)))
            self.buffers["partials"] += 4 * int(tiling.workers) * tiling.convolution.parameter_count
            inputs = self._input(index), self._map("gradient", index), self._places(index)
            layers.append((tiling, (*inputs, partials)))
        # Blocks start in order, so those that have to take turns in their share go last.
        layers.sort(key=lambda layer: layer[0].slices > layer[0].target.multiprocessors)
        tilings = [tiling for tiling, _ in layers]
        arguments = [argument for _, own in layers for argument in own]
        return _launch("weight gradients", self.operations.weight_gradients(tilings), *arguments)

    def _update_tasks(self, partials_a_thread: int) -> NDArray[np.int32]:
        """A row for each block, laid out as `Task` in kernels/update.cu."""
        tasks = []
        for index, (first_partial, partials) in enumerate(self.partials):
            rows = min(MAX_ROWS, 1 << (divide_up(partials, partials_a_thread) - 1).bit_length())
            width = UPDATE_THREADS // rows
            quads = self.convolutions[index].parameter_count // 4
            firsts = np.arange(0, quads, width)
            counts = np.diff(firsts, append=quads)
            starts = self.layout.starts[index] // 4 + firsts, first_partial // 4 + firsts
            columns = starts[0], counts, starts[1], quads, partials, width.bit_length() - 1
            tasks.append(np.column_stack(np.broadcast_arrays(*columns)))
        return np.concatenate(tasks).astype(np.int32)
