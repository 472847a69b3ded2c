"""Compiles contenders side by side, each in its own process, then times them one at a time."""

import multiprocessing
import os
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

from benchmarks import contenders
from benchmarks.workloads import Workload
from convforge_engine.devices import DeviceType

TIMING_SECONDS = 120  # after which a contender is taken to have hung

# Dozens of processes share the cores and the GPU's memory.
SHARING = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}


@dataclass(frozen=True)
class Rules:
    device: DeviceType
    steps: int  # in a run
    runs: int
    jobs: int  # contenders that compile at once
    compile_seconds: float  # the most that one may take


@dataclass
class Outcome:
    workload: str
    contender: str
    hardware: str = ""
    setup_seconds: float | None = None  # imports, data and compiling, on shared cores
    losses: list[float] = field(default_factory=list)
    runs: list[float] = field(default_factory=list)  # microseconds a step
    microseconds: float | None = None  # their median, unless the contender failed
    error: str | None = None


def race(
    entries: Sequence[tuple[Workload, str]],
    rules: Rules,
    reference: Callable[[], Mapping[str, list[float]]],
) -> Iterator[Outcome]:
    """Yields each outcome as soon as it is known. A failure loses one entry.

    `reference` gives each workload's first losses, and is called while the contenders compile.
    """
    os.environ.update(SHARING | dict(os.environ))
    runners = [_Runner(workload, name, rules) for workload, name in entries]
    with ThreadPoolExecutor(rules.jobs) as threads:
        compiling = threads.map(_Runner.compile, runners)
        losses = reference()
        list(compiling)
    for runner in runners:
        runner.time(losses[runner.outcome.workload])
        yield runner.outcome


def step_microseconds(contender: contenders.Contender, steps: int) -> float:
    began = time.perf_counter()
    contender.run()
    return (time.perf_counter() - began) / steps * 1e6


class _Runner:
    """One contender's process, as its parent sees it."""

    def __init__(self, workload: Workload, name: str, rules: Rules) -> None:
        self.outcome = Outcome(workload.name, name)
        self._rules = rules
        context = multiprocessing.get_context("spawn")
        self._pipe, self._far_end = context.Pipe()
        arguments = (self._far_end, workload, name, rules)
        self._process = context.Process(target=_compete, args=arguments, daemon=True)

    def compile(self) -> None:
        began = time.perf_counter()
        self._process.start()
        self._far_end.close()  # so that the process's death ends the pipe
        try:
            self.outcome.hardware = self._receive(self._rules.compile_seconds)
            self.outcome.setup_seconds = time.perf_counter() - began
        except RuntimeError as error:
            self._finish(str(error))

    def time(self, expected_losses: list[float]) -> None:
        outcome = self.outcome
        if outcome.error:
            return
        try:
            self._pipe.send("go")
            outcome.losses, outcome.runs = self._receive(TIMING_SECONDS)
            contenders.check_losses(outcome.losses, expected_losses)
        except (OSError, RuntimeError, ValueError) as error:
            self._finish(str(error))
        else:
            outcome.microseconds = statistics.median(outcome.runs)
            self._finish(None)

    def _receive(self, seconds: float) -> Any:
        if not self._pipe.poll(seconds):
            raise RuntimeError(f"it gave no answer within {seconds:g} s")
        try:
            message = self._pipe.recv()
        except EOFError:
            raise RuntimeError("its process died") from None
        if isinstance(message, RuntimeError):
            raise message
        return message

    def _finish(self, error: str | None) -> None:
        self._process.kill()
        self._process.join()
        outcome = self.outcome
        outcome.error = error
        news = error or f"{outcome.microseconds:.1f} us, set up in {outcome.setup_seconds:.0f} s"
        print(f"{outcome.workload} {outcome.contender}: {news}", file=sys.stderr, flush=True)


def _compete(pipe: Connection, workload: Workload, name: str, rules: Rules) -> None:
    with ExitStack() as stack:
        try:
            contender = contenders.create(name, workload, rules.device, rules.steps, stack)
            pipe.send(contender.hardware)
            pipe.recv()
            losses = contender.warm_up()
            runs = [step_microseconds(contender, rules.steps) for _ in range(1 + rules.runs)]
            pipe.send((losses, runs[1:]))  # the first run is cold
        except Exception as error:
            traceback.print_exc()
            pipe.send(RuntimeError(f"{type(error).__name__}: {error}".splitlines()[0]))
