"""Keeps a worker process on each device, and requeues the jobs of any worker that has gone."""

import logging
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from sqlalchemy.exc import DBAPIError

from convforge_engine.devices import DeviceType
from convforge_engine.errors import GpuUnusableError
from convforge_server.services import Services
from convforge_server.worker import process as worker_process
from convforge_server.worker.probe import find_gpus

log = logging.getLogger(__name__)

ROUND_SECONDS = 0.5
UNUSABLE_RETRY_SECONDS = 30


@dataclass(frozen=True)
class _Child:
    orders: worker_process.Orders
    process: subprocess.Popen[bytes]
    started_at: float

    @property
    def id(self) -> str:
        return self.orders.worker_id

    @property
    def needs_replacing(self) -> bool:
        if self.process.poll() == worker_process.EXIT_UNUSABLE:
            return time.monotonic() - self.started_at > UNUSABLE_RETRY_SECONDS
        return self.process.returncode is not None


class Supervisor:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._workers = services.workers
        self._children: list[_Child] = []
        self._notices: list[str] = []  # ids of rows that only say why there is no GPU worker
        self._stopping = threading.Event()

    @contextmanager
    def running(self, device_types: Collection[DeviceType]) -> Iterator[None]:
        """On entry every worker is registered, though it may still be starting."""
        self._round()  # a killed server may have left jobs running
        rounds = threading.Thread(target=self._keep_watch)
        rounds.start()
        try:
            if "cpu" in device_types:
                self._children.append(self._spawn("cpu", 0))
            if "gpu" in device_types:
                self._spawn_on_gpus()
            yield
        finally:
            self._stopping.set()
            rounds.join()
            for child in self._children:
                child.process.terminate()
            for child in self._children:
                self._bury(child)
            for notice in self._notices:
                self._workers.remove(notice)

    def _spawn_on_gpus(self) -> None:
        try:
            for index in find_gpus():
                self._children.append(self._spawn("gpu", index))
        except GpuUnusableError as error:
            log.info("no gpu worker: %s", error)
            self._notices.append(self._workers.add("gpu", problem=str(error)))

    def _spawn(self, device_type: DeviceType, gpu_index: int) -> _Child:
        orders = worker_process.Orders(
            worker_id=self._workers.add(device_type),
            type=device_type,
            gpu_index=gpu_index,
            settings=self._services.settings,
        )
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", worker_process.__name__, orders.model_dump_json()],
            stdin=subprocess.PIPE,  # its lifeline
            start_new_session=True,  # Ctrl-C is for the supervisor alone
        )
        self._workers.update(orders.worker_id, pid=process.pid)
        return _Child(orders, process, time.monotonic())

    def _keep_watch(self) -> None:
        while not self._stopping.wait(ROUND_SECONDS):
            try:
                self._round()
            except (DBAPIError, OSError) as error:
                log.warning("could not look after the workers: %s", error)

    def _round(self) -> None:
        children = list(self._children)
        registered = self._workers.beat([child.id for child in children] + self._notices)
        for index, child in enumerate(children):
            if child.id not in registered:  # another server took it for dead
                child.process.terminate()
            if child.needs_replacing:
                log.warning("worker %s ended with status %s", child.id, child.process.returncode)
                # The new one is registered first, so that the device never seems absent.
                self._children[index] = self._spawn(child.orders.type, child.orders.gpu_index)
                self._bury(child)
        for worker_id in self._workers.silent():
            self._release(worker_id, lost=True)

    def _bury(self, child: _Child) -> None:
        try:
            child.process.communicate(timeout=5)
        except subprocess.TimeoutExpired:
            child.process.kill()
        self._release(child.id, lost=child.process.wait() != -signal.SIGTERM)

    def _release(self, worker_id: str, *, lost: bool) -> None:
        """Safe to repeat. The row goes last, so that an interrupted release is done again."""
        for attempt in self._services.queue.taken_by(worker_id):
            self._services.jobs.requeue(attempt, worker_lost=lost)
            self._services.queue.forget(attempt)
        self._workers.remove(worker_id)
