"""Keeps this machine's worker processes running, and vouches for them with heartbeats.

Each duty has a thread of its own, so that one which waits for a lock holds up no other.
"""

import logging
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress

from sqlalchemy.exc import SQLAlchemyError

from convforge_engine.errors import GpuUnusableError
from convforge_server.errors import StartupError, cause
from convforge_server.records import WorkerType
from convforge_server.services import Services
from convforge_server.worker.child import Child
from convforge_server.worker.orders import Orders
from convforge_server.worker.probe import find_gpus
from convforge_server.worker.recovery import Recovery

log = logging.getLogger(__name__)

ROUND_SECONDS = 0.5
PURGE_SECONDS = 5
SWEEP_SECONDS = 3600
STOP_SECONDS = 17  # a little more than a worker allows itself
RETRY_SECONDS = (0, 2, 4, 8, 15, 30, 60)  # after each failed start in a row; the last repeats
HEARTBEAT_FILE = "heartbeat"  # in the data folder, for a container's health check


class Supervisor:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._workers = services.workers
        self._recovery = Recovery(services)
        self._children: list[Child] = []
        self._notices: dict[str, str] = {}  # rows that only say why there is no GPU worker, by id
        self._stopping = threading.Event()  # no worker is started from then on
        self._stopped = threading.Event()

    @contextmanager
    def running(self, worker_types: Collection[WorkerType], *, needs_gpu: bool) -> Iterator[None]:
        """On entry every worker is registered, though it may still be starting."""
        _repeat("send heartbeats", self._beat, ROUND_SECONDS, self._stopped)
        _repeat("look for hung workers", self._kill_hung, ROUND_SECONDS, self._stopped)
        _repeat("clear the queue", self._services.queue.purge, PURGE_SECONDS, self._stopping)
        _repeat("clear old files", self._services.sweep, SWEEP_SECONDS, self._stopping)
        rounds = _repeat("look after the workers", self._round, ROUND_SECONDS, self._stopping)
        try:
            for worker_type in worker_types:
                for index in self._find_gpus(needs_gpu) if worker_type == "gpu" else [0]:
                    self._children.append(self._spawn(worker_type, index))
            yield
        finally:
            self._stopping.set()
            rounds.join(5)  # it may be waiting for the database
            self._stop_children()
            self._stopped.set()

    def _stop_children(self) -> None:
        lost = {c.id for c in self._children if c.process.poll() is not None and c.was_lost}
        running = [child for child in self._children if child.replace_at is None]
        for child in running:
            child.process.terminate()
        deadline = time.monotonic() + STOP_SECONDS
        for child in running:
            child.reap(deadline - time.monotonic())
        try:
            for worker_id in [*(child.id for child in self._children), *self._notices]:
                self._recovery.release(worker_id, lost=worker_id in lost)
        except (SQLAlchemyError, OSError) as error:
            log.warning("the next server will requeue unfinished work: %s", cause(error))

    def _find_gpus(self, needed: bool) -> list[int]:
        try:
            return find_gpus()
        except GpuUnusableError as error:
            if needed:
                raise StartupError(f"There is no GPU to work on. {error}") from error
            log.info("no gpu worker: %s", error)
            self._notices[self._workers.add("gpu", problem=str(error))] = str(error)
            return []

    def _spawn(self, worker_type: WorkerType, gpu_index: int, last: Child | None = None) -> Child:
        """One that replaces a worker that could not start stays unusable until it is ready."""
        orders = Orders(
            worker_id=self._workers.add(worker_type, problem=last.problem if last else None),
            type=worker_type,
            gpu_index=gpu_index,
            settings=self._services.settings,
        )
        child = Child(orders, last.failed_starts if last else 0)
        with suppress(SQLAlchemyError):  # it says so itself once it is ready
            self._workers.update(child.id, pid=child.process.pid)
        return child

    def _beat(self) -> None:
        children, notices = list(self._children), list(self._notices)
        registered = self._workers.beat([child.id for child in children] + notices)
        self._recovery.note_heartbeat()
        if self._stopping.is_set():
            return
        # The rest were taken for dead by another server, while this one was frozen or cut off.
        for child in children:
            if child.id not in registered:
                child.process.terminate()
        for notice in set(notices) - registered:
            problem = self._notices[notice]
            self._notices[self._workers.add("gpu", problem=problem)] = self._notices.pop(notice)
        (self._services.settings.data_dir / HEARTBEAT_FILE).touch()

    def _kill_hung(self) -> None:
        for child in list(self._children):
            if child.process.poll() is None:
                child.kill_if_hung(ROUND_SECONDS)

    def _round(self) -> None:
        for index, child in enumerate(list(self._children)):
            if child.replace_at is None and child.process.poll() is not None:
                self._note_end(child)
            due = child.replace_at is not None and child.replace_at <= time.monotonic()
            if due and not self._stopping.is_set():
                # The new one is registered first, so that the device never seems absent.
                orders = child.orders
                self._children[index] = self._spawn(orders.type, orders.gpu_index, child)
                self._recovery.release(child.id, lost=child.was_lost)
        self._recovery.release_silent()

    def _note_end(self, child: Child) -> None:
        """Decides when to replace it. One kill during a start is no sign of a lasting fault."""
        child.reap()
        child.failed_starts = 0 if child.was_ready else child.failed_starts + 1
        delay = RETRY_SECONDS[min(max(child.failed_starts, 1), len(RETRY_SECONDS)) - 1]
        child.replace_at = time.monotonic() + delay
        name, why = f"{child.orders.type} worker {child.id}", child.cause_of_end
        try:
            if not child.was_ready and (child.last_words or delay):
                child.problem = f"It fails to start, and will be tried again. The cause: {why}"
                self._workers.update(child.id, status="unusable", problem=child.problem)
        finally:
            log.warning("%s ended (%s); replacing it in %d s", name, why, delay)


def _repeat(
    duty: str, action: Callable[[], object], seconds: float, until: threading.Event
) -> threading.Thread:
    """A failure is logged when it begins and when it ends, however long it lasts."""

    def loop() -> None:
        failing = False
        while not until.is_set():
            try:
                action()
            except Exception as error:
                if not failing:
                    expected = isinstance(error, SQLAlchemyError | OSError)
                    log.warning("cannot %s: %s", duty, cause(error), exc_info=not expected)
                failing = True
            else:
                if failing:
                    log.info("can %s again", duty)
                failing = False
            until.wait(seconds)

    thread = threading.Thread(target=loop, daemon=True)
    thread.start()
    return thread
