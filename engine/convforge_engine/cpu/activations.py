"""The activation functions and their derivatives. GELU is in its tanh form."""

import math

import numpy as np

from convforge_engine.network import Floats
from convforge_engine.spec import Activation

GELU_LINEAR = math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR


def activate(activation: Activation | None, values: Floats) -> Floats:
    if activation == "gelu":
        return values * _gate(values)
    return np.maximum(values, 0) if activation else values


def activation_gradient(activation: Activation | None, values: Floats, gradient: Floats) -> Floats:
    """Of the activation's input `values`, from that of its output."""
    if activation == "gelu":
        gate = _gate(values)
        steepness = values * (2 * GELU_LINEAR + 6 * GELU_CUBIC * values * values)
        return gradient * gate * (1 + (1 - gate) * steepness)
    return gradient * (values > 0) if activation else gradient


def _gate(values: Floats) -> Floats:
    """The share of each value that GELU lets through."""
    return np.asarray(0.5 + 0.5 * np.tanh(values * (GELU_LINEAR + GELU_CUBIC * values * values)))
