"""Server processes on loopback that a benchmark may kill, freeze and start again."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import psutil

T = TypeVar("T")


def until(condition: Callable[[], T | None], what: str, seconds: float = 120) -> T:
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {seconds:g} s for {what}.")
        time.sleep(0.05)
    return value


class Server:
    """One `convforge-server` command. It ends when this process does."""

    def __init__(self, command: str, data_dir: Path, settings: Mapping[str, str], log: Path):
        self._command = [sys.executable, "-m", "convforge_server", *command.split(), "--attached"]
        self._command.append(f"--data-dir={data_dir}")
        self.url = ""
        if not command.startswith("worker"):
            with socket.create_server(("127.0.0.1", 0)) as unused:
                port = unused.getsockname()[1]
            self._command.append(f"--port={port}")
            self.url = f"http://127.0.0.1:{port}"
        own = {key: value for key, value in os.environ.items() if not key.startswith("CONVFORGE_")}
        self._environment = own | dict(settings)
        self._log = log
        self.start()

    def start(self) -> None:
        with self._log.open("a") as log:
            self.process = subprocess.Popen(
                self._command, env=self._environment, stdin=subprocess.PIPE, stdout=log, stderr=log
            )

    def family(self) -> list[psutil.Process]:
        own = psutil.Process(self.process.pid)
        return [own, *own.children(recursive=True)]

    def kill(self, *, with_workers: bool = False) -> None:
        for process in self.family() if with_workers else self.family()[:1]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.communicate()

    def stop(self) -> None:
        if self.process.returncode is None:
            psutil.Process(self.process.pid).resume()
            self.process.terminate()
            self.process.communicate(timeout=60)
