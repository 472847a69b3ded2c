"""One optimizer step, in place."""

import numpy as np

from convforge_engine.backend import ADAM_EPSILON, State
from convforge_engine.network import Floats
from convforge_engine.spec import Optimizer

# Added to every gradient. Without it the moments of dead units decay into subnormal numbers, on
# which many processors are very slow.
GRADIENT_FLOOR = 1e-18


def update(optimizer: Optimizer, step: np.void, state: State, mean_gradient: Floats) -> None:
    """`step` is a row of the schedule. The gradient is overwritten."""
    mean_gradient += GRADIENT_FLOOR
    rule = _sgd if optimizer.name == "sgd" else _adamw
    rule(optimizer, step, state, mean_gradient)


def _sgd(optimizer: Optimizer, step: np.void, state: State, gradient: Floats) -> None:
    weights, velocity = state.parameters, state.first_moment
    if optimizer.weight_decay:
        gradient += optimizer.weight_decay * weights
    velocity *= optimizer.momentum
    velocity += gradient
    direction = gradient + optimizer.momentum * velocity if optimizer.nesterov else velocity
    weights -= step["learning_rate"] * direction


def _adamw(optimizer: Optimizer, step: np.void, state: State, gradient: Floats) -> None:
    weights, first, second = state.parameters, state.first_moment, state.second_moment
    first *= optimizer.momentum
    first += (1 - optimizer.momentum) * gradient
    second *= optimizer.beta2
    second += (1 - optimizer.beta2) * gradient * gradient
    spread = np.sqrt(second * step["second_correction"]) + ADAM_EPSILON
    weights *= 1 - step["learning_rate"] * optimizer.weight_decay
    weights -= step["learning_rate"] * step["first_correction"] * first / spread
