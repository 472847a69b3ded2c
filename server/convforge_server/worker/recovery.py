"""Requeues the work of workers that have gone, on this machine or any other."""

import logging
import time

from convforge_server.queue import Attempt
from convforge_server.services import Services

log = logging.getLogger(__name__)

STRAYS_SECONDS = 5  # between looks for work held by a worker that is no longer registered


class Recovery:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._timeout = services.settings.worker_timeout_seconds
        self._steady_since = self._beat_at = self._strays_at = time.monotonic()

    def note_heartbeat(self) -> None:
        """One of our own has reached the database."""
        if not self._in_touch():
            self._steady_since = time.monotonic()
        self._beat_at = time.monotonic()

    def release_silent(self) -> None:
        """After an outage all workers seem silent, so each first gets the time to be heard."""
        if not self._in_touch() or time.monotonic() - self._steady_since < self._timeout:
            return
        for worker_id, alive in self._services.workers.registered().items():
            if not alive:
                log.warning("worker %s has gone silent", worker_id)
                self.release(worker_id, lost=True)
        if time.monotonic() - self._strays_at > STRAYS_SECONDS:
            self._strays_at = time.monotonic()
            taken = self._held()  # first: a worker registers before it takes any
            registered = self._services.workers.registered()
            for worker_id, queue, attempt in taken:
                if worker_id not in registered:
                    self._requeue(queue, attempt, lost=False)

    def release(self, worker_id: str, *, lost: bool) -> None:
        """Safe to repeat. The row goes last, so that an interrupted release is done again."""
        for holder, queue, attempt in self._held():
            if holder == worker_id:
                self._requeue(queue, attempt, lost=lost)
        self._services.workers.remove(worker_id)

    def _held(self) -> list[tuple[str, str, Attempt]]:
        """A small job leaves the queue once it has started, so the queue is read first."""
        taken, running = self._services.queue.taken(), self._services.workers.running_jobs()
        started = [(job.worker_id, job.type, Attempt(job.id, job.turn)) for job in running]
        return list(dict.fromkeys(taken + started))

    def _in_touch(self) -> bool:
        return time.monotonic() - self._beat_at < self._timeout / 2

    def _requeue(self, queue: str, attempt: Attempt, *, lost: bool) -> None:
        keeper = self._services.datasets if queue == "dataset" else self._services.jobs
        keeper.requeue(attempt, worker_lost=lost)
        self._services.queue.forget(attempt)
