"""The launches of one training step."""

from collections.abc import Iterator

from convforge_engine.cuda.kernel import Kernel, Launch, Pointer
from convforge_engine.cuda.muon import Muon
from convforge_engine.cuda.operations import Operations, is_activated_apart
from convforge_engine.cuda.plan import Plan, Prepare, prepared
from convforge_engine.cuda.tiles import GradientTiling
from convforge_engine.cuda.updates import Segment, update_tasks
from convforge_engine.network import Network


class TrainingPlan(Plan):
    """Forward, back through the input gradients, all weight gradients together, the update."""

    def __init__(
        self,
        operations: Operations,
        network: Network,
        images: int,
        optimizer: str,
        prepare: Prepare = id,
    ) -> None:
        super().__init__(operations, network, images, None, prepare)
        self._optimizer = optimizer
        self.segments: list[Segment] = []
        self.buffers["partials"] = 0
        # Planned in this order because the first take longest to compile.
        backward = list(prepared(self._backward_pass(), prepare))
        weight_gradients = list(prepared(self._all_weight_gradients(), prepare))
        forward = prepared(self._forward_pass(), prepare)
        self.step = [*forward, *backward, self.gather, *weight_gradients]
        self.step += prepared(self._update(), prepare)

    def is_measured_early(self, index: int) -> bool:
        """Whether the next layer's input gradient gathers the moments for this one's norm.

        It has to see the same channels, and no residual may need the gradient at the output.
        """
        layer = self.network.layers[index]
        if not layer.has_norm or layer.global_pool or layer.residual is not None:
            return False
        same_map = self.convolutions[index + 1].input == self.convolutions[index].output
        return same_map and index + 1 < self.last

    def _backward_pass(self) -> Iterator[Launch]:
        parts = 0  # of the moments that the latest launch has gathered
        for index in range(self.last, -1, -1):
            layer, output = self.network.layers[index], self.convolutions[index].output
            if layer.global_pool:
                kernel = self.operations.global_pool(output, layer, backward=True)
                maps = self._map("output", index), self._pooled("gradient", index)
                yield Launch.of("global pool gradient", kernel, *maps, self._upstream(index))
            begun = self.is_measured_early(index)
            if layer.has_norm and not begun:
                kernel = self.operations.norm_moments(output, layer)
                parts = kernel.workers
                yield self._through_activation("norm moments", kernel, index, None)
            if is_activated_apart(layer, training=True):
                kernel = self.operations.activate_gradient(output, layer, index, parts, begun)
                found = self._norm_gradients(index) if layer.has_norm else None
                yield self._through_activation("activate gradient", kernel, index, found)
            if index and not (self.classifier and index == self.last):
                yield (launch := self._input_gradient(index))
                parts = launch.kernel.workers

    def _through_activation(
        self, label: str, kernel: Kernel, index: int, norm_gradients: Pointer | None
    ) -> Launch:
        inputs = "step", self._upstream(index), self._map("raw", index), self._norms(index)
        outputs = self._moments(kernel, index), norm_gradients, self._map("gradient", index)
        return Launch.of(f"{self.network.layers[index].name} {label}", kernel, *inputs, *outputs)

    def _norm_gradients(self, index: int) -> Pointer:
        """Room for those of the biases and of the scales."""
        channels = 8 * self.convolutions[index].output.groups
        gradients, biases = self._reserve_partials(2 * channels), self.layout.biases_start(index)
        first = gradients.offset // 4
        self.segments.append(Segment(biases, channels, first, biases=True))
        self.segments.append(Segment(biases + channels, channels, first + channels))
        return gradients

    def _input_gradient(self, index: int) -> Launch:
        layers, source = self.network.layers, index - 1
        adder = next((i for i, each in enumerate(layers) if each.residual == source), None)
        bypass = None if adder is None else self._upstream(adder)
        measures = self.is_measured_early(source)
        kernel = self.operations.input_gradient(
            self.convolutions[index], layers[source], bool(bypass), measures
        )
        inputs = self._map("gradient", index), self._places(index), self._weights(index)
        gate = self._map("raw", source) if measures else self._input(index)
        beside = gate, bypass, self._norms(source)
        outputs = self._input_gradient_buffer(index), self._moments(kernel, source)
        label, scratch = f"{layers[index].name} input gradient", self._team_buffers(kernel)
        return Launch.of(label, kernel, *inputs, *beside, *outputs, *scratch)

    def _all_weight_gradients(self) -> Iterator[Launch]:
        for number, tilings in enumerate(
            self.operations.tiler.for_weight_gradients(self.convolutions)
        ):
            yield self._weight_gradients(tilings, leads=number == 0)

    def _weight_gradients(self, tilings: dict[int, GradientTiling], leads: bool) -> Launch:
        # Blocks start in order, so those that have to take turns in their share go last.
        order = sorted(tilings, key=lambda i: tilings[i].slices > tilings[i].target.multiprocessors)
        arguments: list[str | Pointer | None] = ["step", "recipe"]
        for index in order:
            inputs = self._input(index), self._map("gradient", index), self._places(index)
            partials = self._layer_partials(index, tilings[index])
            arguments += *inputs, partials, *self._trained(self.layout.starts[index])
        ordered = [tilings[index] for index in order]
        kernel = self.operations.weight_gradients(ordered, leads, self._optimizer)
        return Launch.of(f"weight gradients {order}", kernel, *arguments)

    def _layer_partials(self, index: int, tiling: GradientTiling) -> Pointer:
        """Room for each worker's part of the gradients of a layer's weights and biases."""
        convolution, workers = tiling.convolution, int(tiling.workers)
        size, biases = convolution.partial_size, 8 * convolution.output.groups
        partials = self._reserve_partials(workers * size)
        first, weights = partials.offset // 4, size - biases
        if weights:
            own = self.layout.starts[index], weights, first
            self.segments.append(Segment(*own, size, workers, muon=convolution.normed))
        if convolution.biased:
            own = self.layout.biases_start(index), biases, first + weights
            self.segments.append(Segment(*own, size, workers, biases=True))
        return partials

    def _reserve_partials(self, floats: int) -> Pointer:
        self.buffers["partials"] += 4 * floats
        return Pointer("partials", self.buffers["partials"] - 4 * floats)

    def _trained(self, first: int) -> list[Pointer]:
        """As `Trained` in kernels/optimizer.cuh, from this parameter on."""
        sizes = {"parameters": 4, "first_moment": 4, "second_moment": 4, "weights": 2}
        return [Pointer(name, size * first) for name, size in sizes.items()]

    def _update(self) -> Iterator[Launch]:
        target, has_muon = self.operations.target, self._optimizer == "muon"
        self.tables["tasks"] = update_tasks(self.segments, target.multiprocessors)
        kernel = self.operations.update(len(self.tables["tasks"]), self._optimizer)
        state = *self._trained(0), "directions" if has_muon else None
        yield Launch.of("update", kernel, "step", "recipe", "tasks", "partials", *state)
        if has_muon:
            muon = Muon(self.network, self.layout, target)
            self.buffers |= muon.buffers
            self.tables["muon_layers"] = muon.layers
            yield from muon.launches()
