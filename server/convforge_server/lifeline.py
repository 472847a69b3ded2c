"""Ties a process to its parent: however the parent ends, the pipe that it held closes."""

import os
import sys
import threading
from collections.abc import Callable


def when_input_closes(action: Callable[[], object]) -> None:
    def watch() -> None:
        # Unbuffered, since a thread that holds `sys.stdin`'s lock aborts the interpreter's exit.
        while os.read(sys.stdin.fileno(), 4096):
            pass
        action()

    threading.Thread(target=watch, daemon=True).start()
