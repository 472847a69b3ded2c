"""A worker's signs of life, as lines on its standard output. No database is involved."""

import math
import os
import sys
import threading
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
    """Speaks for the thread that has been at work and silent longest, so that jobs which get on
    cannot hide one that hangs beside them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._at_work: dict[int, Doing] = {}  # by thread, the longest silent first
        self._sent: Doing | None = None
        self._sent_at = -math.inf

    def __call__(self, doing: Doing) -> None:
        with self._lock:
            thread = threading.get_ident()
            was_longest = next(iter(self._at_work), thread) == thread
            self._at_work.pop(thread, None)
            if doing != Doing.WAITING:
                self._at_work[thread] = doing
            if was_longest:
                self._send(next(iter(self._at_work.values()), Doing.WAITING))

    def again(self) -> None:
        self(self._at_work.get(threading.get_ident(), Doing.WAITING))

    def _send(self, doing: Doing) -> None:
        if doing != self._sent or time.monotonic() - self._sent_at > REPEAT_SECONDS:
            self._sent, self._sent_at = doing, time.monotonic()
            with suppress(BrokenPipeError):  # the supervisor has gone, and this worker is stopping
                os.write(sys.stdout.fileno(), f"{doing}\n".encode())
