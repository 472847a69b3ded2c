"""A worker process: opens its device once, then takes jobs until it is ended.

It never cleans up. However it ends, its supervisor requeues whatever it had taken.
"""

import gc
import logging
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NoReturn

from pydantic import BaseModel

from convforge_engine.devices import DeviceType, open_device
from convforge_engine.errors import DatasetError
from convforge_server.lifeline import when_input_closes
from convforge_server.logs import configure_logging
from convforge_server.queue import Attempt
from convforge_server.services import Services
from convforge_server.settings import Settings
from convforge_server.worker.datasets import RecentDatasets
from convforge_server.worker.runner import Runner

log = logging.getLogger("convforge_server.worker")

EXIT_UNUSABLE = 3


class Orders(BaseModel):
    """A worker's only argument, as JSON."""

    worker_id: str
    type: DeviceType
    gpu_index: int
    settings: Settings


def work(orders: Orders) -> NoReturn:
    when_input_closes(lambda: os._exit(0))
    configure_logging(orders.settings)
    services = Services(orders.settings)
    # CUDA's current context belongs to a thread, so one thread does all the device's work.
    device_thread = ThreadPoolExecutor(max_workers=1)
    kernels = orders.settings.data_dir / "kernels"
    opening = device_thread.submit(open_device, orders.type, orders.gpu_index, cache_dir=kernels)
    datasets = RecentDatasets(orders.settings)
    _warm_up(services, orders.type, datasets)
    try:
        device = opening.result()
    except Exception as error:
        log.exception("the %s worker cannot open its device", orders.type)
        problem = f"Its device could not be opened: {error}"
        services.workers.update(orders.worker_id, status="unusable", problem=problem)
        os._exit(EXIT_UNUSABLE)
    runner = Runner(services, orders.worker_id, device, datasets)

    def run(attempt: Attempt) -> None:
        try:
            device_thread.submit(runner.run, attempt).result()
        except Exception:
            log.exception("job %s ends its worker", attempt.job_id)
            os._exit(1)

    def on_ready() -> None:
        gc.freeze()  # or full collections would pause jobs to scan every imported module
        services.workers.update(orders.worker_id, status="ready", device=device.name)
        log.info("%s worker ready: %s", orders.type, device.name)

    services.queue.consume(orders.type, orders.worker_id, run, on_ready)


def _warm_up(services: Services, device_type: DeviceType, datasets: RecentDatasets) -> None:
    """With no job waiting, loads the last job's dataset: the next job probably wants it too."""
    newest = services.queries.newest(device_type)
    if newest and newest.status == "succeeded":
        with suppress(DatasetError):
            _ = datasets.get(newest.spec["dataset"]).normalisation


if __name__ == "__main__":
    work(Orders.model_validate_json(sys.argv[1]))
