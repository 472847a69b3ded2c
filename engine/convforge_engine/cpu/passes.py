"""Images go forward through a network's layers to a loss, and its gradient comes back."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from convforge_engine.cpu.operations import (
    Patches,
    Places,
    Windows,
    convolve,
    input_gradient,
    max_pool,
    unpool,
)
from convforge_engine.network import Floats, Layer, Network


class Activation(NamedTuple):
    """What a layer's forward pass leaves for its backward pass."""

    patches: Patches
    outputs: Floats
    places: Places


class Gradient(NamedTuple):
    """Of the loss, at one layer."""

    layer: Layer
    patches: Patches  # of the layer's inputs, which its weight gradient needs
    unpooled: Windows  # with respect to the convolution's result
    biases: Floats


def forward_layer(
    layer: Layer, parameters: Floats, inputs: Floats, keeps: NDArray[np.bool_] | None = None
) -> Activation:
    """`keeps` says which outputs survive dropout, as [image, unit]."""
    patches = Patches(layer, inputs)
    outputs, places = max_pool(convolve(layer, patches, layer.weights(parameters)))
    outputs += layer.biases(parameters)
    if layer.relu:
        np.maximum(outputs, 0, out=outputs)
    if keeps is not None:
        outputs *= keeps.reshape(outputs.shape)
        outputs /= 1 - layer.dropout
    return Activation(patches, outputs, places)


def backward_layer(layer: Layer, activation: Activation, gradient: Floats) -> Gradient:
    """From the gradient of the layer's outputs in a training step."""
    gradient = gradient.reshape(activation.outputs.shape)
    if layer.relu:
        gradient = gradient * (activation.outputs > 0)  # dropped outputs are zero too
    if layer.dropout:
        gradient = gradient / (1 - layer.dropout)
    biases = np.einsum("nhwc->c", gradient)
    unpooled = unpool(gradient, activation.places, layer.pool)
    return Gradient(layer, activation.patches, unpooled, biases)


def forward(
    network: Network, parameters: Floats, inputs: Floats, keeps: Mapping[int, NDArray[np.bool_]]
) -> list[Activation]:
    """`keeps` holds dropout's survivors by layer index, and is empty outside training."""
    activations = []
    for index, layer in enumerate(network.layers):
        activations.append(forward_layer(layer, parameters, inputs, keeps.get(index)))
        inputs = activations[-1].outputs
    return activations


def backward(
    network: Network, parameters: Floats, activations: Sequence[Activation], gradient: Floats
) -> Iterator[Gradient]:
    """From the gradient of the logits, last layer first."""
    for layer, activation in zip(network.layers[::-1], activations[::-1], strict=True):
        found = backward_layer(layer, activation, gradient)
        yield found
        if layer is not network.layers[0]:
            gradient = input_gradient(layer, layer.weights(parameters), found.unpooled)


def logits(network: Network, parameters: Floats, inputs: Floats) -> Floats:
    """As [image, class], with no dropout."""
    return forward(network, parameters, inputs, {})[-1].outputs[:, 0, 0]


def cross_entropy(
    logits: Floats, labels: NDArray[np.int32], smoothing: float = 0.0
) -> tuple[Floats, Floats]:
    """Each image's loss, and its gradient with respect to that image's logits."""
    shifted = logits - logits.max(axis=1, keepdims=True)
    logarithms = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    targets = np.full_like(logits, smoothing / logits.shape[1])
    targets[np.arange(len(labels)), labels] += 1 - smoothing
    return -np.vecdot(targets, logarithms), np.exp(logarithms) - targets
