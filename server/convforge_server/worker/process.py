"""A worker process: sets itself up once, then takes work from its queue until it is ended.

It never cleans up. However it ends, its supervisor requeues whatever it had taken.
"""

import gc
import logging
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple, NoReturn

from convforge_engine.devices import DeviceType, open_device
from convforge_engine.errors import DatasetError
from convforge_server.datasets import DELETED_TOPIC
from convforge_server.lifeline import when_input_closes
from convforge_server.logs import configure_logging
from convforge_server.queue import Attempt
from convforge_server.services import Services
from convforge_server.worker.orders import Orders

log = logging.getLogger("convforge_server.worker")


class _Skill(NamedTuple):
    device: str
    run: Callable[[Attempt], None]


def work(orders: Orders) -> NoReturn:
    # The group holds this process, and any that it starts to decode images.
    when_input_closes(lambda: os.killpg(os.getpid(), signal.SIGTERM))
    configure_logging(orders.settings)
    services = Services(orders.settings)
    skill = (
        _decoding(services)
        if orders.type == "dataset"
        else _training(services, orders.type, orders)
    )

    def run(attempt: Attempt) -> None:
        try:
            skill.run(attempt)
        except Exception:
            log.exception("%s ends its %s worker", attempt.id, orders.type)
            os._exit(1)

    def on_ready() -> None:
        gc.freeze()  # or full collections would pause jobs to scan every imported module
        services.workers.update(orders.worker_id, status="ready", device=skill.device, problem=None)
        log.info("%s worker ready: %s", orders.type, skill.device)

    services.queue.consume(orders.type, orders.worker_id, run, on_ready)


def _decoding(services: Services) -> _Skill:
    from convforge_server.worker.decoder import Decoder

    return _Skill("CPU, decoding uploads", Decoder(services).run)


def _training(services: Services, device_type: DeviceType, orders: Orders) -> _Skill:
    from convforge_server.worker.datasets import RecentDatasets
    from convforge_server.worker.runner import Runner

    # CUDA's current context belongs to a thread, so one thread does all the device's work.
    device_thread = ThreadPoolExecutor(max_workers=1)
    kernels = orders.settings.data_dir / "kernels"
    opening = device_thread.submit(open_device, device_type, orders.gpu_index, cache_dir=kernels)
    datasets = RecentDatasets(services)
    # With no job waiting, the last job's dataset is loaded: the next job probably wants it too.
    newest = services.queries.newest(device_type)
    if newest and newest.status == "succeeded":
        with suppress(DatasetError):
            dataset = datasets.get(newest.spec["dataset"])
            _ = dataset.normalisation, [split.digests for split in dataset.splits.values()]
    device = opening.result()
    runner = Runner(services, orders.worker_id, device, datasets)

    def free_deleted() -> None:
        with services.bell.listen(DELETED_TOPIC) as listener:
            while listener.take():
                device_thread.submit(datasets.drop_deleted)

    threading.Thread(target=free_deleted, daemon=True).start()
    return _Skill(device.name, lambda attempt: device_thread.submit(runner.run, attempt).result())
