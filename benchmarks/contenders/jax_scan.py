"""JAX, tuned: every step of a run in one jitted `lax.scan`; on a GPU, bf16 arithmetic."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.contenders import CHECKED_STEPS
from benchmarks.workloads import SGD, Workload
from convforge_engine.devices import DeviceType
from convforge_engine.network import Layer

Tree = Any  # of arrays


class JaxScan:
    def __init__(
        self, workload: Workload, device: DeviceType, steps: int, *, reduce_window: bool
    ) -> None:
        """`reduce_window` pools with that operation instead of a reshape and a maximum."""
        self.hardware = f"JAX {jax.__version__}"
        self._layers = workload.network.layers
        self._reduce_window = reduce_window
        inputs, labels = workload.arrays()
        images = inputs.astype(jnp.bfloat16 if device == "gpu" else jnp.float32)
        flat = workload.parameters()
        parameters = [(layer.weights(flat), layer.biases(flat)) for layer in self._layers]
        velocity = jax.tree.map(lambda values: 0 * values, parameters)
        self._state, self._data = jax.device_put(
            ((parameters, velocity), (images, labels, workload.batches(steps))),
            jax.devices(device)[0],
        )
        jitted = jax.jit(self._train, donate_argnums=0)
        self._compiled = jitted.lower(self._state, *self._data).compile()

    def warm_up(self) -> list[float]:
        self.run()
        return [float(loss) for loss in jax.device_get(self._losses)[:CHECKED_STEPS]]

    def run(self) -> None:
        self._state, self._losses = jax.block_until_ready(self._compiled(self._state, *self._data))

    def _train(self, state: Tree, images: jax.Array, labels: jax.Array, batches: jax.Array) -> Tree:
        def step(state: Tree, batch: jax.Array) -> Tree:
            parameters, velocity = state
            loss, gradient = jax.value_and_grad(self._loss)(
                parameters, images[batch], labels[batch]
            )
            velocity = jax.tree.map(lambda v, g: SGD.momentum * v + g, velocity, gradient)
            parameters = jax.tree.map(lambda w, v: w - SGD.learning_rate * v, parameters, velocity)
            return (parameters, velocity), loss

        return lax.scan(step, state, batches)

    def _loss(self, parameters: Tree, values: jax.Array, labels: jax.Array) -> jax.Array:
        for layer, (weights, biases) in zip(self._layers, parameters, strict=True):
            values = self._layer(layer, values, weights.astype(values.dtype))
            values += biases.astype(values.dtype)
            if layer.activation:
                values = jax.nn.relu(values)
        logarithms = jax.nn.log_softmax(values.astype(jnp.float32))
        return -(logarithms * jax.nn.one_hot(labels, values.shape[1])).sum(axis=1).mean()

    def _layer(self, layer: Layer, values: jax.Array, weights: jax.Array) -> jax.Array:
        if layer.dense:
            return values.reshape(len(values), -1) @ weights.reshape(layer.filters, -1).T
        maps = lax.conv_general_dilated(
            values.reshape(-1, *layer.input),
            weights,
            window_strides=(1, 1),
            padding="SAME" if layer.same else "VALID",
            dimension_numbers=("NHWC", "OHWI", "NHWC"),
        )
        (height, width, depth), side = layer.output, layer.pool
        if side == 1:
            return maps
        if self._reduce_window:
            window = (1, side, side, 1)
            return lax.reduce_window(maps, -jnp.inf, lax.max, window, window, "VALID")
        windows = maps[:, : height * side, : width * side]
        return windows.reshape(-1, height, side, width, side, depth).max(axis=(2, 4))
