"""Keeps worker processes running, and requeues the work of any that has gone."""

import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

from sqlalchemy.exc import DBAPIError

from convforge_engine.errors import GpuUnusableError
from convforge_server import worker
from convforge_server.records import WorkerType
from convforge_server.services import Services
from convforge_server.worker.orders import Orders
from convforge_server.worker.probe import find_gpus

log = logging.getLogger(__name__)

ROUND_SECONDS = 0.5
RETRY_SECONDS = (0, 2, 4, 8, 15, 30, 60)  # after each failed start in a row; the last repeats


class _Child:
    def __init__(self, orders: Orders, failed_starts: int) -> None:
        self.id = orders.worker_id
        self.orders = orders
        self.failed_starts = failed_starts
        self.problem: str | None = None  # why it cannot start
        self.replace_at: float | None = None  # set once it has ended
        self._output = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", worker.__name__, orders.model_dump_json()],
            stdin=subprocess.PIPE,  # its lifeline
            stdout=self._output,
            start_new_session=True,  # Ctrl-C is for the supervisor alone
        )

    def reap(self) -> str:
        """Waits for its end, and ends any process that it started. Returns what it said last."""
        try:
            self.process.communicate(timeout=5)
        except subprocess.TimeoutExpired:
            self.process.kill()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGTERM)
        self.process.wait()
        with self._output as output:
            output.seek(0)
            return output.read().strip().rpartition("\n")[2]


class Supervisor:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._workers = services.workers
        self._children: list[_Child] = []
        self._notices: list[str] = []  # ids of rows that only say why there is no GPU worker
        self._stopping = threading.Event()

    @contextmanager
    def running(self, worker_types: Collection[WorkerType]) -> Iterator[None]:
        """On entry every worker is registered, though it may still be starting."""
        self._round()  # a killed server may have left jobs running
        self._services.datasets.sweep()
        rounds = threading.Thread(target=self._keep_watch)
        rounds.start()
        try:
            for worker_type in worker_types:
                for index in self._find_gpus() if worker_type == "gpu" else [0]:
                    self._children.append(self._spawn(worker_type, index))
            yield
        finally:
            self._stopping.set()
            rounds.join()
            running = [child for child in self._children if child.replace_at is None]
            for child in running:
                child.process.terminate()
            for child in running:
                child.reap()
            for child in self._children:
                self._release(child.id, lost=child.process.returncode != -signal.SIGTERM)
            for notice in self._notices:
                self._workers.remove(notice)

    def _find_gpus(self) -> list[int]:
        try:
            return find_gpus()
        except GpuUnusableError as error:
            log.info("no gpu worker: %s", error)
            self._notices.append(self._workers.add("gpu", problem=str(error)))
            return []

    def _spawn(self, worker_type: WorkerType, gpu_index: int, last: _Child | None = None) -> _Child:
        """One that replaces a worker that could not start stays unusable until it is ready."""
        orders = Orders(
            worker_id=self._workers.add(worker_type, problem=last.problem if last else None),
            type=worker_type,
            gpu_index=gpu_index,
            settings=self._services.settings,
        )
        child = _Child(orders, last.failed_starts if last else 0)
        self._workers.update(child.id, pid=child.process.pid)
        return child

    def _keep_watch(self) -> None:
        while not self._stopping.wait(ROUND_SECONDS):
            try:
                self._round()
            except (DBAPIError, OSError) as error:
                log.warning("could not look after the workers: %s", error)

    def _round(self) -> None:
        children = list(self._children)
        statuses = self._workers.beat([child.id for child in children] + self._notices)
        for index, child in enumerate(children):
            if child.id not in statuses:  # another server took it for dead
                child.process.terminate()
            if child.replace_at is None and child.process.poll() is not None:
                self._note_end(child, was_ready=statuses.get(child.id, "ready") == "ready")
            if child.replace_at is not None and child.replace_at <= time.monotonic():
                # The new one is registered first, so that the device never seems absent.
                orders = child.orders
                self._children[index] = self._spawn(orders.type, orders.gpu_index, child)
                self._release(child.id, lost=child.process.returncode != -signal.SIGTERM)
        # Our own may seem silent, if clearing away a large upload has just taken long.
        for worker_id in set(self._workers.silent()) - set(statuses):
            self._release(worker_id, lost=True)

    def _note_end(self, child: _Child, *, was_ready: bool) -> None:
        """Decides when to replace it. One kill during a start is no sign of a lasting fault."""
        last_words, status = child.reap(), child.process.returncode
        cause = last_words or (signal.strsignal(-status) if status < 0 else f"exit status {status}")
        child.failed_starts = 0 if was_ready else child.failed_starts + 1
        delay = 0 if was_ready else RETRY_SECONDS[min(child.failed_starts, len(RETRY_SECONDS)) - 1]
        child.replace_at = time.monotonic() + delay
        if not was_ready and (last_words or delay):
            child.problem = f"It fails to start, and will be tried again. The cause: {cause}"
            self._workers.update(child.id, status="unusable", problem=child.problem)
        name = f"{child.orders.type} worker {child.id}"
        log.warning("%s ended (%s); replacing it in %d s", name, cause, delay)

    def _release(self, worker_id: str, *, lost: bool) -> None:
        """Safe to repeat. The row goes last, so that an interrupted release is done again."""
        for worker_type, attempt in self._services.queue.taken_by(worker_id):
            keeper = self._services.datasets if worker_type == "dataset" else self._services.jobs
            keeper.requeue(attempt, worker_lost=lost)
            self._services.queue.forget(attempt)
        self._workers.remove(worker_id)
