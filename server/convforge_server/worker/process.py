"""A worker process: sets itself up once, then takes work from its queue until it is ended.

Told to stop, it first saves the jobs that it is running. However it ends, a supervisor requeues
whatever it still held.
"""

import gc
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple, NoReturn

from convforge_engine.errors import DatasetError
from convforge_server.datasets import DELETED_TOPIC
from convforge_server.lifeline import when_input_closes
from convforge_server.logs import about, configure_logging
from convforge_server.queue import Attempt
from convforge_server.records import WorkerType
from convforge_server.services import Services
from convforge_server.worker.opening import Opening
from convforge_server.worker.orders import Orders
from convforge_server.worker.outages import Patience
from convforge_server.worker.pulse import Doing, Pulse

log = logging.getLogger("convforge_server.worker")

STOP_SECONDS = 15  # to reach and save a checkpoint, after SIGTERM
ORPHAN_SECONDS = 2  # the same, once the supervisor has died
NICENESS = 10  # work that fills the cores lets requests go first; later threads inherit it


class _Skill(NamedTuple):
    device: str
    run: Callable[[Attempt], None]
    save: Callable[[float], None] = lambda _: None  # what it can, in that many seconds


def work(orders: Orders, opening: Opening | None) -> NoReturn:
    skill: _Skill | None = None
    stopping = threading.Event()

    def stop(seconds: float) -> NoReturn:
        stopping.set()
        if skill:
            skill.save(seconds)
        os.killpg(0, signal.SIGTERM)  # any processes that it has started
        os._exit(0)

    def on_sigterm(*_: object) -> None:
        if not stopping.is_set():
            threading.Thread(target=stop, args=[STOP_SECONDS]).start()

    when_input_closes(lambda: stop(ORPHAN_SECONDS))
    configure_logging(orders.settings)
    services, patience = Services(orders.settings), Patience()
    workers = services.workers
    if opening is None:
        skill = _decoding(services)
    else:
        skill = _training(services, orders.worker_id, opening)
        signal.signal(signal.SIGTERM, on_sigterm)

    def run(attempt: Attempt) -> None:
        with _ending_on_error(attempt, orders.type):
            if not stopping.is_set():
                skill.run(attempt)
            # One that was taken for dead would have each later job taken from it too.
            taken_for_dead = orders.worker_id not in patience.database(workers.registered)
        if stopping.is_set() or taken_for_dead:
            stop(STOP_SECONDS)

    def on_ready() -> None:
        gc.freeze()  # or full collections would pause jobs to scan every imported module
        Pulse()(Doing.WAITING)
        ready = partial(workers.update, orders.worker_id, status="ready", problem=None)
        patience.database(ready, device=skill.device, pid=os.getpid())
        log.info("%s worker ready: %s", orders.type, skill.device)

    services.queue.consume(orders.type, orders.worker_id, run, on_ready)


@contextmanager
def _ending_on_error(attempt: Attempt, worker_type: WorkerType) -> Iterator[None]:
    with about(attempt.id, "dataset" if worker_type == "dataset" else "job"):
        try:
            yield
        except Exception:
            log.exception("ends its %s worker", worker_type)
            os._exit(1)


def _decoding(services: Services) -> _Skill:
    from convforge_server.worker.decoder import Decoder

    os.nice(NICENESS)
    return _Skill("CPU, decoding uploads", Decoder(services).run)


def _training(services: Services, worker_id: str, opening: Opening) -> _Skill:
    from convforge_server.worker.datasets import RecentDatasets
    from convforge_server.worker.runner import Runner

    datasets = RecentDatasets(services)
    # The last job's dataset is loaded, if it has been trained on: the next job probably wants it.
    newest = Patience().database(services.queries.newest, opening.type)
    if newest and newest.progress["step"]:
        with suppress(DatasetError, OSError):
            dataset = datasets.get(newest.spec["dataset"])
            _ = dataset.normalisation, [split.digests for split in dataset.splits.values()]
    device = opening.device.result()
    if opening.type == "cpu":
        opening.threads.submit(os.nice, NICENESS)
    runner = Runner(services, worker_id, device, datasets, opening.places)

    def free_deleted() -> None:
        with services.bell.listen(DELETED_TOPIC) as listener:
            while listener.take():
                opening.threads.submit(datasets.drop_deleted)

    def run(attempt: Attempt) -> None:
        def guarded(turn: Callable[[], None]) -> None:
            with _ending_on_error(attempt, opening.type):
                turn()

        runner.run(attempt, lambda turn: opening.threads.submit(guarded, turn))

    threading.Thread(target=free_deleted, daemon=True).start()
    return _Skill(device.name, run, runner.stop)
