"""Checks each kernel of a training step against NumPy, given that kernel's own inputs.

Comparing whole passes would need loose tolerances, as fp16 rounding flips near-ties.
"""

import numpy as np
from numpy.testing import assert_array_equal

from convforge_engine.backend import State, class_weights
from convforge_engine.cpu import norm, operations
from convforge_engine.cpu.activations import activate, activation_gradient
from convforge_engine.cpu.inputs import augmented
from convforge_engine.cpu.optimizers import update
from convforge_engine.cpu.passes import cross_entropy
from convforge_engine.randomness import augmentation, dropout_keeps, shuffled

HALF_ROUNDING = 2**-11
NO_PLACE = 15
TANH_ERROR = 1e-3  # of the GPU's own instruction, as GELU and its slope pass it on


def assert_close(found, expected, what, rounding=HALF_ROUNDING, share=2e-5):
    """Allows one rounding of each value, and a share of the largest for fp32's error in sums."""
    assert np.isfinite(found).all(), what
    slack = share * np.abs(expected).max() + 2**-24
    np.testing.assert_allclose(found, expected, 1.01 * rounding, slack, err_msg=what)


def sum_error(terms):
    """Tensor cores truncate as they add, 16 terms at a time, so a very long sum drifts."""
    return max(2e-5, terms / 16 * 2**-24)


def as_half(values):
    return values.astype(np.float16).astype(np.float64)


class StepCheck:
    def __init__(self, case, job, trainer):
        self.case, self.job, self.trainer = case, job, trainer
        self.layers, self.plan = case.network.layers, trainer.training.plan
        self.slots = np.arange(case.spec.batch_size)

    def run(self):
        self.state = self.case.state()
        self.state.first_moment[:] = 0.1 * self.state.parameters
        self.state.second_moment[:] = 0.01 * (self.case.spec.optimizer.name != "sgd")
        steps = self.case.steps(4)[3:]
        self.step = steps[0]
        self.trainer.set_state(self.state)
        loss = self.trainer.start_steps(steps)().loss

        self.statistics = {}
        inputs = [self.check_gather()]
        for index in range(len(self.layers) - 1):
            inputs.append(self.check_forward(index, inputs[-1]))
        self.check_loss(inputs[-1], loss)
        gradient = self.summed_partials()
        for index in range(len(self.layers)):
            self.check_activation_gradient(index, gradient)
            self.check_backward(index, inputs[index], gradient)
        self.check_update(gradient)

    def read(self, name, dtype):
        values = np.empty(self.plan.buffers[name] // np.dtype(dtype).itemsize, dtype)
        self.job.download(self.trainer.training.addresses[name], values)
        return values

    def read_map(self, name, shape, channels, dtype=np.float16):
        """As NHWC."""
        values = self.read(name, dtype)[: 8 * shape.vectors]
        values = values.reshape(shape.images, -1, shape.height, shape.width, 8)
        values = np.moveaxis(values, 1, 3).reshape(shape.images, shape.height, shape.width, -1)
        if dtype == np.float16:
            assert not values[..., channels:].any(), f"{name}: unused channels must be zero"
            values = values.astype(np.float64)
        return np.ascontiguousarray(values[..., :channels])

    def at_output(self, kind, index, dtype=np.float16):
        shape = self.plan.convolutions[index].output
        return self.read_map(f"{kind}{index}", shape, self.layers[index].filters, dtype)

    def at_global_pool(self, kind, index):
        shape = self.plan.convolutions[index + 1].input
        return self.read_map(f"pooled_{kind}{index}", shape, self.layers[index].filters)

    def is_apart(self, index):
        return f"raw{index}" in self.plan.buffers

    def upstream(self, index):
        return self.at_output("upstream" if self.is_apart(index) else "gradient", index)

    def dropout(self, index):
        """What each output is multiplied by."""
        layer = self.layers[index]
        draws = self.step["noise_key"], index, self.slots, layer.filters, layer.dropout
        return dropout_keeps(*draws)[:, None, None] / (1 - layer.dropout)

    def places(self, index):
        codes = self.at_output("places", index, np.uint8)
        return np.where(codes == NO_PLACE, codes, 8 - codes)

    def weights(self, layer):
        return as_half(layer.weights(self.state.parameters))

    def unpooled(self, layer, inputs):
        patches = operations.Patches(layer, inputs)
        products = operations.convolve(layer, patches, self.weights(layer))
        return products + (not layer.has_norm) * layer.biases(self.state.parameters)

    def check_gather(self):
        dataset, layer, step = self.case.dataset, self.layers[0], self.step
        train = dataset.splits["train"]
        positions = (step["position"] + self.slots) % len(train)
        picked = shuffled(step["order_key"], positions, len(train))
        self.labels = train.labels[picked]
        assert_array_equal(self.read("labels0", np.int32)[: 2 * len(picked) : 2], self.labels)
        changes = augmentation(self.case.spec.augment, step, self.slots, picked)
        images = augmented(train.images[picked], dataset.normalisation, changes)

        # Folding numbers the same way shows which pixel each folded value should be.
        def fold(values):
            padding = [(0, 0), (0, 0), (layer.padding, layer.kernel), (0, 0)]
            padded = np.pad(values.reshape(-1, *layer.input), padding)
            if batch.fold:
                return np.pad(padded[:, :, : batch.width + batch.fold - 1], [(0, 0)] * 3 + [(0, 1)])
            taps = [padded[:, :, x : x + batch.width] for x in range(layer.kernel)]
            return np.concatenate(taps, axis=3)

        batch = self.plan.convolutions[0].input
        if batch.fold:
            found = np.resize(self.read("batch0", np.float16), fold(images).shape)
        else:
            found = self.read_map("batch0", batch, layer.kernel * layer.input.channels)
        assert_close(found, fold(images), "gather")
        rounded = np.zeros(1 + images.size)
        rounded[fold(1 + np.arange(images.size))] = found
        return rounded[1:].reshape(images.shape)

    def check_forward(self, index, inputs):
        layer, apart = self.layers[index], self.is_apart(index)
        unpooled = self.unpooled(layer, inputs)
        expected = operations.max_pool(unpooled)[0]
        if not apart:
            expected = activate(layer.activation, expected) * self.dropout(index)
        found = self.at_output("raw" if apart else "output", index)
        share = TANH_ERROR if layer.activation == "gelu" and not apart else sum_error(layer.fan_in)
        assert_close(found, expected, f"{layer.name} forward", share=share)
        if layer.pool > 1:
            places = self.places(index)
            assert np.isin(places, [*range(layer.pool**2), *[NO_PLACE] * (not apart)]).all()
            chosen = unpooled * operations.unpool(np.ones_like(expected), places, layer.pool)
            at_places = chosen.sum(axis=0)
            assert_close(at_places, expected, f"{layer.name} places", rounding=0)
        if apart:
            found = self.check_activation(index)
        if not layer.global_pool:
            return found
        pooled = self.at_global_pool("output", index)
        assert_close(pooled, operations.global_pool(layer.global_pool, found), "global pool")
        return pooled

    def normed(self, index):
        """The activation's input."""
        layer, raw = self.layers[index], self.at_output("raw", index)
        if not layer.has_norm:
            return raw
        self.statistics[index] = statistics = norm.Statistics.of(norm.sums(raw, raw))
        scaled = norm.standardised(raw, statistics) * layer.norm(self.state.parameters).scales
        # The kernel's own gains and shifts decide on which side of zero a tiny value falls.
        gains, shifts, *_ = self.read(f"norms{index}", np.float32).reshape(-1, 4)[: layer.filters].T
        found, expected = raw * gains + shifts, scaled + layer.biases(self.state.parameters)
        assert_close(found, expected, f"{layer.name} norm", 0, 1e-4)
        return found

    def activation_error(self, layer):
        return TANH_ERROR if layer.activation == "gelu" else 2e-5

    def check_activation(self, index):
        layer, found = self.layers[index], self.at_output("output", index)
        expected = activate(layer.activation, self.normed(index)) * self.dropout(index)
        if layer.residual is not None:
            expected += self.at_output("output", layer.residual)
        assert_close(found, expected, f"{layer.name} activate", share=self.activation_error(layer))
        return found

    def check_activation_gradient(self, index, flat_gradient):
        if not self.is_apart(index):
            return
        layer, upstream = self.layers[index], self.upstream(index)
        share = self.activation_error(layer)
        if layer.global_pool:
            maps, incoming = self.at_output("output", index), self.at_global_pool("gradient", index)
            expected = operations.global_pool_gradient(layer.global_pool, maps, incoming)
            assert_close(upstream, expected, "global pool gradient")
        expected = upstream * self.dropout(index)
        if not self.plan.is_measured_early(index):
            expected = activation_gradient(layer.activation, self.normed(index), expected)
        if layer.has_norm:
            statistics = self.statistics[index]
            standard = norm.standardised(self.at_output("raw", index), statistics)
            totals = norm.sums(expected, standard)
            found = np.stack([layer.biases(flat_gradient), layer.norm(flat_gradient).scales])
            assert_close(found, totals[1:], f"{layer.name} norm gradients", 0, 2 * share)
            scales = layer.norm(self.state.parameters).scales
            expected = norm.norm_gradient(expected, standard, scales, statistics, totals)
        found = self.at_output("gradient", index)
        assert_close(found, expected, f"{layer.name} activate gradient", share=2 * share)

    def check_loss(self, inputs, loss):
        last = len(self.layers) - 1
        logits = self.unpooled(self.layers[last], inputs)[0]
        if f"output{last}" in self.plan.buffers:
            share = sum_error(self.layers[last].fan_in)
            assert_close(self.at_output("output", last), logits, "logits", share=share)
            logits = self.at_output("output", last)
        smoothing = self.case.spec.label_smoothing
        losses, gradient = cross_entropy(logits[:, 0, 0], self.labels, smoothing)
        weights = class_weights(self.case.spec, self.case.dataset)[self.labels]
        losses, gradient = losses * weights, gradient * weights[:, None]
        assert_close(loss, losses.mean(), "loss", rounding=0)
        assert_close(self.at_output("gradient", last)[:, 0, 0], gradient, "loss gradient")

    def summed_partials(self):
        partials = self.read("partials", np.float32)
        packed = np.zeros(self.trainer.layout.count)
        for segment in self.plan.segments:
            for number in range(segment.partials):
                first = segment.first_partial + number * segment.partial_stride
                packed[segment.first :][: segment.length] += partials[first:][: segment.length]
        gradient = self.trainer.layout.unpack(packed)
        assert np.count_nonzero(packed) == np.count_nonzero(gradient), "padding must stay zero"
        return gradient

    def check_backward(self, index, inputs, flat_gradient):
        layer, gradient = self.layers[index], self.at_output("gradient", index)
        places = self.places(index) if layer.pool > 1 else None
        gradient = operations.unpool(gradient, places, layer.pool)
        expected = operations.weight_gradient(layer, operations.Patches(layer, inputs), gradient)
        found, share = layer.weights(flat_gradient), sum_error(gradient.size // layer.filters)
        if self.trainer.layout.starts[index] in {each.first for each in self.plan.segments}:
            assert_close(found, expected, f"{layer.name} weight gradient", 0, share)
        else:
            found[:] = expected  # it never leaves its kernel; check_update sees it in the moments
        if not layer.has_norm:
            expected = gradient.sum(axis=(0, 1, 2, 3))
            assert_close(layer.biases(flat_gradient), expected, f"{layer.name} bias gradient", 0)
        if index:
            expected = operations.input_gradient(layer, self.weights(layer), gradient)
            self.check_input_gradient(index - 1, inputs, expected.reshape(inputs.shape))

    def check_input_gradient(self, index, outputs, expected):
        """`index` is the layer that made the input."""
        source, share = self.layers[index], 2e-5
        for adder in [i for i, layer in enumerate(self.layers) if layer.residual == index]:
            expected, share = expected + self.upstream(adder), 2 * HALF_ROUNDING
        if not self.is_apart(index):
            expected = expected / (1 - source.dropout) * ((outputs > 0) | (source.pool > 1))
        elif self.plan.is_measured_early(index):
            expected = activation_gradient(source.activation, self.normed(index), expected)
            share += self.activation_error(source) + 2 * HALF_ROUNDING
        pools = source.global_pool
        found = self.at_global_pool("gradient", index) if pools else self.upstream(index)
        assert_close(found, expected, f"gradient at the output of {source.name}", share=share)

    def update_layer(self, layer, gradient):
        def part(start, shape, role):
            own = slice(start, start + np.prod(shape))
            state = State(*(values[own] for values in vars(self.state).values()))
            update(self.case.spec.optimizer, self.step, state, gradient[own].reshape(shape), role)

        role = "normed filters" if layer.has_norm else "weights"
        part(layer.offset, (layer.filters, layer.fan_in), role)
        part(layer.biases_start, layer.filters, "biases")
        if layer.has_norm:
            part(layer.biases_start + layer.filters, layer.filters, "weights")

    def check_update(self, gradient):
        before = self.state.parameters.copy()
        mean = (gradient / len(self.slots)).astype(np.float32)
        for layer in self.layers:
            self.update_layer(layer, mean)
        found = self.trainer.get_state()
        assert_close(found.first_moment, self.state.first_moment, "first moment", 0)
        assert_close(found.second_moment, self.state.second_moment, "second moment", 0)
        slack = np.full_like(before, 1e-7)
        for index, statistics in self.statistics.items():
            layer = self.layers[index]
            norm.track(layer.norm(self.state.parameters), statistics, self.step["norm_rate"])
            layer.norm(slack).means[:] = layer.norm(slack).variances[:] = 1e-5
            if self.case.spec.optimizer.name == "muon":  # its rounds work in fp16
                layer.weights(slack)[:] = 0.01 * self.step["learning_rate"]
        error = np.abs(found.parameters - self.state.parameters)
        assert (error <= slack + 1e-6 * np.abs(found.parameters)).all()
        assert (found.parameters != before).any()
        halves = np.empty(self.trainer.layout.count, np.float16)
        self.job.download(self.trainer.training.addresses["weights"], halves)
        halves = self.trainer.layout.unpack(halves)
        for layer in self.layers:
            assert_array_equal(layer.weights(halves), as_half(layer.weights(found.parameters)))
