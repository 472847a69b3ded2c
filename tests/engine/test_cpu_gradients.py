"""The NumPy operations against their definitions and against finite differences."""

import numpy as np
import pytest

from convforge_engine.cpu import operations, passes
from convforge_engine.cpu.operations import (
    Patches,
    as_maps,
    convolve,
    max_pool,
    unpool,
    weight_gradient,
)
from convforge_engine.data.dataset import Shape
from convforge_engine.network import Layer
from convforge_engine.randomness import dropout_keeps
from tests.engine.random_networks import random_case


@pytest.fixture(params=["whole", "in bands"])
def _bands(request, monkeypatch):
    if request.param == "in bands":
        monkeypatch.setattr(operations, "BAND_VALUES", 1500)


def alone(training_pass):
    """Runs a pass on a whole batch. Returns its outcome, and the sums at each norm."""
    totals = [None]
    try:
        while True:
            totals.append(training_pass.send(totals[-1]))
    except StopIteration as end:
        return end.value, totals[1:]


@pytest.mark.usefixtures("_bands")
@pytest.mark.parametrize("rich", [False, True])
@pytest.mark.parametrize("seed", range(30))
def test_gradients_match_finite_differences(seed, rich):
    case, generator = random_case(seed, rich=rich), np.random.default_rng(seed)
    network, parameters = case.network, case.state().parameters.astype(np.float64)
    inputs = generator.normal(size=(3, *network.image))
    labels = generator.integers(0, network.classes, 3)
    keeps = {
        index: dropout_keeps(seed, index, range(3), layer.filters, layer.dropout)
        for index, layer in enumerate(network.layers)
        if layer.dropout
    }

    def forward(parameters):
        traces, _ = alone(passes.forward(network, parameters, inputs, keeps))
        losses, gradient = passes.cross_entropy(traces[-1].outputs[:, 0, 0], labels, 0.1)
        return losses.sum(), traces, gradient

    found = {}
    _, totals = alone(
        passes.backward(network, parameters, *forward(parameters)[1:], found.__setitem__)
    )

    assert sorted(found) == list(range(len(network.layers)))
    for index, (patches, unpooled, biases) in found.items():
        layer = network.layers[index]
        parts = {layer.weights: weight_gradient(layer, patches, unpooled), layer.biases: biases}
        if layer.has_norm:
            parts[lambda flat, layer=layer: layer.norm(flat).scales] = totals.pop(0)[2]
        for part, gradient in parts.items():
            nudge = np.zeros_like(parameters)
            part(nudge)[:] = generator.normal(0, 1e-7, gradient.shape)
            change = (forward(parameters + nudge)[0] - forward(parameters - nudge)[0]) / 2
            assert change == pytest.approx(np.vdot(part(nudge), gradient), rel=1e-5, abs=1e-13)


@pytest.mark.usefixtures("_bands")
@pytest.mark.parametrize("same", [False, True])
@pytest.mark.parametrize("kernel", range(1, 8))
def test_convolution_follows_its_definition(kernel, same):
    layer = Layer("conv", Shape(9, 12, 3), filters=5, offset=0, kernel=kernel, same=same, pool=2)
    generator = np.random.default_rng(kernel)
    inputs = generator.integers(-9, 9, (2, *layer.input)).astype(np.float32)
    weights = generator.integers(-9, 9, (5, kernel, kernel, 3)).astype(np.float32)
    sides = ((kernel - 1) // 2, kernel // 2) if same else (0, 0)
    padded = np.pad(inputs, [(0, 0), sides, sides, (0, 0)])

    maps = as_maps(convolve(layer, Patches(layer, inputs), weights))

    assert maps.shape == (2, *layer.unpooled)
    for y, x in np.ndindex(layer.unpooled[:2]):
        patch = padded[:, y : y + kernel, x : x + kernel]
        assert np.array_equal(maps[:, y, x], np.einsum("nyxc,fyxc->nf", patch, weights))


def test_a_tie_in_a_pool_goes_to_the_first_place():
    windows = np.float32([[1, 7, 7, 7], [3, 3, 3, 3]]).T.reshape(4, 1, 1, 2, 1)

    pooled, places = max_pool(windows)

    assert pooled.ravel().tolist() == [7, 3]
    assert places.ravel().tolist() == [1, 0]
    assert as_maps(unpool(pooled, places, 2))[0, :, :, 0].tolist() == [[0, 7, 3, 0], [0, 0, 0, 0]]


def test_a_tie_in_a_global_maximum_goes_to_the_first_pixel():
    maps = np.float32([[1, 7], [7, 7]]).reshape(1, 2, 2, 1)
    spread = operations.global_pool_gradient("max", maps, np.float32([[3]]))
    assert spread.ravel().tolist() == [0, 3, 0, 0]


def test_a_pool_does_not_hide_nan():
    windows = np.float32([1, np.nan, 3, 2]).reshape(4, 1, 1, 1, 1)
    assert np.isnan(max_pool(windows)[0]).all()


def test_cross_entropy_survives_huge_logits():
    losses, gradient = passes.cross_entropy(np.float32([[1e4, 0], [1e4, 0]]), np.int32([0, 1]))
    assert losses.tolist() == [0, 1e4]
    assert gradient.tolist() == [[0, 0], [1, -1]]
