"""The launches of one training step."""

from collections.abc import Callable, Iterator

from convforge_engine.cuda.kernel import Kernel, Launch, Pointer
from convforge_engine.cuda.muon import Muon
from convforge_engine.cuda.operations import Operations, is_activated_apart
from convforge_engine.cuda.plan import Plan
from convforge_engine.cuda.tiles import GradientTiling
from convforge_engine.cuda.updates import Segment, update_tasks
from convforge_engine.network import Network
from convforge_engine.spec import Optimizer


class TrainingPlan(Plan):
    """Forward, back through the input gradients, all weight gradients together, the update."""

    def __init__(
        self,
        operations: Operations,
        network: Network,
        images: int,
        optimizer: Optimizer,
        prepare: Callable[[Kernel], object] = id,
    ) -> None:
        super().__init__(operations, network, images, None, prepare)
        self.optimizer = optimizer
        self.segments: list[Segment] = []
        self.buffers["partials"] = 0
        trained = {index: self.convolutions[index] for index in self._trained}
        launches = operations.tiler.for_weight_gradients(trained)
        # Planned first, since they take longest to compile.
        weight_gradients = list(self._prepared(map(self._weight_gradients, launches)))
        self.step += self._prepared(self._forward_pass())
        self.step += self._prepared(
            self._backward_pass(classified=self.step[-1].label == "classify")
        )
        self.step += [self.gather, *weight_gradients, *self._prepared(self._update())]

    @property
    def _trained(self) -> range:
        return range(self.network.first_trained, self.last + 1)

    def _backward_pass(self, classified: bool) -> Iterator[Launch]:
        for index in reversed(self._trained):
            layer = self.network.layers[index]
            if layer.global_pool:
                kernel = self.operations.global_pool(self.convolutions[index].output, layer, True)
                maps = self._map("output", index), self._pooled("gradient", index)
                yield Launch.of("global pool gradient", kernel, *maps, self._upstream(index))
            if is_activated_apart(layer, training=True):
                yield from self._activate_gradient(index)
            if index > self._trained.start and not (classified and index == self.last):
                yield self._input_gradient(index)

    def _activate_gradient(self, index: int) -> Iterator[Launch]:
        layer, output = self.network.layers[index], self.convolutions[index].output
        norm_gradients = None
        if layer.has_norm:
            norm_gradients, channels = self._reserve_partials(16 * output.groups), 8 * output.groups
            biases, first = self.layout.biases_start(index), norm_gradients.offset // 4
            self._add_segment(Segment(biases, channels, first), self.optimizer.bias_share)
            scales = Segment(biases + channels, channels, first + channels)
            self._add_segment(scales, self.optimizer.adamw_share)
        for measures in (True, False) if layer.has_norm else (False,):
            kernel = self.operations.activate_gradient(output, layer, index, measures)
            inputs = "step", self._upstream(index), self._map("raw", index), self._norms(index)
            outputs = self._moments(kernel, index), norm_gradients, self._map("gradient", index)
            label = f"{layer.name} {'norm' if measures else 'activate'} gradient"
            yield Launch.of(label, kernel, *inputs, *outputs)

    def _input_gradient(self, index: int) -> Launch:
        layers = self.network.layers
        adder = next((i for i, each in enumerate(layers) if each.residual == index - 1), None)
        bypass = None if adder is None else self._upstream(adder)
        kernel = self.operations.input_gradient(
            self.convolutions[index], layers[index - 1], bool(bypass)
        )
        inputs = self._map("gradient", index), self._places(index), self._weights(index)
        outputs = self._input(index), bypass, self._input_gradient_buffer(index)
        label = f"{layers[index].name} input gradient"
        return Launch.of(label, kernel, *inputs, *outputs, *self._team_buffers(kernel))

    def _weight_gradients(self, tilings: dict[int, GradientTiling]) -> Launch:
        # Blocks start in order, so those that have to take turns in their share go last.
        order = sorted(tilings, key=lambda i: tilings[i].slices > tilings[i].target.multiprocessors)
        arguments: list[str | Pointer | None] = []
        for index in order:
            convolution, workers = self.convolutions[index], int(tilings[index].workers)
            size, weights = convolution.parameter_count, convolution.weight_count
            partials = self._reserve_partials(workers * size)
            arguments += (
                self._input(index),
                self._map("gradient", index),
                self._places(index),
                partials,
            )
            first = partials.offset // 4
            own = Segment(
                self.layout.starts[index], weights, first, size, workers, convolution.normed
            )
            self._add_segment(own, 1.0 if own.muon else self.optimizer.adamw_share)
            if convolution.biased:
                biases = Segment(
                    own.first + weights, size - weights, first + weights, size, workers
                )
                self._add_segment(biases, self.optimizer.bias_share)
        kernel = self.operations.weight_gradients([tilings[index] for index in order])
        return Launch.of(f"weight gradients {order}", kernel, *arguments)

    def _reserve_partials(self, floats: int) -> Pointer:
        self.buffers["partials"] += 4 * floats
        return Pointer("partials", self.buffers["partials"] - 4 * floats)

    def _add_segment(self, segment: Segment, share_beside_muon: float) -> None:
        share = share_beside_muon if self.optimizer.name == "muon" else 1.0
        self.segments.append(segment._replace(rate_share=share))

    def _update(self) -> Iterator[Launch]:
        target, name = self.operations.target, self.optimizer.name
        self.tables["tasks"] = update_tasks(self.segments, target.multiprocessors)
        kernel = self.operations.update(len(self.tables["tasks"]), name)
        state = "parameters", "first_moment", "second_moment", "weights"
        directions = "directions" if name == "muon" else None
        yield Launch.of("update", kernel, "step", "recipe", "tasks", "partials", *state, directions)
        if name == "muon":
            muon = Muon(self.network, self.layout, target)
            self.buffers |= muon.buffers
            self.tables["muon_layers"] = muon.layers
            yield from muon.launches()
