"""The implementations of a training step that the benchmarks compare."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Protocol

from benchmarks.workloads import Workload
from convforge_engine.devices import DeviceType, open_device

OURS = "convforge"
PEERS = ("torch-graph", "torch-compile", "torch-autotune", "jax", "jax-window")

# Relative, for the first steps' losses. Weights kept in bf16 lose part of each update to rounding.
LOSS_TOLERANCES = (0.01, 0.15)
CHECKED_STEPS = len(LOSS_TOLERANCES)


class Contender(Protocol):
    """Compiles when it is made, which others may do at the same time."""

    hardware: str

    def warm_up(self) -> list[float]:
        """Finishes tuning, with the hardware to itself. Returns the first steps' losses."""

    def run(self) -> None:
        """Trains for its number of steps, and returns when they are finished."""


def create(
    name: str, workload: Workload, device: DeviceType, steps: int, stack: ExitStack
) -> Contender:
    """Imports only the library that this contender needs."""
    if name == OURS:
        from benchmarks.contenders.ours import Ours

        return Ours(workload, open_device(device), steps, stack)
    if name.startswith("jax"):
        from benchmarks.contenders.jax_scan import JaxScan

        return JaxScan(workload, device, steps, reduce_window=name == "jax-window")
    from benchmarks.contenders.pytorch import PyTorch

    modes = {"torch-compile": "default", "torch-autotune": "max-autotune-no-cudagraphs"}
    return PyTorch(workload, device, steps, modes.get(name))


def check_losses(losses: Sequence[float], expected: Sequence[float]) -> None:
    for loss, wanted, tolerance in zip(losses, expected, LOSS_TOLERANCES, strict=True):
        if not math.isclose(loss, wanted, rel_tol=tolerance):
            raise ValueError(f"its losses {losses} are not the CPU back end's {expected}")
