"""The CPU as a device to train on."""

import platform
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import joblib
import numpy as np
from threadpoolctl import ThreadpoolController

from convforge_engine.backend import Backend
from convforge_engine.cpu.backend import CpuBackend
from convforge_engine.cpu.partition import ROUND_CHUNKS
from convforge_engine.cpu.team import Team
from convforge_engine.data.dataset import Dataset
from convforge_engine.network import Network
from convforge_engine.spec import TrainingSpec


class Cpu:
    def __init__(self, threads: int | None = None) -> None:
        """By default, a thread for each core that this process may use."""
        self.threads: int = threads or min(joblib.cpu_count(), ROUND_CHUNKS)
        self.name = f"{_processor()}, {self.threads} thread{'s' if self.threads > 1 else ''}"
        self._libraries = ThreadpoolController()
        # Once glibc has freed a block this large, it keeps that much for reuse. Otherwise it hands
        # each chunk's arrays back to the system, and the page faults slow a step by a sixth.
        np.empty(30 * 2**20, np.uint8)

    @contextmanager
    def open(self, network: Network, spec: TrainingSpec, dataset: Dataset) -> Iterator[Backend]:
        # BLAS's own threads would compete with ours, and make sums depend on their number.
        with (
            self._libraries.limit(limits=1, user_api="blas"),
            closing(Team(self.threads)) as team,
        ):
            yield CpuBackend(network, spec, dataset, team)


def _processor() -> str:
    facts = Path("/proc/cpuinfo")
    model = facts.exists() and re.search(r"model name\s*: (.+)", facts.read_text())
    return model[1].strip() if model else f"{platform.machine()} CPU"
