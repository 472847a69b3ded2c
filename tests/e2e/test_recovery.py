import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from convforge_client import Client
from tests.live_server import QUICK, LiveServer, under_way, until

LONG = QUICK | {"epochs": 40, "batch_size": 16, "seed": 1}


@pytest.fixture
def undisturbed(client):
    return client.train("digits", **LONG).wait().weights_sha256


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_killed_workers_job_finishes_on_its_replacement(server, client, undisturbed):
    worker = server.ready_worker()
    job = under_way(client.train("digits", **LONG))
    os.kill(worker.pid, signal.SIGKILL)
    assert [epoch.epoch for epoch in job.epochs()] == list(range(1, 41))
    assert (job.attempt, job.result.weights_sha256) == (2, undisturbed)
    [replacement] = client.workers()
    assert replacement.pid != worker.pid


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_job_and_its_stream_outlive_the_server(tmp_path, undisturbed, stop):
    settings = {"CONVFORGE_WORKER_TIMEOUT_SECONDS": 2}
    with LiveServer(tmp_path, **settings) as first, Client(first.url) as client:
        worker = psutil.Process(first.ready_worker().pid)
        job = client.train("digits", **LONG)
        epochs = job.epochs()
        seen = [next(epochs)]
        first.process.send_signal(stop)
        assert first.process.wait() == (0 if stop == signal.SIGTERM else -stop)
        until(lambda: has_ended(worker))
        with ThreadPoolExecutor() as pool:
            rest = pool.submit(list, epochs)  # it keeps trying while no server is there
            with LiveServer(tmp_path, port=first.port, **settings):
                seen += rest.result()
    assert [epoch.epoch for epoch in seen] == list(range(1, 41))
    assert (job.attempt, job.result.weights_sha256) == (2, undisturbed)
