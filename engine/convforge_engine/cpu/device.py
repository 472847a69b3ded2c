"""The CPU as a device to train on."""

import platform
import re
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

import joblib
from numpy.typing import DTypeLike

from convforge_engine.backend import Backend
from convforge_engine.cpu.backend import open_backend
from convforge_engine.cpu.crew import Crew
from convforge_engine.cpu.footprint import bytes_available, bytes_needed
from convforge_engine.cpu.partition import ROUND_CHUNKS
from convforge_engine.data.dataset import Dataset
from convforge_engine.memory import check_fits
from convforge_engine.network import Network
from convforge_engine.spec import TrainingSpec


class Cpu:
    def __init__(self, threads: int | None = None, dtype: DTypeLike = "float32") -> None:
        """Trains one job at a time, by default on each core that this process may use.

        `float64` is for checks that rounding must not disturb.
        """
        self.threads: int = threads or min(joblib.cpu_count(), ROUND_CHUNKS)
        self.name = f"{_processor()}, {self.threads} thread{'s' if self.threads > 1 else ''}"
        self._dtype = dtype
        self.crew = Crew(self.threads)

    def open(
        self, network: Network, spec: TrainingSpec, dataset: Dataset
    ) -> AbstractContextManager[Backend]:
        needed = partial(bytes_needed, threads=self.threads)
        check_fits(network, spec.batch_size, needed, bytes_available(), "this machine")
        return open_backend(self.crew, network, spec, dataset, self._dtype)


def _processor() -> str:
    facts = Path("/proc/cpuinfo")
    model = facts.exists() and re.search(r"model name\s*: (.+)", facts.read_text())
    return model[1].strip() if model else f"{platform.machine()} CPU"
