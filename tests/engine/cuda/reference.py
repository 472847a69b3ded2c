"""Checks each kernel of a training step against NumPy, given that kernel's own inputs.

Comparing whole passes would need loose tolerances, as fp16 rounding flips near-ties.
"""

import numpy as np
from numpy.testing import assert_array_equal

from convforge_engine.backend import class_weights
from convforge_engine.cpu import operations
from convforge_engine.cpu.inputs import augmented, normalised
from convforge_engine.cpu.optimizers import update
from convforge_engine.cpu.passes import cross_entropy
from convforge_engine.randomness import dropout_keeps, shuffled

HALF_ROUNDING = 2**-11
NO_PLACE = 15


def assert_close(found, expected, what, rounding=HALF_ROUNDING):
    """Allows one rounding of each value, and fp32's error in sums."""
    assert np.isfinite(found).all(), what
    slack = 2e-5 * np.abs(expected).max() + 2**-24
    np.testing.assert_allclose(found, expected, 1.01 * rounding, slack, err_msg=what)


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
        self.state.second_moment[:] = 0.01 * (self.case.spec.optimizer.name == "adamw")
        steps = self.case.steps(4)[3:]
        self.step = steps[0]
        self.trainer.set_state(self.state)
        loss = self.trainer.start_steps(steps)().loss

        inputs = [self.check_gather()]
        for index in range(len(self.layers) - 1):
            inputs.append(self.check_forward(index, inputs[-1]))
        self.check_loss(inputs[-1], loss)
        gradient = self.summed_partials()
        for index in range(len(self.layers)):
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

    def places(self, index):
        codes = self.at_output("places", index, np.uint8)
        return np.where(codes == NO_PLACE, codes, 8 - codes)

    def weights(self, layer):
        return as_half(layer.weights(self.state.parameters))

    def unpooled(self, layer, inputs):
        patches = operations.Patches(layer, inputs)
        products = operations.convolve(layer, patches, self.weights(layer))
        return products + layer.biases(self.state.parameters)

    def check_gather(self):
        dataset, layer, step = self.case.dataset, self.layers[0], self.step
        train = dataset.splits["train"]
        positions = (step["position"] + self.slots) % len(train)
        picked = shuffled(step["order_key"], positions, len(train))
        self.labels = train.labels[picked]
        assert_array_equal(self.read("labels0", np.int32)[: 2 * len(picked) : 2], self.labels)
        changes = self.case.spec.augment, step["noise_key"], self.slots
        images = normalised(augmented(train.images[picked], *changes), dataset.normalisation)

        # Folding numbers the same way shows which pixel each folded value should be.
        def fold(values):
            padding = [(0, 0), (0, 0), (layer.padding, layer.kernel), (0, 0)]
            padded = np.pad(values.reshape(-1, *layer.input), padding)
            taps = [padded[:, :, x : x + layer.unpooled.width] for x in range(layer.kernel)]
            return np.concatenate(taps, axis=3)

        channels = layer.kernel * layer.input.channels
        found = self.read_map("batch0", self.plan.convolutions[0].input, channels)
        assert_close(found, fold(images), "gather")
        rounded = np.zeros(1 + images.size)
        rounded[fold(1 + np.arange(images.size))] = found
        return rounded[1:].reshape(images.shape)

    def check_forward(self, index, inputs):
        layer = self.layers[index]
        unpooled = self.unpooled(layer, inputs)
        expected = np.maximum(operations.max_pool(unpooled)[0], 0)
        if layer.dropout:
            draws = self.step["noise_key"], index, self.slots, layer.filters, layer.dropout
            expected *= dropout_keeps(*draws).reshape(expected.shape) / (1 - layer.dropout)
        found = self.at_output("output", index)
        assert_close(found, expected, f"{layer.name} forward")
        if layer.pool > 1:
            places = self.places(index)
            assert np.isin(places, [*range(layer.pool**2), NO_PLACE]).all()
            chosen = unpooled * operations.unpool(np.ones_like(expected), places, layer.pool)
            at_places = chosen.sum(axis=0)
            assert_close(at_places, expected, f"{layer.name} places", rounding=0)
        return found

    def check_loss(self, inputs, loss):
        last = len(self.layers) - 1
        logits = self.unpooled(self.layers[last], inputs)[0]
        if f"output{last}" in self.plan.buffers:
            assert_close(self.at_output("output", last), logits, "logits")
            logits = self.at_output("output", last)
        smoothing = self.case.spec.label_smoothing
        losses, gradient = cross_entropy(logits[:, 0, 0], self.labels, smoothing)
        weights = class_weights(self.case.spec, self.case.dataset)[self.labels]
        losses, gradient = losses * weights, gradient * weights[:, None]
        assert_close(loss, losses.mean(), "loss", rounding=0)
        assert_close(self.at_output("gradient", last)[:, 0, 0], gradient, "loss gradient")

    def summed_partials(self):
        partials = self.read("partials", np.float32)
        summed = [
            partials[first:][: count * self.plan.convolutions[index].parameter_count]
            .reshape(count, -1)
            .sum(axis=0, dtype=np.float64)
            for index, (first, count) in enumerate(self.plan.partials)
        ]
        packed = np.concatenate(summed)
        gradient = self.trainer.layout.unpack(packed)
        assert np.count_nonzero(packed) == np.count_nonzero(gradient), "padding must stay zero"
        return gradient

    def check_backward(self, index, inputs, flat_gradient):
        layer, gradient = self.layers[index], self.at_output("gradient", index)
        places = self.places(index) if layer.pool > 1 else None
        gradient = operations.unpool(gradient, places, layer.pool)
        expected = operations.weight_gradient(layer, operations.Patches(layer, inputs), gradient)
        assert_close(layer.weights(flat_gradient), expected, f"{layer.name} weight gradient", 0)
        expected = gradient.sum(axis=(0, 1, 2, 3))
        assert_close(layer.biases(flat_gradient), expected, f"{layer.name} bias gradient", 0)
        if index:
            source = self.layers[index - 1]
            expected = operations.input_gradient(layer, self.weights(layer), gradient)
            expected = expected.reshape(inputs.shape) / (1 - source.dropout)
            expected *= (inputs > 0) | (source.pool > 1)
            found = self.at_output("gradient", index - 1)
            assert_close(found, expected, f"{layer.name} input gradient")

    def check_update(self, gradient):
        before = self.state.parameters.copy()
        mean = (gradient / len(self.slots)).astype(np.float32)
        update(self.case.spec.optimizer, self.step, self.state, mean)
        found = self.trainer.get_state()
        assert_close(found.first_moment, self.state.first_moment, "first moment", 0)
        assert_close(found.second_moment, self.state.second_moment, "second moment", 0)
        np.testing.assert_allclose(found.parameters, self.state.parameters, 1e-6, 1e-7)
        assert (found.parameters != before).any()
        halves = np.empty(self.trainer.layout.count, np.float16)
        self.job.download(self.trainer.training.addresses["weights"], halves)
        assert_array_equal(self.trainer.layout.unpack(halves), found.parameters.astype(np.float16))
