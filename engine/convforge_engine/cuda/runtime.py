"""What the trainer needs from a GPU: one job's stream, memory and graphs."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from convforge_engine.cuda.kernel import Kernel


class Call(NamedTuple):
    kernel: Kernel
    addresses: tuple[int, ...]


class Runtime(Protocol):
    """Work is queued in order. Only `download` and a stopwatch's reading wait for it."""

    def prepare(self, kernel: Kernel) -> None:
        """Starts compiling in the background. `record` waits for what it needs."""

    def allocate(self, size: int) -> int:
        """The address of `size` zero bytes, which last as long as the job."""

    def resident(self, array: np.ndarray) -> int:
        """The address of a copy that lasts, between jobs too, as long as the array."""

    def upload(self, address: int, array: np.ndarray) -> None: ...

    def download(self, address: int, into: np.ndarray) -> None: ...

    def record(self, calls: Sequence[Call]) -> Callable[[], None]:
        """Returns a function that queues these calls. The first two overlap nothing earlier."""

    def stopwatch(self, work: Callable[[], None]) -> Callable[[], float]:
        """Queues the work. Returns a function that waits for it and gives its seconds."""
