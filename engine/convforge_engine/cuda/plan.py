"""The launches of a forward pass, and the buffers they need."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from convforge_engine.cuda.geometry import VECTOR_BYTES
from convforge_engine.cuda.kernel import Kernel, Launch, Pointer
from convforge_engine.cuda.layout import ParameterLayout, convolutions_of
from convforge_engine.cuda.operations import Operations, is_activated_apart
from convforge_engine.network import Network
from convforge_engine.spec import Views

GRAPH_STEPS = 32
GATHERED_BYTES = 12 * 2**20  # small enough to stay in the GPU's cache until it is read
LABEL_BYTES = 8
MOMENTS_BYTES = 64
NORM_BYTES = 8 * 16  # a group's `ChannelNorm`s


Prepare = Callable[[Kernel], object]


def prepared(launches: Iterable[Launch], prepare: Prepare) -> Iterator[Launch]:
    """Lets each kernel compile while the next is planned."""
    for launch in launches:
        prepare(launch.kernel)
        yield launch


class Plan:
    """The launches of a step. Its `gather` makes the batches of the next `gathered` steps, in the
    other of two buffers, and is left out of the steps in between.

    A layer's convolution leaves its `output`, or else a `raw` map for activate.cu. Its `gradient`
    is at the convolution's pooled result, and comes from the `upstream` one at its output.
    """

    def __init__(
        self,
        operations: Operations,
        network: Network,
        images: int,
        views: Views | None,
        prepare: Prepare,
    ) -> None:
        """With no views, it trains."""
        self.operations = operations
        self.network = network
        self.layout = ParameterLayout(network)
        self.images = images
        self.training = views is None
        self.views = len(views.changes) if views else 1
        self.convolutions = convolutions_of(network, images)
        self.last = len(network.layers) - 1
        self.buffers = {"parts": 4, "arrivals": 4, "moments": 4}  # sizes in bytes
        self.tables: dict[str, np.ndarray] = {}  # buffers that the host fills
        self.batch_bytes = VECTOR_BYTES * self.convolutions[0].input.vectors
        fitting = max(1, min(GRAPH_STEPS, GATHERED_BYTES // self.batch_bytes))
        self.gathered: int = 1 << (fitting.bit_length() - 1)  # divides a graph's steps
        for parity in "01":
            self.buffers[f"batch{parity}"] = self.gathered * self.batch_bytes
            self.buffers[f"labels{parity}"] = self.gathered * LABEL_BYTES * images
        kernel = operations.gather(network, self.convolutions[0], views)
        sources = "step", "recipe", "channels", "split_size", "images", "image_labels"
        self.gather = Launch.of("gather", kernel, *sources, "class_weights", "batch", "labels")
        self.step: list[Launch] = []
        prepare(kernel)
        fused = operations.classify(network, self.convolutions[-1], self.training)
        self.classifier = fused if self.views == 1 else None

    def _map(self, kind: str, index: int, bytes_per_vector: int = VECTOR_BYTES) -> str:
        name = f"{kind}{index}"
        self.buffers[name] = bytes_per_vector * self.convolutions[index].output.vectors
        return name

    def _pooled(self, kind: str, index: int) -> str:
        """A buffer for the result of a layer's global pool, or for the gradient there."""
        name = f"pooled_{kind}{index}"
        self.buffers[name] = VECTOR_BYTES * self.convolutions[index + 1].input.vectors
        return name

    def _input(self, index: int) -> str:
        if not index:
            return "batch"
        pools = self.network.layers[index - 1].global_pool
        return (self._pooled if pools else self._map)("output", index - 1)

    def _upstream(self, index: int) -> str:
        apart = is_activated_apart(self.network.layers[index], training=True)
        return self._map("upstream" if apart else "gradient", index)

    def _input_gradient_buffer(self, index: int) -> str | None:
        if not (self.training and index):
            return None
        pools = self.network.layers[index - 1].global_pool
        return self._pooled("gradient", index - 1) if pools else self._upstream(index - 1)

    def _places(self, index: int) -> str | None:
        saved = self.training and self.network.layers[index].pool > 1
        return self._map("places", index, 8) if saved else None

    def _scratch(self, name: str, size: int) -> str:
        """Shared by all layers, since no two of them use it at once."""
        self.buffers[name] = max(self.buffers[name], size)
        return name

    def _team_buffers(self, kernel: Kernel) -> tuple[str, str]:
        size = kernel.part_bytes
        return self._scratch("parts", size), self._scratch("arrivals", size // 256)

    def _moments(self, kernel: Kernel, index: int) -> str:
        parts = kernel.workers * self.convolutions[index].output.groups
        return self._scratch("moments", MOMENTS_BYTES * parts * self.network.layers[index].has_norm)

    def _norms(self, index: int) -> str:
        self.buffers[f"norms{index}"] = NORM_BYTES * self.convolutions[index].output.groups
        return f"norms{index}"

    def _weights(self, index: int) -> Pointer:
        return Pointer("weights", 2 * self.layout.starts[index])

    def _biases(self, index: int) -> Pointer:
        return Pointer("parameters", 4 * self.layout.biases_start(index))

    def _forward_pass(self) -> Iterator[Launch]:
        network, training, last = self.network, self.training, self.last
        for index in range(last):
            yield from self._forward(index)
        scores = "losses", None if training else "predictions"
        gradient = self._map("gradient", last) if training else None
        if kernel := self.classifier:
            layer = self._input(last), self._weights(last), self._biases(last)
            outputs = gradient, self._input_gradient_buffer(last), *scores
            yield Launch.of("classify", kernel, "step", "recipe", "labels", *layer, *outputs)
            return
        yield from self._forward(last)
        kernel = self.operations.softmax(network, self.images, training, self.views)
        logits = self._map("output", last)
        yield Launch.of("softmax", kernel, "step", "recipe", "labels", logits, gradient, *scores)

    def _forward(self, index: int) -> Iterator[Launch]:
        layer, convolution = self.network.layers[index], self.convolutions[index]
        apart, output = is_activated_apart(layer, self.training), self._map("output", index)
        raw = self._map("raw", index) if apart else output
        kernel = self.operations.forward(convolution, layer, index, self.training)
        inputs = "step", self._input(index), self._weights(index), self._biases(index)
        outputs = raw, self._places(index), self._moments(kernel, index)
        yield Launch.of(
            f"{layer.name} forward", kernel, *inputs, *outputs, *self._team_buffers(kernel)
        )
        if apart:
            parts = kernel.workers
            kernel = self.operations.activate(
                convolution.output, layer, index, self.training, parts
            )
            residual = None if layer.residual is None else self._map("output", layer.residual)
            norm = "moments", self._biases(index), self._norms(index)
            yield Launch.of(f"{layer.name} activate", kernel, "step", raw, residual, *norm, output)
        if layer.global_pool:
            kernel = self.operations.global_pool(convolution.output, layer, backward=False)
            yield Launch.of("global pool", kernel, output, self._pooled("output", index), None)


class EvaluationPlan(Plan):
    def __init__(
        self,
        operations: Operations,
        network: Network,
        images: int,
        views: Views,
        prepare: Prepare = id,
    ) -> None:
        """Each view of an image counts among the `images`."""
        super().__init__(operations, network, images, views, prepare)
        self.step = list(prepared(self._forward_pass(), prepare))
        self.step.insert(1, self.gather)  # not last: the first layer reads its input early
