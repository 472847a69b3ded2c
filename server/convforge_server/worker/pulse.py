"""A worker's signs of life, as lines on its standard output. No database is involved."""

import math
import os
import sys
import time
from contextlib import suppress
from enum import StrEnum

REPEAT_SECONDS = 0.2


class Doing(StrEnum):
    """What a worker is at, which decides what its silence means."""

    WAITING = "waiting"  # for work, or for something that has timeouts of its own: nothing
    COMPUTING = "computing"  # a hang, unless it is using the processor
    ON_GPU = "on the GPU"  # a hang in any case: waiting for a stuck kernel uses the processor too


class Pulse:
    def __init__(self) -> None:
        self.doing = Doing.COMPUTING
        self._sent_at = -math.inf

    def __call__(self, doing: Doing) -> None:
        if doing != self.doing or time.monotonic() - self._sent_at > REPEAT_SECONDS:
            self.doing, self._sent_at = doing, time.monotonic()
            with suppress(BrokenPipeError):  # the supervisor has gone, and this worker is stopping
                os.write(sys.stdout.fileno(), f"{doing}\n".encode())
