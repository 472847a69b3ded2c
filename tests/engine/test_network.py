"""Layer shapes, the flat layout, initial weights, and the file that holds a trained model."""

import json

import numpy as np
import pytest
from safetensors import safe_open

from convforge_engine.checkpoint import TrainedModel
from convforge_engine.cpu.operations import Patches, convolve
from convforge_engine.cpu.passes import logits
from convforge_engine.data.dataset import Shape
from convforge_engine.network import build_network
from convforge_engine.presets import PRESETS
from convforge_engine.spec import Conv
from tests.engine.random_networks import random_case

PAPER = build_network(PRESETS["paper"].blocks, Shape(28, 28, 1), 10)


def test_the_paper_preset_has_its_known_shapes_and_cost():
    outputs = [layer.output for layer in PAPER.layers]
    assert outputs == [(12, 12, 32), (4, 4, 64), (1, 1, 256), (1, 1, 10)]
    assert PAPER.parameter_count == 832 + 51_264 + 262_400 + 2570
    assert PAPER.training_flop * 128 == pytest.approx(2.96e9, rel=0.002)


def test_a_pool_drops_leftover_rows_and_columns():
    layer, _ = build_network([Conv(filters=5, kernel=4, pool=3)], Shape(10, 8, 1), 2).layers
    assert (layer.unpooled, layer.output, layer.padding) == ((9, 6, 5), (3, 2, 5), 1)


@pytest.mark.parametrize("seed", range(5))
def test_layers_tile_the_flat_parameters(seed):
    network = random_case(seed, rich=True).network
    flat, parts = np.arange(network.parameter_count), []
    for layer in network.layers:
        parts += [layer.weights(flat).ravel(), layer.biases(flat)]
        parts += layer.norm(flat) if layer.has_norm else []
    assert np.array_equal(np.concatenate(parts), flat)


def test_initial_weights_follow_the_seed_and_the_fan_in():
    parameters = PAPER.initial_parameters(1)
    assert np.array_equal(parameters, PAPER.initial_parameters(1))
    assert not np.array_equal(parameters, PAPER.initial_parameters(2))
    for layer in PAPER.layers:
        assert layer.weights(parameters).std() == pytest.approx((3 * layer.fan_in) ** -0.5, rel=0.1)
        assert not layer.biases(parameters).any()


@pytest.mark.parametrize("depth", [2, 8, 31])
def test_the_signal_reaches_the_end_of_a_stack_of_any_depth(depth):
    network = build_network([Conv(filters=32, pool=1)] * depth, Shape(12, 12, 3), 10)
    inputs = np.random.default_rng(0).normal(size=(4, 12, 12, 3)).astype(np.float32)
    assert 1e-3 < logits(network, network.initial_parameters(0), inputs).std() < 1


@pytest.mark.parametrize("filters", [2, 5])
def test_identity_filters_pass_their_channels_on(filters):
    network = build_network([Conv(filters=filters, pool=1, init="identity")], Shape(4, 5, 3), 2)
    layer, inputs = network.layers[0], np.random.default_rng(0).normal(size=(2, 4, 5, 3))
    [maps] = convolve(layer, Patches(layer, inputs), layer.weights(network.initial_parameters(0)))
    assert np.array_equal(maps[..., :3], inputs[..., :filters])
    assert maps[..., 3:].all()


def test_a_model_file_describes_itself(tmp_path):
    dataset = random_case(0).dataset
    parameters, classes = PAPER.initial_parameters(0), tuple("abcdefghié")
    path = tmp_path / "model.safetensors"
    path.write_bytes(
        TrainedModel(PAPER, parameters, classes, dataset.normalisation).to_safetensors()
    )

    with safe_open(path, "numpy") as file:
        description = json.loads(file.metadata()["convforge"])
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118

    assert description["format_version"] == 1
    assert (description["image"], description["classes"]) == ([28, 28, 1], list(classes))
    assert description["blocks"] == [block.model_dump() for block in PAPER.blocks]
    assert np.array_equal(tensors.pop("input.mean"), dataset.normalisation.mean)
    assert np.array_equal(tensors.pop("input.deviation"), dataset.normalisation.deviation)
    assert tensors["conv1.weight"].shape == (64, 5, 5, 32)
    names = ["conv0", "conv1", "dense2", "classifier"]
    stored = [
        tensors.pop(f"{name}.{part}").ravel() for name in names for part in ("weight", "bias")
    ]
    assert np.array_equal(np.concatenate(stored), parameters)
    assert not tensors
