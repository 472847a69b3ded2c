"""A convforge back end, driven as the training loop drives it."""

from contextlib import ExitStack

from benchmarks.contenders import CHECKED_STEPS
from benchmarks.workloads import Workload
from convforge_engine.backend import Device, State


class Ours:
    def __init__(self, workload: Workload, device: Device, steps: int, stack: ExitStack) -> None:
        self.hardware = device.name
        self._steps = workload.steps(steps)
        opened = device.open(workload.network, workload.spec, workload.dataset())
        self._backend = stack.enter_context(opened)
        self._backend.set_state(State.starting_at(workload.parameters()))

    def warm_up(self) -> list[float]:
        singles = (self._steps[index : index + 1] for index in range(CHECKED_STEPS))
        return [self._backend.start_steps(step)().loss for step in singles]

    def run(self) -> None:
        self._backend.start_steps(self._steps)()
