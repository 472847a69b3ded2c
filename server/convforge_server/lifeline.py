"""Ties a process to its parent: however the parent ends, the pipe that it held closes."""

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable

PR_SET_PDEATHSIG = 1


def when_input_closes(action: Callable[[], object]) -> None:
    def watch() -> None:
        # Unbuffered, since a thread that holds `sys.stdin`'s lock aborts the interpreter's exit.
        while os.read(sys.stdin.fileno(), 4096):
            pass
        action()

    if sys.platform == "linux":  # a frozen process is woken, to notice
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, int(signal.SIGCONT), 0, 0, 0)
    threading.Thread(target=watch, daemon=True).start()
