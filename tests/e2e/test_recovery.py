import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from benchmarks import faults
from convforge_client import Client, JobFailedError
from tests.live_server import ENDLESS, QUICK, LiveServer, until
from tests.photos import parts, photos

LONG = QUICK | {"epochs": 40, "batch_size": 16, "seed": 1}
HANG_THEN_DAWDLE = """
import os, sys, time
if sys.orig_argv[-1] == "cpu":
    from convforge_engine import training
    kept, hung = training._Run.kept, __file__ + ".hung"

    def late(run):
        if not os.path.exists(hung):
            os.mkdir(hung)
            time.sleep(1000)
        began = time.monotonic()
        while time.monotonic() < began + 2:
            pass
        return kept(run)

    training._Run.kept = late
"""


@pytest.fixture(scope="module")
def undisturbed(_shared_server):
    job = _shared_server.client.train("digits", **LONG)
    weights = job.wait().weights_sha256
    job.delete()
    return weights


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_short_fault_run_loses_nothing(request, tmp_path, backend):
    postgres = request.getfixturevalue("postgres") if backend else None
    plan = faults.Plan(jobs=10, faults=3, recipes=2, machines=1, timeout_seconds=2)
    assert faults.run(plan, tmp_path, postgres) == []


def test_a_job_that_kills_three_workers_fails_and_says_so(server, client):
    job = client.train("digits", **ENDLESS)
    for attempt in (1, 2, 3):
        until(lambda: (job.refresh().attempt, job.status) == (attempt, "running"))  # noqa: B023
        os.kill(server.ready_worker().pid, signal.SIGKILL)
    with pytest.raises(JobFailedError, match="3 workers died"):
        job.wait()
    assert f"job {job.id} failed" in (server.data_dir / "server.log").read_text()


def test_a_hung_worker_is_replaced_and_a_slow_one_is_not(tmp_path, undisturbed):
    (tmp_path / "sitecustomize.py").write_text(HANG_THEN_DAWDLE)
    path = ":".join([str(tmp_path), *sys.path])
    with LiveServer(tmp_path / "data", PYTHONPATH=path, CONVFORGE_STALL_SECONDS=1) as server:
        job = server.client.train("digits", **LONG)
        assert (job.wait().weights_sha256, job.attempt) == (undisturbed, 2)
        assert "no progress for 1 s" in (server.data_dir / "server.log").read_text()
        frozen = psutil.Process(server.ready_worker().pid)
        frozen.suspend()
        until(lambda: frozen.status() == psutil.STATUS_STOPPED)
        server.process.kill()
        until(lambda: has_ended(frozen))  # even so, it does not outlive its supervisor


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
    assert (job.attempt, job.result.weights_sha256) == (1, undisturbed)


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
        f"if sys.orig_argv[-1] == 'cpu' and os.path.exists({str(broken)!r}):\n"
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
