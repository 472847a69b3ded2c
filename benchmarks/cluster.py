"""Server processes on loopback that a benchmark or a test may kill, freeze and start again."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

import psutil

T = TypeVar("T")

SERVER = [sys.executable, "-m", "convforge_server"]
OWN_SETTINGS = ("CONVFORGE_", "AWS_", "FSSPEC_", "PG")
DATABASES = ("sqlite", "postgresql")


def until(condition: Callable[[], T | None], what: str = "a condition", seconds: float = 120) -> T:
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {seconds:g} s for {what}.")
        time.sleep(0.03)
    return value


def environment(settings: Mapping[str, object]) -> dict[str, str]:
    """This process's, with these in place of the developer's own settings and cloud keys."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(OWN_SETTINGS)}
    given = {name: str(value) for name, value in settings.items()}
    return inherited | {"AWS_EC2_METADATA_DISABLED": "true"} | given


@contextmanager
def database_server(database: str) -> Iterator[Any]:
    """A private `tests.backends.Postgres`, which even SIGTERM stops, or None for SQLite."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if database == "sqlite":
        yield None
        return
    with import_module("tests.backends").Postgres(durable=True) as postgres:
        yield postgres


class Server:
    """One `convforge-server` command. It ends when this process does."""

    def __init__(
        self,
        command: str,
        data_dir: Path,
        settings: Mapping[str, object],
        log: Path | None = None,
        port: int = 0,
    ) -> None:
        self.data_dir = data_dir
        self._command = [*SERVER, *command.split(), "--attached", f"--data-dir={data_dir}"]
        self._environment = environment(settings)
        self._log = log
        self._port = None if command.startswith("worker") else port
        self.start()

    def start(self) -> None:
        """Once its URL is known, it comes back there."""
        with self._log.open("a") if self._log else nullcontext() as log:
            self.process = subprocess.Popen(
                self._command + ([] if self._port is None else [f"--port={self._port}"]),
                env=self._environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )

    @cached_property
    def url(self) -> str:
        """Waits until it listens."""
        assert self.process.stdout is not None
        if not (announcement := self.process.stdout.readline()):
            raise RuntimeError(f"The server ended. {self._log.read_text() if self._log else ''}")
        self._port = int(announcement.rpartition(":")[2])
        return str(announcement.split()[-1])

    def family(self) -> list[psutil.Process]:
        own = psutil.Process(self.process.pid)
        return [own, *own.children(recursive=True)]

    def kill(self, *, with_workers: bool = False) -> None:
        for process in self.family() if with_workers else self.family()[:1]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.communicate()

    def stop(self) -> None:
        """By closing its input. Harmless if it is frozen, or has ended."""
        self.process.send_signal(signal.SIGCONT)
        if self.process.stdin and not self.process.stdin.closed:
            self.process.communicate(timeout=60)
