"""Images go forward through a network's layers to a loss, and its gradient comes back.

A pass of a training step works on one chunk of the batch. It is a generator that stops at each
norm: it yields the chunk's sums, and goes on when it is sent the whole batch's.
"""

from collections.abc import Callable, Generator, Mapping
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from convforge_engine.cpu import norm
from convforge_engine.cpu.activations import activate, activation_gradient
from convforge_engine.cpu.inputs import Pixels, viewed
from convforge_engine.cpu.operations import (
    Patches,
    Places,
    Windows,
    convolve,
    global_pool,
    global_pool_gradient,
    input_gradient,
    max_pool,
    unpool,
)
from convforge_engine.data.dataset import Normalisation
from convforge_engine.network import Floats, Layer, Network
from convforge_engine.spec import Views

Outcome = TypeVar("Outcome")
Pass = Generator[norm.Sums, norm.Sums, Outcome]


class Trace(NamedTuple):
    """What a layer's forward pass leaves for its backward pass."""

    patches: Patches
    places: Places
    normed: tuple[Floats, norm.Statistics] | None  # the standardised map, and by what
    biased: Floats  # the activation's input
    mask: Floats | None  # dropout's factors
    outputs: Floats  # before any global pool


class Gradient(NamedTuple):
    """Of the loss, at one layer."""

    patches: Patches  # of the layer's inputs, which its weight gradient needs
    unpooled: Windows  # with respect to the convolution's result
    biases: Floats


def forward(
    network: Network, parameters: Floats, inputs: Floats, keeps: Mapping[int, NDArray[np.bool_]]
) -> Pass[list[Trace]]:
    """`keeps` holds dropout's survivors by layer index, as [image, unit]."""
    traces: list[Trace] = []
    for index, layer in enumerate(network.layers):
        patches, normed, mask = Patches(layer, inputs), None, None
        values, places = max_pool(convolve(layer, patches, layer.weights(parameters)))
        if layer.has_norm:
            statistics = norm.Statistics.of((yield norm.sums(values, values)))
            normed = norm.standardised(values, statistics), statistics
            np.multiply(normed[0], layer.norm(parameters).scales, out=values)
        values += layer.biases(parameters)
        outputs = activate(layer.activation, values)
        if layer.dropout:
            mask = keeps[index].reshape(values.shape).astype(values.dtype) / (1 - layer.dropout)
            outputs *= mask
        if layer.residual is not None:
            outputs += traces[layer.residual].outputs
        traces.append(Trace(patches, places, normed, values, mask, outputs))
        inputs = global_pool(layer.global_pool, outputs)
    return traces


def backward(
    network: Network,
    parameters: Floats,
    traces: list[Trace],
    gradient: Floats,
    found: Callable[[int, Gradient], None],
) -> Pass[None]:
    """From the gradient of the logits. Uses up the traces, and gives `found` each layer's index and
    gradient, last layer first."""
    skipping: dict[int, Floats] = {}  # gradients on their way to a residual's source
    for index in reversed(range(len(network.layers))):
        layer, trace = network.layers[index], traces.pop()
        gradient = global_pool_gradient(layer.global_pool, trace.outputs, gradient)
        if index in skipping:
            gradient = gradient + skipping.pop(index)
        if layer.residual is not None:
            skipping[layer.residual] = gradient
        unpooled, biases = yield from _backward_layer(layer, parameters, trace, gradient)
        found(index, Gradient(trace.patches, unpooled, biases))
        if index:
            gradient = input_gradient(layer, layer.weights(parameters), unpooled)
        del unpooled  # or every chunk would hold it while it waits at the next norm


def _backward_layer(
    layer: Layer, parameters: Floats, trace: Trace, gradient: Floats
) -> Pass[tuple[Windows, Floats]]:
    if trace.mask is not None:
        gradient = gradient * trace.mask
    gradient = activation_gradient(layer.activation, trace.biased, gradient)
    biases = np.einsum("nhwc->c", gradient)
    if trace.normed:
        (standard, statistics), scales = trace.normed, layer.norm(parameters).scales
        totals = yield norm.sums(gradient, standard)
        gradient = norm.norm_gradient(gradient, standard, scales, statistics, totals)
    return unpool(gradient, trace.places, layer.pool), biases


def logits(network: Network, parameters: Floats, inputs: Floats) -> Floats:
    """As [image, class], outside training: no dropout, and norms use their running averages."""
    outputs: list[Floats] = []
    for layer in network.layers:
        windows = convolve(layer, Patches(layer, inputs), layer.weights(parameters))
        values, shift = windows.max(axis=0), layer.biases(parameters)
        if layer.has_norm:
            scale, shift = norm.scale_and_shift(layer, parameters)
            values *= scale
        values += shift
        outputs.append(activate(layer.activation, values))
        if layer.residual is not None:
            outputs[-1] += outputs[layer.residual]
        inputs = global_pool(layer.global_pool, outputs[-1])
    return inputs[:, 0, 0]


def mean_logits(
    network: Network, parameters: Floats, images: Pixels, normalisation: Normalisation, views: Views
) -> Floats:
    each = (viewed(images, normalisation, *change) for change in views.changes)
    mean: Floats = np.mean([logits(network, parameters, inputs) for inputs in each], axis=0)
    return mean


def cross_entropy(
    logits: Floats, labels: NDArray[np.int32], smoothing: float = 0.0
) -> tuple[Floats, Floats]:
    """Each image's loss, and its gradient with respect to that image's logits."""
    shifted = logits - logits.max(axis=1, keepdims=True)
    logarithms = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    targets = np.full_like(logits, smoothing / logits.shape[1])
    targets[np.arange(len(labels)), labels] += 1 - smoothing
    return -np.vecdot(targets, logarithms), np.exp(logarithms) - targets
