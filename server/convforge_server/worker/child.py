"""A worker process as its supervisor sees it, without the database, whose lock it may hold."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil

from convforge_server import worker
from convforge_server.worker.orders import Orders
from convforge_server.worker.pulse import Doing

SAMPLE_SECONDS = 1
BUSY_SHARE = 0.03  # of one core; an idle worker uses less


class Child:
    def __init__(self, orders: Orders, failed_starts: int) -> None:
        self.id = orders.worker_id
        self.orders = orders
        self.failed_starts = failed_starts
        self.was_ready = False
        self.last_words = ""
        self.problem: str | None = None  # why it cannot start
        self.replace_at: float | None = None  # set once it has ended
        self._doing = Doing.COMPUTING
        self._quiet_seconds = self._frozen_seconds = 0.0
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", worker.__name__, orders.type],  # the type is for `ps`
            stdin=subprocess.PIPE,  # its orders, which may hold passwords, and then its lifeline
            stdout=subprocess.PIPE,
            text=True,
            errors="replace",
            process_group=0,  # Ctrl-C is for the supervisor alone
        )
        self._facts = psutil.Process(self.process.pid)
        assert self.process.stdin
        with suppress(BrokenPipeError):
            os.write(self.process.stdin.fileno(), f"{orders.model_dump_json()}\n".encode())
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    @property
    def was_lost(self) -> bool:
        """Rather than told to stop."""
        return self.process.returncode not in (0, -signal.SIGTERM)

    @property
    def cause_of_end(self) -> str:
        status = self.process.returncode
        ending = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return self.last_words or (str(ending) if status else "told to stop")

    def kill_if_hung(self, seconds: float) -> None:
        """Counts the `seconds` between calls, so that a supervisor's own freeze adds nothing."""
        settings = self.orders.settings
        self._quiet_seconds += seconds
        with suppress(psutil.NoSuchProcess):
            frozen = self._facts.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
            self._frozen_seconds = self._frozen_seconds + seconds if frozen else 0
            if self._frozen_seconds >= settings.worker_timeout_seconds:
                self._kill(f"frozen for {settings.worker_timeout_seconds} s")
            elif self._quiet_seconds >= settings.stall_seconds and self._doing != Doing.WAITING:
                if self._doing == Doing.COMPUTING and self._is_computing():
                    self._quiet_seconds = 0
                else:
                    self._kill(f"no progress for {settings.stall_seconds:g} s")

    def reap(self, seconds: float = 0) -> None:
        """Gives it that long to end, then ends it and any process that it started."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self._listener.join(1)
        assert self.process.stdin
        self.process.stdin.close()

    def _listen(self) -> None:
        assert self.process.stdout
        with self.process.stdout as lines:
            for line in map(str.strip, lines):
                try:
                    self._doing = Doing(line)
                except ValueError:
                    self.last_words = line or self.last_words
                else:
                    self._quiet_seconds = 0
                    self.was_ready = True

    def _kill(self, why: str) -> None:
        self.last_words = why
        self.process.kill()

    def _is_computing(self) -> bool:
        family = [self._facts, *self._facts.children(recursive=True)]

        def used() -> float:
            return sum(times.user + times.system for times in map(psutil.Process.cpu_times, family))

        before = used()
        time.sleep(SAMPLE_SECONDS)
        return used() - before > BUSY_SHARE * SAMPLE_SECONDS
