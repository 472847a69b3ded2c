"""One optimizer step, in place."""

from typing import Literal

import numpy as np

from convforge_engine.backend import (
    ADAM_EPSILON,
    MUON_COEFFICIENTS,
    MUON_EPSILON,
    MUON_ROUNDS,
    State,
)
from convforge_engine.network import Floats
from convforge_engine.spec import Optimizer

# Added to every gradient. Without it the moments of dead units decay into subnormal numbers, on
# which many processors are very slow.
GRADIENT_FLOOR = 1e-18

Role = Literal["normed filters", "weights", "biases"]  # a norm's scales count as weights


def update(
    optimizer: Optimizer,
    step: np.void,
    state: State,
    mean_gradient: Floats,
    role: Role = "weights",
) -> None:
    """`step` is a row of the schedule, and `state` is flat. The gradient is overwritten.

    For Muon, the gradient of normed filters is a whole layer's, as [filters, fan-in].
    """
    mean_gradient += GRADIENT_FLOOR
    rate = step["learning_rate"]
    if optimizer.name == "sgd":
        _sgd(optimizer, rate, state, mean_gradient.ravel())
    elif optimizer.name == "adamw":
        _adamw(optimizer, step, rate, state, mean_gradient.ravel())
    elif role == "normed filters":
        _muon(optimizer, rate, state, mean_gradient)
    else:
        share = optimizer.bias_share if role == "biases" else optimizer.adamw_share
        _adamw(optimizer, step, rate * share, state, mean_gradient.ravel())


def orthogonalised(matrix: Floats) -> Floats:
    """Newton-Schulz rounds, which keep the singular vectors and bring their values toward 1."""
    linear, cubic, quintic = MUON_COEFFICIENTS
    matrix = matrix / (float(np.linalg.norm(matrix)) + MUON_EPSILON)
    for _ in range(MUON_ROUNDS):
        gram = matrix @ matrix.T
        matrix = linear * matrix + (cubic * gram + quintic * (gram @ gram)) @ matrix
    return matrix


def _with_momentum(optimizer: Optimizer, velocity: Floats, gradient: Floats) -> Floats:
    velocity *= optimizer.momentum
    velocity += gradient
    return gradient + optimizer.momentum * velocity if optimizer.nesterov else velocity


def _sgd(optimizer: Optimizer, rate: float, state: State, gradient: Floats) -> None:
    weights = state.parameters
    if optimizer.weight_decay:
        gradient += optimizer.weight_decay * weights
    weights -= rate * _with_momentum(optimizer, state.first_moment, gradient)


def _muon(optimizer: Optimizer, rate: float, state: State, gradient: Floats) -> None:
    weights = state.parameters
    direction = _with_momentum(optimizer, state.first_moment, gradient.ravel())
    weights *= len(gradient) ** 0.5 / np.linalg.norm(weights)
    weights -= rate * orthogonalised(direction.reshape(gradient.shape)).ravel()


def _adamw(
    optimizer: Optimizer, step: np.void, rate: float, state: State, gradient: Floats
) -> None:
    weights, first, second = state.parameters, state.first_moment, state.second_moment
    first *= optimizer.momentum
    first += (1 - optimizer.momentum) * gradient
    second *= optimizer.beta2
    second += (1 - optimizer.beta2) * gradient * gradient
    spread = np.sqrt(second * step["second_correction"]) + ADAM_EPSILON
    weights *= 1 - rate * optimizer.weight_decay
    weights -= rate * step["first_correction"] * first / spread
