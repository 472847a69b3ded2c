import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from convforge_client import Client
from tests.live_server import QUICK, LiveServer, under_way, until
from tests.photos import parts, photos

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


def test_uploads_cut_short_by_kills_are_finished_or_cleared_away(tmp_path):
    settings = {"CONVFORGE_WORKER_TIMEOUT_SECONDS": 2}
    with LiveServer(tmp_path, **settings) as first, first.half_an_upload():
        sent = first.http.post("/datasets", files=parts(photos(1000, size=(4, 4))))
        until(lambda: first.http.get(sent.headers["location"]).json()["progress"]["done"])
        family = psutil.Process(first.process.pid).children(recursive=True)
        first.process.kill()
        until(lambda: all(map(has_ended, family)))
    with LiveServer(tmp_path, **settings) as second:
        assert second.decoded(sent)["examples"] == 3000
        second.client.delete_dataset(sent.json()["id"])
        until(lambda: not second.dataset_files())


def test_a_worker_that_cannot_start_says_why_and_is_tried_less_and_less_often(tmp_path):
    (broken := tmp_path / "broken").touch()
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        f"""if '"type":"cpu"' in sys.orig_argv[-1] and os.path.exists({str(broken)!r}):\n"""
        "    sys.modules['dbos'] = None"
    )
    with LiveServer(tmp_path / "data", PYTHONPATH=":".join([str(tmp_path), *sys.path])) as server:
        job, log = server.client.train("digits", **QUICK), tmp_path / "data" / "server.log"
        until(lambda: log.exists() and log.read_text().count("cpu worker") == 2)
        [worker] = server.client.workers()
        assert worker.status == "unusable"
        assert "dbos" in worker.problem
        assert worker.problem in job.refresh().progress.waiting
        assert log.read_text().endswith("replacing it in 2 s\n")
        broken.unlink()
        assert job.wait().accuracy > 0
        assert server.ready_worker().problem is None
