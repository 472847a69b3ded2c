"""JAX, tuned: every step of a run in one jitted `lax.scan`; on a GPU, bf16 arithmetic."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.contenders import CHECKED_STEPS
from benchmarks.workloads import SGD, Workload
from convforge_engine.devices import DeviceType
from convforge_engine.network import NORM_EPSILON, Floats, Layer

Tree = Any  # of arrays
NORM_RATE = 0.1


def _trained(layer: Layer, flat: Floats) -> list[Floats]:
    scales = [layer.norm(flat).scales] if layer.has_norm else []
    return [layer.weights(flat), layer.biases(flat), *scales]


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
        parameters = [_trained(layer, flat) for layer in self._layers]
        running = [layer.norm(flat)[1:] for layer in self._layers if layer.has_norm]
        velocity = jax.tree.map(lambda values: 0 * values, parameters)
        self._state, self._data = jax.device_put(
            ((parameters, velocity, running), (images, labels, workload.batches(steps))),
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
            parameters, velocity, running = state
            (loss, statistics), gradient = jax.value_and_grad(self._loss, has_aux=True)(
                parameters, images[batch], labels[batch]
            )
            velocity = jax.tree.map(lambda v, g: SGD.momentum * v + g, velocity, gradient)
            parameters = jax.tree.map(lambda w, v: w - SGD.learning_rate * v, parameters, velocity)
            running = jax.tree.map(lambda r, s: r + NORM_RATE * (s - r), running, statistics)
            return (parameters, velocity, running), loss

        return lax.scan(step, state, batches)

    def _loss(self, parameters: Tree, values: jax.Array, labels: jax.Array) -> Tree:
        """With each norm's means and variances."""
        statistics = []
        for layer, (weights, biases, *scales) in zip(self._layers, parameters, strict=True):
            values = self._layer(layer, values, weights.astype(values.dtype))
            if layer.has_norm:
                wide, axes = values.astype(jnp.float32), tuple(range(values.ndim - 1))
                means = wide.mean(axes)
                variances = (wide * wide).mean(axes) - means * means  # both in one pass
                statistics.append((means, variances))
                factors = scales[0] * lax.rsqrt(variances + NORM_EPSILON)
                values = ((wide - means) * factors + biases).astype(values.dtype)
            else:
                values += biases.astype(values.dtype)
            if layer.activation:
                values = jax.nn.relu(values)
            if layer.global_pool:
                values = (jnp.max if layer.global_pool == "max" else jnp.mean)(values, (1, 2))
        logarithms = jax.nn.log_softmax(values.astype(jnp.float32))
        losses = -(logarithms * jax.nn.one_hot(labels, values.shape[1])).sum(axis=1)
        return losses.mean(), statistics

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
